"""laplace-torch's selectors and posteriors, run by its own code on a copy of the model.

Where it needs Jacobians in all weights it gets its BackPACK backend, because the default one's time
for each example grows with the batch.
"""

import copy
import warnings
from typing import TYPE_CHECKING
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.shared.datasets import Examples
from experiments.shared.training import Tensors

if TYPE_CHECKING:
    from laplace import BaseLaplace

MASKS = ("random", "magnitude", "diagonal variance", "SWAG")


def mask_scores(model: nn.Module, train: Examples, mask: str, seed: int, quick: bool) -> Tensors:
    """Return the "scores" (P,) of one of its masks, at its default settings."""
    from laplace import DiagLaplace, curvature, utils

    model = copy.deepcopy(model)
    loader = _loader(train, 128, shuffle=True)
    swag = {"swag_n_snapshots": 2} if quick else {}
    masks = {
        "random": lambda: utils.RandomSubnetMask(model, 1),
        "magnitude": lambda: utils.LargestMagnitudeSubnetMask(model, 1),
        "diagonal variance": lambda: utils.LargestVarianceDiagLaplaceSubnetMask(
            model, 1, DiagLaplace(model, "classification", backend=curvature.BackPackGGN)
        ),
        "SWAG": lambda: utils.LargestVarianceSWAGSubnetMask(model, 1, **swag),
    }
    torch.manual_seed(seed)
    return {"scores": masks[mask]().compute_param_scores(loader).detach()}


def top(scores: Tensor, size: int) -> Tensor:
    """Return the ascending indices of the largest scores, as its masks choose them."""
    return scores.argsort(descending=True)[:size].sort().values


def fit(model: nn.Module, train: Examples, indices: Tensor | None = None) -> "BaseLaplace":
    """Fit its subnetwork Laplace, or without `indices` its default: Kronecker, last layer."""
    from laplace import Laplace, curvature

    subnetwork = {
        "subset_of_weights": "subnetwork",
        "hessian_structure": "full",
        "subnetwork_indices": indices,
        "backend": curvature.BackPackGGN,
    }
    arguments = {} if indices is None else subnetwork
    laplace = Laplace(copy.deepcopy(model), "classification", **arguments)
    laplace.fit(_loader(train))
    return laplace


def tune(laplace: "BaseLaplace", validation: Examples, steps: int) -> None:
    """Run its grid search on validation NLL: `steps` priors from 1e-4 to 1e8, then near the best.

    It would compute the Jacobians anew for each prior. Keeping them only saves it time.
    """
    compute = laplace.backend.jacobians
    kept = {}

    def jacobians(x: Tensor, **options: object) -> tuple[Tensor, Tensor]:
        key = x.detach().numpy().tobytes()
        if key not in kept:
            kept[key] = compute(x, **options)
        return kept[key]

    centre = 2.0  # of the range, as a power of ten
    reach = 6.0
    for _ in range(2):
        with warnings.catch_warnings(), patch.object(laplace.backend, "jacobians", jacobians):
            warnings.filterwarnings("ignore", "By default `link_approx`")
            laplace.optimize_prior_precision(
                method="gridsearch",
                val_loader=_loader(validation),
                log_prior_prec_min=centre - reach,
                log_prior_prec_max=centre + reach,
                grid_size=steps,
            )
        centre = float(laplace.prior_precision.log10())
        reach = 2 * reach / (steps + 1)


def predict(laplace: "BaseLaplace", x: Tensor) -> Tensor:
    """Return probabilities (batch, classes) by its default link, the probit."""
    return torch.cat([laplace(batch).detach() for batch in x.split(64)])


def _loader(data: Examples, batch: int = 64, shuffle: bool = False) -> DataLoader:
    return DataLoader(TensorDataset(*data), batch_size=batch, shuffle=shuffle)
