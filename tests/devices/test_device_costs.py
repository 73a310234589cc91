"""How often a device is launched and waited for, and how much of its memory is used."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.model.fingerprint import Fingerprint
from subnetlap.support import memory
from subnetlap.support.fast_hash import fast_hash
from tests.helpers.operations import recorded
from tests.helpers.problems.labelled import convolutional, dense, problem
from tests.helpers.second_device import FIRST, NO_FLOAT64, Meter, reporting_free
from tests.helpers.second_device.comparing import moved
from tests.helpers.zoo import seeded

on_devices = pytest.mark.second_device


def for_each_chunk(call, p):
    """The kernels and the waits that one more chunk adds, where each example is a chunk."""
    meters = []
    for examples in 2, 2, 3:  # the first fills the caches
        with Meter() as meter:
            call([(p.x[:examples], p.y[:examples])])
        meters.append(meter)
    _, few, more = meters
    return (more.kernels - few.kernels).total(), more.waits - few.waits


@on_devices
@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_kernels_and_waits_for_each_chunk(structure):
    p = moved(convolutional(examples=3, size=None if structure == "kron" else 30), FIRST)
    laplace = p.fit(structure=structure, memory_limit=1)
    # One wait checks the outputs or a root. Kronecker factors also look for ignored targets, and
    # "gram" for cancellation.
    for call, most_kernels, most_waits in [
        (laplace.update, 200, 1 + (structure == "kron")),
        (laplace.predict, 250, 1 + (structure == "gram")),
        (partial(laplace.predict, link="sampled", samples=4), 4 * 150, 0),  # one sample at a time
    ]:
        kernels, waits = for_each_chunk(call, p)
        assert 20 < kernels <= most_kernels, (call, kernels)
        assert waits.total() <= most_waits, (call, waits)


@on_devices
def test_a_chunks_kernels_do_not_grow_with_its_examples_or_directions():
    def kernels(examples, outputs):
        p = moved(dense(examples=examples, outputs=outputs, size=None), FIRST)
        laplace = p.fit(structure="diag")
        with Meter() as meter:
            laplace.update([(p.x, p.y)])
        return meter.kernels.total()

    assert kernels(12, 4) == kernels(48, 30)


@on_devices
def test_the_fingerprint_takes_a_few_kernels_for_each_tensor():
    with seeded(0):
        host = nn.Sequential(nn.Linear(2**11, 2**11 + 70), nn.Linear(256, 256).half())
        host.append(nn.BatchNorm1d(3).double()).register_buffer("flags", torch.rand(2**17) > 0.5)
    model, wanted = copy.deepcopy(host).to(FIRST), Fingerprint.of(host)
    Fingerprint.of(model)
    with Meter() as meter:
        found = Fingerprint.of(model)
    assert (found, found.tensors) == (wanted, wanted.tensors)
    assert meter.kernels.total() <= 3 * len(model.state_dict())  # the first alone has 67 blocks
    assert meter.waits.total() == 1


@on_devices
def test_the_staleness_check_of_a_large_bfloat16_tensor():
    weights = torch.ones(100 * 2**17, dtype=torch.bfloat16).to(FIRST)
    hashed, operations = recorded(fast_hash, [weights])
    assert len(operations.ran) < 20  # with views, which launch nothing
    assert 8 * sum(each.allocated for each in operations.named("mul")) == 2 * weights.nbytes
    weights[[1, 3]] *= -1
    assert fast_hash([weights]) != hashed


@on_devices
@pytest.mark.parametrize(("offset", "dtype"), [(0, torch.float32), (200, torch.float64)])
def test_kronecker_input_factors_have_the_same_precision_as_on_a_cpu(offset, dtype):
    host = convolutional(size=None, dtype=torch.float32)
    host.x += offset
    precisions = []
    for p in host, moved(host, FIRST, torch.float32):
        laplace, operations = recorded(p.fit, structure="kron")
        products = [each.inputs for each in operations.named("bmm")]
        of_patches = [a.dtype for a, b in products if a.shape[1] == b.shape[2] == 9 + 1]
        assert set(of_patches) == {dtype}
        precisions.append(laplace.precision().cpu())
    torch.testing.assert_close(*precisions, rtol=1e-4, atol=1e-4)


@on_devices
@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_load_waits_a_few_times_whatever_the_size(structure, tmp_path):
    def make():
        return nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 3))

    host, path = problem(make, (5,), "classification"), tmp_path / "posterior.safetensors"
    laplace, model = host.fit(structure=structure), moved(host, FIRST).model
    laplace.save(path)
    with Meter() as meter:
        loaded = sl.load(path, model)
    assert meter.waits.total() <= 10, meter.waits  # for 363 weights
    assert meter.kernels.total() <= 60, meter.kernels
    torch.testing.assert_close(loaded.precision().cpu(), laplace.precision())


def largest_chunk(device, **options):
    """Of 24 images at 224 × 224, through the first layer of a ResNet."""
    with seeded(0):
        stem = nn.Conv2d(3, 64, 7, stride=2, padding=3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = nn.Sequential(*stem, nn.Linear(64, 2)).to(device)
        x = torch.randn(24, 3, 224, 224)

    class Seen(BaseException):
        pass

    def stop_at_a_chunk(_, args):
        if len(args[0]) > 3:  # the trials take fewer
            raise Seen(len(args[0]))

    model.register_forward_pre_hook(stop_at_a_chunk)
    with pytest.raises(Seen) as seen:
        sl.fit(model, [(x, torch.arange(24) % 2)], "classification", range(9472, 9600), **options)
    return seen.value.args[0]


@on_devices
def test_chunks_fill_the_card_unless_a_limit_is_given():
    with reporting_free(80 * 10**9):
        assert largest_chunk(FIRST) == 24
        assert 8 <= largest_chunk(FIRST, memory_limit=2**30) < 24
        assert largest_chunk(NO_FLOAT64) < 24  # its sums are in the host's memory
    with reporting_free(2**30):
        assert largest_chunk(FIRST) < 8


@on_devices
def test_greedy_picks_the_same_on_any_card():
    """Here a limit of the small card's size would cut its subsample from 1,000 examples to 512."""
    host = problem(lambda: nn.Linear(1024, 1), (1024,), "regression", examples=1000)
    wanted, p = host.fit(subnet=8).subnet, moved(host, FIRST)
    assert host.fit(subnet=8, memory_limit=2**26).subnet != wanted
    for free in 2**27, 80 * 10**9:
        with reporting_free(free):
            assert p.fit(subnet=8).subnet == wanted


def write_cgroup(folder, version, limit, used, cache=0, shared=0):
    folder.mkdir(parents=True, exist_ok=True)
    if version == 2:
        files = {"memory.max": limit or "max", "memory.current": used}
        sizes = {"file": cache + shared, "active_file": cache // 2, "inactive_file": cache // 2}
    else:
        files = {"memory.limit_in_bytes": limit or 2**63 - 4096, "memory.usage_in_bytes": used}
        sizes = {"total_cache": cache + shared, "total_active_file": cache // 2}
        sizes["total_inactive_file"] = cache // 2
    files["memory.stat"] = "\n".join(f"{name} {size}" for name, size in sizes.items())
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("limited", ["slurm/job/step", "slurm/job", "."])
def test_the_room_under_nested_cgroups(version, limited, tmp_path, monkeypatch):
    """A container sees its own group as the root, though its path is still the host's."""
    root, memberships = tmp_path / ("memory" if version == 1 else ""), tmp_path / "cgroup"
    lines = "0::/slurm/job/step" if version == 2 else "5:cpu:/other\n4:memory:/slurm/job/step"
    memberships.write_text(lines + "\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", memberships)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    for folder in ["slurm/job/step", "slurm/job", "slurm"] if limited != "." else []:
        write_cgroup(root / folder, version, None, 10**6)
    write_cgroup(root / limited, version, 9000, 8000, cache=4000, shared=2000)
    assert memory.available_bytes(torch.device("cpu")) == 5000
