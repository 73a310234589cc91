"""The distances of an input's activations, against float64 formulas, and what a fit keeps."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.novelty.combined import Novelty
from tests.helpers.problems.serving import Net, Pooled, padded

pytestmark = pytest.mark.filterwarnings("ignore:The new posterior is not calibrated")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def labelled(x, *shape):
    return [(x, torch.randint(3, (len(x[0] if isinstance(x, tuple) else x), *shape)))]


def distances_of(laplace, x, monkeypatch):
    seen, forward = [], Novelty.forward
    with monkeypatch.context() as patch:
        patch.setattr(Novelty, "forward", lambda *args: seen.append(args[1]) or forward(*args))
        laplace.predict(x)
    return seen[-1].distances


def mahalanobis(train, new):
    covariance = torch.cov(train.T, correction=0)
    covariance = covariance + 0.01 * covariance.diagonal().mean() * torch.eye(len(covariance))
    centred = new - train.mean(dim=0)
    return (centred @ covariance.inverse() * centred).sum(dim=1).log1p()


def five_neighbours(train, new):
    moment = train.T @ train / len(train)
    moment = moment + 2 * moment.diagonal().mean() * torch.eye(len(moment))
    whitener = torch.linalg.cholesky(moment.inverse())
    distances = torch.cdist(F.normalize(new @ whitener), F.normalize(train @ whitener))
    return (distances.sort().values[:, :5].square() + 1e-4).log().mean(dim=1) / 2


def kept(laplace, tmp_path):
    laplace.save(tmp_path / "file")
    tensors = load_file(tmp_path / "file")
    return {name: tensors[name] for name in tensors if name.startswith("activations.")}


@pytest.mark.parametrize("subnet", [sl.select.LastLayer(), sl.select.Named("0.*")], ids=str)
def test_of_a_convolution_and_a_linear_whichever_weights_are_taken(subnet, monkeypatch):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 3)).double()
    x, validation, new = (torch.rand(n, 2, 5, 5).double() for n in (60, 30, 4))
    laplace = sl.fit(model, labelled(x), "classification", subnet).calibrate(labelled(validation))

    def channels(images):
        variances, means = torch.var_mean(images, dim=(2, 3), correction=0)
        return torch.cat([means, (variances + (0.03 * means) ** 2).sqrt()], dim=1)

    features = model[:3](x).detach(), model[:3](new).detach()
    columns = mahalanobis(channels(x), channels(new)), mahalanobis(*features)
    wanted = torch.stack([*columns, five_neighbours(*features)], dim=1)
    torch.testing.assert_close(distances_of(laplace, new, monkeypatch), wanted, rtol=0, atol=1e-4)


def test_a_tagger_has_them_for_each_token_that_counts(monkeypatch):
    model, x = Net().double(), torch.randn(30, 5, 4).double()
    y = torch.randint(3, (30, 5))
    y[::2, 3:] = -100
    laplace = sl.fit(model, [(x, y)], "classification").calibrate(labelled(x.flip(2), 5))
    new = torch.randn(2, 7, 4).double()
    inputs = x[y >= 0], new.flatten(0, 1)
    features = [model.body(each).tanh().detach() for each in inputs]
    columns = mahalanobis(*inputs), mahalanobis(*features), five_neighbours(*features)
    found = distances_of(laplace, new, monkeypatch)
    torch.testing.assert_close(found, torch.stack(columns, dim=1), rtol=0, atol=1e-4)


def test_batches_padding_and_updates_change_nothing(tmp_path):
    model, (tokens, mask), y = Pooled().double(), padded(50), torch.randint(3, (50,))
    whole = sl.fit(model, [((tokens, mask), y)], "classification")
    first = [((tokens[a:b], mask[a:b]), y[a:b]) for a, b in [(0, 1), (1, 20)]]
    rest = [((F.pad(tokens[20:], (3, 0)), F.pad(mask[20:], (3, 0))), y[20:])]
    updated = sl.fit(model, first, "classification").update(rest)
    assert kept(whole, tmp_path)["activations.moments"].shape == (2, 7, 7)
    torch.testing.assert_close(kept(updated, tmp_path), kept(whole, tmp_path))


def test_what_is_kept_is_bounded_and_sorted_data_does_not_bias_it(tmp_path):
    x = torch.randn(30_000, 4) / 10 + torch.linspace(0, 1, 30_000).unsqueeze(1)
    found = kept(sl.fit(nn.Linear(4, 3), labelled(x), "classification"), tmp_path)
    moments = found["activations.moments"][0]
    assert found["activations.embeddings"].shape == (2048, 4)
    assert float(found["activations.embeddings"].mean()) == pytest.approx(0.5, abs=0.02)
    assert float(moments[-1, 0] / moments[-1, -1]) == pytest.approx(0.5, abs=0.02)


def test_nothing_is_kept_under_clip(tmp_path):
    laplace = sl.fit(Net(), labelled(torch.randn(20, 4)), "classification", clip=1.0)
    assert not kept(laplace.update(labelled(torch.randn(20, 4))), tmp_path)


def test_wide_layers_are_projected_and_still_see_another_cluster():
    model = nn.Sequential(nn.Linear(300, 1500), nn.ReLU(), nn.Linear(1500, 3))
    centres = torch.randn(4, 300)

    def draw(count, clusters):
        return centres[np.resize(clusters, count)] + torch.randn(count, 300)

    laplace = sl.fit(
        model,
        labelled(draw(300, [0, 1, 2])),
        "classification",
        sl.select.LastLayer(),
        structure="diag",
    )
    laplace = laplace.calibrate(labelled(draw(150, [0, 1, 2])))
    usual, new = (laplace.predict(draw(100, each)).novelty for each in ([0, 1, 2], [3]))
    assert abs(usual.mean()) < 0.5 and new.quantile(0.1) > usual.quantile(0.9)


@pytest.mark.parametrize("likelihood", ["classification", "bernoulli"])
@pytest.mark.parametrize("tokens", [(), (4,)], ids=["flat", "tagger"])
def test_it_sees_a_new_class_and_a_corruption(likelihood, tokens):
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))
    centres = 3 * torch.randn(4, 12)

    def draw(count, classes=(0, 1, 2)):
        chosen = torch.tensor(classes)[torch.randint(len(classes), (count, *tokens))]
        return centres[chosen] + torch.randn(count, *tokens, 12)

    def with_labels(x):
        if likelihood == "bernoulli":
            return [(x, torch.bernoulli(model(x).detach().sigmoid()))]
        return [(x, torch.distributions.Categorical(logits=model(x)).sample())]

    laplace = sl.fit(model, with_labels(draw(150)), likelihood).calibrate(with_labels(draw(150)))
    usual = laplace.predict(draw(100)).novelty.flatten()
    for strange in draw(50, [3]), 3 * draw(50):  # the second keeps its direction
        assert sl.metrics.ood_auroc(usual, laplace.predict(strange).novelty.flatten()) > 0.9


class SortsByLength(nn.Module):
    """Its inner layer sees the examples in another order, as before a packed RNN."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x, lengths):
        order = lengths.argsort(descending=True, stable=True)
        return self.head(self.inner(x[order]).tanh()[order.argsort()])


def test_a_layer_that_sees_the_examples_in_another_order_is_not_watched():
    def draw(count):
        return torch.randn(count, 4), torch.randint(1, 9, (count,))

    laplace = sl.fit(SortsByLength(), labelled(draw(40)), "classification", sl.select.LastLayer())
    laplace = laplace.calibrate(labelled(draw(40)))
    x, lengths = draw(6)
    together = laplace.predict((x, lengths)).novelty
    alone = [laplace.predict((x[[i]], lengths[[i]])).novelty for i in range(6)]
    torch.testing.assert_close(together, torch.cat(alone), rtol=0, atol=1e-3)
