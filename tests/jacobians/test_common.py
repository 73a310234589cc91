"""Functions of weights alone stay on the layer-wise engine, and exact, at any batch size."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.kron_oracle import assert_one_gaussian, curvature_of
from tests.helpers.operations import recorded
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.labelled import problem
from tests.helpers.problems.posterior import normal, seeded
from tests.helpers.second_device.comparing import assert_same_on_devices
from tests.helpers.zoo.case import Net
from tests.helpers.zoo.common import STEPS, USES, WIDTH, model_with

pytestmark = pytest.mark.filterwarnings("ignore:The outputs never depended")


def every_weight(model):
    return torch.arange(sum(weight.numel() for weight in model.parameters()))


def assert_layerwise_and_exact(model, x, indices=None, tolerance=1e-9):
    """Forced, the engine refuses where it would otherwise hand a tensor on."""
    indices = every_weight(model) if indices is None else indices
    J, f = sl.jacobian(model, indices, x, "layerwise")
    wanted = oracle.jacobian(model, x, indices)
    assert_matches(J, wanted[0], tolerance)
    assert_matches(f, wanted[1], tolerance)


@pytest.mark.parametrize("use", USES)
def test_batches_of_one_and_of_the_other_axes_lengths(use, device):
    model, x = model_with(USES[use]).to(device), normal(6, STEPS, WIDTH).to(device)
    J, _ = oracle.jacobian(model, x, every_weight(model))
    indices = J.abs().sum(dim=(0, 1)).nonzero().flatten()
    indices = indices[: None if len(use) % 2 else -1]  # whole tensors, or also part of one
    plan = sl.plan(model, indices, x)
    for size in 1, STEPS, WIDTH, 6:
        assert_matches(sl.jacobian(model, indices, x[:size], plan)[0], J[:size, :, indices])
    assert set(plan.findings.engines.values()) == {"layerwise"}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(list(USES)), min_size=2, max_size=2), st.integers(1, 5), st.data())
def test_two_uses_of_the_same_weights_add_up(names, examples, data):
    def use(m, x):
        first, second = (USES[name](m, x).flatten(1) for name in names)
        return first * second.sin().sum(dim=1, keepdim=True)

    model = model_with(use)
    indices = every_weight(model)[data.draw(st.integers(0, 2)) :: data.draw(st.integers(1, 3))]
    assert_layerwise_and_exact(model, normal(examples, STEPS, WIDTH), indices)


@settings(max_examples=16, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries(
        dict.fromkeys(("bias", "add_bias_kv", "add_zero_attn", "batch_first"), st.booleans())
    ),
    st.sampled_from(["self", "cross", "narrow keys"]),
    st.sampled_from(["none", "causal", "learned", "learned by head"]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.integers(1, 4),
)
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_multihead_attention(options, inputs, mask, flags, examples):
    padded, need_weights, average = flags

    def run(self, x):
        arrange = (lambda t: t) if options["batch_first"] else (lambda t: t.transpose(0, 1))
        query = arrange(x)
        key = {"self": query, "cross": query.sin(), "narrow keys": query[..., :2]}[inputs]
        pairs = {
            "none": None,
            "causal": torch.ones(3, 3, dtype=torch.bool).triu(1),
            "learned": self.pairs[0].tanh(),
            "learned by head": self.pairs.repeat(len(x), 1, 1),
        }[mask]
        padding = (x[..., 0] > 0) & (torch.arange(3) > 0) if padded else None
        mixed, weights = self.attention(
            query, key, key, padding, need_weights, pairs, average, mask == "causal"
        )
        outputs = arrange(mixed).sum(dim=1)[:, :2]
        return outputs + weights.flatten(1)[:, 3:5] if need_weights else outputs

    width = 2 if inputs == "narrow keys" else 4
    attention = nn.MultiheadAttention(4, 2, kdim=width, vdim=width, **options)
    model = seeded(Net(run, attention=attention, pairs=nn.Parameter(torch.ones(2, 3, 3))))
    assert_layerwise_and_exact(model, normal(examples, 3, 4))


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_layer_with_as_many_steps_as_examples(batch_first, device):
    def run(self, x):
        return self.layer(x)[:, 0] if batch_first else self.layer(x.transpose(0, 1))[0]

    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=batch_first)
    assert_layerwise_and_exact(seeded(Net(run, layer=layer)).to(device), normal(3, 3, 4))


def test_a_bias_that_lands_on_the_wrong_axis_is_caught():
    """The examples lie on axis 2, which is as long as axis 0."""
    use = lambda m, x: (x.permute(2, 1, 0) * m.scalar.exp()).cumsum(0).permute(2, 1, 0)  # noqa: E731
    model, x = model_with(use), normal(WIDTH, STEPS, WIDTH)
    subnet = sl.select.Named("scalar")(model)
    assert "not the example" in sl.plan(model, subnet, x).reasons["scalar"]
    assert_matches(sl.jacobian(model, subnet, x)[0], oracle.jacobian(model, x, subnet.indices)[0])


@pytest.mark.parametrize("examples", [1, 4])
@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: torch.cdist(x, m.layer.weight),
        lambda m, x: torch.cdist(m.layer(x), normal(40, WIDTH), p=1),
        lambda m, x: x @ torch.cdist(m.layer.weight, normal(40, WIDTH), p=1),
    ],
    ids=["to prototypes", "after a layer", "of weights alone"],
)
def test_distances_whose_batched_backward_pass_torch_gets_wrong(use, examples):
    """The layer-wise engine batches its directions only where there are many."""
    model, x = seeded(Net(use, layer=nn.Linear(WIDTH, WIDTH)).double()), normal(examples, WIDTH)
    indices = every_weight(model)
    assert_matches(sl.jacobian(model, indices, x)[0], oracle.jacobian(model, x, indices)[0])


def test_a_shared_layer_that_reaches_the_outputs_past_the_rules_is_caught():
    def late(m, x):  # the same function, by a way that a trial on two examples does not see
        positions = m.table(torch.arange(STEPS))
        if len(x) > 2:
            return torch.cdist(x, positions) + positions[:, :3]
        return (x[:, :, None] - positions).norm(dim=3) + positions[:, :3]

    model, x = model_with(late), normal(5, STEPS, WIDTH)
    subnet = sl.select.Named("table")(model)
    plan = sl.plan(model, subnet, x)
    assert plan.engines == {"table.weight": "layerwise"}
    J = oracle.jacobian(model, x, subnet.indices)[0]
    assert_matches(sl.jacobian(model, subnet, x, plan)[0], J)
    with pytest.raises(sl.UnsupportedModelError, match="no rule covers"):
        sl.jacobian(model, subnet, x, "layerwise")


def test_a_scalar_keeps_the_activations_precision():
    use = lambda m, x: F.linear(x.bfloat16() / m.scalar.exp(), m.matrix.bfloat16()).float()  # noqa: E731
    model, x = model_with(use).float(), normal(3, STEPS, WIDTH).float()
    subnet = sl.select.Named("scalar", "matrix")(model)
    assert_matches(*(sl.jacobian(model, subnet, x, e)[0] for e in ("layerwise", "loop")), 0.03)


def test_the_pullback_runs_once_for_all_examples_and_directions():
    model, x = model_with(USES["normalised"]), normal(40, STEPS, WIDTH)
    model.mixing = normal(32, 20)
    plan = sl.plan(model, subnet := sl.select.Named("matrix")(model), x)
    sl.jacobian(model, subnet, x, plan)
    (J, _), operations = recorded(sl.jacobian, model, subnet, x, plan)
    assert_matches(J[:2], oracle.jacobian(model, x[:2], subnet.indices)[0])
    assert 0 < len(operations.named("div")) < 20


@pytest.mark.parametrize(
    "view",
    [lambda w: w[128:256], lambda w: w[:256:2].T, lambda w: w.view(128, 3, 128)[:, 1]],
    ids=["a third", "strided and transposed", "interleaved"],
)
def test_few_weights_of_a_view_form_no_whole_gradient(view):
    def run(self, x):
        return F.linear(x, view(self.packed)).tanh().sum(dim=1)[:, :64].view(-1, 2, 32).sum(2)

    model, x = seeded(Net(run, packed=nn.Parameter(torch.ones(384, 128))), 0.1), normal(8, 2, 128)
    for indices in torch.arange(5, 384 * 128, 997), torch.tensor([384 * 128 - 1, 129 * 128]):
        plan = sl.plan(model, indices, x)
        (J, _), operations = recorded(sl.jacobian, model, indices, x, plan)
        assert plan.engines == {"packed": "layerwise"}
        assert operations.largest < 128 * 128 or not J.any()  # with no gradient, the trial repeats
        assert_matches(J, oracle.jacobian(model, x, indices)[0])


def test_whole_gradients_of_a_normalised_weight_stay_within_the_memory_limit():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(100, 100))
    model, x = seeded(nn.Sequential(layer, nn.Tanh(), nn.Linear(100, 2))), normal(100, 100)
    indices, limit = torch.arange(0, 10_000, 500), 2**22
    (J, _), operations = recorded(sl.jacobian, model, indices, x, "layerwise", memory_limit=limit)
    assert limit / 20 < 8 * operations.peak < limit
    assert_matches(J[-2:], oracle.jacobian(model, x[-2:], indices)[0])


@pytest.mark.parametrize("use", ["normalised", "a network on constants", "bias as a mask"])
def test_variances_can_be_differentiated_in_the_inputs(use):
    model, x = model_with(USES[use]), normal(3, STEPS, WIDTH)
    gradients = []
    for engine in "layerwise", "loop":
        laplace = sl.fit(
            model, [(x, normal(3, 2))], "regression", every_weight(model), engine=engine
        )
        inputs = (-x).requires_grad_()
        laplace.predict(inputs, differentiable=True).variance.sum().backward()
        gradients.append(inputs.grad)
    assert_matches(*gradients)


def _masked_mean(h, mask):
    return (h.tanh() * mask[..., None]).sum(dim=1)[:, :3]


@pytest.mark.parametrize(
    "names, use, plainly",
    [
        (
            ["table"],
            lambda m, x: (x + (p := m.table(torch.arange(3, device=x.device)))).sin() * p,
            lambda m, x: (
                (
                    x + (p := m.table((0 * x[..., 0]).long() + torch.arange(3, device=x.device)))
                ).sin()
                * p
            ),
        ),
        (
            ["layer"],
            lambda m, x: x * m.layer(m.places[0, :3]),
            lambda m, x: x * m.layer(0 * x + m.places[0, :3]),
        ),
        (["matrix"], lambda m, x: x @ m.matrix.t(), lambda m, x: F.linear(x, m.matrix)),
        (["matrix"], lambda m, x: F.linear(x, m.matrix.T), lambda m, x: x @ m.matrix),
        (
            ["layer"],
            lambda m, x: m.layer(x.transpose(0, 1)).transpose(0, 1),
            lambda m, x: m.layer(x),
        ),
    ],
    ids=["positions", "a layer on constants", "x @ W.t()", "linear(x, W.T)", "time first"],
)
def test_kronecker_factors_are_those_of_the_plain_layer(names, use, plainly, device):
    """With padding, and whether a batch has one example or as many as there are steps."""
    x, y = normal(4, STEPS, WIDTH), torch.arange(4) % 3
    mask = torch.arange(STEPS) < torch.tensor([[3], [1], [2], [2]])

    def fit(function, *splits):
        model = model_with(None).to(device)
        model.run = lambda m, x, mask: _masked_mean(function(m, x), mask)
        data = [((x[rows], mask[rows]), y[rows]) for rows in splits]
        first = sl.fit(model, data[:1], "classification", sl.select.Named(*names), structure="kron")
        return model, first.update(data[1:]) if data[1:] else first

    model, laplace = fit(use, slice(1), slice(1, 4))
    assert repr(laplace).count("×") == 1
    assert_matches(curvature_of(laplace), curvature_of(fit(plainly, slice(4))[1]))
    assert_one_gaussian(laplace, model, (x, mask))


@pytest.mark.parametrize("use", ["bias for every layer", "normalised", "class token"])
def test_the_others_get_an_exact_block_under_kron(use):
    model, x = model_with(USES[use]), normal(3, STEPS, WIDTH)
    J, f = oracle.jacobian(model, x, every_weight(model))
    indices = J.abs().sum(dim=(0, 1)).nonzero().flatten()
    indices = sl.select.Named("table")(model).indices if "bias" in use else indices
    laplace = sl.fit(model, [(x, f)], "regression", indices, structure="kron", noise_std=1.0)
    assert "exact block" in repr(laplace) and set(laplace.plan.engines.values()) == {"layerwise"}
    assert_matches(curvature_of(laplace), oracle.ggn(J[..., indices], f, "regression"))


@pytest.mark.second_device
def test_on_other_devices():
    def use(m, x):
        h = USES["positions"](m, USES["normalised"](m, x))
        h = m.attention(h, h, h, x[..., 0] > 9, attn_mask=m.mixer.tanh())[0]
        return USES["class token"](m, h)

    def make():
        model = model_with(use)
        model.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        return model

    def compute(p):
        return sl.jacobian(p.model, p.indices, p.x, "layerwise")

    assert_same_on_devices(compute, problem(make, (STEPS, WIDTH), "regression", examples=3))
