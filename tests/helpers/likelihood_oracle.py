"""The posterior that autograd finds for any negative log-likelihood."""

import torch
from torch.autograd.functional import hessian

from tests.helpers import oracle


def curvature(p, nll):
    """Σ JᵀΛJ, where Λ is autograd's Hessian of the summed `nll(f)` in all outputs at once."""
    J, f = p.jacobian
    rows = J.flatten(0, -2)
    return rows.T @ hessian(nll, f).reshape(len(rows), len(rows)) @ rows


def assert_posterior(p, laplace, nll, G=None):
    """Precision, evidence and output variance under a unit prior."""
    precision = (curvature(p, nll) if G is None else G) + p.eye
    evidence = -nll(p.jacobian[1]) - (p.theta.square().sum() + torch.logdet(precision)) / 2
    oracle.assert_matches(laplace.precision(), precision)
    oracle.assert_matches(laplace.log_evidence(), evidence)
    p.assert_predicted(laplace.predict(p.x), precision)


def assert_empirical_fisher(p, laplace, nll):
    J, f = p.jacobian
    slopes = torch.func.grad(nll)(f).reshape(len(f), 1, -1)
    gradients = (slopes @ J.reshape(len(f), -1, J.shape[-1])).squeeze(1)
    assert_posterior(p, laplace, nll, gradients.T @ gradients)


def assert_all_curvatures(p, nll, G=None, **options):
    """The exact GGN in both spaces, the empirical Fisher, and the Monte Carlo estimate."""
    for structure in "full", "gram":
        assert_posterior(p, p.fit(structure=structure, **options), nll, G)
    assert_empirical_fisher(p, p.fit(curvature="ef", **options), nll)
    exact = curvature(p, nll) if G is None else G
    estimate = p.fit(curvature="mc", mc_samples=6000, **options).precision().cpu() - p.eye
    # At this many draws the error is about 2%.
    assert (estimate - exact).norm() < 0.05 * exact.norm()
