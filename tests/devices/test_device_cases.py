"""What goes wrong on real accelerators, staged on the second device."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import subnetlap as sl
from subnetlap.structures import factorise
from tests.helpers.operations import unwatched
from tests.helpers.problems.labelled import convolutional, dense, normal, problem
from tests.helpers.problems.serving import exact_route
from tests.helpers.second_device import FIRST, NO_FLOAT64, OTHER, Meter, capacity, unordered_sums
from tests.helpers.second_device.comparing import assert_close, assert_same_on_devices, moved
from tests.helpers.zoo import ENGINES, seeded
from tests.helpers.zoo.case import Net

on_devices = pytest.mark.second_device


@on_devices
def test_the_devices_refuse_and_count_what_real_ones_do():
    x = torch.arange(3.0).to(FIRST)
    assert (x * torch.tensor(2.0)).tolist() == [0, 2, 4]
    for other in "cpu", OTHER:
        with pytest.raises(RuntimeError, match="same device"):
            x + x.to(other)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[x.long()]
    with pytest.raises(TypeError, match="float64"):
        x.to(NO_FLOAT64).double()
    with pytest.raises(TypeError, match="moves and casts"):
        x.to(NO_FLOAT64).to("cpu", torch.float64)
    with Meter() as meter:
        float(x.view(1, 3).sin().sum())
    assert (meter.kernels, meter.waits.total()) == ({"sin": 1, "sum": 1}, 1)


@on_devices
def test_the_closed_form_of_a_last_layer():
    def compute(p):
        laplace = p.fit(structure="full", subnet=sl.select.LastLayer())
        with exact_route():
            variance = laplace.predict(p.x).variance
        assert "_whitener" in vars(laplace._state.covariance)
        return [variance, laplace.predict(p.x).variance]

    def make():
        return nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 12))

    assert_same_on_devices(compute, problem(make, (5,), "classification", examples=4))


@on_devices
@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, RuntimeError])
def test_a_chunk_that_runs_out_of_memory_is_tried_at_half_the_size(kind):
    def make():
        return nn.Sequential(nn.Conv1d(1, 64, 1), nn.Tanh(), nn.Flatten(), nn.Linear(4096, 3))

    host = problem(make, (1, 64), "classification", examples=64, size=8)
    p, error = moved(host, FIRST), partial(kind, "MPS backend out of memory")
    with unwatched(), capacity(3 * 2**20, error), Meter() as meter:
        laplace = p.fit(structure="full")
        variance = laplace.predict(p.x).variance
        draws = laplace.sample_outputs(p.x, 2, linearised=False, seed=0)
    assert meter.refused_allocations >= 3
    wanted = host.fit(structure="full")
    assert laplace.plan.engines == wanted.plan.engines
    draws_wanted = wanted.sample_outputs(host.x, 2, linearised=False, seed=0)
    assert_close([variance, draws], [wanted.predict(host.x).variance, draws_wanted], 1e-9)


def spread(model):
    """With hooks that move each layer's input, as `device_map="auto"` adds."""
    model = copy.deepcopy(model)
    for index, layer in enumerate(model):
        device = FIRST if index < 2 else OTHER
        layer.to(device).register_forward_pre_hook(lambda _, args, to=device: args[0].to(to))
    assert {str(weight.device) for weight in model.parameters()} == {FIRST, OTHER}
    return model


@on_devices
@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_a_model_spread_over_two_devices(structure, tmp_path):
    def compute(model):
        subnet = p.indices if structure != "full" else sl.select.Greedy(20)
        sl.fit(model, p.batches(), p.likelihood, subnet, structure=structure).save(tmp_path / "f")
        laplace = sl.load(tmp_path / "f", model).tune(p.batches())
        return (
            laplace.precision(),
            laplace.predict(p.x).covariance,
            laplace.sample(2, seed=0),
            laplace.sample_outputs(p.x, 2, seed=0),
            laplace.sample_outputs(p.x, 2, linearised=False, seed=0),
        )

    p = convolutional(examples=4, size=30 if structure == "diag" else None)
    assert_close(compute(spread(p.model)), compute(p.model), 1e-7)


@on_devices
@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_on_a_spread_model(engine):
    p = convolutional(examples=3)
    assert_close(sl.jacobian(spread(p.model), p.indices, p.x, engine), p.jacobian, 1e-9)


def test_offloaded_weights_are_refused_by_name(tmp_path):
    p, path = dense(), tmp_path / "posterior.safetensors"
    laplace = p.fit()
    laplace.save(path)
    p.model[2].to("meta")
    for call in (
        p.fit,
        partial(p.fit, subnet=None),
        partial(laplace.predict, p.x),
        partial(sl.load, path, p.model),
        partial(sl.jacobian, p.model, p.indices, p.x),
        partial(sl.select.LargestMagnitude(3), p.model),
        partial(sl.select.Greedy(3), p.model, p.batches(), p.likelihood),
    ):
        with pytest.raises(sl.UnsupportedModelError, match='2.weight is on the "meta".*offloaded'):
            call()


def pooled(dropout):
    """Sums 24 messages into 3 nodes, as a graph network does."""

    def run(self, x):
        messages = nn.functional.dropout(self.first(x), dropout).unflatten(1, (24, 4))
        total, nodes = messages.new_zeros(len(x), 3, 4), torch.arange(24, device=x.device) % 3
        return self.head(total.index_add(1, nodes, messages).flatten(1))

    return Net(run, first=nn.Linear(5, 96), head=nn.Linear(12, 3))


@on_devices
def test_sums_in_no_fixed_order_are_taken_for_rounding():
    host = problem(partial(pooled, 0.0), (5,), "classification", size=40)
    p = moved(host, FIRST, torch.bfloat16)
    with unordered_sums():
        first, second = (p.model(p.x.to(FIRST)).detach().float() for _ in range(2))
        assert (first - second).abs().max() > 2e-3 * first.abs().max()
        precision = p.fit().precision()
    assert_close([precision], [host.precision()], 0.05)


@on_devices
def test_faint_noise_is_not_taken_for_rounding():
    p = moved(dense(), FIRST, torch.bfloat16)
    p.model.register_forward_hook(lambda _, __, f: f * (1 + 0.01 * torch.randn_like(f)))
    with unordered_sums(), pytest.raises(sl.UnsupportedModelError, match="random noise"):
        p.fit()


class Reader(nn.Module):
    def __init__(self, kind, wrap):
        super().__init__()
        self.conv, self.head = nn.Conv1d(3, 3, 1), nn.Linear(4, 3)
        self.recurrent, self.wrap = kind(2, 4, batch_first=True), wrap

    def forward(self, x, lengths):
        x = self.conv(x)
        if self.wrap == "packed":
            self.recurrent.flatten_parameters()
            x = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return self.head(self.recurrent(x)[1][0])
        if self.wrap == "checkpoint":
            x = checkpoint(self.recurrent, x, use_reentrant=False, early_stop=False)[0]
            return self.head(x[:, -1])
        return self.head(self.recurrent(x)[0][:, -1])


@on_devices
@pytest.mark.parametrize(
    ("kind", "wrap"), [(nn.GRU, "packed"), (nn.LSTM, "scripted"), (nn.LSTM, "checkpoint")]
)
def test_cudnn_is_off_around_a_recurrence_alone(kind, wrap):
    with seeded(0):
        host = Reader(kind, wrap).double()
    model, inputs = copy.deepcopy(host).to(FIRST), (normal(3, 3, 2), torch.tensor([2, 3, 1]))
    if wrap == "scripted":
        model.recurrent = torch.jit.script(nn.Sequential(model.recurrent))
    # The convolution and the head have 27 weights. A script's recurrent ones cannot be selected.
    size = 27 if wrap == "scripted" else sum(weight.numel() for weight in host.parameters())
    indices = range(0, size, 7)
    with Meter() as meter:
        found = sl.jacobian(model, indices, inputs, "loop" if wrap == "checkpoint" else "auto")
    assert_close(found, sl.jacobian(host, indices, inputs, "loop"), 1e-9)
    cell = f"_thnn_fused_{kind.__name__.lower()}_cell"
    assert meter.kernels[cell] == meter.without_cudnn[cell] > 0
    assert meter.kernels["convolution"] > 0 == meter.without_cudnn["convolution"]
    assert torch.backends.cudnn.enabled
    assert "flatten_parameters" not in vars(model.recurrent)


@on_devices
@pytest.mark.parametrize("structure", ["full", "gram"])
def test_too_large_an_eigendecomposition_is_refused_before_the_work(structure):
    for device, order in (FIRST, 25_001), ("cpu", 32_767):
        with pytest.raises(sl.TooLargeError, match=f"order {order:,}.*whatever the memory"):
            factorise.eigen(torch.zeros((), device=device).expand(order, order))
    laplace = moved(dense(), FIRST).fit(structure=structure)
    with (
        mock.patch.object(factorise, "_LARGEST_ORDER_ON_GPU", 10),
        Meter() as meter,
        pytest.raises(sl.TooLargeError, match="Laplace.replace"),
    ):
        laplace.tune()
    assert not meter.kernels.keys() & {"_linalg_eigh", "mm", "addmm_", "tril"}


@pytest.mark.parametrize(
    "wording",
    [
        "[enforce fail at alloc_cpu.cpp:121] data. DefaultCPUAllocator: not enough memory: you "
        "tried to allocate 9663676416 bytes.",
        "Invalid buffer size: 18.00 GiB",
        "std::bad_alloc",
    ],
)
def test_running_out_of_memory_in_other_words(wording):
    p, refused = dense(examples=16), []

    def refuse_large_chunks(_, args):
        if len(args[0]) > 4:
            refused.append(len(args[0]))
            raise RuntimeError(wording)

    p.model.register_forward_pre_hook(refuse_large_chunks)
    laplace = p.fit()
    assert refused
    torch.testing.assert_close(laplace.precision(), dense(examples=16).precision())
