"""The default selector's time against the fit's, on all of Fashion-MNIST's training images."""

import argparse
from typing import Any

from matplotlib.figure import Figure

import subnetlap as sl
from experiments import command, datasets, models, small_models, training

# Each network's name, builder, training epochs and subnet sizes.
CASES = (
    ("conv net", small_models.deep_conv, 2, (50, 1000)),
    ("tanh MLP", small_models.tanh_mlp, 2, (50, 1000)),
    ("wide conv net", small_models.wide_conv, 2, (50,)),
    ("MLP 784-512-512-10", models.mlp, 1, (50, 1000)),
)
QUICK_CASES = (("conv net", small_models.deep_conv, 1, (5,)),)


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    train, _ = datasets.fashion_mnist(options.data)
    train = train.rows(slice(50 if options.quick else None))
    batches = train.batches()
    rows: list[list[Any]] = []
    ratios = {}
    for name, build, epochs, sizes in QUICK_CASES if options.quick else CASES:
        model, _ = training.classifier(build, train, epochs, options.seed, options.out)
        sl.fit(model, [train.rows(slice(8))], "classification", 2)  # pays for lazy imports
        for size in sizes:
            selector = sl.select.Greedy(size, seed=options.seed)
            subnet, selecting = command.timed(selector, model, batches, "classification")
            _, fitting = command.timed(sl.fit, model, batches, "classification", subnet)
            ratios[f"{name}, S = {size:,}"] = ratio = selecting / fitting
            weights = f"{len(sl.Subnet.whole(model)):,}"
            rows.append(
                [name, weights, f"{size:,}", f"{selecting:.1f}", f"{fitting:.1f}", f"{ratio:.2f}"]
            )
            command.note(" ".join(rows[-1]))
    figure, (ax,) = command.panels(1, 1, (7, 3))
    ax.barh(list(ratios), list(ratios.values()))
    ax.set(xlabel=f"time to select / time to fit, {len(train.y):,} examples")
    header = ["Network", "Weights", "S", "Select (s)", "Fit (s)", "Select / fit"]
    return command.table(header, rows), figure
