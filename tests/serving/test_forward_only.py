"""`to_module(backward=False)`, for posteriors below the last layer."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.operations import recorded
from tests.helpers.problems.serving import Net, Pooled, Segmenter, assert_same, fitted, head, padded

WITHOUT_VARIANCE = ("mean", "probs", "novelty", "novelty_p_value")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def familiar(*shape):
    """Inputs near a plane."""
    return torch.randn(*shape, 2) @ torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, -1]]) + (
        torch.randn(*shape, 4) / 50
    )


@pytest.mark.parametrize("shape", [(), (3,)], ids=["flat", "sequence"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_it_widens_for_novel_inputs_and_is_saved(likelihood, shape, tmp_path):
    model, x = Net(4), familiar(300, *shape)
    model.head.weight.data *= 4
    laplace = fitted(model, x, likelihood, None, True, structure="kron")
    module, new = laplace.to_module(backward=False), familiar(300, *shape)
    with torch.inference_mode():
        usual, strange = module(new), module(torch.randn(300, *shape, 4))
    assert usual["novelty"].shape == (300, *shape, *[4] * (likelihood == "regression") * len(shape))
    assert abs(usual["novelty"].mean()) < 0.4 and 0.6 < usual["novelty"].std() < 1.5
    assert strange["novelty"].median() > 3
    full = laplace.predict(new)
    assert torch.equal(usual["mean"], full.mean)
    if likelihood == "classification":
        assert (usual["probs"] - full.probs).abs().mean() < 0.02
        assert strange["probs"].amax(-1).mean() < usual["probs"].amax(-1).mean() - 0.1
    else:
        assert 0.07 < usual["total_variance"].median() < 0.15  # the noise's is 0.09
        assert strange["total_variance"].median() > 1
    laplace.save(tmp_path / "file")
    assert_same(sl.load(tmp_path / "file", model).to_module(backward=False)(new), usual, 1e-5)


@pytest.mark.parametrize("likelihood", ["classification", "bernoulli"])
@pytest.mark.parametrize("kind", ["flat", "sequence", "pixels"])
def test_a_default_classifier_answers_alike_everywhere_from_one_pass(kind, likelihood, tmp_path):
    model, x = Net(), familiar(90, *[4] * (kind == "sequence"))
    options = {}
    if kind == "pixels":
        model, x = Segmenter(1), torch.randn(90, 2, 4, 4)
        options = {"class_dim": 1} if likelihood == "classification" else {}
    fitted(model, x, likelihood, None, True, **options).save(tmp_path / "file")
    laplace = sl.load(tmp_path / "file", model)
    assert len(laplace.subnet) == sum(weight.numel() for weight in model.parameters())
    new = 2 * x[:7]
    wanted = laplace.predict(new)
    assert wanted.variance.min() > 0

    module = laplace.to_module(backward=False)
    if likelihood == "classification":
        shapes = ({0: torch.export.Dim("batch")},)
        module = torch.export.export(module, (x[:3],), dynamic_shapes=shapes).module()
    assert_same(module(new), {name: getattr(wanted, name) for name in WITHOUT_VARIANCE})

    if likelihood == "classification":
        test = [(new, wanted.probs.argmin(dim=options.get("class_dim", -1)))]
        laplace.evaluate(test)
        report, operations = recorded(laplace.evaluate, test)
        nll = float(-wanted.probs.amin(dim=options.get("class_dim", -1)).log().mean())
        assert report.scores["nll"]["laplace"].value == pytest.approx(nll, rel=1e-4)
        assert not operations.named("tanh_backward")


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_huge_inputs_are_novel(structure):
    laplace = fitted(Net(), familiar(90), calibrated=True, structure=structure)
    assert laplace.to_module(backward=False)(familiar(4) * 1e20)["novelty"].min() > 5


@pytest.mark.parametrize("shape", [(), (2,)], ids=["flat", "sequence"])
def test_validation_data_stands_in_where_the_fit_kept_no_activations(shape, tmp_path):
    model = Net()
    fitted(model, familiar(400, *shape), calibrated=True, structure="kron", clip=9).save(
        tmp_path / "file"
    )
    module = sl.load(tmp_path / "file", model).to_module(backward=False)
    usual = module(familiar(300, *shape))["novelty"]
    assert abs(usual.mean()) < 0.4 and 0.6 < usual.std() < 1.5
    assert module(torch.randn(300, *shape, 4))["novelty"].median() > 3


def test_padding_changes_nothing():
    model = Pooled()
    laplace = fitted(model, padded(60), "classification", None, True, structure="kron")
    module, (tokens, mask) = laplace.to_module(backward=False), padded(4, 9)
    assert len(module.watched_paths) == 2
    together = module(tokens, attention_mask=mask)
    for row, length in enumerate(mask.sum(1)):
        alone = module(tokens[row, None, :length], mask[row, None, :length])
        assert_same({name: value[row, None] for name, value in together.items()}, alone)


class Attends(nn.Module):
    """With a shared mask between positions, two paddings, four latents, and prototypes."""

    def __init__(self):
        super().__init__()
        self.token, self.latent, self.twin, self.head = (nn.Linear(3, 3) for _ in range(4))
        self.register_buffer("queries", torch.randn(4, 3))

    def forward(self, x, causal_mask, mask, extra_mask):
        h = causal_mask @ self.token(x).tanh()
        z = (self.queries @ h.mT).masked_fill(~mask[:, None], -1e9).softmax(2) @ h
        z = self.latent(z.reshape(-1, 2, 3)).reshape(x.shape[0], 4, 3).tanh().mean(1)
        return self.head(self.twin(z) * self.twin(self.queries).mean(0) + extra_mask[:, :1])


def test_lengths_that_are_equal_by_chance_change_nothing():
    def inputs(examples):
        mask = torch.arange(7) < torch.randint(1, 4, (examples, 1))
        return torch.randn(examples, 7, 3), sl.shared(torch.ones(7, 7).tril()), mask, ~mask

    train, validation = ([(inputs(30), torch.randint(3, (30,)))] for _ in range(2))
    laplace = sl.fit(Attends(), train, "classification", structure="kron").calibrate(validation)
    module, (x, causal, mask, extra) = laplace.to_module(backward=False), inputs(9)
    wanted = module(x, causal, mask, extra)
    for n, length in (7, 7), (3, 4), (2, 7), (1, 7):
        masks = {"extra_mask": extra[:n, :length], "mask": mask[:n, :length]}
        found = module(x[:n, :length], **masks, causal_mask=causal[:length, :length])
        assert_same(found, {name: values[:n] for name, values in wanted.items()})


class WithLengths(Pooled):
    def forward(self, tokens, lengths):
        return super().forward(tokens, torch.arange(tokens.shape[1]) < lengths.unsqueeze(1))


def test_padding_that_calibration_never_saw_changes_nothing():
    tokens, lengths = torch.randint(20, (60, 5)), torch.full((60,), 5)
    laplace = fitted(WithLengths(), (tokens, lengths), calibrated=True, structure="kron")
    module = laplace.to_module(backward=False)
    assert_same(module(nn.functional.pad(tokens, (0, 20)), lengths), module(tokens, lengths))


def test_pixels_and_a_frozen_head_with_shifted_data():
    model, x = Segmenter(1), torch.randn(30, 2, 4, 4)
    model.head.requires_grad_(False)
    data = [[(each, model(each).argmax(1))] for each in (x[:15], x[15:], x[15:] + 3)]
    laplace = sl.fit(model, data[0], "classification", structure="kron")
    found = laplace.calibrate(data[1], shifted=data[2]).to_module(backward=False)(x[:2, :, :3] + 3)
    assert tuple(found) == WITHOUT_VARIANCE and found["novelty"].shape == (2, 3, 4)
    assert found["novelty"].mean() > 1


class ScaleFirst(Net):
    def forward(self, scale, x):
        return super().forward(x * scale)


def test_the_first_input_need_not_count_the_examples():
    scale, y = sl.shared(torch.rand(4)), torch.randint(3, (30,))
    train, validation = ([((scale, torch.randn(30, 4)), y)] for _ in range(2))
    laplace = sl.fit(ScaleFirst(), train, "classification", structure="kron").calibrate(validation)
    x = torch.randn(5, 4)
    found = laplace.to_module(backward=False)(scale, x)
    assert_same({"novelty": found["novelty"]}, {"novelty": laplace.predict((scale, x)).novelty})


def test_refusals_name_the_cure():
    model, x = Net(), torch.randn(30, 4)
    with pytest.raises(sl.SubnetlapError, match="calibrate"):
        fitted(model, x, structure="kron").to_module(backward=False)
    with pytest.raises(sl.SubnetlapError, match="without clip"):
        fitted(model, x, calibrated=True, clip=9).to_module(backward=False)
    laplace = fitted(model, x, subnet=head(model))
    assert_same(laplace.to_module(backward=False)(x), laplace.predict(x))
