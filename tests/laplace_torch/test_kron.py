"""`hessian_structure="kron"` on our backend, against laplace-torch's default one."""

import pytest
import torch
from laplace import Laplace
from torch import nn
from torch.testing import assert_close

import subnetlap as sl
from subnetlap.laplace_torch import SubnetGGN
from tests.helpers import oracle
from tests.helpers.problems.laplace_torch import loader
from tests.helpers.problems.posterior import normal, seeded, targets


def images():
    layers = (
        nn.Conv2d(2, 3, (2, 3), padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(60, 4, bias=False),
    )
    return seeded(nn.Sequential(*layers, nn.Tanh(), nn.Linear(4, 3)), 0.3), normal(7, 2, 4, 4)


def tokens():
    return seeded(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))), normal(7, 3, 4)


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize("make, subset", [(images, "all"), (images, "last_layer"), (tokens, "all")])
def test_factors_evidence_and_predictions_are_the_default_backends(make, likelihood, subset):
    results = []
    for backend in SubnetGGN, None:
        model, x = make()
        y = targets(model(x), likelihood)
        if y.shape == (7, 3) and likelihood == "classification":
            y[2], y[:, 2] = -100, -100
        la = Laplace(model, likelihood, subset, "kron", backend=backend)
        la.fit(loader(x, y))
        blocks = [
            torch.kron(*(f.contiguous() for f in b)) if b[1:] else b[0] for b in la.H_facs.kfacs
        ]
        results.append((blocks, la.log_marginal_likelihood(), la(x)))
    assert_close(*results)


def test_a_norm_layer_gets_exact_blocks_and_a_grouped_convolution_is_refused():
    model, x = (
        seeded(nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 3))),
        normal(7, 4),
    )
    la = Laplace(model, "classification", "all", "kron", backend=SubnetGGN)
    la.fit(loader(x, torch.arange(7) % 3))
    wanted = oracle.ggn(*oracle.jacobian(model, x, range(25, 30)), "classification")
    oracle.assert_matches(la.H_facs.kfacs[2][0], wanted)
    grouped = seeded(nn.Sequential(nn.Conv1d(2, 4, 4, groups=2), nn.Flatten()))
    la = Laplace(grouped, "classification", "all", "kron", backend=SubnetGGN)
    with pytest.raises(sl.UnsupportedModelError, match="0.weight.*Freeze it"):
        la.fit(loader(normal(7, 2, 4), torch.arange(7) % 3))
