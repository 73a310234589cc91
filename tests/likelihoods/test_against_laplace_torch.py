"""The same numbers as laplace-torch's subnetwork Laplace with its default backend."""

import pytest
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import oracle
from tests.helpers.problems.labelled import convolutional


@pytest.mark.parametrize("structure", ["full", "gram", "diag"])
@pytest.mark.parametrize(("likelihood", "noise"), [("classification", 1.0), ("regression", 0.5)])
def test_precision_evidence_and_covariance(likelihood, noise, structure):
    from laplace import Laplace

    p = convolutional(likelihood)
    ours = p.fit(structure=structure, prior_precision=2.0, noise_std=noise, temperature=4.0)
    theirs = Laplace(
        p.model,
        likelihood,
        subset_of_weights="subnetwork",
        hessian_structure="diag" if structure == "diag" else "full",
        subnetwork_indices=p.indices,
        prior_precision=2.0,
        sigma_noise=noise,
    )
    theirs.fit(DataLoader(TensorDataset(p.x, p.y), batch_size=4))
    oracle.assert_matches(
        ours.replace(temperature=1).log_evidence(), theirs.log_marginal_likelihood()
    )

    theirs.temperature = 4.0
    precision = theirs.posterior_precision
    oracle.assert_matches(ours.precision(), precision.diag() if structure == "diag" else precision)
    covariance = theirs.functional_variance(p.jacobian[0])
    oracle.assert_matches(ours.predict(p.x).covariance, covariance)
