import pytest
import torch
from laplace import DiagSubnetLaplace, FullSubnetLaplace
from laplace.curvature import GGNInterface
from torch import nn
from torch.testing import assert_close

import subnetlap as sl
from subnetlap.laplace_torch import to_laplace_torch
from tests.helpers.problems.laplace_torch import conv_net, inputs, loader, token_net
from tests.helpers.state import unchanged

INDICES = [20, 3, 17, 0, 16]  # on both sides of the frozen tensor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def labels(f):
    return torch.randint(3, f.shape[:-1])


CASES = [
    ("classification", labels, {"structure": "gram"}),
    ("classification", labels, {"structure": "diag", "curvature": "mc"}),
    (sl.likelihoods.Categorical([1, 2, 3], ignore_index=0), labels, {"temperature": 2}),
    (sl.likelihoods.Bernoulli(2.0), torch.rand_like, {"prior_precision": [1, 2, 3, 4, 5]}),
    ("regression", torch.randn_like, {"noise_std": 0.3, "prior_mean": [1, 0, 1, 0, 2]}),
    ("regression", torch.randn_like, {"noise_std": 0.3, "curvature": "ef", "temperature": 2}),
    ("regression", torch.randn_like, {"noise_std": [0.3, 1, 2], "temperature": 2}),
    ("regression", torch.randn_like, {"noise_std": [0.3, 1, 2], "curvature": "ef"}),
]


@pytest.mark.parametrize("net", [conv_net, token_net])
@pytest.mark.parametrize(("likelihood", "targets", "options"), CASES)
def test_the_export_has_the_same_covariances_and_evidence(likelihood, targets, options, net):
    model, x = net(), inputs()
    ours = sl.fit(model, [(x, targets(model(x).detach()))], likelihood, INDICES, **options)
    if likelihood == "regression":
        ours = ours.replace(noise_std=1.5 * ours.noise_std)
    with unchanged(model):
        theirs = to_laplace_torch(ours)
    assert type(theirs) is (DiagSubnetLaplace if ours.structure == "diag" else FullSubnetLaplace)
    assert_close(theirs.log_marginal_likelihood(), ours.log_evidence())
    jacobian = GGNInterface.jacobians(theirs.backend, x)[0]
    variance = theirs.functional_variance(jacobian).diagonal(dim1=-2, dim2=-1)
    prediction = ours.predict(x, link="probit")
    assert_close(variance, prediction.variance)
    if likelihood == "regression":
        assert_close(theirs(x, diagonal_output=True), (prediction.mean, prediction.variance))
    else:
        assert_close(theirs(x), prediction.probs)


def test_a_loaded_posterior_is_exported_with_an_input_and_can_go_on_fitting(tmp_path):
    model, x, y = conv_net(), inputs(), torch.randint(3, (7,))
    ours = sl.fit(model, [(x, y)], "classification", INDICES)
    ours.save(tmp_path / "posterior")
    loaded = sl.load(tmp_path / "posterior", model)
    with pytest.raises(sl.SubnetlapError, match="pass an input"):
        to_laplace_torch(loaded)
    theirs = to_laplace_torch(loaded, x)
    theirs.fit(loader(-x, y), override=False)
    assert_close(theirs.log_marginal_likelihood(), ours.update([(-x, y)]).log_evidence())


class Laplacian:
    def log_prob(self, outputs, targets):
        return -(outputs - targets).cosh().log()


@pytest.mark.parametrize(
    ("reason", "net", "likelihood", "y", "options"),
    [
        ("frozen", conv_net, "regression", torch.zeros(7, 3), {"subnet": [12]}),
        ("classes last", token_net, "classification", torch.zeros(7, 3), {"class_dim": 1}),
        ("last axis", token_net, "regression", torch.zeros(7, 2, 3), {"noise_std": [[1], [2]]}),
        ("logarithms", lambda: conv_net(2), "heteroscedastic", torch.zeros(7), {}),
        ("own likelihood", conv_net, Laplacian(), torch.zeros(7, 3), {}),
        ("batch, 1", lambda: nn.Sequential(conv_net(1), nn.Flatten(0)), "regression", [0] * 7, {}),
    ],
)
def test_what_has_no_counterpart_is_refused(reason, net, likelihood, y, options):
    laplace = sl.fit(net(), [(inputs(), y)], likelihood, **{"subnet": INDICES} | options)
    with pytest.raises(sl.SubnetlapError, match=reason):
        to_laplace_torch(laplace)


def test_keyword_inputs_and_changed_models_are_refused():
    model = conv_net()
    laplace = sl.fit(model, [{"input": inputs(), "labels": [0] * 7}], "classification", INDICES)
    with pytest.raises(sl.SubnetlapError, match="keywords"):
        to_laplace_torch(laplace)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(sl.StalePosteriorError):
        to_laplace_torch(laplace)
