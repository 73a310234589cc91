"""The share of the whole network's predictive variance that each selector keeps, against S.

Also each link's distance from Monte Carlo on the same networks.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

import subnetlap as sl
from experiments.quality.share import Share
from experiments.shared import command, datasets, models, peer_methods, training
from experiments.shared.datasets import Splits
from experiments.shared.tables import table

LINKS = ("sobol", "mc", "probit", "bridge")
REFERENCE_SAMPLES = 20_000
DEFAULT = "Greedy (default)"
PEER = "laplace-torch "

Shares = dict[str, list[float]]  # by selector, one for each size


@dataclass(frozen=True)
class Net:
    """A trained network, small enough for a full posterior over all its weights."""

    name: str
    model: nn.Module
    data: Splits
    x: Tensor  # the held-out inputs that are scored

    @property
    def weights(self) -> int:
        """The number of all weights."""
        return len(sl.Subnet.whole(self.model))

    @property
    def last_layer(self) -> Tensor:
        """The flat indices of the last layer's weights."""
        return sl.select.LastLayer()(self.model).indices


def nets(options: argparse.Namespace) -> Iterator[Net]:
    """Train the networks, or load them from the cache."""

    def fashion(train: int, held_out: int = 500) -> Splits:
        return datasets.fashion_splits(options.data, train, held_out)

    def tiny() -> nn.Module:
        return nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), *models.dense(49, 6, 10))

    if options.quick:
        recipes = [("tiny MLP, Fashion-MNIST", tiny, fashion(100, 20), 2)]
    else:
        digits = datasets.digits()
        parts = slice(1000), slice(1000, 1297), slice(1297, None)
        recipes = [
            ("ReLU MLP, digits", models.digits_mlp, Splits(*map(digits.rows, parts)), 100),
            ("conv net, Fashion-MNIST", models.deep_conv, fashion(12_000), 20),
            ("tanh MLP, Fashion-MNIST", models.tanh_mlp, fashion(6_000), 40),
        ]
    for name, build, data, epochs in recipes:
        model, _ = training.classifier(build, data.train, epochs, options.seed, options.out)
        scored = data.test if options.score_on == "test" else data.validation
        yield Net(name, model, data, scored.x)


def sizes_for(net: Net, quick: bool) -> list[int]:
    """Return the sizes to compare at, the last layer's among them."""
    last = len(net.last_layer)
    return [10, last] if quick else sorted({10, 30, 100, last, 3 * last, net.weights // 5})


def our_shares(net: Net, share: Share, sizes: list[int], options: argparse.Namespace) -> Shares:
    """Measure our selectors, and simply taking the last weights."""
    select = sl.select
    seed = options.seed
    swag = {"snapshots": 2, "steps_between": 2} if options.quick else {}
    selectors = {
        DEFAULT: lambda n: select.Greedy(n, seed=seed),
        "LargestGradient": lambda n: select.LargestGradient(n, seed=seed),
        "LayerWise": select.LayerWise,
        "Swag": lambda n: select.Swag(n, seed=seed, **swag),
        "LargestVariance": lambda n: select.LargestVariance(n, seed=seed),
    }
    arguments = net.model, net.data.train.batches(), "classification"
    shares = {
        name: [share(selector(size)(*arguments).indices) for size in sizes]
        for name, selector in selectors.items()
    }
    ends = [torch.arange(net.weights - size, net.weights) for size in sizes]
    return {**shares, "last S weights": [share(indices) for indices in ends]}


def peer_shares(net: Net, share: Share, sizes: list[int], options: argparse.Namespace) -> Shares:
    """Measure laplace-torch's masks. One that cannot keep to a size gets zero."""
    shares = {}
    for mask in peer_methods.MASKS:
        arguments = net.model, net.data.train, mask, options.seed, options.quick
        scores = training.cached(options.out, peer_methods.mask_scores, *arguments)["scores"]
        shares[PEER + mask] = [share(peer_methods.top(scores, size)) for size in sizes]
    last = share(net.last_layer)
    shares[PEER + "last layer"] = [last * (size >= len(net.last_layer)) for size in sizes]
    shares[PEER + "best named tensors"] = [best_tensors(net, share, size) for size in sizes]
    return shares


def best_tensors(net: Net, share: Share, size: int) -> float:
    """Find, with hindsight, the most that any masks by name could keep with `size` weights."""
    counts = {name: weight.numel() for name, weight in net.model.named_parameters()}
    best = 0.0
    for number in range(1, len(counts) + 1):
        for names in combinations(counts, number):
            room = size - sum(counts[name] for name in names)
            # A further tensor never lowers the variance, so only full sets can win.
            if room >= 0 and all(counts[name] > room for name in counts.keys() - set(names)):
                best = max(best, share(sl.select.Named(*names)(net.model).indices))
    return best


def share_table(net: Net, sizes: list[int], shares: Shares) -> str:
    """Format one network's shares, and the default's lead over laplace-torch."""
    rivals = [values for name, values in shares.items() if name.startswith(PEER)]
    ratios = [ours / max(theirs) for ours, *theirs in zip(shares[DEFAULT], *rivals, strict=True)]
    rows = [
        [name, *(f"{value:.3f}" if value else "" for value in values)]
        for name, values in shares.items()
    ]
    rows.append(["default / best of laplace-torch", *(f"{ratio:.2f}×" for ratio in ratios)])
    title = (
        f"{net.name}: {net.weights:,} weights, {len(net.last_layer)} in the last layer, "
        f"{len(net.data.train.y):,} training examples"
    )
    return f"{title}\n\n" + table(["S", *(f"{size:,}" for size in sizes)], rows)


def link_rows(net: Net, sizes: list[int], seed: int) -> Iterator[list[str]]:
    """Yield each link's mean KL from Monte Carlo, for the default subnet at two sizes."""
    batches = net.data.train.batches()
    for size in len(net.last_layer), sizes[-1]:
        laplace = sl.fit(net.model, batches, "classification", sl.select.Greedy(size, seed=seed))
        # Another seed than the "mc" link's, or they would share their first draws.
        reference = laplace.predict(net.x, "mc", samples=REFERENCE_SAMPLES, seed=seed + 1).probs
        gaps = [divergence(reference, laplace.predict(net.x, link).probs) for link in LINKS]
        means = (f"{gap.mean():.5f}" for gap in gaps)
        yield [net.name, f"{size:,}", *means, f"{gaps[0].max():.4f}"]


def divergence(reference: Tensor, probs: Tensor) -> Tensor:
    """Return KL(reference ‖ probs) in nats, (batch,)."""
    reference = reference.double()
    probs = probs.double().clamp(min=1e-45)
    return (reference.xlogy(reference) - reference.xlogy(probs)).sum(dim=1)


def draw(ax: Axes, net: Net, sizes: list[int], shares: Shares) -> None:
    """Plot each selector's share against the size."""
    colours = {name: f"C{number}" for number, name in enumerate(list(shares)[2:])}
    for name, values in shares.items():
        points = [(size, value) for size, value in zip(sizes, values, strict=True) if value]
        style = {"color": colours.get(name, "gold"), "linewidth": 1.2, "linestyle": "-"}
        if name == DEFAULT:
            style |= {"color": "black", "linewidth": 2.5}
        elif name.startswith(PEER):
            style["linestyle"] = "--"
        ax.plot(*zip(*points, strict=True), label=name, marker=".", **style)
    ax.set(title=net.name, xscale="log", xlabel="S, the subnet's size")


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Compare the selectors and the links on each network."""
    all_nets = list(nets(options))
    figure, axes = command.panels(1, len(all_nets), (11, 4.6), sharey=True)
    tables = []
    links = []
    for net, ax in zip(all_nets, axes, strict=True):
        command.note(net.name)
        share = Share(net.model, net.data.train, net.x, options.out)
        sizes = sizes_for(net, options.quick)
        shares = our_shares(net, share, sizes, options) | peer_shares(net, share, sizes, options)
        tables.append(share_table(net, sizes, shares))
        links += link_rows(net, sizes, options.seed)
        draw(ax, net, sizes, shares)
    axes[0].set_ylabel("share of the whole network's variance")
    command.legend_below(figure, columns=4)
    header = ["Network", "S", *LINKS, "sobol, worst input"]
    title = f"Mean KL from {REFERENCE_SAMPLES:,} Monte Carlo samples"
    return "\n\n".join([*tables, title, table(header, links)]), figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__, command.FASHION)
    parser.add_argument("--score-on", choices=("test", "validation"), default="test")
    command.run("variance", experiment, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
