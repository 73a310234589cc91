"""The monitor's false alarms and delays on Gaussian novelties, and the cost of an update."""

import argparse
import time
from collections.abc import Sequence

import numpy as np
import torch
import torchvision
from scipy.special import ndtri

from subnetlap.decisions.guarantees import Guarantees
from subnetlap.monitoring import Monitor

EVERY = 20_000


def monitor_of(rng: np.random.Generator, examples: int, every: float) -> Monitor:
    """A monitor as after calibrating on so many flat examples, whose novelty is normal."""
    usual = torch.from_numpy(rng.normal(size=(examples, 1))).float()
    return Monitor([Guarantees({"novelty": usual}, None, None)], every, takes_mask=False)


def run(
    rng: np.random.Generator,
    examples: int,
    every: float,
    most: int,
    auroc: float = 0.5,
    clean: int = 0,
) -> tuple[int, int]:
    """The request of the alarm and the change's estimated start; both `most` if there is none.

    After the `clean` requests, novelty moves by as much as gives this `auroc`.
    """
    monitor = monitor_of(rng, examples, every)
    novelties = rng.normal(size=most)
    novelties[clean:] += 2**0.5 * ndtri(auroc)
    for batch in np.split(novelties, range(256, most, 256)):
        if monitor.update({"novelty": batch}):
            return monitor.alarm_at, monitor.change_began
    return most, most


def false_alarms(rng: np.random.Generator, runs: int) -> str:
    lines = ["| Calibration examples | `false_alarm_every` | Mean requests to a false alarm |"]
    lines.append("|---|---|---|")
    for examples, every in (30, 100), (200, 100), (200, 1000):
        lengths = [run(rng, examples, every, 20 * every)[0] + 1 for _ in range(runs)]
        error = np.std(lengths) / runs**0.5
        lines.append(f"| {examples} | {every:,} | {np.mean(lengths):,.0f} ± {error:.0f} |")
    return "\n".join(lines)


def delays(rng: np.random.Generator, runs: int) -> str:
    aurocs = 0.65, 0.8, 0.95, 0.35
    lines = [f"| Calibration examples | Clean requests first | {' | '.join(map(str, aurocs))} |"]
    lines.append("|---|---|" + "---|" * len(aurocs))
    for examples, clean in (70, 0), (200, 0), (1000, 0), (70, 500):
        cells = []
        for auroc in aurocs:
            alarms = [run(rng, examples, EVERY, clean + 1000, auroc, clean)[0] for _ in range(runs)]
            waits = np.array([alarm - clean + 1 for alarm in alarms if alarm >= clean])
            quantiles = np.quantile(waits, [0.5, 0.9], method="nearest")
            cells.append(" / ".join("over 1,000" if q > 1000 else str(q) for q in quantiles))
        lines.append(f"| {examples:,} | {clean} | {' | '.join(cells)} |")
    return "\n".join(lines)


def costs(rng: np.random.Generator, many: int, side: int) -> str:
    """One request's update, with the check of its p-value, over a forward pass of ResNet-18."""
    model = torchvision.models.resnet18().eval()
    image = torch.randn(1, 3, side, side)
    with torch.no_grad():
        forward = _quickest(lambda: model(image))
    monitor = monitor_of(rng, 1000, EVERY)
    answer = {"novelty": torch.zeros(1)}
    answer |= monitor._rules[0](answer)
    lines = []
    for more in 10, many:
        monitor.update({"novelty": rng.normal(size=more)})
        share = _quickest(lambda: monitor.update(answer)) / forward
        lines.append(
            f"After {more:,} requests, an update takes {share:.4f} of a ResNet-18 request."
        )
    return "\n".join(lines)


def _quickest(function) -> float:
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a toy run, to check the set-up")
    is_quick = parser.parse_args(arguments).quick
    rng = np.random.default_rng(2)
    runs = 3 if is_quick else 400
    print(false_alarms(rng, runs), end="\n\n")
    print(f"Requests to notice a shift of each AUROC at 1 in {EVERY:,}: median / ninth decile\n")
    print(delays(rng, runs), end="\n\n")
    print(costs(rng, *((1000, 32) if is_quick else (10**6, 224))))


if __name__ == "__main__":
    main()
