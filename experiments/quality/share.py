"""The share of the whole network's predictive variance that a subnet keeps."""

from pathlib import Path

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.shared.datasets import Examples
from experiments.shared.training import Tensors, cached


class Share:
    """Gives a subnet's variance as a share of the whole network's, when called with its indices.

    That is the variance of the centred logits, summed over the inputs `x`, at prior precision 1.
    A subnet's precision is a block of the whole network's, so one fit serves all subnets.
    """

    def __init__(self, model: nn.Module, train: Examples, x: Tensor, folder: Path) -> None:
        self._precision = cached(folder, _whole_precision, model, train)["precision"]
        jacobian, _ = sl.jacobian(model, sl.Subnet.whole(model), x)
        self._rows = (jacobian - jacobian.mean(dim=1, keepdim=True)).flatten(0, 1)
        self._whole = self._variance(torch.arange(len(self._precision)))

    def __call__(self, indices: Tensor) -> float:
        return self._variance(indices) / self._whole

    def _variance(self, indices: Tensor) -> float:
        factor = torch.linalg.cholesky(self._precision[indices][:, indices])
        rows = self._rows[:, indices].double()
        return float(torch.linalg.solve_triangular(factor, rows.T, upper=False).square().sum())


def _whole_precision(model: nn.Module, train: Examples) -> Tensors:
    whole = sl.Subnet.whole(model)
    laplace = sl.fit(model, train.batches(), "classification", whole, structure="full")
    return {"precision": laplace.precision()}
