"""The default selector's time against the fit's, on all of Fashion-MNIST's training images."""

import argparse
from collections.abc import Sequence

from matplotlib.figure import Figure

import subnetlap as sl
from experiments.shared import command, datasets, models, training
from experiments.shared.tables import table

# Each network's name, builder, training epochs and subnet sizes.
CASES = (
    ("conv net", models.deep_conv, 2, (50, 1000)),
    ("tanh MLP", models.tanh_mlp, 2, (50, 1000)),
    ("wide conv net", models.wide_conv, 2, (50,)),
    ("MLP 784-512-512-10", models.mlp, 1, (50, 1000)),
)
QUICK_CASES = (("conv net", models.deep_conv, 1, (5,)),)


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Select and fit once for each network and size."""
    train, _ = datasets.fashion_mnist(options.data)
    cases = CASES
    if options.quick:
        train = train.rows(slice(50))
        cases = QUICK_CASES
    batches = train.batches()
    rows = []
    ratios = {}
    for name, build, epochs, sizes in cases:
        model, _ = training.classifier(build, train, epochs, options.seed, options.out)
        sl.fit(model, [train.rows(slice(8))], "classification", 2)  # pays for lazy imports
        for size in sizes:
            selector = sl.select.Greedy(size, seed=options.seed)
            subnet, selecting = command.timed(selector, model, batches, "classification")
            _, fitting = command.timed(sl.fit, model, batches, "classification", subnet)
            ratio = selecting / fitting
            ratios[f"{name}, S = {size:,}"] = ratio
            weights = f"{len(sl.Subnet.whole(model)):,}"
            rows.append(
                [name, weights, f"{size:,}", f"{selecting:.1f}", f"{fitting:.1f}", f"{ratio:.2f}"]
            )
            command.note(" ".join(rows[-1]))
    figure, (ax,) = command.panels(1, 1, (7, 3))
    ax.barh(list(ratios), list(ratios.values()))
    ax.set(xlabel=f"time to select / time to fit, {len(train.y):,} examples")
    header = ["Network", "Weights", "S", "Select (s)", "Fit (s)", "Select / fit"]
    return table(header, rows), figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__, command.FASHION)
    command.run("selection-time", experiment, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
