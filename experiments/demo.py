"""Train a small conv net on scikit-learn's digits, calibrate its Laplace, and rotate the digits.

Run `python -m experiments.demo`. It downloads nothing.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from scipy.ndimage import rotate
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl

SPLIT = [1000, 297, 500]
QUICK_SPLIT = [1000, 100, 60]
ANGLES = (0, 15, 30, 45, 60)
SHOWN_ANGLE = 30  # in the reliability diagram


def digits(counts: list[int]) -> list[TensorDataset]:
    """Draw training, validation and test sets of (1, 8, 8) images in [0, 1]."""
    data = load_digits()
    x = torch.tensor(data.images / 16, dtype=torch.float32)[:, None]
    y = torch.tensor(data.target)
    order = torch.randperm(len(y))[: sum(counts)]
    return [TensorDataset(x[rows], y[rows]) for rows in order.split(counts)]


def trained(data: TensorDataset, epochs: int) -> nn.Module:
    """Train a small conv net with Adam."""
    model = nn.Sequential()
    model.add_module("conv1", nn.Conv2d(1, 16, 3, padding=1))
    model.add_module("relu1", nn.ReLU())
    model.add_module("conv2", nn.Conv2d(16, 32, 3, stride=2, padding=1))
    model.add_module("relu2", nn.ReLU())
    model.add_module("flatten", nn.Flatten())
    model.add_module("hidden", nn.Linear(512, 32))
    model.add_module("relu3", nn.ReLU())
    model.add_module("head", nn.Linear(32, 10))
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for x, y in DataLoader(data, batch_size=50, shuffle=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimiser.step()
    return model.eval()


def rotated(images: Tensor, angle: float) -> Tensor:
    """Turn the images about their centre, on a black ground."""
    turned = rotate(images.numpy(), angle, (2, 3), reshape=False, order=1, mode="grid-constant")
    return torch.from_numpy(turned)


def print_table(probs: dict[str, dict[int, Tensor]], y: Tensor) -> None:
    """Print the scores of the probabilities, which are given by method and angle."""
    print(f"\n{'test images':<14}{'method':<21}{'accuracy':>9}{'NLL':>8}{'calibration error':>19}")
    for angle in ANGLES:
        images = f"rotated {angle}°" if angle else "clean"
        for method, by_angle in probs.items():
            p = by_angle[angle]
            accuracy = (p.argmax(dim=1) == y).float().mean()
            nll = sl.metrics.nll(p, y)
            error = sl.metrics.calibration_error(p, y)
            print(f"{images:<14}{method:<21}{accuracy:>9.1%}{nll:>8.3f}{error:>19.3f}")


def print_decisions(predictions: dict[int, sl.Prediction], y: Tensor) -> None:
    """Print how often the sets hold the true class, and how many digits seem unfamiliar."""
    held = predictions[0].prediction_set(0.95)[torch.arange(len(y)), y].float().mean()
    print(f"\nPrediction sets at 95% hold the true class of {held:.1%} of the clean digits.")
    flagged = (
        f"{(prediction.novelty_p_value <= 0.05).float().mean():.0%} at {angle}°"
        for angle, prediction in predictions.items()
    )
    print(f"Flagged as unfamiliar (p <= 0.05): {', '.join(flagged)}.")
    print("At 0° that is 5% on average, but it varies widely between calibration sets this small.")


def draw(
    probs: dict[str, dict[int, Tensor]], y: Tensor, predictions: dict[int, sl.Prediction]
) -> Figure:
    """Plot the NLL, the reliability and the novelty under rotation."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    nlls = {name: [sl.metrics.nll(p, y) for p in probs[name].values()] for name in probs}
    sl.plot.metric_against_shift(ANGLES, nlls, shift="rotation (degrees)", ax=left)
    left.set_title("Test NLL (lower is better)")
    for method, by_angle in probs.items():
        sl.plot.reliability(by_angle[SHOWN_ANGLE], y, bins=10, label=method, ax=middle)
    middle.set_title(f"Reliability at {SHOWN_ANGLE}° (dashed is ideal)")
    for angle in ANGLES[:3]:
        right.hist(predictions[angle].novelty, bins=30, alpha=0.6, label=f"{angle}°")
    right.set(title="Novelty", xlabel="standard deviations", ylabel="test digits")
    right.legend()
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="choose so many weights, and not the last layer")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the figure")
    parser.add_argument("--quick", action="store_true", help="fewer digits, and four epochs")
    options = parser.parse_args(arguments)

    torch.manual_seed(options.seed)
    train, validation, test = digits(QUICK_SPLIT if options.quick else SPLIT)
    print(f"Training a conv net on {len(train):,} digits...")
    model = trained(train, 4 if options.quick else options.epochs)

    start = time.perf_counter()
    laplace = sl.fit(model, DataLoader(train, 250), "classification", subnet=options.size)
    engines = sorted(set(laplace.plan.engines.values()))
    laplace = laplace.calibrate(DataLoader(validation, 250))
    weights = sum(weight.numel() for weight in model.parameters())
    print(
        f"Fitted {len(laplace.subnet):,} of {weights:,} weights, and calibrated on "
        f"{len(validation)} clean validation digits in {time.perf_counter() - start:.1f} s."
    )
    print(f"{laplace}\nEngine: {', '.join(engines)}")

    x, y = test.tensors
    predictions = {angle: laplace.predict(rotated(x, angle)) for angle in ANGLES}
    temperature = laplace.evaluate([(x, y)]).temperature  # fitted on the validation digits
    logits = {angle: predictions[angle].mean for angle in ANGLES}
    probs = {
        "plain network": {angle: logits[angle].softmax(dim=1) for angle in ANGLES},
        "temperature scaling": {
            angle: (logits[angle] / temperature).softmax(dim=1) for angle in ANGLES
        },
        "calibrated Laplace": {angle: predictions[angle].probs for angle in ANGLES},
    }
    print_table(probs, y)
    print_decisions(predictions, y)
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "demo.png"
    draw(probs, y, predictions).savefig(path, dpi=130)
    print(f"\nWrote {path}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the net is tiny, and a thread that waits for a busy core stalls it
    main()
