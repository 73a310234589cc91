"""Real targets: a width for each output, and widening only where a gap may do harm."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import pad

import subnetlap as sl
from subnetlap.decisions.held_back import held_back
from tests.helpers.problems.serving import Net, head
from tests.helpers.zoo.case import Net as Formula

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@torch.no_grad()
def calibrated(model, draw, noise, likelihood="regression", subnet=None, counts=(200, 300)):
    """The model is the truth, so `noise` is the right width."""

    def labelled(count):
        x = draw(count)
        f = model(*x) if isinstance(x, tuple) else model(x)
        mean = f.chunk(2, dim=-1)[0] if likelihood == "heteroscedastic" else f
        return [(x, mean + noise * torch.randn_like(mean))]

    train, validation = map(labelled, counts)
    return sl.fit(model, train, likelihood, subnet).calibrate(validation)


def flat(count):
    return torch.randn(count, 4)


def assert_near(widths, right):
    ratios = widths.median(dim=0).values / right
    assert ratios.min() > 0.7 and ratios.max() < 1.7


def test_each_step_of_a_forecast_has_its_own_width():
    torch.manual_seed(0)
    noise = 0.1 * torch.arange(1, 97).sqrt()  # of a random walk
    prediction = calibrated(Net(96), flat, noise).predict(flat(30))
    assert_near(prediction.total_variance.sqrt(), noise)
    assert_near(prediction.noise_variance.sqrt(), noise)
    low, high = prediction.interval(0.9, conformal=True)
    assert_near((high - low) / (2 * 1.645), noise)


@pytest.mark.parametrize("structure", ["kron", "diag"])
def test_many_predicted_noises_leave_room_for_all_the_examples(structure, tmp_path):
    torch.manual_seed(0)
    model = Net(24)
    subnet = head(model) if structure == "kron" else sl.Subnet.whole(model)
    train, validation = ((flat(count), torch.randn(count, 12)) for count in (10, 60))
    laplace = sl.fit(model, train, "heteroscedastic", subnet, structure=structure)
    laplace.save(tmp_path / "file")
    laplace = sl.load(tmp_path / "file", model, memory_limit=2**22).calibrate(validation)
    p_values = laplace.predict(1e3 * flat(5)).novelty_p_value
    assert p_values.min() == pytest.approx(1 / 21)  # a third of the 60, and the input itself


def test_targets_in_other_units_are_saved_served_and_exported(tmp_path):
    torch.manual_seed(0)
    noise = torch.tensor([1e-3, 1.0, 1e3])
    model = Net(6)
    likelihood = "heteroscedastic"
    model.head.weight.data[3:] = 0  # the log-variances
    laplace = calibrated(model, flat, noise, likelihood, head(model))
    x = flat(30)
    prediction = laplace.predict(x)
    assert_near(prediction.total_variance.sqrt(), noise)

    laplace.save(tmp_path / "file")
    module = calibrated(model, flat, 1.0, likelihood, head(model)).to_module()
    module.load_state_dict(sl.load(tmp_path / "file", model).to_module().state_dict())
    program = torch.export.export(module, (x[:5],), dynamic_shapes=({0: Dim("batch")},)).module()
    for rows in slice(None), slice(1):
        variances = program(x[rows])["total_variance"]
        assert torch.allclose(variances, prediction.total_variance[rows], rtol=1e-3, atol=0)


def test_an_output_in_small_units_widens_far_from_the_data_too():
    torch.manual_seed(0)
    units = torch.tensor([1e-2, 1e3])
    laplace = calibrated(Net(2, lambda z: z * units), flat, units / 10)
    near, far = (laplace.predict(k * flat(30)).total_variance.median(dim=0).values for k in (1, 10))
    assert (far > 4 * near).all()
    with pytest.warns(sl.SubnetlapWarning, match="without the outputs' own widths"):
        laplace.sample_targets(flat(2), 1)


def test_serving_with_no_backward_pass_has_the_widths_too():
    torch.manual_seed(0)
    noise = torch.tensor([0.01, 1.0])
    module = calibrated(Net(2), flat, noise).to_module(backward=False)
    assert_near(module(flat(30))["total_variance"].sqrt(), noise)


def test_outputs_of_one_noise_keep_one_width_on_little_data():
    torch.manual_seed(0)
    model = Net(96)
    noise = calibrated(model, flat, 1.0, counts=(100, 18)).predict(flat(1)).noise_variance.sqrt()
    assert noise.max() / noise.min() < 1.25  # each one's own 12 residuals would give about 3


def test_another_length_takes_the_average_over_the_steps_also_when_exported():
    torch.manual_seed(0)
    noise = torch.tensor([[1.0], [2.0], [3.0]]) * torch.tensor([0.1, 10.0])
    model = Net(2)
    laplace = calibrated(model, lambda n: torch.randn(n, 3, 4), noise, subnet=head(model))
    same, longer = torch.randn(20, 3, 4), torch.randn(20, 5, 4)
    own = laplace.predict(same).noise_variance
    assert_near(own.sqrt(), noise)
    assert torch.allclose(laplace.predict(longer).noise_variance, own.mean(dim=1, keepdim=True))
    shapes = ({0: Dim("batch"), 1: Dim("length")},)
    program = torch.export.export(laplace.to_module(), (longer,), dynamic_shapes=shapes).module()
    for x in same, longer:
        assert torch.allclose(program(x)["total_variance"], laplace.predict(x).total_variance, 1e-3)


class Tokens(Net):
    def forward(self, x, attention_mask):
        return super().forward(x)


@pytest.mark.parametrize(("likelihood", "width"), [("regression", 2), ("heteroscedastic", 4)])
def test_padding_changes_no_interval_and_no_fit_without_targets(likelihood, width, tmp_path):
    torch.manual_seed(0)
    model = Tokens(width)
    x, y = torch.randn(60, 3, 4), torch.randn(60, 3, 2)

    def inputs(rows, left):
        mask = pad(torch.ones(60, 3, dtype=torch.long), (left, 0))
        return {"x": pad(x, (0, 0, left, 0))[rows], "attention_mask": mask[rows]}

    def answers(left, asked_with):
        laplace = sl.fit(model, [inputs(slice(10), left)], likelihood, head(model), class_dim=axis)
        targets = pad(y, (0, 0, left, 0), value=torch.nan)[10:55]
        laplace.calibrate([(inputs(slice(10, 55), left), targets)]).save(tmp_path / "file")
        found = sl.load(tmp_path / "file", model).predict(inputs(slice(55, 60), asked_with))
        fields = (*found.interval(0.8, conformal=True), found.novelty_p_value)
        return laplace.precision(), *(field[:, asked_with:] for field in fields)

    axis = 2 if likelihood == "heteroscedastic" else None
    torch.testing.assert_close(answers(left=2, asked_with=4), answers(left=0, asked_with=0))


def test_a_forecast_as_long_as_its_masked_input_keeps_a_width_for_each_step():
    class Forecaster(Net):
        def forward(self, x, attention_mask):
            return super().forward(x.sum(dim=1))

    def draw(count):
        return torch.randn(count, 3, 4), torch.ones(count, 3, dtype=torch.long)

    torch.manual_seed(0)
    noise = torch.tensor([0.1, 1.0, 10.0])
    model = Forecaster(3)
    prediction = calibrated(model, draw, noise, subnet=head(model)).predict(draw(5))
    assert_near(prediction.noise_variance.sqrt(), noise)


def test_padded_tokens_share_their_width_at_any_padding():
    def draw(count, length=3):
        return torch.randn(count, length, 4), torch.ones(count, length, dtype=torch.long)

    torch.manual_seed(0)
    noise = torch.tensor([[1.0], [2.0], [3.0]]) * torch.tensor([0.1, 10.0])
    laplace = calibrated(Tokens(2), draw, noise)
    short, padded = (laplace.predict(draw(1, n)).noise_variance for n in (3, 5))
    assert torch.allclose(short, padded[:, :3])
    assert_near(short.sqrt(), noise.square().mean(dim=0).sqrt())


def gap_problem(basis):
    """A curve that is linear in its `basis`, fitted to data on both sides of a gap."""
    torch.manual_seed(0)
    x = (torch.rand(900, 1, dtype=torch.float64) + 0.5) * torch.randn(900, 1).sign()
    y = (3 * x).cos() * basis(x).shape[1] / 25 + x + 0.1 * torch.randn_like(x)
    features = basis(x[:600])
    layer = nn.Linear(features.shape[1], 1, bias=False).double()
    gram = features.T @ features + 0.01 * torch.eye(features.shape[1])
    layer.weight.data = torch.linalg.solve(gram, features.T @ y[:600]).T
    model = Formula(lambda m, x: m.layer(basis(x)), layer=layer)
    laplace = sl.fit(model, (x[:600], y[:600]), "regression")
    return laplace, (x[600:], y[600:]), torch.linspace(-0.2, 0.2, 5).double()[:, None]


def bumps(x):
    return (-((x - torch.linspace(-1.5, 1.5, 25)) / 0.2).square()).exp()


def test_a_gap_that_the_data_pins_down_is_novel_but_no_wider():
    laplace, validation, gap = gap_problem(lambda x: torch.cat([x, x**2, x**0], dim=1))
    prediction = laplace.calibrate(validation).predict(gap)
    assert prediction.novelty.min() > 4
    assert (prediction.total_variance < 1.1 * prediction.noise_variance).all()


def test_a_gap_that_the_data_leaves_open_widens_by_the_documented_formula():
    laplace, (x, y), _ = gap_problem(bumps)
    found = laplace.calibrate((x, y))
    prediction = found.predict(torch.linspace(0, 0.5, 20).double()[:, None])
    share = prediction.variance / prediction.noise_variance
    assert share.min() < 1 and share.max() > 4
    f = found.predict(x).mean[~held_back(0, len(x))]
    signal = f.var(correction=0) / (f - y[~held_back(0, len(x))]).square().mean()
    agreement = (share / 2).clamp(max=1) ** 2
    factor = 1 + 0.02 * signal.sqrt() * prediction.novelty[:, None].relu() * agreement
    expected = (prediction.variance + prediction.noise_variance) * factor**2
    assert torch.allclose(prediction.total_variance, expected, rtol=1e-3)
    assert 0.5 < found.prior_precision / laplace.tune().prior_precision < 2.5
