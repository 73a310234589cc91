"""Saving and loading, and each way in which a file can be wrong."""

import copy
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file
from torch import nn

import subnetlap as sl
from subnetlap.model.output_reader import OutputReader
from subnetlap.storage import checkpoint
from tests.data.make_v1 import OPTIONS, formula_problem
from tests.helpers import state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Poisson,
    Problem,
    every_structure,
    mlp,
    normal,
    seeded,
    shuffled,
)
from tests.helpers.saved_files import checksum, contents

pytestmark = pytest.mark.filterwarnings("ignore:.*at the edge")

LIKELIHOODS = {
    "classification": (sl.likelihoods.Categorical(weight=[1, 3], ignore_index=7), {"clip": 0.9}),
    "regression": ("regression", {"noise_std": [0.3, 0.6], "curvature": "ef"}),
    "bernoulli": (sl.likelihoods.Bernoulli(pos_weight=2), {"curvature": "mc", "seed": 5}),
    "heteroscedastic": ("heteroscedastic", {"temperature": 2.0, "prior_mean": normal(40)}),
    "custom": (Poisson(), {"prior_precision": normal(40).exp()}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.safetensors"


@pytest.fixture
def problem(device):
    return Problem.of(mlp(), "classification", (4,), range(20, 51), device)


def assert_same(actual, expected, x):
    assert repr(actual) == repr(expected)
    assert torch.equal(actual.subnet.indices, expected.subnet.indices)
    assert_matches(actual.precision(), expected.precision(), 1e-12)
    assert_matches(actual.log_evidence(), expected.log_evidence(), 1e-12)
    assert_matches(actual.sample(2, seed=0), expected.sample(2, seed=0))
    actual, expected = actual.predict(x), expected.predict(x)
    for name in "covariance", "probs", "total_variance":
        if hasattr(expected, name):
            assert_matches(getattr(actual, name), getattr(expected, name))


@pytest.mark.covering(2)
@every_structure
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_round_trip_then_tune_and_update(name, structure, path, device):
    # The first weight is whole and in order, so `gram` keeps factored rows beside dense ones.
    indices = torch.cat([torch.arange(24), 24 + shuffled(nn.Linear(19, 1), 16)])
    problem = Problem.of(mlp(2), "bernoulli" if name == "custom" else name, (4,), indices, device)
    problem.likelihood, options = LIKELIHOODS[name]
    laplace, more = problem.fit(structure, **options).tune(), [(problem.x / 2, problem.y)]
    laplace.save(path)
    model = copy.deepcopy(problem.model)
    with state.unchanged(model):
        loaded = sl.load(str(path), model, likelihood=Poisson() if name == "custom" else None)
    path.write_bytes(b"")  # what is loaded needs the file no more
    for step in lambda p: p, lambda p: p.update(more).tune(), lambda p: p.tune(more):
        assert_same(step(loaded), step(laplace), problem.x_new)


@pytest.mark.parametrize("structure, later", [("auto", "full"), ("gram", "gram")])
def test_a_loaded_posterior_remembers_whether_it_may_change_structure(
    structure, later, problem, path
):
    problem.fit(structure).save(path)
    loaded = sl.load(path, problem.model)
    assert loaded.structure == "gram"
    assert loaded.update([(problem.x, problem.y)]).structure == later


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_of_a_low_precision_model(dtype, problem, path):
    problem.model.to(dtype)
    problem.x, problem.indices = problem.x.to(dtype), range(51)
    laplace = problem.fit("gram")
    laplace.save(path)
    assert_same(sl.load(path, problem.model), laplace, problem.x_new.to(dtype))


def test_the_class_axis_and_rows_of_several_shapes_are_kept(path, device):
    model = seeded(nn.Conv1d(2, 3, 1)).to(device)
    data = [(normal(2, 2, length), torch.zeros(2, length).long()) for length in (3, 4)]
    laplace = sl.fit(model, data, "classification", range(9), structure="gram", class_dim=-2)
    laplace.save(path)
    assert_same(sl.load(path, model), laplace, normal(2, 2, 3, seed=1))


def test_the_likelihood_must_be_the_same(problem, path):
    class Other(Poisson):
        pass

    problem.fit().save(path)
    for likelihood in "regression", sl.likelihoods.Categorical(weight=[1, 2, 3]):
        with pytest.raises(sl.CheckpointError, match="classification"):
            sl.load(path, problem.model, likelihood=likelihood)
    assert sl.load(path, problem.model, likelihood="classification").examples == 11
    problem.likelihood, problem.y = Poisson(), torch.ones(11, 3)
    problem.fit().save(path)
    for likelihood in None, "regression", Other():
        with pytest.raises(sl.CheckpointError, match="Poisson"):
            sl.load(path, problem.model, likelihood=likelihood)


@every_structure
def test_version_1_files_still_open(structure, device):
    problem = formula_problem(device)
    path = Path(__file__).parents[1] / "data" / f"posterior-v1-{structure}.safetensors"
    laplace = sl.load(path, problem.model)
    settings = structure, OPTIONS["prior_precision"], OPTIONS["noise_std"], OPTIONS["temperature"]
    prediction = laplace.predict(problem.x_new)
    assert laplace.structure == structure
    assert_matches(prediction.covariance, problem.covariance(*settings))
    assert_matches(prediction.total_variance, prediction.variance + OPTIONS["noise_std"] ** 2)
    assert_matches(laplace.log_evidence(), problem.log_evidence(*settings, OPTIONS["prior_mean"]))


def test_another_model(problem, path):
    problem.fit().save(path)
    with pytest.raises(sl.CheckpointError, match="another model"):
        sl.load(path, mlp(hidden=7))


@pytest.mark.parametrize("change", ["selected", "unselected", "buffer", "dtype"])
def test_other_weights(change, problem, path):
    problem.model.register_buffer("statistic", torch.ones(2))
    problem.model.register_forward_hook(lambda model, _, outputs: outputs * model.statistic[0])
    problem.fit().save(path)
    model = copy.deepcopy(problem.model)
    changed = {"selected": model[2].bias, "unselected": model[0].weight, "buffer": model.statistic}
    if change == "dtype":
        model.float()
    else:
        changed[change].data.view(-1)[0] += 1e-6
    with pytest.raises(sl.CheckpointError, match="other weights"):
        sl.load(path, model)


def test_a_missing_or_foreign_file(problem, path):
    with pytest.raises(FileNotFoundError):
        sl.load(path, problem.model)
    with pytest.raises(FileNotFoundError, match="folder"):
        problem.fit().save(path / "below")
    save_file(problem.model.state_dict(), path)
    with pytest.raises(sl.CheckpointError, match="not a saved posterior"):
        sl.load(path, problem.model)


def test_a_truncated_file(problem, path):
    problem.fit().save(path)
    whole = path.read_bytes()
    for length in 0, 5, 100, len(whole) // 2, len(whole) - 1:
        path.write_bytes(whole[:length])
        with pytest.raises(sl.CheckpointError, match="truncated"):
            sl.load(path, problem.model)


def test_any_flipped_byte(problem, path):
    problem.fit("diag").save(path)
    whole = path.read_bytes()
    # Every third byte, and two changes that leave a valid safetensors file of no newer version.
    flips = [(place, 1) for place in range(0, len(whole), 3)]
    flips += [(whole.index(b'"F64"') + 1, ord("F") ^ ord("I"))]
    flips += [(whole.index(b'"version":"1"') + 11, ord("1") ^ ord("0"))]
    for place, bits in flips:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ bits]) + whole[place + 1 :])
        with pytest.raises(sl.CheckpointError, match="damaged|not a saved posterior"):
            sl.load(path, problem.model)


@pytest.mark.parametrize("resigned", [False, True])
@pytest.mark.parametrize(
    "structure, header, shortened",
    [
        ("full", {"structure": "diag"}, None),
        ("full", {"structure": "gram"}, None),
        ("gram", {"structure": "kron"}, None),
        ("gram", {"segments": [[10, 2]]}, None),
        ("diag", {"subnet": {"0.weight": 31}}, None),
        ("full", {}, "curvature"),
        ("diag", {}, "indices"),
        ("diag", {}, "prior_precision"),
    ],
)
def test_a_header_that_disagrees_with_the_tensors(
    structure, header, shortened, resigned, problem, path
):
    problem.fit(structure, prior_precision=torch.ones(31)).save(path)
    tensors, metadata = contents(path)
    assert metadata["sha256"] == checksum(metadata["header"], tensors)
    metadata["header"] = json.dumps(json.loads(metadata["header"]) | header)
    if shortened:
        tensors[shortened] = tensors[shortened][:-1]
    if resigned:
        metadata["sha256"] = checksum(metadata["header"], tensors)
    save_file(tensors, path, metadata)
    with pytest.raises(sl.CheckpointError, match="header disagrees with its tensors"):
        sl.load(path, problem.model)


def test_a_newer_version(problem, path):
    save_file({"unknown": torch.ones(1)}, path, {"format": "subnetlap", "version": "4"})
    with pytest.raises(sl.CheckpointError, match=f"version 4.*{sl.__version__}.*upgrade"):
        sl.load(path, problem.model)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(step, problem, path, monkeypatch):
    problem.fit("diag").save(path)
    old, laplace = path.read_bytes(), problem.fit("full")

    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, step, fail)
        laplace.save(path)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def save_until_killed(path):
    import resource

    old_file = Path(__file__).parents[1] / "data" / "posterior-v1-full.safetensors"
    laplace = sl.load(old_file, formula_problem().model)
    # The kernel now ends this process in the middle of any write that passes 1,000 bytes.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    laplace.save(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")
def test_a_killed_save_leaves_the_old_file(problem, path):
    problem.fit("diag").save(path)
    old = path.read_bytes()
    child = multiprocessing.get_context("forkserver").Process(target=save_until_killed, args=[path])
    child.start()
    child.join(120)
    assert child.exitcode == -signal.SIGXFSZ
    assert len(list(path.parent.iterdir())) > 1  # so it had begun to write
    assert path.read_bytes() == old
    problem.fit("full").save(path)
    assert sl.load(path, problem.model).structure == "full"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")
def test_saving_again_keeps_permissions_and_links(problem, path):
    problem.fit("diag").save(path)
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    problem.fit("full").save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert sl.load(path, problem.model).structure == "full"


@every_structure
@pytest.mark.parametrize("size", [20, 200])
def test_the_size_follows_the_subnet_and_not_the_model(structure, size, path, device):
    model = mlp(outputs=1, inputs=300, hidden=300)
    Problem.of(model, "regression", (300,), shuffled(model, size), device).fit(structure).save(path)
    numbers = size + {"full": size * (size + 1) // 2, "diag": size, "gram": 11 * size}[structure]
    activations = 8 * 2 * 129**2 + 11 * (4 * 256 + 8)  # two layers' moments, and 11 embeddings
    assert 0 < path.stat().st_size - 8 * numbers - activations < 3000


@every_structure
def test_bytes_are_a_files_contents_and_need_no_disk(structure, problem, path, monkeypatch):
    problem.fit(structure).save(path)
    reading = problem.model, None, OutputReader()
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(path.parent / "absent"))
        data = checkpoint.to_bytes(*checkpoint.from_bytes(path.read_bytes(), *reading))
    assert list(path.parent.iterdir()) == [path]
    again = path.with_name("again")
    again.write_bytes(data)
    assert contents(again)[1] == contents(path)[1]  # the header, and the checksum of the tensors
    assert_same(sl.load(again, problem.model), sl.load(path, problem.model), problem.x_new)


def test_bytes_are_checked_as_a_file_is(problem, path):
    problem.fit().save(path)
    whole = path.read_bytes()
    for data, model, message in [
        (b"", problem.model, "truncated"),
        (whole[:-1], problem.model, "truncated"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), problem.model, "checksum"),
        (whole.replace(b'"version":"1"', b'"version":"9"'), problem.model, "version 9"),
        (save({"weight": torch.ones(1)}), problem.model, "not a saved posterior"),
        (whole, mlp(hidden=7), "another model"),
    ]:
        with pytest.raises(sl.CheckpointError, match=message):
            checkpoint.from_bytes(data, model, None, OutputReader())
