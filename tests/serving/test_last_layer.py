"""A last layer's module is tensor code. It is compared with the exact route."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subnetlap as sl
from subnetlap.structures.kron import sizes, structure
from subnetlap.structures.last_layer import forms, marginal
from subnetlap.support import pieces
from tests.helpers.problems.serving import (
    ByHand,
    Net,
    Poisson,
    Segmenter,
    assert_same,
    exact_route,
    fitted,
    head,
    log_softmax,
)

STRUCTURES = ("full", "gram", "diag", "kron")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def check(laplace, x, kind=None):
    module = laplace.to_module()
    assert module.exportable, module.reason
    assert kind is None or type(module.summary.reader.form).__name__ == kind
    with exact_route():
        wanted = laplace.predict(x)
    with torch.inference_mode():  # so no backward pass
        assert_same(module(x), wanted)
    assert_same(module(x.clone().requires_grad_()), wanted)


@pytest.mark.covering(3)
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("step", [1, 2], ids=["whole", "part"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_each_structure(structure, step, calibrated):
    model, x = Net(), torch.randn(60, 4)
    prior = {"head.weight": 0.5, "head.bias": 3.0}
    options = {"structure": structure, "prior_precision": prior, "temperature": 2.0}
    check(fitted(model, x, "classification", head(model, step), calibrated, **options), 3 * x[:7])


def test_the_variance_of_linear_regression():
    model, x = nn.Linear(4, 1).double(), torch.randn(30, 4).double()
    laplace = sl.fit(model, [(x, model(x).detach())], "regression", noise_std=0.5)
    design = F.pad(x, (0, 1), value=1.0)
    wanted = (design @ torch.linalg.inv(4 * design.T @ design + torch.eye(5)) * design).sum(1)
    found = laplace.to_module()(x)
    torch.testing.assert_close(found["variance"][:, 0], wanted)
    torch.testing.assert_close(found["total_variance"][:, 0], wanted + 0.25)


@pytest.mark.covering(3)
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=["flat", "sequence"])
@pytest.mark.parametrize("likelihood", ["regression", "bernoulli", "heteroscedastic"])
def test_each_likelihood(likelihood, shape, calibrated):
    model, x = Net(2), torch.randn(40, *shape)
    options = {"noise_std": [0.2, 0.6]} if likelihood == "regression" else {}
    laplace = fitted(model, x, likelihood, head(model), calibrated, structure="kron", **options)
    check(laplace, 3 * torch.randn(5, *[size + (size == 3) for size in shape]))


def test_a_likelihood_of_ones_own():
    model, x = Net(2), torch.randn(40, 4)
    check(fitted(model, x, Poisson(), head(model)), x)


def squeezed(z):
    return z.squeeze()


def in_place(z):
    z /= 3
    return z.add_(1)


def signs(z):
    return z.new_ones(3) - (1 - (-z).tanh_() * torch.tensor([1.0, -2, 3]).to(z))


TAILS = {
    "log-softmax": (lambda z: log_softmax(z / 2), "classification", (4,), 3),
    "many classes": (lambda z: log_softmax(z * torch.arange(1.0, 14)), "classification", (4,), 13),
    "masked": (lambda z: z + torch.tensor([0, -1e9, 0, 0]), "classification", (4,), 4),
    "some classes": (lambda z: z[:, -1][:, [3, 0]], "classification", (3, 4), 5),
    "classes first": (lambda z: z.transpose(1, 2), "classification", (5, 4), 3),
    "squeezed": (squeezed, "regression", (4,), 1),
    "one token": (lambda z: F.softplus(z[:, 0] * 2 + 1).exp(), "regression", (3, 4), 2),
    "each token": (lambda z: z.tanh().flatten(1), "bernoulli", (3, 4), 2),
    "signs": (signs, "classification", (4,), 3),
    "in place": (in_place, "regression", (4,), 2),
}


@pytest.mark.parametrize("name", TAILS)
def test_steps_after_the_layer_are_followed(name):
    tail, likelihood, shape, outputs = TAILS[name]
    model, x = Net(outputs, tail), torch.randn(40, *shape)
    options = {"structure": "kron"} | ({"class_dim": 1} if name == "classes first" else {})
    for calibrated in False, True:
        laplace = fitted(model, x, likelihood, head(model), calibrated, **options)
        check(laplace, 2 * x[:4])
    check(laplace, x[:1])


@pytest.mark.parametrize("structure", ["full", "kron"])
@pytest.mark.parametrize("build", [ByHand, lambda: Net(bias=False), lambda: Segmenter(3)])
def test_other_forms_of_layer(build, structure):
    model = build()
    x = torch.randn(12, 2, 4, 5) if isinstance(model, Segmenter) else torch.randn(12, 4)
    check(fitted(model, x, subnet=head(model), structure=structure, class_dim=1), x[:3])


@pytest.mark.parametrize("step", [1, 2], ids=["whole", "part"])
def test_stored_rows_stay_in_data_space(monkeypatch, step):
    monkeypatch.setattr(forms, "_FEW_WEIGHTS", 0)
    model, x = Net(), torch.randn(6, 4)
    laplace = fitted(model, x, subnet=head(model, step), structure="gram", prior_precision=0.1)
    check(laplace, torch.randn(5, 4), "GramForm")


@pytest.mark.parametrize(
    "likelihood, tail, calibrated, kind",
    [
        ("classification", log_softmax, False, "DenseForm"),
        ("classification", None, True, "MarginalForm"),
        ("classification", log_softmax, True, "DenseForm"),
        ("regression", torch.tanh, True, "MarginalForm"),
    ],
)
def test_a_large_dense_posterior_keeps_what_is_read(
    monkeypatch, likelihood, tail, calibrated, kind
):
    monkeypatch.setattr(marginal, "_FEWEST_WEIGHTS", 0)
    model, x = Net(4, tail), torch.randn(40, 4)
    prior = {"head.weight": 0.5, "head.bias": 3.0}
    options = {"structure": "full", "prior_precision": prior, "temperature": 2.0}
    check(fitted(model, x, likelihood, head(model)[2:], calibrated, **options), 2 * x[:5], kind)


def test_weights_of_one_class_among_many():
    model, x = Net(9), torch.randn(20, 4)
    check(fitted(model, x, subnet=head(model)[6:12]), x, "DenseForm")


@pytest.mark.parametrize("step, kind", [(1, "KronForm"), (2, "DiagonalForm")])
def test_sketched_factors_and_a_diagonal_block_in_pieces(monkeypatch, step, kind):
    monkeypatch.setattr(structure, "largest_whole_order", lambda _: sizes._RANKS[0] // 6)
    monkeypatch.setattr(pieces, "_ELEMENTS", 2000)
    model, x = Net(20), torch.randn(80, 4)
    model.body, model.head = nn.Linear(4, 24), nn.Linear(24, 20)
    for calibrated in False, True:
        laplace = fitted(
            model, x, "classification", head(model, step), calibrated, structure="kron"
        )
        assert ("remainder" if step == 1 else "diagonal") in repr(laplace)
        check(laplace, 2 * x[:30], kind)


@pytest.mark.parametrize("tail", [None, torch.tanh])
def test_a_moved_mean_becomes_the_weights_where_that_is_exact(tail):
    model, x = Net(2, tail), torch.randn(20, 4)
    laplace = fitted(model, x, "regression", head(model, 2))
    moved = laplace.update([(x, torch.ones(20, 2))], move_mean=True)
    assert (module := moved.to_module()).exportable == (tail is None)
    assert_same(module(x), moved.predict(x))


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_bad_row_stays_its_own(calibrated):
    model, x = Net(), torch.randn(40, 4)
    module = fitted(model, x, subnet=head(model), calibrated=calibrated).to_module()
    wanted, spoilt = module(x[:3]), x[:3].index_fill(0, torch.tensor(2), torch.nan)
    for name, values in module(spoilt).items():
        assert values[2].isnan().all()
        torch.testing.assert_close(values[:2], wanted[name][:2])


def test_function_transforms_follow_the_module():
    model, other, x = Net(), Net(), torch.randn(40, 4)
    laplace, second = (fitted(m, x, subnet=head(m), calibrated=True) for m in (model, other))
    module = laplace.to_module()
    assert_same(module(x[:1]), laplace.predict(x[:1]))
    tensors = second.to_module().state_dict(keep_vars=True)
    found = torch.func.functional_call(
        module, {k: tensors[k] for k in tensors if "extra" not in k}, x[:1]
    )
    torch.testing.assert_close(found["variance"], second.predict(x[:1]).variance)
    slope = torch.func.jvp(lambda x: module(x)["variance"], (x[:1],), (x[1:2],))[1]
    wanted = torch.autograd.functional.jvp(lambda x: module(x)["variance"], x[:1], x[1:2])[1]
    torch.testing.assert_close(slope, wanted)


class Tied(Net):
    def forward(self, x):
        return self.head(self.body(x).tanh() + self.head.weight[0])


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def overwritten(z):
    z[:, 0] = z[:, 1]
    return z


NOT_LAST = {
    "centred": (lambda: Net(tail=lambda z: z - z.mean(1, keepdim=True)), "mean comes after"),
    "twice": (lambda: Net(tail=lambda z: z * z), "mul comes after"),
    "overwritten": (lambda: Net(tail=overwritten), "setitem__ comes after"),
    "tied": (Tied, "also used"),
    "branching": (Branching, "branches"),
}


@pytest.mark.parametrize("name", NOT_LAST)
def test_a_layer_that_only_looks_last_goes_through_predict(name):
    build, reason = NOT_LAST[name]
    model, x = build(), torch.randn(20, 4)
    laplace = fitted(model, x, subnet=head(model))
    module = laplace.to_module()
    assert not module.exportable and reason in repr(module)
    assert_same(module(x), laplace.predict(x))


def test_an_input_for_which_the_layer_is_not_last_is_refused():
    model = Net(tail=lambda z: z if z.shape[1] < 5 else z.cumsum(1))
    module = fitted(model, torch.randn(20, 2, 4), "regression", head(model)).to_module()
    with pytest.raises(sl.SubnetlapError, match="cumsum comes after"):
        module(torch.randn(2, 5, 4))
    with pytest.raises(sl.SubnetlapError, match="empty"):
        module(torch.randn(0, 2, 4))
