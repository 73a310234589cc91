"""`to_module(backward=False)`, for Kronecker layers below the last."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.prediction.closed_form import layer_scores
from tests.helpers.problems.serving import Net, Pooled, Segmenter, assert_same, fitted, head, padded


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
    assert strange["novelty"].median() > 5
    full = laplace.predict(new)
    assert torch.equal(usual["mean"], full.mean)
    if likelihood == "classification":
        assert (usual["probs"] - full.probs).abs().mean() < 0.01
        assert strange["probs"].amax(-1).mean() < usual["probs"].amax(-1).mean() - 0.1
    else:
        assert 0.07 < usual["total_variance"].median() < 0.15  # the noise's is 0.09
        assert strange["total_variance"].median() > 1
    laplace.save(tmp_path / "file")
    assert_same(sl.load(tmp_path / "file", model).to_module(backward=False)(new), usual, 1e-5)


def test_a_convolutions_score_is_its_windows_whitened_length(monkeypatch):
    model = nn.Sequential(nn.Conv2d(4, 6, 3, 2, groups=2), nn.Flatten(), nn.Linear(24, 3)).double()
    x = torch.randn(40, 4, 5, 5).double().cumsum(2)
    laplace = fitted(model, x, "classification", None, True, structure="kron")
    windows = nn.functional.unfold(x, 3, stride=2).unflatten(1, (2, -1)).permute(1, 0, 3, 2)
    windows = nn.functional.pad(windows, (0, 1), value=1.0)  # (groups, examples, 4, 19)
    factor = windows[:, :20].flatten(1, 2).mT @ windows[:, :20].flatten(1, 2) / 80
    ridge = 1e-4 * factor.diagonal(dim1=1, dim2=2).mean() * torch.eye(19)
    wanted = (windows @ torch.linalg.inv(factor + ridge)[:, None] * windows).sum((0, 3)) / 38
    for columns, tolerance in (38, 1e-6), (16, 0.25):
        monkeypatch.setattr(layer_scores, "_FEWEST_COLUMNS", columns)
        module, seen = laplace.to_module(backward=False), []
        module.layers["0"].register_forward_hook(lambda _, __, out, seen=seen: seen.append(out[0]))
        module(x)
        assert (seen[0].mean(1) / wanted.mean(1)).log().abs().mean() < tolerance


def test_padding_changes_nothing():
    model = Pooled()
    laplace = fitted(model, padded(60), "classification", None, True, structure="kron")
    module, (tokens, mask) = laplace.to_module(backward=False), padded(4, 9)
    assert len(module.layers) == 2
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
    assert [path[0] for path in module.layer_paths] == ["token", "latent", "head"]
    wanted = module(x, causal, mask, extra)
    for n, length in (7, 7), (3, 4), (2, 7), (1, 7):
        masks = {"extra_mask": extra[:n, :length], "mask": mask[:n, :length]}
        found = module(x[:n, :length], **masks, causal_mask=causal[:length, :length])
        assert_same(found, {name: values[:n] for name, values in wanted.items()})


class Unnamed(Pooled):
    def forward(self, tokens, real):
        return super().forward(tokens, real)


def test_a_layer_whose_padding_is_hidden_is_left_out():
    laplace = fitted(Unnamed(), padded(60), "classification", None, True, structure="kron")
    assert laplace.to_module(backward=False).layer_paths == [["head", "weight"]]


def test_pixels_and_a_frozen_head_with_shifted_data():
    model, x = Segmenter(1), torch.randn(30, 2, 4, 4)
    model.head.requires_grad_(False)
    data = [[(each, model(each).argmax(1))] for each in (x[:15], x[15:], x[15:] + 3)]
    laplace = sl.fit(model, data[0], "classification", structure="kron")
    found = laplace.calibrate(data[1], shifted=data[2]).to_module(backward=False)(x[:2, :, :3] + 3)
    assert set(found) == {"mean", "probs", "novelty"} and found["novelty"].shape == (2, 3, 4)
    assert found["novelty"].mean() > 1


class ScaleFirst(Net):
    def forward(self, scale, x):
        return super().forward(x * scale)


def test_a_first_input_that_does_not_count_the_examples_is_refused():
    scale, y = sl.shared(torch.rand(4)), torch.randint(3, (30,))
    train, validation = ([((scale, torch.randn(30, 4)), y)] for _ in range(2))
    laplace = sl.fit(ScaleFirst(), train, "classification", structure="kron").calibrate(validation)
    with pytest.raises(sl.UnsupportedModelError, match="Put such an input first"):
        laplace.to_module(backward=False)


def test_refusals_name_the_cure():
    model, x = Net(), torch.randn(30, 4)
    with pytest.raises(sl.SubnetlapError, match="calibrate"):
        fitted(model, x, structure="kron").to_module(backward=False)
    with pytest.raises(sl.SubnetlapError, match='structure="kron"'):
        fitted(model, x, calibrated=True).to_module(backward=False)
    laplace = fitted(model, x, subnet=head(model))
    assert_same(laplace.to_module(backward=False)(x), laplace.predict(x))
