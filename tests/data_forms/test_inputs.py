"""Every form of data that a user may bring gives the result of the clean form."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.problems.labelled import Problem, convolutional, dense, normal, problem
from tests.helpers.state import unchanged
from tests.helpers.zoo.case import Net

LINKS = ["sobol", "mc", "probit", "bridge", "sampled", "network"]
STRUCTURES = ["full", "gram", "diag"]


class Unsized(IterableDataset):
    def __init__(self, p):
        self.p = p

    def __iter__(self):
        return zip(self.p.x, self.p.y, strict=True)


def refilled(p):
    """A loader that writes each batch into the same memory."""
    x, y = torch.empty_like(p.x[:3]), torch.empty_like(p.y[:3])
    for inputs, targets in p.batches(3):
        yield x.copy_(inputs), y.copy_(targets)


DATA = {
    "loader": lambda p: DataLoader(TensorDataset(p.x, p.y), batch_size=4),
    "shuffled loader": lambda p: DataLoader(
        TensorDataset(p.x, p.y), 2, shuffle=True, generator=torch.Generator().manual_seed(0)
    ),
    "loader without a length": lambda p: DataLoader(Unsized(p), batch_size=4),
    "generator": lambda p: (batch for batch in p.batches()),
    "refilled buffer": refilled,
    "lists": lambda p: [[x, y] for x, y in p.batches()],
    "mappings": lambda p: [{"input": x, "labels": y} for x, y in p.batches()],
    "mapping and targets": lambda p: [({"input": x}, y) for x, y in p.batches()],
    "arrays": lambda p: [(x.cpu().numpy(), y.cpu().numpy()) for x, y in p.batches()],
    "reversed arrays": lambda p: [(p.x.cpu().numpy()[::-1], p.y.cpu().numpy()[::-1])],
    "on the host": lambda p: [(x.cpu(), y.cpu()) for x, y in p.batches()],
    "batches of one": lambda p: p.batches(1),
    "a last batch of one": lambda p: p.batches(8),
    "an empty batch": lambda p: [(p.x[:0], p.y[:0]), (p.x, p.y)],
    "inputs that need a gradient": lambda p: [(p.x.clone().requires_grad_(), p.y)],
}
LABELS = {
    "column": lambda y: y[:, None],
    "int32": lambda y: y.int(),
    "uint8": lambda y: y.byte(),
    "floats": lambda y: y.float(),
    "float column": lambda y: y.float()[:, None],
    "list": lambda y: y.tolist(),
    "one-hot": lambda y: F.one_hot(y, 3),
    "one-hot floats": lambda y: F.one_hot(y, 3).float(),
}


@pytest.fixture(scope="module")
def p(device):
    return dense(device=device)


@pytest.mark.parametrize("form", DATA)
def test_any_form_of_data_gives_the_same_fit(p, form):
    p.assert_fitted(p.fit(DATA[form](p)))


@pytest.mark.parametrize("form", [f for f in DATA if "shuffled" not in f and "reversed" not in f])
def test_any_form_of_data_gives_the_same_prediction(p, form):
    p.assert_predicted(p.fit().predict(DATA[form](p)))


def test_one_input_may_be_an_array_a_tuple_or_a_mapping(p):
    laplace = p.fit()
    for x in p.x.cpu().numpy(), (p.x,), {"input": p.x}, {"input": p.x, "labels": p.y}:
        p.assert_predicted(laplace.predict(x))


def test_two_inputs(p):
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = p.model

        def forward(self, left, right):
            return self.net(torch.cat([left, right], dim=1))

    examples = [((x[:2], x[2:]), y) for x, y in zip(p.x, p.y, strict=True)]
    tuples = [((x[:, :2], x[:, 2:]), y) for x, y in p.batches()]
    for data in tuples, DataLoader(examples, batch_size=4):
        laplace = sl.fit(Joined(), data, "classification", p.indices)
        p.assert_fitted(laplace)
        p.assert_predicted(laplace.predict(data))
        p.assert_predicted(laplace.predict((p.x[:, :2], p.x[:, 2:])))


def test_any_other_batch_goes_through_an_adapter(p):
    data = [("name", y, x) for x, y in p.batches()]
    with pytest.raises(sl.SubnetlapError, match="adapter"):
        p.fit(data)
    laplace = p.fit(data[:1], adapter=lambda batch: (batch[2], batch[1])).update(data[1:])
    p.assert_fitted(laplace)
    p.assert_predicted(laplace.predict(data))


@pytest.mark.parametrize("subnet", [5, sl.select.LargestGradient(5)], ids=["size", "selector"])
def test_a_one_shot_iterator_cannot_serve_a_selector_too(p, subnet):
    with pytest.raises(sl.SubnetlapError, match="one-shot.*twice"):
        p.fit(iter(p.batches()), subnet=subnet)


@pytest.mark.parametrize("selector", [sl.select.LastLayer(), sl.select.Random(5)])
def test_a_selector_that_needs_no_data_leaves_an_iterator_whole(p, selector):
    assert p.fit(iter(p.batches()), subnet=selector).examples == len(p.x)


def test_the_count_is_the_examples_seen(p):
    dataset, some = TensorDataset(p.x, p.y), [7, 0, 4, 2, 5]
    sampler = SubsetRandomSampler(some, torch.Generator().manual_seed(0))
    for loader, rows in [
        (DataLoader(dataset, 2, sampler=sampler), some),
        (DataLoader(dataset, 4, drop_last=True), list(range(8))),
    ]:
        laplace = p.fit(loader)
        assert laplace.examples == len(rows)
        oracle.assert_matches(laplace.precision(), p.precision(rows))


@pytest.mark.parametrize("form", LABELS)
def test_any_form_of_labels_gives_the_same_fit(p, form):
    p.assert_fitted(p.fit([(x, LABELS[form](y)) for x, y in p.batches()]))


@pytest.mark.parametrize("structure", ["full", "gram"])
def test_label_minus_100_adds_nothing(p, structure):
    ignored = (p.x[:4] + 1, torch.full_like(p.y[:4], -100))
    laplace = p.fit([ignored, *p.batches()], structure=structure)
    oracle.assert_matches(laplace.precision(), p.precision())
    oracle.assert_matches(laplace.log_evidence(), p.fit().log_evidence())


@pytest.mark.parametrize("likelihood", ["regression", "bernoulli"])
@pytest.mark.parametrize("target_shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("finish", ["clone", "flatten", "squeeze"])
def test_single_outputs_and_targets_are_aligned_never_broadcast(likelihood, target_shape, finish):
    def make():
        return Net(lambda m, x: getattr(m.net(x), finish)(), net=dense(outputs=1).model)

    p = problem(make, (5,), likelihood, size=20)
    flat = Problem(p.model.net, p.x, p.y, likelihood, p.indices)
    laplace = p.fit([(x, y.reshape(target_shape)) for x, y in p.batches()])
    flat.assert_fitted(laplace)
    variance = oracle.output_covariance(flat.jacobian[0], flat.precision())
    oracle.assert_matches(laplace.predict(p.x).variance, variance.reshape(p.y.shape))


def test_log_probabilities_give_the_same_probabilities_as_logits(p):
    model = nn.Sequential(p.model, nn.LogSoftmax(dim=1))
    laplace = sl.fit(model, p.batches(), "classification", p.indices)
    p.assert_fitted(laplace)
    for link in "sobol", "mc", "network":
        expected = p.fit().predict(p.x, link, samples=16).probs
        oracle.assert_matches(laplace.predict(p.x, link, samples=16).probs, expected, 1e-6)


def test_indices_in_any_form_and_order_give_the_same_posterior(p):
    for indices in p.indices.tolist(), p.indices.numpy(), p.indices.to(p.x.device, torch.int32):
        p.assert_fitted(p.fit(subnet=indices))
    order = p.indices.argsort()
    laplace = p.fit(subnet=np.isin(np.arange(57), p.indices))
    oracle.assert_matches(laplace.precision(), p.precision()[order][:, order])
    p.assert_predicted(laplace.predict(p.x))


@pytest.mark.parametrize("structure", ["full", "gram"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_train_mode_and_the_callers_grad_mode_change_nothing(device, mode, structure):
    p = convolutional(device=device)
    p.model.train()[1].eval()
    p.model[1].train(mode is not torch.no_grad)
    with mode(), unchanged(p.model):
        x, y = p.x.clone(), p.y.clone()  # inference tensors, in that mode
        laplace = p.fit([(x[:5], y[:5])], structure=structure).update([(x[5:], y[5:])])
        prediction, J = laplace.predict(x), sl.jacobian(p.model, p.indices, x)[0]
    p.assert_fitted(laplace)
    p.assert_predicted(prediction)
    p.assert_predicted(laplace.predict(p.x))
    oracle.assert_matches(J, p.jacobian[0])


@pytest.mark.parametrize("structure", ["full", "gram"])
@pytest.mark.parametrize("prior", [1.0, 1e-6])
def test_fewer_rows_than_weights_with_huge_inputs_in_float32(device, structure, prior):
    model, x = nn.Linear(50, 1, bias=False).to(device), 1000 * normal(12, 50).float()
    data = [(x[:8], torch.zeros(8))]
    laplace = sl.fit(
        model, data, "regression", range(50), structure=structure, prior_precision=prior
    )
    # The rows are the inputs, and their singular vectors give the answer with no cancellation.
    _, singular, vectors = torch.linalg.svd(x[:8].double())
    spectrum = F.pad(singular.square(), (0, 42)) + prior
    expected = ((x.double() @ vectors.T).square() / spectrum).sum(dim=1, keepdim=True)
    variance = laplace.predict(x).variance.cpu().double()
    torch.testing.assert_close(variance, expected, rtol=1e-4, atol=0)
    theta = oracle.weights(model, range(50))
    misfit = (x[:8].double() @ theta).square().sum() + 8 * np.log(2 * np.pi)
    evidence = -(misfit + prior * theta.square().sum() + (spectrum / prior).log().sum()) / 2
    oracle.assert_matches(laplace.log_evidence(), evidence, 1e-4)
    assert laplace.sample(3, seed=0).isfinite().all()


@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
@pytest.mark.parametrize("structure", ["full", "gram"])
@pytest.mark.parametrize("bias", [[110, 0, 0], [0, -110, 0]], ids=str)
def test_a_logit_gap_of_110_under_a_weak_prior(device, structure, bias):
    p = dense(device=device, dtype=torch.float32)
    p.model[2].bias.data += torch.tensor(bias, device=device)
    laplace = p.fit(structure=structure, prior_precision=1e-6)
    precision = p.precision() - p.eye + 1e-6 * p.eye
    p.assert_predicted(laplace.predict(p.x), precision, 1e-4)
    evidence = oracle.log_evidence(*p.jacobian, p.y, p.theta, "classification", 1e-6)
    oracle.assert_matches(laplace.log_evidence(), evidence, 1e-4)
    for link in LINKS:
        prediction = laplace.predict(p.x, link, samples=16)
        oracle.assert_matches(prediction.probs.sum(dim=1), torch.ones(9), 1e-4)
        assert prediction.mutual_information.isfinite().all()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_subnet_that_moves_only_one_logit(p, structure):
    laplace = p.fit(subnet=[55], structure=structure)  # the bias of class 1
    f, deviation = p.jacobian[1], laplace.precision().item() ** -0.5
    changes = laplace.sample_outputs(p.x, 2000, seed=0).cpu() - f
    assert changes[..., [0, 2]].abs().max() < 1e-12
    assert changes[..., 1].std() == pytest.approx(deviation, rel=0.06)

    nodes, masses = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(30))
    shifts = deviation * nodes[:, None, None] * torch.tensor([0, 1, 0])
    expected = torch.einsum("n,nbc->bc", masses / masses.sum(), (f + shifts).softmax(dim=2))
    oracle.assert_matches(laplace.predict(p.x, "mc", samples=20000).probs, expected, 3e-3)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("link", LINKS)
def test_a_nan_row_leaves_the_other_predictions_alone(device, structure, link):
    p = dense(device=device, size=None)
    x, others = p.x.clone(), [1, 2, 3, 4, 5, 6, 7, 8]
    x[0, 2] = torch.nan
    laplace = p.fit(structure=structure)
    found, clean = (laplace.predict(each, link, samples=8) for each in (x, p.x))
    assert found.probs[0].isnan().all()
    for field in "mean", "covariance", "probs", "mutual_information":
        oracle.assert_matches(getattr(found, field)[others], getattr(clean, field)[others])
