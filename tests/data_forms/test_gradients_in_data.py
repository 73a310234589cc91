"""An update takes its inputs as constants, and says so."""

import warnings

import pytest
import torch

import subnetlap as sl
from tests.helpers.problems.labelled import dense


def test_an_update_warns_that_it_drops_the_gradients_of_its_inputs():
    p = dense()
    laplace, x = p.fit(), p.x.clone().requires_grad_()
    for data in x, [(x, p.y)]:
        with pytest.warns(sl.SubnetlapWarning, match="require gradients.*detach"):
            updated = laplace.update(data)
    with warnings.catch_warnings(action="error"), torch.no_grad():
        assert torch.equal(laplace.update(x).precision(), updated.precision())
