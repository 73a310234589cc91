"""`fit` with no subnet: what it chooses, and that it says so."""

from functools import partial

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle, state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import batches, mlp, normal, seeded
from tests.helpers.problems.serving import Pooled, padded


def labelled(*shape, classes=3, dtype=torch.float64):
    return [(normal(*shape).to(dtype), torch.arange(shape[0]) % classes)]


def test_a_small_model_is_taken_whole_and_exactly(device):
    model, data = mlp().to(device), labelled(40, 4)
    with state.unchanged(model):
        laplace = sl.fit(model, data, "classification")
    exact = sl.fit(model, data, "classification", range(51), structure="full")
    assert_matches(laplace.precision(), exact.precision())
    assert "chose all 51 weights, as that is exact" in repr(laplace)


@pytest.mark.parametrize("hidden", [6, 600])
def test_only_trainable_weights_are_taken_unless_there_are_none(hidden):
    model, data = mlp(inputs=10, hidden=hidden), labelled(9, 10)
    model[2].requires_grad_(False)
    assert sl.fit(model, data, "classification").subnet == sl.select.Trainable()(model)
    assert list(sl.select.Trainable()(model).counts) == ["0.weight", "0.bias"]
    model.requires_grad_(False)
    taken = sl.Subnet.whole(model) if hidden == 6 else sl.select.Named("2")(model)
    assert sl.fit(model, data, "classification").subnet == taken
    with pytest.raises(sl.SubnetlapError, match="requires_grad_"):
        sl.select.Trainable()(model)


def test_a_larger_classifier_gets_its_last_layer_from_one_reading(tmp_path, device):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 3)
    model, ((x, y),) = nn.Sequential(*layers).double().to(device), labelled(12, 1, 18, 18)
    with state.unchanged(model):
        laplace = sl.fit(model, iter([(x[:0], y[:0]), *batches(x, y, 5)]), "classification")
    wanted = sl.fit(model, [(x, y)], "classification", sl.select.Named("4"), structure="kron")
    assert (laplace.structure, laplace.examples) == ("kron", 12)
    assert_matches(laplace.predict(x).covariance, wanted.predict(x).covariance)
    assert "chose the last layer 4, with 3,075 of the 3,123 weights" in repr(laplace)
    laplace.save(tmp_path / "file")
    assert repr(sl.load(tmp_path / "file", model)) == repr(laplace)
    by_layer = sl.fit(model, [(x, y)], "classification", structure="kron")
    assert by_layer.subnet == sl.Subnet.whole(model)


class Disordered(nn.Module):
    """Its last layer is registered first, and another is called after it to no purpose."""

    def __init__(self, tail=lambda model, logits: logits):
        super().__init__()
        self.head, self.body, self.spare = nn.Linear(60, 3), nn.Linear(60, 60), nn.Linear(60, 2)
        self.scale, self.tail = nn.Parameter(torch.tensor(1.5)), tail

    def forward(self, x):
        hidden = self.body(x).tanh()
        logits = self.head(hidden)
        return {"logits": self.tail(self, logits), "spare": self.spare(hidden)}


@pytest.mark.parametrize(
    ("tail", "names", "why"),
    [
        (lambda model, z: z, {"head"}, "one forward pass"),
        (lambda model, z: z * model.scale, {"head"}, "one forward pass"),
        (lambda model, z: z.cumsum(1) * model.scale, {"head", "scale"}, "cheapest to reach"),
    ],
)
def test_the_last_layer_is_the_one_that_gives_the_outputs(tail, names, why):
    model, ((x, y),) = seeded(Disordered(tail)), labelled(9, 60)
    laplace = sl.fit(model, [(x, y)], "classification", output="logits")
    assert laplace.subnet == sl.select.Named(*names)(model) and why in repr(laplace)
    exact = sl.fit(model, (x, y), "classification", laplace.subnet, output="logits")
    assert_matches(laplace.precision(), exact.precision())


def test_each_head_gets_its_last_layer_unless_one_has_real_targets():
    model, ((x, y),) = seeded(Disordered(lambda model, z: z * model.scale)), labelled(9, 60)
    data = [(x, {"logits": y, "spare": torch.ones(9, 2)})]
    classes = sl.fit(model, data, {"logits": "classification", "spare": "bernoulli"})
    assert classes.subnet == sl.select.Named("head", "spare")(model)
    mixed = sl.fit(model, data, {"logits": "classification", "spare": "regression"})
    assert "body.weight" in mixed.subnet.counts


def test_a_reward_model_gets_its_last_layer():
    model, x = mlp(inputs=10, hidden=300, outputs=1), normal(18, 10)
    laplace = sl.fit(model, [((x[:9], x[9:]), torch.arange(9) % 2)], "preference")
    assert laplace.subnet == sl.select.Named("2")(model) and "one forward pass" in repr(laplace)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(80, 80).requires_grad_(False)
        self.down, self.up = nn.Linear(80, 10), nn.Linear(10, 80)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def test_the_posterior_stays_on_adapters_but_not_on_top_layers():
    model, data = seeded(nn.Sequential(Adapted(), Adapted(), nn.Linear(80, 3))), labelled(9, 80)
    assert sl.fit(model, data, "classification").subnet == sl.select.Trainable()(model)
    model[0].requires_grad_(False)
    model[1].requires_grad_(True)
    assert sl.fit(model, data, "classification").subnet == sl.select.Named("2")(model)


@pytest.mark.parametrize("form", [lambda x, y: [(x, y)], lambda x, y: list(zip(x, y, strict=True))])
def test_real_targets_keep_all_layers_and_are_exact_on_few_examples(form):
    model, x = mlp(inputs=10, hidden=260, outputs=1), normal(120, 10)
    laplace = sl.fit(model, form(x, x[:, :1]), "regression")
    assert (laplace.structure, len(laplace.subnet)) == ("gram", 3121)
    jacobian = oracle.jacobian(model, x, range(3121))[0].flatten(0, 1)
    kernel = jacobian @ jacobian.T
    variances = (kernel - kernel @ torch.linalg.solve(kernel + torch.eye(120), kernel)).diagonal()
    assert_matches(laplace.predict(x).variance[:, 0], variances)


def test_kronecker_factors_on_few_examples_warn_where_they_do_harm(recwarn):
    model, x = mlp(inputs=10, hidden=260, outputs=1), normal(120, 10)
    data = [(x, model(x).detach() + 0.1 * normal(120, 1))]
    layers = sl.fit(model, data, "regression", structure="kron")
    for call in (layers.tune, lambda: layers.update(x[:3])):
        with pytest.warns(sl.SubnetlapWarning, match='poor on only 12. examples.*"gram"'):
            call()
    last = sl.fit(model, data, "regression", sl.select.Named("2"), structure="kron")
    default = sl.fit(model, data, "regression")
    for exact in (last, default):
        before = exact.predict(x).variance
        assert (exact.update(x[:3]).predict(x).variance <= before).all()
        exact.tune()
    assert not any("Kronecker" in str(warning.message) for warning in recwarn)


def test_real_targets_keep_fewer_layers_as_examples_and_outputs_grow():
    model, x = mlp(inputs=10, hidden=260, outputs=1), normal(3001, 10)
    many = sl.fit(model, [(x, x[:, :1])], "regression")
    assert (many.structure, len(many.subnet)) == ("kron", 3121)
    wide = sl.fit(mlp(hidden=8, outputs=900), [(x[:9, :4], normal(9, 900))], "regression")
    assert list(wide.subnet.counts) == ["2.weight", "2.bias"]
    assert "predicting 900 outputs would cost over" in repr(wide)


def test_many_outputs_take_the_estimated_curvature_unless_another_is_asked_for():
    model, data = mlp(outputs=100, hidden=40), labelled(9, 4)
    laplace = sl.fit(model, data, "classification")
    assert "kron mc" in repr(laplace) and "99 backward passes" in repr(laplace)
    assert "gram ggn" in repr(sl.fit(model, data, "classification", curvature="ggn"))
    assert "gram ggn" in repr(sl.fit(model, data, "classification", sl.Subnet.whole(model)))
    assert "diag mc" in repr(sl.fit(model, data, "classification", structure="diag"))


def test_layers_are_taken_from_the_output_backwards_within_the_stated_size():
    class Reversed(nn.ModuleList):
        def forward(self, x):
            for layer in reversed(self):
                x = layer(x).tanh()
            return x

    model = Reversed([nn.Linear(1500, 3), *(nn.Linear(1500, 1500) for _ in range(5))])
    laplace = sl.fit(
        model, labelled(2, 1500, dtype=torch.float32), "classification", structure="kron"
    )
    assert {name[0] for name in laplace.subnet.counts} == set("0123")
    assert "with 4.weight, the factors would pass 134 MB" in repr(laplace)


def test_layers_are_taken_within_the_stated_work():
    convolutions = [nn.Conv2d(32, 32, 3, padding=1) for _ in range(8)]
    model = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    laplace = sl.fit(
        model, labelled(2, 32, 50, 50, dtype=torch.float32), "classification", structure="kron"
    )
    assert next(iter(laplace.subnet.counts)) == "5.weight"
    assert "with 4.weight, the fit would cost over 6 forward passes" in repr(laplace)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 400), nn.Linear(4, 400), nn.Linear(400, 3)

    def forward(self, x):
        chosen, h = x[:, 0] > 0, x.new_zeros(len(x), 400)
        h[chosen], h[~chosen] = self.first(x[chosen]), self.second(x[~chosen])
        return self.head(h.tanh())


@pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning", "ignore:Kronecker factors are")
def test_layers_that_the_first_examples_miss_are_kept_and_may_change_their_engine():
    model, x, y = seeded(Experts(), 0.1), normal(24, 4), torch.arange(24) % 3
    model.spare, x[:12, 0] = nn.Linear(2, 2), x[:12, 0].abs()
    early = sl.fit(model, [(x[:12], y[:12])], "classification", structure="kron")
    assert early.subnet == sl.Subnet.whole(model) and repr(early).count("the prior alone") == 4
    later = early.update([(x[12:], y[12:])])
    assert later.plan.engines["first.weight"] != "layerwise" and "400 × 5" in repr(later)
    exact = oracle.ggn(*oracle.jacobian(model, x[12:], range(2000)), "classification")
    gain = (later.precision() - early.precision())[:2000, :2000]
    assert_matches(gain.trace(), exact.trace())


def test_work_that_no_rule_sees_counts_too():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(64, 256, batch_first=True), nn.Linear(256, 10)

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    laplace = sl.fit(
        Reader(), labelled(2, 200, 64, dtype=torch.float32), "classification", structure="kron"
    )
    assert len(laplace.subnet) == 2570 and "leave out lstm" in repr(laplace)


def test_no_data_is_an_error():
    with pytest.raises(sl.SubnetlapError, match="empty"):
        sl.fit(mlp(), [], "classification")


class Padded(Pooled):
    """Looks at its mask, as text models do to skip it."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(600, 6)

    def forward(self, tokens, attention_mask):
        mask = torch.ones_like(tokens) if attention_mask.all() else attention_mask
        return super().forward(tokens, mask)


def test_a_default_classifier_runs_each_example_once_in_each_call():
    model, x, y = seeded(Padded()).float(), padded(400), torch.arange(400) % 3
    sizes = []
    model.head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))

    def passes(call):
        sizes.clear()
        result = call()
        assert 400 <= sum(sizes) < 400 * 2.2 and len(sizes) < 36  # one more shows the inputs' roles
        return result

    laplace = passes(lambda: sl.fit(model, [(x, y)], "classification"))
    calibrated = passes(lambda: laplace.calibrate([((x[0].flip(1), x[1]), y)]))
    for call in (calibrated.predict, calibrated.evaluate):
        passes(partial(call, [(x, y)]))
        assert sum(sizes) < 420
