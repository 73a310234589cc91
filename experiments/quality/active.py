"""Active learning: `choose` beside random labels and the strongest simple rule.

    python -m experiments.quality.active --data UCI_FOLDER --fashion FASHION_FOLDER

Each run starts from 100 random labels, and adds three batches of 100 from a pool. The network is
trained anew after each batch. For one seed, all rules share the split and the starting weights.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import subnetlap as sl
from experiments.shared import command, datasets, models, tables, training
from experiments.shared.datasets import Examples

ROUNDS = 3
DECAY = 0.3  # the weight decay, times the number of labels

# From the network, its labelled data, the pool and a count, to indices of the pool.
Rule = Callable[[nn.Module, Examples, Tensor, int], Tensor]


@dataclass(frozen=True)
class Task:
    """A data set, with its network and the rules to compare. The first rule is the baseline."""

    title: str
    data: Examples
    pool: int  # the other examples are for testing
    build: training.Build
    steps: int
    rate: float
    loss: Callable[[Tensor, Tensor], Tensor]
    score: Callable[[Tensor, Tensor], float]
    worst: Callable[[Tensor], Tensor]  # of several scores
    rules: dict[str, Rule]


def at_random(_model: nn.Module, _labelled: Examples, pool: Tensor, count: int) -> Tensor:
    """Pick uniformly."""
    return torch.randperm(len(pool))[:count]


def by_margin(model: nn.Module, _labelled: Examples, pool: Tensor, count: int) -> Tensor:
    """Pick the smallest gaps between the two highest probabilities."""
    with torch.no_grad():
        first, second = model(pool).softmax(dim=1).topk(2).values.T
    return (second - first).topk(count).indices


def by_variance(model: nn.Module, labelled: Examples, pool: Tensor, count: int) -> Tensor:
    """Pick the largest variances of real outputs, each without regard to the others."""
    laplace = sl.fit(model, labelled, "regression", progress=False).tune()
    return laplace.predict(pool).variance[:, 0].topk(count).indices


def by_choose(model: nn.Module, labelled: Examples, pool: Tensor, count: int) -> Tensor:
    """Pick by the default posterior. For real targets, the evidence sets its prior and noise."""
    if labelled.y.is_floating_point():
        return sl.fit(model, labelled, "regression", progress=False).tune().choose(pool, count)
    return sl.fit(model, labelled, "classification", progress=False).choose(pool, count)


def kin8nm(options: argparse.Namespace) -> Task:
    """A robot arm's reach, standardised, and an 8-32-32-1 network."""
    table = datasets.read_table(options.data / "standard/kin8nm/data/data.txt", columns=9)
    table = ((table - table.mean(dim=0)) / table.std(dim=0)).float()
    return Task(
        "kin8nm, RMSE",
        Examples(table[:, :8], table[:, 8:]),
        pool=len(table) * 4 // 5,
        build=lambda: nn.Sequential(*models.dense(8, 32, 32, 1, activation=nn.SiLU)),
        steps=300,
        rate=0.02,
        loss=F.mse_loss,
        score=lambda f, y: float(F.mse_loss(f, y).sqrt()),
        worst=torch.max,
        rules={"random": at_random, "largest variance": by_variance, "choose": by_choose},
    )


def fashion(options: argparse.Namespace) -> Task:
    """20,000 training images at half their resolution, and a 196-64-10 network."""
    images = datasets.fashion_mnist(options.fashion or options.data)[0].rows(slice(20_000))
    x = F.avg_pool2d(images.x, 2).flatten(1)
    return Task(
        "Fashion-MNIST, accuracy",
        Examples(x - x.mean(), images.y),
        pool=len(x) // 2,
        build=lambda: nn.Sequential(*models.dense(196, 64, 10)),
        steps=80,
        rate=0.01,
        loss=F.cross_entropy,
        score=lambda f, y: float((f.argmax(dim=1) == y).float().mean()),
        worst=torch.min,
        rules={"margin": by_margin, "random": at_random, "choose": by_choose},
    )


def trained(task: Task, labelled: Examples, steps: int, seed: int) -> nn.Module:
    """Train a new network on all the labels at once, with a rate that falls in the second half."""
    model = training.seeded(task.build, seed)
    decay = DECAY / len(labelled.y)
    optimiser = torch.optim.Adam(model.parameters(), weight_decay=decay, fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = task.rate * min(1, 2 * (1 - step / steps))
        model.zero_grad()
        task.loss(model(labelled.x), labelled.y).backward()
        optimiser.step()
    return model.eval()


def curves(task: Task, batch: int, steps: int, seed: int) -> Tensor:
    """Return the test scores (rules, ROUNDS + 1), before and after each batch of labels."""
    order = torch.randperm(len(task.data.y), generator=torch.Generator().manual_seed(seed))
    pool = task.data.rows(order[: task.pool])
    test = task.data.rows(order[task.pool :])
    first_model = trained(task, pool.rows(slice(batch)), steps, seed)
    scores = []
    for rule in task.rules.values():
        is_labelled = torch.arange(task.pool) < batch
        networks = [first_model]
        for _ in range(ROUNDS):
            left = (~is_labelled).nonzero()[:, 0]
            picks = rule(networks[-1], pool.rows(is_labelled), pool.x[left], batch)
            is_labelled[left[picks]] = True
            networks.append(trained(task, pool.rows(is_labelled), steps, seed))
        with torch.no_grad():
            scores.append([task.score(model(test.x), test.y) for model in networks])
    return torch.tensor(scores)


def summary(task: Task, scores: Tensor, batch: int) -> str:
    """Tabulate the scores (seeds, rules, ROUNDS + 1). Differences are paired by seed."""
    baseline = next(iter(task.rules))
    counts = [f"{batch * (done + 1)} labels" for done in range(1, ROUNDS + 1)]
    header = [task.title, *counts, "worst seed", f"less {baseline}'s", "the same, worst seed"]
    rows = []
    for name, own in zip(task.rules, scores.unbind(dim=1), strict=True):
        differences = own[:, -1] - scores[:, 0, -1]
        cells = [f"{value:.3f}" for value in (*own[:, 1:].mean(dim=0), task.worst(own[:, -1]))]
        paired = tables.mean_and_error(differences.tolist(), digits=4)
        rows.append([name, *cells, paired, f"{task.worst(differences):.4f}"])
    return tables.table(header, rows)


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Run each task on each seed."""
    batch = 8 if options.quick else 100
    seeds = range(options.seed, options.seed + (1 if options.quick else options.seeds))
    figure, axes = command.panels(1, len(options.tasks), (4.5 * len(options.tasks), 3.5))
    texts = []
    for name, ax in zip(options.tasks, axes, strict=True):
        task = TASKS[name](options)
        run = partial(curves, task, batch, 10 if options.quick else task.steps)
        by_seed = []
        for seed in seeds:
            with command.expected_warnings():
                by_seed.append(run(seed))
            command.note(f"{name}, seed {seed}: {by_seed[-1][:, -1].numpy().round(4)}")
        scores = torch.stack(by_seed)
        texts.append(summary(task, scores, batch))
        labels = batch * torch.arange(1, ROUNDS + 2)
        ax.plot(labels, scores.mean(dim=0).T, marker="o", label=list(task.rules))
        ax.set(xlabel="labels", title=task.title)
        ax.legend()
    return "\n\n".join(texts), figure


TASKS = {task.__name__: task for task in (kin8nm, fashion)}


def main(arguments: Sequence[str] | None = None) -> None:
    """Read the command line, and run the experiment."""
    parser = command.parser(__doc__, "experiments/data/UCI_for_sharing in cambridge-mlg/DUN")
    parser.add_argument("--fashion", type=Path, metavar="FOLDER", help=command.FASHION)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=16, help="how many, from --seed on")
    command.run("active", experiment, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
