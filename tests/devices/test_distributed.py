"""Three gloo ranks on loopback. One launch runs every scenario, and the tests read the results."""

import hashlib
import multiprocessing
import os
import pickle
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import subnetlap as sl
from subnetlap.laplace import fitted_of
from subnetlap.support import ranks
from tests.helpers import state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import Problem, batches, mlp, normal, shuffled

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not dist.is_available(), reason="needs torch.distributed and fork"
)

RANKS = 3
TIMEOUT_SECONDS = 180
UNEVEN = (0, 1, 8, 11)  # where the ranks' shards of the 11 examples begin and end


class Process:
    """One rank of a group, or with no rank, the one process that has all the data."""

    def __init__(self, rank=None):
        self.rank, self.group = rank, None if rank is None else dist.group.WORLD

    def problem(self, likelihood="classification"):
        indices = torch.cat([shuffled(nn.Linear(4, 6), 12), torch.arange(30, 51)])
        return Problem.of(mlp(), likelihood, (4,), indices)

    def shard(self, problem, cuts=UNEVEN):
        low, high = (cuts[0], cuts[-1]) if self.rank is None else cuts[self.rank : self.rank + 2]
        return batches(problem.x[low:high], problem.y[low:high], 3) if low < high else []

    def fit(self, problem=None, data=None, subnet=None, cuts=UNEVEN, **options):
        problem = problem or self.problem()
        data = self.shard(problem, cuts) if data is None else data
        subnet = problem.indices if subnet is None else subnet
        options = {"prior_precision": 0.5, "group": self.group, "progress": False} | options
        with state.unchanged(problem.model):
            return sl.fit(problem.model, data, problem.likelihood, subnet, **options)


def sampled(process, examples=11, batch_sampler=False):
    problem = process.problem("regression")
    dataset = TensorDataset(problem.x[:examples], problem.y[:examples])
    sampler = range(examples) if process.rank is None else DistributedSampler(dataset, seed=3)
    if batch_sampler:
        return process.fit(
            problem, DataLoader(dataset, batch_sampler=BatchSampler(sampler, 2, False))
        )
    return process.fit(problem, DataLoader(dataset, 2, sampler=sampler), sl.select.Greedy(9))


def with_heads(process):
    """One rank has no data, and must still learn the class axis of the first head."""
    problem = process.problem()
    data = [
        (x, (torch.stack([y, y], dim=1), x[:, 0])) for x, y in process.shard(problem, (0, 0, 4, 11))
    ]
    problem.likelihood = "classification", "regression"
    heads = process.fit(problem, data, output=lambda f: (torch.stack([f, -f], dim=2), f[:, 0]))
    return heads.replace(noise_std=0.5)


def updated(process, structure):
    problem = process.problem()
    problem.indices = problem.indices[:18]  # "auto" begins as gram, and ends as full
    first = process.fit(problem, cuts=(0, 2, 2, 4), structure=structure)
    before = first.precision()
    second = first.update(process.shard(problem, (4, 4, 9, 11)), group=process.group)
    assert torch.equal(first.precision(), before)
    return second


def moved(process):
    """The evidence is taken at the moved mean. One rank has no new data."""
    problem = process.problem("regression")
    first = process.fit(problem, cuts=(0, 2, 2, 4), prior_precision=20.0, prior_mean=problem.theta)
    return first.update(process.shard(problem, (4, 4, 9, 11)), move_mean=True, group=process.group)


def by_output(process, structure):
    """Each output's share of the curvature, through ranks with no data, then given other noises."""
    problem = process.problem("regression")
    problem.indices = problem.indices[12:]  # "auto" begins as gram, and ends as full
    first = process.fit(problem, cuts=(0, 0, 3, 4), structure=structure)
    second = first.update(process.shard(problem, (4, 9, 9, 11)), group=process.group)
    return sl.Laplace(second._fitted.with_state(second._state.with_more_noise(normal(3).exp())))


def wrapped(process):
    problem = process.problem()
    if process.rank is not None:
        problem.model = nn.parallel.DistributedDataParallel(problem.model)
    return process.fit(problem, subnet=sl.select.Greedy(10))


def pixels(process):
    """A rank with no data cannot read the class axis from its labels."""
    problem = process.problem()
    problem.model.append(nn.Unflatten(1, (3, 1))).append(nn.Upsample(4))
    problem.y = problem.y[:, None].repeat(1, 4)
    return process.fit(problem, cuts=(0, 0, 5, 11))


def mc_of_one_output(process):
    """With one output the signs square to one, so the ranks' different draws do not matter."""
    return process.fit(Problem.of(mlp(outputs=1), "bernoulli", (4,), range(37)), curvature="mc")


def slow_selector(process):
    """It goes on only once the others have been answered three times, so none waits for long."""
    answers = threading.Semaphore(0)

    def gather(*args, **kwargs):
        all_gather_object(*args, **kwargs)
        answers.release()

    def select(*_):
        while answers.acquire(blocking=False):
            pass
        assert process.group is None or all(answers.acquire(timeout=60) for _ in range(3))
        return range(12)

    all_gather_object = dist.all_gather_object
    with (
        patch.object(dist, "all_gather_object", gather),
        patch.object(ranks, "_REPORT_SECONDS", 0.01),
    ):
        return process.fit(subnet=select)


def fit_with(**options):
    return lambda process: process.fit(**options)


LIKE_ONE_PROCESS = {
    "heads": with_heads,
    **{
        f"{structure}, {name}": fit_with(structure=structure, cuts=cuts)
        for structure in ("full", "diag", "gram", "kron", "auto")
        for name, cuts in [("uneven", UNEVEN), ("two empty", (0, 0, 11, 11))]
    },
    "auto, too many rows only together": fit_with(subnet=range(30, 48)),
    "auto, too many rows on one rank": fit_with(subnet=range(30, 40)),
    "regression": lambda process: process.fit(process.problem("regression"), noise_std=0.3).tune(),
    "no subnet, and no data on the first rank": lambda process: sl.fit(
        mlp(hidden=400),
        process.shard(process.problem(), (0, 0, 5, 11)),
        "classification",
        group=process.group,
    ),
    "kron, updated": lambda process: process.fit(cuts=(0, 2, 2, 4), structure="kron").update(
        process.shard(process.problem(), (4, 4, 9, 11)), group=process.group
    ),
    **{f"{s}, by output": partial(by_output, structure=s) for s in ("auto", "gram", "kron")},
    "ef with clipping": fit_with(curvature="ef", clip=0.5),
    "mc of one output": mc_of_one_output,
    "greedy": fit_with(subnet=12),
    "greedy, leader empty": fit_with(subnet=sl.select.Greedy(12), cuts=(0, 0, 4, 11)),
    "last layer, leader empty": fit_with(subnet=sl.select.LastLayer(), cuts=(0, 0, 4, 11)),
    "a slow selector": slow_selector,
    "random": lambda p: p.fit(subnet=sl.select.Random(12, seed=p.rank or 0)),
    "padded sampler": sampled,
    "padded batch sampler": partial(sampled, examples=10, batch_sampler=True),
    "a rank with only padding": partial(sampled, examples=2, batch_sampler=True),
    "moved mean": moved,
    **{f"update {s}": partial(updated, structure=s) for s in ("full", "diag", "gram", "auto")},
    "DistributedDataParallel": wrapped,
    "class axis": pixels,
}


def other_weights(process):
    problem = process.problem()
    problem.model[0].bias.data[0] += 1e-9 * (process.rank == 2)
    return process.fit(problem)


def nan_input(process, **options):
    problem = process.problem()
    problem.x[5] = torch.nan
    return process.fit(problem, **options)


def broken_loader(process):
    def data():
        yield from process.shard(process.problem())
        if process.rank == 2:
            raise OSError("the disk is gone")

    return process.fit(data=data())


def stale_update(process):
    problem = process.problem()
    laplace = process.fit(problem)
    problem.model[0].bias.data += process.rank == 1
    return laplace.update(process.shard(problem), group=process.group)


def other_update(process):
    problem = process.problem("regression")
    laplace = process.fit(problem).replace(noise_std=1 + process.rank)
    return laplace.update(process.shard(problem), group=process.group)


FAILING = {
    "other weights": (other_weights, "Ranks 0 and 2 have different weights"),
    "other subnets": (lambda p: p.fit(subnet=range(5 + p.rank)), "different subnets"),
    "other priors": (lambda p: p.fit(prior_precision=1 + p.rank), "different subnets or priors"),
    "other structures": (lambda p: p.fit(structure="diag" if p.rank else "full"), "arguments"),
    "a bad argument": (lambda p: p.fit(prior_precision=1 - (p.rank == 1)), "prior_precision"),
    "NaN": (nan_input, "NaN"),
    "NaN while selecting": (partial(nan_input, subnet=5), "NaN"),
    "a broken loader": (broken_loader, "the disk is gone"),
    "a broken selector": (fit_with(subnet=lambda *_: 1 / 0), "division by zero"),
    "a selection that cannot be sent": (fit_with(subnet=lambda *_: (i for i in [1])), "generator"),
    "no data anywhere": (fit_with(data=[]), "empty"),
    "a stale update": (stale_update, "stale"),
    "an update of other posteriors": (other_update, "different posteriors"),
}


def mc_of_one_example(process):
    """Every rank holds the same example, so shared signs would give a curvature of rank one."""
    problem = Problem.of(mlp(outputs=20), "classification", (4,), range(150, 170))
    return process.fit(problem, [(problem.x[:1], problem.y[:1])], curvature="mc")


SCENARIOS = {
    **{name: scenario for name, (scenario, _) in FAILING.items()},  # the group must outlive these
    **LIKE_ONE_PROCESS,
    "mc": fit_with(curvature="mc", mc_samples=500, structure="full"),
    "mc of one example": mc_of_one_example,
}


def summary(laplace):
    prediction = laplace.predict(normal(3, 4, seed=2))
    prediction = prediction[0] if isinstance(prediction, tuple) else prediction
    return {
        "facts": (laplace.structure, laplace.examples, laplace.subnet.indices.tolist()),
        "seen": {name: t.tolist() for name, t in fitted_of(laplace).state.seen.saved().items()},
        "precision": laplace.precision(),
        "evidence": laplace.log_evidence(),
        "mean": prediction.mean,
        "covariance": prediction.covariance,
    }


def result_path(folder, name, rank):
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()}-{rank}"


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60)
    )
    for name, scenario in SCENARIOS.items():
        try:
            result = summary(scenario(Process(rank)))
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        result_path(folder, name, rank).write_bytes(pickle.dumps(result))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A function from a scenario's name to each rank's summary, or the message of its error."""
    folder, context = tmp_path_factory.mktemp("ranks"), multiprocessing.get_context("forkserver")
    workers = [context.Process(target=run_rank, args=(rank, folder)) for rank in range(RANKS)]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            if worker.is_alive():
                worker.kill()

    def read(name):
        paths = [result_path(folder, name, rank) for rank in range(RANKS)]
        return [pickle.loads(p.read_bytes()) if p.exists() else "It hung or died." for p in paths]

    return read


def assert_same(actual, expected):
    assert isinstance(actual, dict), actual
    assert actual["facts"] == expected["facts"]
    assert actual["seen"] == expected["seen"]
    for name in "precision", "evidence", "covariance":
        assert_matches(actual[name], expected[name])


@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_every_rank_gets_the_one_process_posterior(name, results):
    expected = summary(LIKE_ONE_PROCESS[name](Process()))
    for result in results(name):
        assert_same(result, expected)


@pytest.mark.parametrize("name", FAILING)
def test_an_error_anywhere_is_an_error_everywhere(name, results):
    for result in results(name):
        assert isinstance(result, str) and FAILING[name][1] in result, result


def test_ranks_share_one_monte_carlo_estimate_of_the_ggn(results):
    first, *others = results("mc")
    for other in others:
        assert_same(other, first)
    assert_matches(first["precision"], Process().problem().precision(prior=0.5), 0.03)


def test_ranks_draw_their_own_signs(results):
    curvature = results("mc of one example")[0]["precision"] - 0.5 * torch.eye(20)
    assert torch.linalg.matrix_rank(curvature, atol=1e-9) == RANKS


def test_a_bad_group():
    with pytest.raises(sl.SubnetlapError, match="process group"):
        Process().fit(group="world")
