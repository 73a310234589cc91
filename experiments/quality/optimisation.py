"""Bayesian optimisation with the guide's network, beside a Gaussian process and random search.

All start from the same 12 Sobol points, and both models go through the guide's loop.
The network's recipe was chosen on Hartmann-6, with other seeds.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Normalize
from botorch.test_functions import Hartmann, Levy, SyntheticTestFunction
from botorch.utils.transforms import unnormalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from matplotlib.figure import Figure
from torch import Tensor

from experiments.guides.optimisation import search
from experiments.shared import command
from experiments.shared.tables import mean_and_error, table

# From an objective on [-1, 1], the first points (n, d) and a budget, to that many values.
Method = Callable[[Callable[[Tensor], Tensor], Tensor, int], Tensor]

FIRST_POINTS = 12
SEEDS = 6
# Each function to maximise, with its number of evaluations.
FUNCTIONS = {
    "Hartmann-6": (Hartmann(dim=6, negate=True), 60),
    "Levy-4": (Levy(dim=4, negate=True), 32),
}


def gaussian_process(x: Tensor, y: Tensor) -> Model:
    """BoTorch's default model, which fits a lengthscale for each input."""
    bounds = x.new_tensor([[-1], [1]]).expand(2, x.shape[1])
    model = SingleTaskGP(x, y, input_transform=Normalize(x.shape[1], bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def at_random(objective: Callable[[Tensor], Tensor], x: Tensor, budget: int) -> Tensor:
    """Go on with uniform points."""
    more = 2 * torch.rand(budget - len(x), x.shape[1], dtype=x.dtype) - 1
    return objective(torch.cat([x, more]))


METHODS: dict[str, Method] = {
    "subnetlap": search,
    "GP": partial(search, train=gaussian_process),
    "random": at_random,
}


def best_so_far(function: SyntheticTestFunction, budget: int, method: Method, seed: int) -> Tensor:
    """The best value after each evaluation of one run, (budget,)."""
    torch.manual_seed(seed)
    sobol = torch.quasirandom.SobolEngine(function.dim, scramble=True, seed=seed)
    first = 2 * sobol.draw(FIRST_POINTS, dtype=torch.float64) - 1
    values = method(lambda x: function(unnormalize((x + 1) / 2, function.bounds)), first, budget)
    return values.cummax(dim=0).values


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """A line for each function and method, and the mean curves."""
    seeds = range(options.seed, options.seed + (1 if options.quick else SEEDS))
    figure, axes = command.panels(1, len(FUNCTIONS), (9, 3.5))
    lines = []
    for (name, (function, budget)), ax in zip(FUNCTIONS.items(), axes, strict=True):
        budget = FIRST_POINTS + 1 if options.quick else budget
        for label, method in METHODS.items():
            runs = [command.timed(best_so_far, function, budget, method, seed) for seed in seeds]
            curves, seconds = zip(*runs, strict=True)
            best = [float(curve[-1]) for curve in curves]
            command.note(f"{name}, {label}: {', '.join(f'{value:.2f}' for value in best)}")
            scores = mean_and_error(best, 2), f"{min(best):.2f}", f"{statistics.fmean(seconds):.0f}"
            lines.append([f"{name}, {label}", budget, *scores])
            ax.plot(range(1, budget + 1), torch.stack(curves).mean(dim=0), label=label)
        ax.set(title=name, xlabel="evaluations", ylabel="best value")
    command.legend_below(figure, len(METHODS))
    return table(["", "evaluations", "best value", "worst seed", "CPU s a run"], lines), figure


def main(arguments: Sequence[str] | None = None) -> None:
    command.run("optimisation", experiment, command.parser(__doc__, None).parse_args(arguments))


if __name__ == "__main__":
    main()
