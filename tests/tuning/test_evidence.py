"""The one function of the evidence, against new fits at the priors and noises it stands for."""

import numpy as np
import pytest
import torch

import subnetlap as sl
from subnetlap.posterior.evidence import common_log_det
from subnetlap.structures.responses import SearchSpace, log_det_near
from subnetlap.tuning.search import ByAutograd
from subnetlap.tuning.space import Space
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import every_structure, mlp, normal

X, Y = normal(12, 4), normal(12, 3, seed=1)
NOISES = np.array([0.5, 1.0, 3.0])


def fit(structure, log_priors, log_noises, heads=False, **options):
    """Two layers with a prior each, and three outputs or heads with a noise each."""
    priors = dict(zip(["0", "2"], np.exp(log_priors) * np.array([2.0, 0.5]), strict=True))
    noises = tuple((np.exp(log_noises) * NOISES).tolist())
    options |= {"structure": structure, "prior_precision": priors, "temperature": 0.7}
    if not heads:
        return sl.fit(mlp(), [(X, Y)], "regression", range(51), noise_std=noises, **options)
    options |= {"noise_std": noises, "output": lambda f: f.unbind(1)}
    return sl.fit(mlp(), [(X, Y.unbind(1))], ("regression",) * 3, range(51), **options)


def assert_value_and_slopes(evidence, refitted, point):
    value, slopes = evidence(point)
    assert_matches(value, refitted(point))
    steps = 1e-5 * np.eye(len(point))
    differences = [float(refitted(point + step) - refitted(point - step)) for step in steps]
    assert_matches(slopes, np.array(differences) / 2e-5, 1e-6)


@every_structure
@pytest.mark.parametrize("heads", [False, True], ids=["outputs", "heads"])
def test_a_factor_for_each_layer_and_each_noise(structure, heads):
    state = fit(structure, 0, 0, heads)._state
    groups, point = [0, 0, 1, 1], np.array([0.4, -1.0, 0.3, -0.6, 0.9])
    space = Space((1e-4, 1e8), ["0", "2"], groups, tunes_noise=True, by_noise_group=True, noises=3)
    log_det = log_det_near(state.covariance, SearchSpace(groups, by_noise_group=True))
    with_slopes = ByAutograd(log_det, space, torch.device("cpu"))
    evidence = state.evidence(with_slopes, groups, by_noise_group=True)
    assert_matches(evidence(0 * point)[0], state.log_evidence())
    assert_matches(evidence(point)[0], space.moved(state, point).log_evidence())
    assert_value_and_slopes(
        evidence, lambda logs: fit(structure, logs[:2], logs[2:], heads).log_evidence(), point
    )


@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
@pytest.mark.parametrize("curvature", ["ggn", "ef"])
def test_common_factors_from_one_spectrum(structure, curvature):
    state = fit(structure, 0, 0, curvature=curvature)._state
    assert_value_and_slopes(
        state.evidence(common_log_det(state.covariance)),
        lambda logs: fit(structure, *logs, curvature=curvature).log_evidence(),
        np.array([0.8, -0.3]),
    )
