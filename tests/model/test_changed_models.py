"""A model that is no longer the one that was fitted, and data that the fit cannot account for."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.custom_likelihoods import Huber
from tests.helpers.problems.labelled import dense, normal, problem
from tests.helpers.side_effects import fit_whole, net
from tests.helpers.zoo import seeded

pytestmark = pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")


def another_function():
    return pytest.warns(sl.SubnetlapWarning, match="another function")


def header_of(path):
    with safe_open(path, framework="pt") as file:
        return json.loads(file.metadata()["header"])


CHANGES = {
    "a softmax appended": lambda model: model.append(nn.Softmax(dim=1)),
    "another activation": lambda model: model.__setitem__(1, nn.Softsign()),
    "a hook": lambda model: model[0].register_forward_hook(lambda _, __, h: 1.1 * h),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("change", CHANGES)
def test_the_same_weights_in_another_function(change, dtype, device, tmp_path):
    p = dense(device=device, dtype=dtype)
    laplace = p.fit()
    laplace.save(tmp_path / "posterior")
    laplace.predict(p.x)
    CHANGES[change](p.model)
    for each in laplace, laplace, sl.load(tmp_path / "posterior", p.model):
        with another_function():
            each.predict(p.x)
    with another_function():
        laplace.update(p.batches())


def test_an_adapter_switched_off_and_on_again():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    with seeded(0):
        config = BertConfig(vocab_size=9, num_hidden_layers=1, initializer_range=0.5, **sizes)
        lora = LoraConfig(r=2, target_modules=["value"], init_lora_weights=False)
        model = get_peft_model(BertForSequenceClassification(config), lora)
        ids = torch.randint(9, (4, 5))
    x = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    laplace = sl.fit(model, [(x, ids[:, 0] % 2)], "classification", sl.select.Named("*lora_B*"))
    no_variance = pytest.warns(sl.SubnetlapWarning, match="variance is zero")
    with model.disable_adapter(), no_variance, another_function():
        laplace.predict(x)
    laplace.predict(x)


def test_a_function_that_did_not_change_costs_no_pass_and_gives_no_warning(tmp_path):
    inputs = []
    model = net(lambda self, x: inputs.append(x) or self.b(self.a(x).tanh()))
    x = normal(9, 4)
    laplace = fit_whole(model, [x])
    inputs.clear()
    laplace.predict(x[:1])
    assert len(inputs) == 1
    model.note = "set after the fit"
    laplace.predict(x[:1]), laplace.predict(x[:1])
    assert len(inputs) == 4
    laplace.save(tmp_path / "posterior")
    rewritten = net(lambda self, x: self.b(2 * (2 * self.a(x)).sigmoid() - 1))
    oracle.assert_matches(sl.load(tmp_path / "posterior", rewritten).predict(x).mean, model(x))


def test_the_file_knows_the_function_but_nothing_of_the_data(tmp_path):
    model = net(lambda self, x, ids, sizes: self.b(self.a(x).tanh() * ids.sum(1, keepdim=True)))
    for seed in 1, 2:
        ids = (100 * normal(3, 2, seed=seed)).long().abs()
        fit_whole(model, [(normal(3, 4, seed=seed), ids, [seed, 7, 8])]).save(tmp_path / str(seed))
    assert header_of(tmp_path / "1")["witness"] == header_of(tmp_path / "2")["witness"]


def test_text_inputs_stay_out_of_the_file(tmp_path):
    model = net(lambda self, x, names: self.b(self.act(self.a(x))), act=F.relu)
    inputs = normal(2, 4), ["secret", "secret"]
    laplace = fit_whole(model, [inputs])
    laplace.save(tmp_path / "posterior")
    assert b"secret" not in (tmp_path / "posterior").read_bytes()
    model.act = F.gelu
    with another_function():
        laplace.predict(inputs)


class Positions(nn.Module):
    """A table that grows with the longest sequence so far."""

    def __init__(self, first_length):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 2)
        table = None if first_length is None else self.make(first_length)
        self.register_buffer("table", table, persistent=False)
        self.register_buffer("length", torch.tensor(first_length or 0), persistent=False)
        self.register_buffer("offset", torch.zeros(2))

    @staticmethod
    def make(length):
        return torch.arange(length, dtype=torch.float64).sin()[:, None]

    def forward(self, x):
        if x.shape[1] > self.length:
            self.table, self.length = self.make(x.shape[1]), torch.tensor(x.shape[1])
        return self.b((self.a(x) + self.table[: x.shape[1]]).tanh().mean(1)) + self.offset


@pytest.mark.parametrize("first_length", [None, 4])
def test_a_buffer_that_grows_is_accepted(first_length, tmp_path):
    p = problem(lambda: Positions(first_length), (4, 4), "regression")
    laplace = p.fit()
    laplace.save(tmp_path / "posterior")
    p.model(normal(1, 16, 4))
    p.assert_predicted(laplace.predict(p.x))
    p.assert_predicted(sl.load(tmp_path / "posterior", p.model).predict(p.x))
    with seeded(0):
        never_called = Positions(first_length).double()
    laplace.update(p.batches()).save(tmp_path / "posterior")
    p.assert_predicted(
        sl.load(tmp_path / "posterior", never_called).predict(p.x), 2 * p.precision() - p.eye
    )


@pytest.mark.parametrize("name", ["table", "offset", "b.bias"])
def test_a_real_change_names_the_tensor(name, tmp_path):
    p = problem(lambda: Positions(4), (4, 4), "regression")
    laplace = p.fit()
    laplace.save(tmp_path / "posterior")
    dict([*p.model.named_parameters(), *p.model.named_buffers()])[name].data.add_(1)
    with refused(rf"\({name}\)", error=sl.StalePosteriorError):
        laplace.predict(p.x)
    with refused(rf"\({name}\)", error=sl.CheckpointError):
        sl.load(tmp_path / "posterior", p.model)


def test_a_buffer_that_grew_to_other_values_is_another_function():
    p = problem(lambda: Positions(4), (4, 4), "regression")
    laplace = p.fit()
    p.model.table = 2 * Positions.make(16)
    with another_function():
        laplace.predict(p.x)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, dtype=torch.float64))

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("size", [0, 1e-14])
@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
def test_a_trial_without_a_gradient_is_repeated(size):
    sl.register_rule(Gain)(lambda layer, name, inputs, cotangent, indices: cotangent[:, indices])
    with seeded(0):
        model, x = nn.Sequential(Gain(), nn.Linear(4, 2)).double(), normal(5, 4)
    head = model[1].weight.detach().clone()
    model[1].weight.data.mul_(size)
    subnet = sl.Subnet.whole(model)
    plan = sl.plan(model, subnet, x)
    assert plan.engines["0.weight"] == "layerwise"
    sl.jacobian(model, subnet, x, plan)
    model[1].weight.data.copy_(head)
    wanted = oracle.jacobian(model, x, subnet.indices)[0]
    oracle.assert_matches(sl.jacobian(model, subnet, x, plan)[0], wanted)


class AbsoluteError:
    def log_prob(self, outputs, targets):
        return -(outputs - targets).abs()


@pytest.mark.parametrize("options", [{}, {"subnet": 5}, {"subnet": None}, {"curvature": "mc"}])
def test_a_likelihood_without_curvature_is_refused(options):
    with refused("no curvature", "hessian_root"):
        dense("regression").fit(likelihood=AbsoluteError(), **options)


def test_a_likelihood_with_some_curvature_is_not():
    p = dense("regression")
    J, f = p.jacobian
    y = torch.cat([f[:8] + 5, f[8:]])
    laplace = p.fit([(p.x, y)], likelihood=Huber(), memory_limit=1)
    oracle.assert_matches(laplace.precision(), p.precision([8]))
    fisher = p.fit([(p.x, f + 5)], likelihood=AbsoluteError(), curvature="ef").precision()
    oracle.assert_matches(fisher, J.sum(1).T @ J.sum(1) + p.eye)


@pytest.mark.parametrize("noise", [0.1, 1.0, 30.0])
def test_an_update_far_from_the_outputs_names_move_mean(noise):
    p = dense("regression", outputs=1, examples=200)
    y = p.model(p.x).detach() + noise * normal(200, 1)
    laplace = p.fit([(p.x[:100], y[:100])])
    laplace.update([(p.x[100:], y[100:])])
    with pytest.warns(sl.SubnetlapWarning, match="does not move the mean.*move_mean"):
        laplace.update([(p.x[100:], y[100:] + 4 * max(1, noise))])


def test_an_update_with_labels_that_the_model_rules_out():
    p = dense(examples=200)
    p.model[2].weight.data.mul_(8)
    f = p.model(p.x).detach()
    y = torch.multinomial(f.softmax(1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    laplace = p.fit([(p.x[:100], y[:100])])
    with warnings.catch_warnings(action="error"):
        laplace.update([(p.x[100:], y[100:])]).update([(p.x[:1], f[:1].argmin(1))])
    with pytest.warns(sl.SubnetlapWarning, match="move_mean"):
        laplace.update([(p.x[100:], f[100:].argmin(1))])
