"""Models that look ordinary on the first two examples, and faults that lie in torch itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.zoo import seeded
from tests.helpers.zoo.case import Net

LATER = torch.arange(8) >= 2


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def net(run):
    return Net(run, a=nn.Linear(3, 3), b=nn.Linear(3, 3)).double()


def head_by_task(self, x, task):
    return (self.a, self.b)[int(task[0])](x)


def if_on_the_first_task(self, x, task):
    return self.a(x) if task[0] == 0 else self.b(x)


def if_on_any_token(self, x, task):
    return self.b(self.a(x).tanh() * (2 if (task == 1).any() else 1))


def trimmed_to_the_longest(self, x, task):
    return self.b(self.a(x[:, None].expand(-1, 3, -1).cumsum(1)[:, : task.max() + 1]).mean(1))


def time_first_branch_masked_at_first(self, x, task):
    steps = x[:, None] * torch.arange(8)[:, None]
    return self.a(x) + task[:, None] * self.b(steps.transpose(0, 1)).tanh().mean(0)


def siamese_branch_masked_at_first(self, x, task):
    left, right = self.b(torch.cat([x, x.square()])).tanh().unflatten(0, (2, -1)).unbind(0)
    return self.a(x) + task[:, None] * left * right


def converts_itself(self, x, task):
    self.to(x.dtype)
    return self.b(x) @ self.a.weight.exp() + self.a.bias


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize(
    "run",
    [
        head_by_task,
        if_on_the_first_task,
        if_on_any_token,
        trimmed_to_the_longest,
        time_first_branch_masked_at_first,
        siamese_branch_masked_at_first,
        converts_itself,
    ],
)
def test_jacobians_match(run):
    with seeded(0):
        model, x = net(run), (normal(8, 3), LATER.long())
    J, f = oracle.jacobian(model, x, torch.arange(24))
    oracle.assert_matches(sl.jacobian(model, sl.Subnet.whole(model), x)[0], J)
    laplace = sl.fit(model, [(x, f)], "regression", sl.Subnet.whole(model))
    oracle.assert_matches(laplace.predict(x, "sampled", samples=2).mean, f)


def scaled_by_a_late_outlier(self, x):
    return self.b(x / x.abs().max().clamp(min=10))


def experts_with_a_capacity(self, x):
    admitted = torch.ones_like(x[:, :1]).cumsum(0) <= 4
    return self.b(x + admitted * self.a(x))


def mixing_beside_a_masked_logit(self, x):
    h = self.a(x)
    return self.b(h - h.mean(0) / 2).masked_fill(torch.arange(3) == 2, -1e9)


@pytest.mark.parametrize(
    "run", [scaled_by_a_late_outlier, experts_with_a_capacity, mixing_beside_a_masked_logit]
)
def test_mixing_is_refused(run):
    with seeded(0):
        model, x = net(run).float(), torch.randn(40, 3)
    x[20] = 100
    with pytest.raises(sl.UnsupportedModelError, match="mixes examples"):
        sl.jacobian(model, range(12, 24), x)


def test_a_stored_view_of_a_weight_is_refused():
    model = net(lambda self, x: F.linear(self.a(x).tanh(), self.decoder))
    model.decoder = model.a.weight.t()
    with pytest.raises(sl.UnsupportedModelError, match="a.weight outside forward"):
        sl.jacobian(model, [0, 1], normal(4, 3))


def test_a_model_that_fails_on_one_example_is_told_why():
    model = net(lambda self, x: self.a(x).squeeze().log_softmax(dim=1))
    with pytest.raises(sl.UnsupportedModelError, match="squeeze"):
        sl.jacobian(model, [0, 1], normal(4, 3))


@pytest.mark.parametrize("engine", ["layerwise", "functional", "loop"])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_one_example_through_a_norm_and_a_permutation(norm, engine):
    """Plain autograd is wrong here on a CPU, so the reference is finite differences."""

    def run(self, x):
        tokens = self.norm(self.conv(x)).flatten(2).permute(2, 0, 1).contiguous()
        return self.head(tokens).tanh().mean(0)

    with seeded(0):
        model = Net(run, conv=nn.Conv2d(1, 4, 3), norm=norm(4), head=nn.Linear(4, 3))
        model, x = model.double().eval(), normal(1, 1, 6, 6)
    subnet = sl.select.Named("conv.weight")(model)
    theta, rest = subnet.split(model)

    def at(values):
        return torch.func.functional_call(model, subnet.combine(values, rest), x)

    steps = 1e-6 * torch.eye(len(subnet), dtype=torch.float64)
    wanted = torch.stack([(at(theta + step) - at(theta - step)) / 2e-6 for step in steps], dim=-1)
    oracle.assert_matches(sl.jacobian(model, subnet, x, engine)[0], wanted, 1e-7)


def test_prelu_that_is_idle_at_first_under_one_output():
    with seeded(0):
        model, x = nn.Sequential(nn.PReLU(3), nn.Linear(3, 1)).double(), normal(6, 3)
    x[:2].abs_()
    laplace = sl.fit(model, [(x, x[:, 0])], "regression", [0, 1, 2], structure="diag")
    wanted = oracle.ggn(*oracle.jacobian(model, x, torch.arange(3)), "regression")
    oracle.assert_matches(laplace.precision().diagonal(), wanted.diagonal() + 1)


def test_an_optional_second_input_is_not_taken_for_a_batch_or_a_target(tmp_path):
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    model, x, mask = Masked(3, 2).double(), normal(6, 3), normal(6, 3)
    fitted = sl.fit(model, [([x, mask], normal(6, 2))], "regression", [0, 1, 2])
    fitted.save(tmp_path / "posterior")
    for laplace in fitted, sl.load(tmp_path / "posterior", model):
        for data in [x, mask], DataLoader(TensorDataset(x, mask), batch_size=4):
            oracle.assert_matches(laplace.predict(data).mean, model(x, mask).detach())


def test_a_labelled_batch_is_not_taken_for_two_inputs():
    model, x, y = nn.Linear(3, 2).double(), normal(6, 3), torch.arange(6) % 2
    laplace = sl.fit(model, [(x, y)], "classification", [0, 1, 2])
    oracle.assert_matches(laplace.predict(x.split(4)).mean, model(x).detach())
    with pytest.raises(sl.SubnetlapError, match="inputs alone"):
        laplace.predict([x, y])


def test_labels_of_language_models():
    from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration

    ids = torch.tensor([[1, 2, 3], [4, 2, 5]])
    with seeded(0):
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        t5 = T5ForConditionalGeneration(T5Config(vocab_size=7, decoder_start_token_id=0, **sizes))
        gpt = GPT2LMHeadModel(GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=2))
    batch = {"input_ids": ids, "labels": ids.flip(1)}
    laplace = sl.fit(t5, [batch], "classification", sl.select.Named("decoder.final_layer_norm"))
    oracle.assert_matches(laplace.predict([batch]).mean, t5.eval()(**batch).logits.detach(), 1e-5)
    with pytest.warns(sl.SubnetlapWarning, match="not shifted"):
        sl.fit(gpt, [{"input_ids": ids, "labels": ids}], "classification", sl.select.Named("*ln_f"))


@pytest.mark.parametrize("empty", [[], {}])
def test_an_empty_prior_is_refused_before_selection(empty):
    data = [(torch.randn(4, 3), torch.randn(4, 3))]
    with pytest.raises(sl.SubnetlapError, match="prior_precision is empty"):
        sl.fit(nn.Linear(3, 3), data, "regression", 5, prior_precision=empty)


def test_a_model_that_fills_gaps_is_checked_though_every_row_has_one():
    class Filling(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num() - x.nanmean(0).nan_to_num())

    x = torch.arange(9.0).reshape(3, 3).fill_diagonal_(torch.nan)
    with pytest.raises(sl.UnsupportedModelError, match="mixes examples"):
        sl.fit(Filling(3, 1), [(x, torch.ones(3, 1))], "regression")
