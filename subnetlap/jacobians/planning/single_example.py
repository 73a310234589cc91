"""One example of a new length, which is planned for by its own pass and no other.

Measuring a form of input takes two passes, and sentences come in hundreds of lengths. So a larger
form that has been measured stands in, as its needs bound this one's.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...data.batches import Batch
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ..engines.layerwise import Recording
from .findings import Findings
from .profile import ForwardProfile


@dataclass(frozen=True, eq=False)
class SingleExamplePass:
    """An example's forward pass, with a profile that is borrowed from a longer example."""

    example: Batch
    recording: Recording
    profile: ForwardProfile  # not to be kept, as it does not hold for several examples

    @classmethod
    def of(
        cls, example: Batch, findings: Findings, sandbox: Sandbox, parts: Sequence[TensorPart]
    ) -> "SingleExamplePass | None":
        """Make the pass, or give None if the form is to be measured as usual, or has been."""
        if len(example) != 1 or example.is_whole:
            return None
        form = example.form
        if form in findings.profiles:
            return None
        larger = [profile for other, profile in findings.profiles.items() if _bounds(other, form)]
        if not larger or any(findings.engines.get(part.name) != "layerwise" for part in parts):
            return None
        batch = example.map(Tensor.detach).to(sandbox.device)
        recording = Recording(sandbox, batch, parts, by_layer=findings.by_layer)
        nearest = min(larger, key=lambda profile: profile.activation_bytes)
        return cls(example, recording, replace(nearest, outputs=recording.outputs.detach()))


def _bounds(larger: Hashable, smaller: Hashable) -> bool:
    """Whether two of `Batch.form` differ only in lengths, none of which is greater in `smaller`."""
    match larger, smaller:
        case (tree, tuple(leaves)), (other_tree, tuple(other_leaves)) if tree == other_tree:
            return all(map(_leaf_bounds, leaves, other_leaves))
    return False


def _leaf_bounds(larger: Hashable, smaller: Hashable) -> bool:
    match larger, smaller:
        case (tuple(shape), *rest), (tuple(other), *other_rest) if len(shape) == len(other):
            return rest == other_rest and all(a >= b for a, b in zip(shape, other, strict=True))
    return larger == smaller
