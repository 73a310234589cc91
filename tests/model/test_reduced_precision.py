"""TF32 keeps ten bits, so it is off in all of a call's passes, whatever the user has set."""

import pytest
import torch

from tests.helpers.global_flags import BACKENDS, BACKENDS_BY_DEVICE
from tests.helpers.problems.labelled import convolutional
from tests.helpers.public_calls import CALLS

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")

WITHOUT_PASSES = {
    "noisy_sum",
    "Random",
    "LargestMagnitude",
    "LastLayer by tracing",
    "tune",
    "sample",
}


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("call", [name for name in CALLS if name not in WITHOUT_PASSES])
def test_tf32_is_off_in_every_pass_and_on_again_afterwards(call, device, tmp_path):
    p = convolutional(device=device, examples=4, dtype=torch.float32)
    laplace, seen = p.fit(), set()

    def note(_):
        seen.update(backend.fp32_precision for backend in BACKENDS_BY_DEVICE[device.type])

    def note_both_passes(_module, _inputs, output):
        note(output)
        if (
            output.requires_grad and call != "predict differentiably"
        ):  # whose backward is the user's
            output.register_hook(note)

    with p.model[0].register_forward_hook(note_both_passes):
        CALLS[call](p, laplace, tmp_path)
    assert seen == {"ieee"}
    assert {backend.fp32_precision for backend in BACKENDS} == {"tf32"}
