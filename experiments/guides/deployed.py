"""docs/guides/deployed.md, as `python -m experiments.guides.deployed --data FOLDER`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import corruptions, datasets, models, training
from experiments.shared.command import FASHION


def follow(options: argparse.Namespace) -> Figure:
    """A served Fashion-MNIST classifier whose camera slips."""
    folder: Path = options.data
    cache: Path = options.out
    size = 50 if options.quick else 1000

    images, _ = datasets.fashion_mnist(folder)
    train = images.rows(slice(-2 * size)).rows(slice(10_000))
    validation, live = images.rows(slice(-size, None)), images.rows(slice(-2 * size, -size))
    model, _ = training.classifier(models.wide_conv, train, epochs=30, seed=0, folder=cache)
    laplace = sl.fit(model, train, "classification").calibrate(validation)
    served = laplace.to_module()

    tilted = corruptions.rotated(live.x, degrees=20)
    stream = torch.cat([live.x, tilted])
    monitor = laplace.monitor(false_alarm_every=20_000)
    with torch.no_grad():
        for requests in stream.split(10):
            if monitor.update(served(requests)):
                break
    print(monitor)

    adapted = laplace.adapt(tilted[:400], class_shares="same")
    print(adapted.shift)

    x, y = tilted[-600:], live.y[-600:]
    for name, posterior in {"calibrated": laplace, "adapted": adapted}.items():
        probs = posterior.predict(x).probs
        confidence, guesses = probs.max(dim=1)
        right = (guesses == y).float().mean()
        nll = sl.metrics.nll(probs, y)
        print(f"{name:10} {right:.0%} right, {confidence.mean():.0%} sure, NLL {nll:.2f}")

    adapted.save(cache / "adapted.safetensors")
    served = adapted.to_module()
    new_monitor = adapted.monitor(false_alarm_every=20_000)
    with torch.no_grad():
        new_monitor.update(served(x))
    print(new_monitor)
    return monitor.plot()


def main(arguments: Sequence[str] | None = None) -> None:
    runner.run("guide-deployed", follow, FASHION, arguments)


if __name__ == "__main__":
    main()
