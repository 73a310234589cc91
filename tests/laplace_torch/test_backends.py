import copy
import pickle
from collections import UserDict

import pytest
import torch
from laplace import Laplace, likelihoods
from laplace.curvature import CurvlinopsEF, CurvlinopsGGN, GGNInterface
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import subnetlap as sl
from subnetlap.laplace_torch import SubnetEF, SubnetGGN
from tests.helpers.problems.laplace_torch import (
    conv_net,
    inputs,
    loader,
    shuffled_indices,
    token_net,
)
from tests.helpers.state import unchanged

PAIRS = pytest.mark.parametrize(
    "pair", [(SubnetGGN, CurvlinopsGGN), (SubnetEF, CurvlinopsEF)], ids=["ggn", "ef"]
)
WEIGHTS = torch.tensor([0.5, 2.0, 1.0], dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Cauchy(likelihoods.Likelihood):
    """A user's own, whose Hessian is indefinite."""

    name = "cauchy"

    def distribution(self, f):
        return torch.distributions.Cauchy(f, 1.0, validate_args=False)

    def inverse_link(self, f):
        return f

    def output_hessian(self, f, y=None):
        squares = (y - f).square()
        return torch.diag_embed(0.1 * (1 - squares) / (1 + squares) ** 2)


def labels(f, ignored=None):
    y = torch.randint(3, f.shape[:-1])
    if ignored is not None:
        y.view(-1)[::3] = ignored
    return y


LIKELIHOODS = {
    "labels": ("classification", lambda f: labels(f, -100)),
    "soft": (nn.CrossEntropyLoss(WEIGHTS), lambda f: torch.randn_like(f).softmax(dim=-1)),
    "options": (
        nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, label_smoothing=0.1),
        lambda f: labels(f, 1),
    ),
    "regression": ("regression", torch.randn_like),
    "noises": (likelihoods.GaussianLikelihood(sigma_noise=WEIGHTS), torch.randn_like),
    "bernoulli": (nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS.flip(0)), torch.rand_like),
    "own": (Cauchy(), torch.randn_like),
}


def fit_both(pair, model, likelihood, data, structure="full", **options):
    indices, fitted = shuffled_indices(model), []
    for backend in pair:
        laplace = Laplace(
            model, likelihood, "subnetwork", structure, indices, backend=backend, **options
        )
        torch.manual_seed(1)
        laplace.fit(data)
        fitted.append(laplace)
    return fitted


def assert_same(ours, theirs, x):
    assert_close(ours.H, theirs.H, rtol=1e-9, atol=1e-11)
    assert_close(ours.log_marginal_likelihood(), theirs.log_marginal_likelihood())
    assert_close(*(la(x, generator=torch.Generator().manual_seed(0)) for la in (ours, theirs)))


@PAIRS
@pytest.mark.parametrize(("net", "structure"), [(conv_net, "full"), (token_net, "diag")])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_fit_predict_and_evidence_match_the_default_backend(name, net, structure, pair):
    (likelihood, targets), model, x = LIKELIHOODS[name], net(), inputs()
    options = {"temperature": 2.0, "sigma_noise": 0.5 if name == "regression" else 1.0}
    data = loader(x, targets(model(x).detach()))
    ours, theirs = fit_both(pair, model, likelihood, data, structure, **options)
    assert_same(ours, theirs, x)
    assert set(ours.backend.plan.engines.values()) <= {"layerwise", "forward"}


@pytest.mark.filterwarnings("ignore:By default")
@pytest.mark.parametrize("method", ["marglik", "gridsearch"])
def test_prior_tuning_matches(method):
    data = loader(inputs(), torch.randint(3, (7,)))
    fitted = fit_both((SubnetGGN, CurvlinopsGGN), conv_net(), "classification", data)
    options = {"n_steps": 5} if method == "marglik" else {"val_loader": data, "grid_size": 4}
    for laplace in fitted:
        laplace.optimize_prior_precision(method=method, **options)
    assert_close(fitted[0].prior_precision, fitted[1].prior_precision)


class MeanAndVariance(nn.Sequential):
    def forward(self, x):
        mean, spread = super().forward(x).chunk(2, dim=-1)
        return mean, spread.exp()


class Reward(nn.Sequential):
    def forward(self, x):
        if x.ndim == 2:
            return super().forward(x)
        return super().forward(x.flatten(0, 1)).view(-1, 2)


@PAIRS
def test_heteroscedastic_and_reward_models_match(pair):
    x = inputs()
    data = loader(x, torch.randn(7, 2).double())
    assert_same(*fit_both(pair, MeanAndVariance(conv_net(4)), nn.GaussianNLLLoss(), data), x)
    reward = Reward(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    data = loader(x, torch.randint(2, (7,)))
    assert_same(*fit_both(pair, reward, "reward_modeling", data), x[:, 0])


class Tokens(UserDict):
    @property
    def values_in(self):
        return self["input_ids"]


class FromMapping(nn.Sequential):
    def forward(self, data):
        return super().forward(data.values_in if self.by_attribute else data["input_ids"])


@pytest.mark.parametrize("kind", [dict, Tokens])
def test_a_mapping_is_passed_as_one_argument_of_its_own_class(kind):
    model, x, y = FromMapping(conv_net()), inputs(), torch.randint(3, (7,))
    model.by_attribute = kind is Tokens
    data = DataLoader(range(7), 4, collate_fn=lambda rows: kind(input_ids=x[rows], labels=y[rows]))
    fitted = fit_both((SubnetGGN, CurvlinopsGGN), model, "classification", data)
    assert_same(*fitted, kind(input_ids=x))


@pytest.mark.parametrize("samples", [1, 5])
@pytest.mark.parametrize("name", ["labels", "noises", "own"])
def test_the_stochastic_fisher_draws_what_laplace_torch_draws(name, samples):
    (likelihood, targets), model, x = LIKELIHOODS[name], token_net(), inputs()
    options = {"backend_kwargs": {"stochastic": True, "num_samples": samples}}
    data = loader(x, targets(model(x).detach()))
    assert_same(*fit_both((SubnetGGN, GGNInterface), model, likelihood, data, **options), x)


def test_the_stochastic_fisher_refuses_options_that_it_would_ignore():
    backend = SubnetGGN(conv_net(), nn.CrossEntropyLoss(WEIGHTS), stochastic=True)
    with pytest.raises(ValueError, match="weight"):
        backend.full(inputs(), torch.randint(3, (7,)))


@PAIRS
@pytest.mark.parametrize("weights", ["all", "last_layer"])
def test_without_indices_it_serves_the_other_subsets(weights, pair):
    model, x = conv_net(), inputs()
    data = loader(x, torch.randint(3, (7,)))
    fitted = [Laplace(model, "classification", weights, "diag", backend=each) for each in pair]
    for laplace in fitted:
        laplace.fit(data)
    assert_same(*fitted, x)


@PAIRS
@pytest.mark.parametrize(
    ("net", "memory_limit"),
    [
        (conv_net, 2**30),
        (token_net, 2000),
        (lambda: nn.Sequential(conv_net(1), nn.Flatten(0)), 2**30),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_each_method_matches_and_leaves_the_model_alone(net, memory_limit, pair):
    model, x = net(), inputs()
    y = torch.randn_like(model(x))
    ours = pair[0](model, "regression", memory_limit=memory_limit)
    theirs = pair[1](model, "regression")
    for _ in range(2):  # the indices arrive after construction, and may be replaced
        ours.subnetwork_indices = theirs.subnetwork_indices = shuffled_indices(model)
        for method, given in [("jacobians", [x]), *((m, [x, y]) for m in ("gradients", "full"))]:
            with unchanged(model), torch.inference_mode():
                found = getattr(ours, method)(*(each.clone() for each in given))
            assert_close(found, getattr(theirs, method)(*given))


@pytest.mark.parametrize("shape", [(7,), (7, 2)])
def test_selected_outputs_match_and_are_differentiable_in_the_input(shape):
    model, x, outputs = conv_net(), inputs().requires_grad_(), torch.randint(3, shape)
    indices, results = shuffled_indices(model), []
    for kind in (SubnetGGN, CurvlinopsGGN):
        backend = kind(model, "classification", subnetwork_indices=indices)
        assert not backend.selected_output_jacobians(x, outputs)[0].requires_grad
        rows, f = backend.selected_output_jacobians(x, outputs, enable_backprop=True)
        results.append((rows, f, torch.autograd.grad(rows.square().sum() + f.sum(), x)))
    assert_close(*results)


def test_enable_backprop_gives_the_same_input_gradients():
    x, slopes = inputs(), []
    data = loader(x, torch.randn(7, 3).double())
    for laplace in fit_both((SubnetGGN, CurvlinopsGGN), conv_net(), "regression", data):
        laplace.enable_backprop, leaf = True, x.clone().requires_grad_()
        mean, covariance = laplace(leaf, joint=True)
        slopes.append(torch.autograd.grad(mean.sum() + covariance.square().sum(), leaf))
    assert_close(*slopes)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_predicts_with_its_own_model(clone):
    x = inputs()
    (laplace,) = fit_both([SubnetGGN], conv_net(), "classification", loader(x, labels(x[:, 0])))
    expected, twin = laplace(x), clone(laplace)
    nn.init.zeros_(laplace.model[0].weight)
    assert_close(twin(x), expected)
    assert not torch.allclose(laplace(x), expected)


def test_later_batches_take_one_forward_pass_each():
    model, calls = conv_net(), []
    backend = SubnetGGN(model, "classification", subnetwork_indices=shuffled_indices(model))
    for _ in range(2):  # the guards run the first eight examples alone
        backend.full(inputs(), torch.randint(3, (7,)))
    model.register_forward_hook(lambda *_: calls.append(1))
    backend.full(inputs(), torch.randint(3, (7,)))
    assert len(calls) == 1


def test_bad_input_is_refused():
    model, x, y = conv_net(), inputs(), torch.randint(3, (7,))
    with pytest.raises(sl.SubnetlapError, match="0..66"):
        SubnetGGN(model, "classification", subnetwork_indices=torch.tensor([67])).jacobians(x)
    backend = SubnetGGN(model, "classification")
    with pytest.raises(sl.SubnetlapError, match="batch size"):
        backend.selected_output_jacobians(x, y[:3])
    with pytest.raises(sl.SubnetlapError, match="0..2"):
        backend.selected_output_jacobians(x, y + 3)
    x[5] = torch.nan
    with pytest.raises(sl.SubnetlapError, match="row 5"):
        backend.full(x, y)
