"""Influence under Kronecker factors for all layers, beside kronfluence where that is installed.

Both libraries take one backward pass for each example's curvature, along its own gradient.
"""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import subnetlap as sl
from experiments.benchmark import ours
from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.report import OURS, Report
from experiments.benchmark.workloads import Loaded, Network, Workload

if TYPE_CHECKING:
    from kronfluence import Analyzer

PEER = "kronfluence"
# Its default, and the cheaper one that is the same matrix as ours.
STRATEGIES = "ekfac", "kfac"
DAMPING = 1e-3
CHECKED = 16
FIT = "fit"
PAIRWISE = "pairwise"
ON_ITSELF = "on itself"

Runs = dict[str, Callable[[], Any]]  # by task


@dataclass(frozen=True)
class Case:
    """One row. On a CPU, the peer was no quicker with batches that were larger or smaller."""

    title: str
    workload: Workload
    examples: int
    queries: int
    peer_batch: int  # for the factors, and pairwise
    peer_gradients: int  # where it writes out each example's gradient


CASES = {
    "influence-mlp": Case(
        "MLP 784-512-512-10 (670k weights), influence on 64 queries and on itself",
        Workload(Network.MLP),
        examples=512,
        queries=64,
        peer_batch=512,
        peer_gradients=8,
    ),
    "influence-lenet": Case(
        "LeNet-5 (62k weights), influence on 128 queries and on itself",
        Workload(Network.LENET),
        examples=2048,
        queries=128,
        peer_batch=128,
        peer_gradients=64,
    ),
}


def row(case: Case, options: Options) -> Report:
    """Time the fit and both kinds of score, and check that like factors give like scores."""
    report = Report(case.title)
    if options.quick:
        case = replace(case, examples=CHECKED, queries=2)
    our_results = options.run(_ours, case)
    for task, result in our_results.items():
        report.add(task, OURS, result)
    if options.ours_only:
        return report
    if find_spec(PEER) is None:
        report.title += f" (without {PEER}, which is not installed)"
        return report
    for strategy in STRATEGIES:
        results = options.run(_peer, case, strategy)
        for task, result in results.items():
            report.add_rival(task, f"{PEER}, {strategy}", result, our_results[task])
        for task in PAIRWISE, ON_ITSELF:
            theirs, own = (each[FIT].ms + each[task].ms for each in (results, our_results))
            report.figures[f"fit and {task}, speed-up over {strategy}"] = theirs / own
            if strategy == "kfac":
                scores = (each[task].values["scores"] for each in (our_results, results))
                report.check_same(task, *scores)
    return report


def _ours(case: Case, options: Options) -> dict[str, Measurement]:
    """The fit includes the guards and, as the peer's does, the factors' eigenvectors."""
    loaded = case.workload.load(case.examples, options)
    meter = Meter(options)

    def fit(examples: int) -> sl.Laplace:
        # The peer damps each layer's mean curvature, and we the sum.
        counts = _counts(loaded, examples)
        prior = {f"{name}.*": DAMPING * count for name, count in counts.items()}
        settings = {"structure": "kron", "curvature": "ef", "prior_precision": prior}
        laplace = ours.posterior(loaded, examples, **settings)
        laplace.log_evidence()
        return laplace

    few = loaded.batches(CHECKED, CHECKED)
    laplace = fit(CHECKED)
    checked = {PAIRWISE: laplace.influence(few, few), ON_ITSELF: laplace.influence(few)}
    laplace = fit(case.examples)
    data = loaded.batches(ours.BATCH)
    runs = {
        FIT: partial(fit, case.examples),
        PAIRWISE: partial(laplace.influence, data, loaded.batches(ours.BATCH, case.queries)),
        ON_ITSELF: partial(laplace.influence, data),
    }
    return _measured(meter, runs, dict.fromkeys(runs, ours.BATCH), checked, case)


def _peer(case: Case, strategy: str, options: Options) -> dict[str, Measurement]:
    from kronfluence import FactorArguments, ScoreArguments

    loaded = case.workload.load(case.examples, options)
    counts = _counts(loaded, CHECKED)
    meter = Meter(options)
    factors = FactorArguments(strategy=strategy, use_empirical_fisher=True)
    batches = {FIT: case.peer_batch, PAIRWISE: case.peer_batch, ON_ITSELF: case.peer_gradients}

    def runs_on(examples: int, queries: int, by_layer: bool) -> Runs:
        data = TensorDataset(loaded.x[:examples], loaded.y[:examples])
        asked = TensorDataset(loaded.x[:queries], loaded.y[:queries])
        scoring = ScoreArguments(damping_factor=DAMPING, compute_per_module_scores=by_layer)
        of_factors = {"factor_args": factors, "overwrite_output_dir": True}
        of_scores = {"score_args": scoring, "overwrite_output_dir": True}

        def fit() -> None:
            analyzer.fit_covariance_matrices(FIT, data, case.peer_batch, **of_factors)
            analyzer.perform_eigendecomposition(FIT, **of_factors)
            analyzer.fit_lambda_matrices(FIT, data, case.peer_gradients, **of_factors)

        def pairwise() -> dict[str, Tensor]:
            sizes = queries, batches[PAIRWISE]
            analyzer.compute_pairwise_scores("pairs", FIT, asked, data, *sizes, **of_scores)
            return analyzer.load_pairwise_scores("pairs")

        def on_itself() -> dict[str, Tensor]:
            analyzer.compute_self_scores("self", FIT, data, batches[ON_ITSELF], **of_scores)
            return analyzer.load_self_scores("self")

        return {FIT: fit, PAIRWISE: pairwise, ON_ITSELF: on_itself}

    with tempfile.TemporaryDirectory() as folder:
        analyzer = _analyzer(loaded.model, folder, options)
        few = {task: run() for task, run in runs_on(CHECKED, CHECKED, by_layer=True).items()}
        checked = {
            task: sum(few[task][name] / count for name, count in counts.items())
            for task in (PAIRWISE, ON_ITSELF)
        }
        runs = runs_on(case.examples, case.queries, by_layer=False)
        return _measured(meter, runs, batches, checked, case)


def _analyzer(model: nn.Module, folder: str, options: Options) -> "Analyzer":
    from kronfluence import Analyzer, Task, prepare_model

    class Classification(Task):
        def compute_train_loss(self, batch, model, sample=False):
            return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    task = Classification()
    quiet = {"disable_tqdm": True, "log_level": logging.ERROR}
    prepared = prepare_model(model, task)
    return Analyzer("row", prepared, task, options.device == "cpu", output_dir=folder, **quiet)


def _measured(
    meter: Meter, runs: Runs, batches: dict[str, int], checked: dict[str, Tensor], case: Case
) -> dict[str, Measurement]:
    results = {}
    for task, run in runs.items():
        meter.reset_peak()
        seconds, _ = meter.once(run)
        values = {"scores": checked[task].cpu()} if task in checked else {}
        setting = f"batch {batches[task]}"
        results[task] = Measurement(seconds, case.examples, meter.peak_mb(), setting, values)
    return results


@torch.no_grad()
def _counts(loaded: Loaded, examples: int) -> dict[str, int]:
    """How many vectors each layer's factors sum over: one for each example and position."""
    counts = {}
    x = loaded.x[:1]
    for name, layer in loaded.model.named_children():
        x = layer(x)
        if isinstance(layer, nn.Linear | nn.Conv2d):
            counts[name] = examples * x[0, 0].numel()
    return counts
