"""What one call remembers for the next saves work, and hides no change to the model."""

import copy
import hashlib
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import subnetlap as sl
from subnetlap.model import fingerprint, inventory
from subnetlap.support import fast_hash as hashing
from subnetlap.support.checksums import sums_of_blocks
from tests.helpers import oracle
from tests.helpers.checks import count_calls, refused
from tests.helpers.problems.labelled import convolutional, dense, normal
from tests.helpers.side_effects import assert_predicts, fit_whole, net, own_precision

pytestmark = pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")


@pytest.mark.parametrize(
    ("dtype", "word"),
    [(torch.float64, "<i4"), (torch.bfloat16, "<i2"), (torch.int8, "u1"), (torch.float32, "<i4")],
)
def test_checksums_are_sums_of_words_times_fixed_multipliers(dtype, word):
    tensor = (50 * normal(2**16 + 5)).to(dtype)
    words = tensor.view(torch.uint8).numpy().view(word).tolist()
    stream = hashlib.shake_128(b"subnetlap").digest(8 * 2**16)
    odd = [each | 1 for each in np.frombuffer(stream, "<i8").tolist()]
    blocks = (words[start : start + 2**16] for start in range(0, len(words), 2**16))
    sums = (sum(map(int.__mul__, block, odd)) % 2**64 for block in blocks)
    assert sums_of_blocks([tensor]) == [b"".join(each.to_bytes(8, "little") for each in sums)]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 3), st.integers(0, 10**6), st.integers(0, 7), st.sampled_from([0, 1, 3]))
def test_a_fast_hash_sees_any_one_bit_in_any_layout(which, place, bit, threads):
    images = normal(2, 3, 4, 5).float().contiguous(memory_format=torch.channels_last)
    tensors = [normal(70), images, normal(9, 7).T, normal(9, 8)[:, ::2].bfloat16(), normal(0)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hashing, "_PIECE_BYTES", 64)
        if not threads:
            patch.setattr(hashing, "xxhash", None)
        alone = hashing.fast_hash(tensors)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        assert hashing.fast_hash(tensors) == alone
        entry = tensors[which][
            np.unravel_index(place % tensors[which].numel(), tensors[which].shape)
        ]
        octets = entry.view(1).view(torch.uint8)
        octets[place % len(octets)] ^= 1 << bit
        assert hashing.fast_hash(tensors) != alone


def test_an_unchanged_model_is_neither_digested_nor_walked_again(monkeypatch):
    p = convolutional()
    p.model.train()
    laplace = p.fit()
    laplace.predict(p.x)
    digests = count_calls(monkeypatch, fingerprint, "sums_of_blocks")
    walks = count_calls(monkeypatch, inventory, "Inventory")
    p.assert_predicted(laplace.replace(prior_mean=1.0).predict(p.x))
    assert not digests and not walks
    p.model.to(memory_format=torch.channels_last)[1].note = "another layout, the same values"
    laplace.predict(p.x), laplace.predict(p.x)
    assert len(walks) == 1 and len(digests) <= 1
    assert all(weight.untyped_storage().resizable() for weight in p.model.parameters())


CHANGES = {
    "the last bit": lambda layer: layer.weight.data[0, 0].nextafter_(torch.tensor(9.0).double()),
    "a column's signs": lambda layer: layer.weight.data[:, 1].neg_(),
    "two rows": lambda layer: layer.weight.data.copy_(layer.weight.data[[1, 0, 2, 3]]),
    "a transposed view": lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
    "another dtype": lambda layer: setattr(
        layer.weight, "data", layer.weight.data.view(torch.cfloat)
    ),
    "through NumPy": lambda layer: layer.weight.detach().numpy().fill(1),
    "another parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1)),
    "a new buffer": lambda layer: layer.register_buffer("gain", torch.ones(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_many_calls_is_still_seen(change):
    model = net(lambda self, x: self.b(getattr(self.a, "gain", 1) * self.a(x).tanh()))
    x = normal(3, 4)
    laplace = fit_whole(model, [x])
    laplace.predict(x), laplace.predict(x)
    CHANGES[change](model.a)
    for _ in range(2):
        with refused(r"\(a\.", error=sl.StalePosteriorError):
            laplace.predict(x)


def test_what_the_user_sets_between_calls_is_used_and_kept():
    def run(self, x):
        self.log.append(len(x)), self.long.append(0), self.helper.seen.append(0)
        return self.b(self.a(x).tanh())

    class Helper:
        def __init__(self):
            self.seen = []

    model, x = net(run), normal(3, 4)
    model.log, model.long, model.helper = [], [0] * 2000, Helper()
    laplace, precision = fit_whole(model, [x]), own_precision(model, [x])
    for change in (
        lambda: model.long.__setitem__(5, "edited"),
        lambda: setattr(model.helper, "__dict__", {"seen": ["replaced"]}),
        lambda: setattr(model, "log", ["new"]),
        lambda: setattr(model, "a", copy.deepcopy(model.a)),
        lambda: setattr(model.b.weight, "data", model.b.weight.data.clone()),
        model.eval,
        model.train,
    ):
        laplace.predict(x)
        change()
        before = copy.deepcopy((model.log, model.long, model.helper.seen, model.training))
        weights = list(model.parameters())
        assert_predicts(laplace, model, x, precision)
        assert (model.log, model.long, model.helper.seen, model.training) == before
        assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_used_posterior_watches_its_own_model(twin_of):
    p = dense()
    laplace = p.fit()
    wanted = laplace.predict(p.x).probs
    twin, model = twin_of((laplace, p.model))
    p.model[0].bias.data += 1
    oracle.assert_matches(twin.predict(p.x).probs, wanted)
    model[0].bias.data += 1
    with refused("0.bias", error=sl.StalePosteriorError):
        twin.predict(p.x)


@pytest.mark.parametrize("structure", ["full", "kron"])
@pytest.mark.parametrize("pools", [True, False])
def test_one_example_of_a_new_length_takes_one_pass(structure, pools):
    calls = []

    def run(self, x):
        calls.append(x.shape)
        h = self.a(x).tanh()
        return self.b(h.mean(1) if pools else h)

    model = net(run)
    laplace = fit_whole(model, [normal(3, 6, 4)], structure=structure)
    precision = laplace.precision()
    for length in 2, 5, 1, 2, 9, 7:
        x = normal(2, length, 4, seed=length)
        calls.clear()
        laplace.predict(x[:1])
        assert len(calls) == (3 if length == 9 else 1), "only a longer one is measured"
        assert_predicts(laplace, model, x[:1], precision)
    assert_predicts(laplace, model, x, precision)
