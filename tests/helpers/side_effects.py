"""The user's own call on a whole batch as a reference, for models that the oracle cannot cut."""

import copy

import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.zoo import seeded
from tests.helpers.zoo.case import Net


def net(run, **parts):
    """Float64 layers `a` (4 to 4) and `b` (4 to 2), called by `run(self, *inputs)`."""
    with seeded(0):
        return Net(run, a=nn.Linear(4, 4), b=nn.Linear(4, 2), **parts).double()


def own_call(model, inputs):
    """(J, f) in all weights, from one call of a copy of the model on the whole batch."""
    model = copy.deepcopy(model).eval()
    f = model(*copy.deepcopy(inputs if isinstance(inputs, tuple) else (inputs,)))
    weights = list(model.parameters())
    rows = [
        torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
        for value in f.flatten()
    ]
    J = torch.stack([torch.cat([each.flatten() for each in row]) for row in rows])
    return J.reshape(*f.shape, -1), f.detach()


def own_precision(model, batches):
    """For regression under a unit prior."""
    curvature = sum(oracle.ggn(*own_call(model, inputs), "regression") for inputs in batches)
    return curvature + torch.eye(len(curvature))


def fit_whole(model, batches, **options):
    data = [(inputs, own_call(model, inputs)[1]) for inputs in batches]
    return sl.fit(model, data, "regression", sl.Subnet.whole(model), **options)


def assert_predicts(laplace, model, inputs, precision):
    J, f = own_call(model, inputs)
    prediction = laplace.predict([(inputs, None)])
    variance = oracle.output_covariance(J, precision).diagonal(dim1=1, dim2=2)
    oracle.assert_matches(prediction.mean, f)
    oracle.assert_matches(prediction.variance, variance.reshape(f.shape))


def assert_matches_own_call(model, batches, later=None, **options):
    """A fit on `batches`, and predictions for them and for `later`."""
    laplace, precision = fit_whole(model, batches, **options), own_precision(model, batches)
    oracle.assert_matches(laplace.precision(), precision)
    for inputs in [*batches, *([] if later is None else [later])]:
        assert_predicts(laplace, model, inputs, precision)
    return laplace
