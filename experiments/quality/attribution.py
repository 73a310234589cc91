"""Does influence foretell real retraining, and are leave-one-out's intervals honest?

The first table is the linear datamodeling score (Park et al., 2023) on digits: networks are trained
on random halves of the data, and each test digit's margin under them is ranked against the summed
influence of the half. The second is for the strength of concrete, on the standard splits.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist

import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from torch import Tensor, nn

import subnetlap as sl
from experiments.quality import uci
from experiments.shared import command, datasets, models, training
from experiments.shared.datasets import Examples
from experiments.shared.tables import mean_and_error, table

HIDDEN = 32
PRIOR = 1.0  # of the training and of the posterior alike, so that no damping is searched for
STRUCTURES = "full", "kron", "diag"
RIVAL = "gradients alone"
LEVEL = 0.9


def build() -> nn.Module:
    """64-32-10, with 2,410 weights."""
    return nn.Sequential(*models.dense(64, HIDDEN, 10, activation=nn.Tanh))


def train_on_rows(data: Examples, rows: Tensor, steps: int, seed: int) -> training.Tensors:
    """Train a network on each of `rows` (networks, examples), each from its own start, at once."""
    torch.manual_seed(seed)
    state, _ = torch.func.stack_module_state([build() for _ in rows])
    x, y = data.rows(rows)
    optimiser = torch.optim.Adam(state.values(), 0.1, weight_decay=PRIOR, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits(state, x), y, reduction="sum").backward()
        optimiser.step()
        schedule.step()
    return {name: stack.detach() for name, stack in state.items()}


def logits(state: training.Tensors, x: Tensor) -> Tensor:
    """(networks, classes, examples), for stacked weights and each network's own inputs."""
    features = torch.baddbmm(state["0.bias"][..., None], state["0.weight"], x.mT).tanh()
    return torch.baddbmm(state["2.bias"][..., None], state["2.weight"], features)


def margins(state: training.Tensors, test: Examples) -> Tensor:
    """(networks, examples): the log-odds of each example's own class."""
    f = logits(state, test.x.expand(len(state["0.weight"]), -1, -1))
    is_own = nn.functional.one_hot(test.y, 10).T.bool()
    return (f * is_own).sum(dim=1) - f.masked_fill(is_own, -math.inf).logsumexp(dim=1)


def datamodeling(seed: int, options: argparse.Namespace) -> dict[str, Tensor]:
    """Each method's rank correlation with the retrained networks, for each test digit."""
    examples, queries, halves, repeats, steps = 1000, 200, 64, 2, 150
    if options.quick:
        examples, queries, halves, repeats, steps = 60, 10, 12, 1, 40
    x, y = datasets.digits()
    draws = torch.Generator().manual_seed(seed)
    data = Examples(x.flatten(1), y).rows(torch.randperm(len(y), generator=draws))
    train = data.rows(slice(examples))
    test = data.rows(slice(examples, examples + queries))

    rows = torch.rand(halves, examples, generator=draws).argsort(dim=1)[:, : examples // 2]
    retrained = training.cached(
        options.out, train_on_rows, train, rows.repeat(repeats, 1), steps, seed
    )
    real = margins(retrained, test).view(repeats, halves, -1).mean(dim=0)

    every_row = torch.arange(examples)[None]
    whole = train_on_rows(train, every_row, 4 * steps, seed + 1000)
    model = build()
    model.load_state_dict({name: stack[0] for name, stack in whole.items()})
    scores = {}
    for structure in STRUCTURES[options.quick :]:
        laplace = sl.fit(model, train, "classification", structure=structure, prior_precision=PRIOR)
        scores[structure] = laplace.influence(train, test)
    own, asked = (
        sl.gradients.per_example(model, *each, "classification") for each in (train, test)
    )
    scores[RIVAL] = asked @ own.T
    return {name: rank_correlations(each[:, rows].sum(2), real.T) for name, each in scores.items()}


def rank_correlations(first: Tensor, second: Tensor) -> Tensor:
    """Spearman's, between the rows of two matrices."""
    return torch.tensor([spearmanr(a, b).statistic for a, b in zip(first, second, strict=True)])


def coverages(model: nn.Module, problem: uci.Problem) -> dict[str, float]:
    """The share of targets within each kind of interval."""
    train, validation, test = problem.data
    with command.expected_warnings():
        laplace = sl.fit(model, train, "regression").tune()

    def errors(prediction: sl.Prediction, data: Examples) -> Tensor:
        return (data.y - prediction.mean).abs() / prediction.total_variance.sqrt()

    left_out = errors(laplace.leave_one_out(train), train)
    on_test = errors(laplace.predict(test.x), test)
    width = NormalDist().inv_cdf((1 + LEVEL) / 2)
    scales = {
        "leave_one_out": left_out,
        "predict on the training set": errors(laplace.predict(train.x), train),
        "predict on a validation set": errors(laplace.predict(validation.x), validation),
    }
    inside = {"leave_one_out's own, on the targets left out": left_out <= width}
    for name, known in scales.items():
        inside[f"on test targets, scaled by the errors of {name}"] = on_test <= known.quantile(
            LEVEL
        )
    return {name: float(each.float().mean()) for name, each in inside.items()}


def on_concrete(options: argparse.Namespace) -> dict[str, list[float]]:
    """The `coverages` of each split. A quick run takes a smaller set."""
    name, steps = ("yacht", 200) if options.quick else ("concrete", 6000)
    problems = list(uci.problems(options.data, name, "standard", options.seed))
    data = [problem.data.train for problem in problems]
    inputs = data[0].x.shape[1]
    networks = training.regressors(inputs, uci.HIDDEN, data, steps, options.seed, options.out)
    shares = defaultdict(list)
    for model, problem in zip(networks, problems, strict=True):
        for kind, share in coverages(model, problem).items():
            shares[kind].append(share)
    return shares


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Make both tables, and draw how the score varies among the test digits."""
    shares = on_concrete(options)
    rows = [
        [kind, mean_and_error(values), f"{min(values):.3f}", f"{max(values):.3f}"]
        for kind, values in shares.items()
    ]
    intervals = table([f"{LEVEL:.0%} intervals", "Coverage", "Lowest split", "Highest"], rows)

    seeds = range(options.seed, options.seed + (1 if options.quick else 3))
    by_seed = [datamodeling(seed, options) for seed in seeds]
    figure, (ax,) = command.panels(1, 1, (6, 4))
    rows = []
    for name in by_seed[0]:
        means = [float(each[name].mean()) for each in by_seed]
        rows.append([name, mean_and_error(means), f"{min(means):.3f}"])
        ax.hist(torch.cat([each[name] for each in by_seed]), bins=30, histtype="step", label=name)
    ax.set(xlabel="rank correlation with retraining", ylabel="test digits")
    ax.legend()
    influence = table(["Influence", "Linear datamodeling score", "Lowest seed"], rows)
    return f"{influence}\n\n{intervals}", figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__, "holds standard/, as DUN's UCI_for_sharing does")
    command.run("attribution", experiment, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
