"""Error bands on Snelson's 1-D data with a gap: full and diagonal Laplace, and smaller subnets."""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import nn

import subnetlap as sl
from experiments.shared import command, datasets, models, training
from experiments.shared.datasets import DataError, Examples
from experiments.shared.tables import table
from experiments.shared.training import Tensors

GAP = (1.5, 3.0)  # the training data leaves these inputs out
CENTRE = 3.0


def network(width: int) -> nn.Module:
    """Build two hidden tanh layers between one input and one output."""
    return nn.Sequential(*models.dense(1, width, width, 1, activation=nn.Tanh))


def trained(model: nn.Module, data: Examples, steps: int) -> Tensors:
    """Train along the log posterior for a unit prior and the noise that the residuals show."""
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        error = (model(data.x) - data.y).square().mean()
        penalty = sum(weight.square().sum() for weight in model.parameters())
        optimiser.zero_grad()
        # Capped, or the large errors at the start would let the prior flatten the network.
        (error + error.detach().clamp(max=0.1) * penalty / len(data.y)).backward()
        optimiser.step()
        schedule.step()
    return model.state_dict()


def read(options: argparse.Namespace) -> tuple[Examples, Examples]:
    """Read the examples outside the gap and those inside it, with inputs centred."""
    x, y = (
        datasets.read_table(options.data / f"snelson_train_{part}.dat", columns=1).float()
        for part in ("inputs", "outputs")
    )
    if len(x) != len(y):
        raise DataError(f"{options.data} has {len(x)} inputs but {len(y)} outputs.")
    inside = (GAP[0] < x[:, 0]) & (x[:, 0] < GAP[1])
    if inside.all() or not inside.any():
        raise DataError(f"{options.data} needs inputs both inside and outside {GAP}.")
    examples = Examples(x - CENTRE, y)
    return examples.rows(~inside), examples.rows(inside)


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Draw each posterior's band, and tabulate its width and its scores in the gap."""
    train, gap = read(options)
    width = 8 if options.quick else 50
    steps = 30 if options.quick else 4000
    sizes = (8,) if options.quick else (500, 100, 20, 5)
    model = training.seeded(partial(network, width), options.seed)
    model.load_state_dict(training.cached(options.out, trained, model, train, steps))
    grid = torch.linspace(-1.5, 7.5, 300)[:, None]
    whole = sl.Subnet.whole(model)
    fit = partial(sl.fit, model, train.batches(), "regression")
    with command.expected_warnings():
        full = fit(whole).tune()
        # One prior and noise for all, so that the bands differ only by the choice of weights.
        fit = partial(fit, prior_precision=full.prior_precision, noise_std=full.noise_std)
        aimed = sl.select.Greedy(max(sizes[-2:]), inputs=grid - CENTRE, seed=options.seed)
        posteriors = [
            ("full", full),
            *(("Greedy", fit(sl.select.Greedy(size, seed=options.seed))) for size in sizes),
            ("Greedy aimed at the plot", fit(aimed)),
            ("diagonal", fit(whole, structure="diag")),
            ("last layer", fit(sl.select.LastLayer())),
            ("LargestVariance", fit(sl.select.LargestVariance(sizes[0], seed=options.seed))),
        ]
    figure, axes = command.panels(len(posteriors) // 3, 3, (11, 7), sharex=True, sharey=True)
    rows = []
    for (name, laplace), ax in zip(posteriors, axes, strict=True):
        seen, unseen, line = (laplace.predict(x) for x in (train.x, gap.x, grid - CENTRE))
        sl.plot.regression_band(grid, line, data=(train.x + CENTRE, train.y), ax=ax)
        ax.scatter(gap.x + CENTRE, gap.y, 6, color="C3", label="held out", zorder=3)
        ax.get_legend().remove()
        ax.set(title=f"{name}, S = {len(laplace.subnet):,}", ylim=(-4, 3))
        ax.label_outer()
        row = [name, f"{len(laplace.subnet):,}"]
        row += [f"{prediction.variance.mean().sqrt():.3f}" for prediction in (seen, unseen, line)]
        row.append(f"{-sl.metrics.nll(unseen, gap.y):.2f}")
        row.append(f"{sl.metrics.interval_coverage(unseen, gap.y):.2f}")
        rows.append(row)
    command.legend_below(figure, columns=5)
    header = ["Posterior", "S", "σ on the data", "σ in the gap", "σ over the plot"]
    header += ["Log-likelihood in the gap", "95% coverage in the gap"]
    title = (
        f"{len(train.y)} training points and {len(gap.y)} in the gap; the full posterior's "
        f"evidence gives prior precision {full.prior_precision:.2f} and noise {full.noise_std:.3f}"
    )
    return f"{title}\n\n{table(header, rows)}", figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__, "snelson_train_inputs.dat and snelson_train_outputs.dat")
    command.run("snelson", experiment, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
