"""docs/guides/optimisation.md, as `python -m experiments.guides.optimisation`."""

import argparse
import math
from collections.abc import Callable, Sequence

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.quasirandom import SobolEngine

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import command


class Surrogate(nn.Module):
    """Random Fourier features that can learn. Its inputs lie in [-1, 1]."""

    def __init__(self, inputs: int, lengthscale: float = 0.7, width: int = 256) -> None:
        super().__init__()
        self.waves = nn.Linear(inputs, width)
        self.head = nn.Linear(width, 1)
        nn.init.normal_(self.waves.weight, std=1 / lengthscale)
        nn.init.uniform_(self.waves.bias, 0, 2 * math.pi)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.waves(x).sin() * math.sqrt(2 / self.head.in_features))


def surrogate(x: Tensor, y: Tensor, noise: float = 0.05) -> Model:
    """Train a new network on x (n, d) and standardised y (n, 1), and wrap its posterior."""
    network = Surrogate(x.shape[1]).to(x)
    start = {name: weight.detach().clone() for name, weight in network.named_parameters()}
    optimiser = torch.optim.LBFGS(
        network.parameters(), max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        moved = sum((w - start[name]).square().sum() for name, w in network.named_parameters())
        total = ((network(x) - y) / noise).square().sum() + moved
        total.backward()
        return total

    optimiser.step(loss)
    weights = sl.Subnet.whole(network)
    laplace = sl.fit(network, (x, y), "regression", weights, prior_mean=start, noise_std=noise)
    return sl.botorch.LaplaceModel(laplace.tune())


def propose(model: Model, x: Tensor, best: Tensor) -> Tensor:
    """The point (1, d) of the highest expected improvement on `best`."""
    bounds = x.new_tensor([[-1], [1]]).expand(2, x.shape[1])
    improvement = LogExpectedImprovement(model, best)
    effort = {"num_restarts": 4, "raw_samples": 512, "options": {"maxiter": 12}}
    return optimize_acqf(improvement, bounds, q=1, retry_on_optimization_warning=False, **effort)[0]


def search(objective: Callable, x: Tensor, budget: int, train: Callable = surrogate) -> Tensor:
    """Go on from the points x (n, d) in [-1, 1], and return all `budget` values."""
    y = objective(x)[:, None]
    while len(x) < budget:
        centre, scale = y.mean(), y.std()
        model = train(x, (y - centre) / scale)
        for _ in range(min(4, budget - len(x))):
            point = propose(model, x, best=(y.max() - centre) / scale)
            value = objective(point)[:, None]
            model = model.condition_on_observations(point, (value - centre) / scale)
            x = torch.cat([x, point])
            y = torch.cat([y, value])
    return y[:, 0]


def follow(options: argparse.Namespace) -> Figure:
    """Bayesian optimisation of Hartmann-6 with BoTorch, on a network's posterior."""
    budget = 60
    if options.quick:
        budget = 14

    hartmann = Hartmann(dim=6, negate=True)
    first = 2 * SobolEngine(6, scramble=True, seed=0).draw(12, dtype=torch.float64) - 1
    values = search(lambda x: hartmann((x + 1) / 2), first, budget)
    print(f"best of the first 12: {values[:12].max():.2f}; of all {budget}: {values.max():.2f}")

    figure, (ax,) = command.panels(1, 1, (5, 3))
    ax.plot(values, ".", values.cummax(dim=0).values, "-")
    ax.set(xlabel="evaluation", ylabel="Hartmann-6")
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    runner.run("guide-optimisation", follow, None, arguments)


if __name__ == "__main__":
    main()
