"""Reference values from float64 loops of plain autograd. Imports nothing from the package.

Every result is a float64 tensor on the CPU.
"""

import copy
import math
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn import functional as F


def map_inputs(function, x):
    """Apply `function` to each tensor of a tensor, tuple or mapping, and keep the structure."""
    if isinstance(x, Mapping):
        return {key: map_inputs(function, value) for key, value in x.items()}
    if isinstance(x, tuple):
        return tuple(map_inputs(function, value) for value in x)
    return function(x) if isinstance(x, torch.Tensor) else x


def take(x, rows):
    """The examples `rows` (a slice or a list) of the inputs `x`."""
    return map_inputs(lambda tensor: tensor[rows], x)


def count(x):
    """The number of examples in the inputs `x`."""
    lengths = []
    map_inputs(lambda tensor: lengths.append(len(tensor)), x)
    return lengths[0]


def call(model, x):
    """The model's output tensor, with a tuple passed by position and a mapping by keyword."""
    if isinstance(x, Mapping):
        output = model(**x)
    else:
        output = model(*x) if isinstance(x, tuple) else model(x)
    return getattr(output, "logits", output)


def weights(model, indices):
    """The weights at the flat `indices`, shaped (S,)."""
    flat = torch.cat([_float64(p).reshape(-1) for p in model.parameters()])
    return flat[torch.as_tensor(indices).cpu().long()]


def jacobian(model, x, indices):
    """Return (J, f) in eval mode, J shaped (*f.shape, S). The model itself is not touched."""
    with torch.inference_mode(False), torch.enable_grad():
        model = _float64_copy(model)
        indices = torch.as_tensor(indices).cpu().long()
        x = map_inputs(lambda t: _float64(t) if t.is_floating_point() else t.cpu(), x)
        parameters = list(model.parameters())
        rows, outputs = [], []
        for i in range(count(x)):
            output = call(model, map_inputs(torch.clone, take(x, slice(i, i + 1))))
            output = output[0] if output.ndim else output
            rows += [_gradient(value, parameters)[indices] for value in output.reshape(-1)]
            outputs.append(output.detach())
    f = torch.stack(outputs)
    return torch.stack(rows).reshape(*f.shape, len(indices)), f


def ggn(J, f, likelihood, noise_std=1.0):
    """The sum of JᵀΛJ, shaped (S, S). For classification the class axis of f is the last."""
    J, f = _float64(J), _float64(f)
    width = f.shape[-1] if likelihood == "classification" else 1
    total = J.new_zeros(J.shape[-1], J.shape[-1])
    for rows, output in zip(J.reshape(-1, width, J.shape[-1]), f.reshape(-1, width), strict=True):
        total += rows.T @ _output_hessian(output, likelihood, noise_std) @ rows
    return total


def output_covariance(J, precision):
    """J Ω⁻¹ Jᵀ for each example, shaped (batch, C, C) with the output axes flattened to C."""
    J = _float64(J).reshape(len(J), -1, J.shape[-1])
    return torch.stack([rows @ torch.linalg.solve(_float64(precision), rows.T) for rows in J])


def log_likelihood(f, y, likelihood, noise_std=1.0):
    """The summed log p(y | f). For classification, classes come last and −100 adds nothing."""
    f, y = _float64(f), _float64(y)
    if likelihood == "classification":
        return -F.cross_entropy(f.reshape(-1, f.shape[-1]), y.reshape(-1).long(), reduction="sum")
    y = y.reshape(f.shape)
    if likelihood == "bernoulli":
        return (y * F.logsigmoid(f) + (1 - y) * F.logsigmoid(-f)).sum()
    if likelihood == "regression":
        return -0.5 * (((y - f) / noise_std) ** 2 + math.log(2 * math.pi * noise_std**2)).sum()
    raise ValueError(f"unknown likelihood {likelihood!r}")


def log_evidence(J, f, y, theta, likelihood, prior_precision=1.0, noise_std=1.0, prior_mean=0.0):
    """The Laplace evidence at the weights `theta` (S,). The prior is a scalar or shaped (S,)."""
    offset = _float64(theta) - _float64(prior_mean)
    prior = _float64(prior_precision).expand(len(offset))
    precision = ggn(J, f, likelihood, noise_std) + torch.diag(prior)
    penalty = (prior * offset**2).sum() + torch.logdet(precision) - prior.log().sum()
    return log_likelihood(f, y, likelihood, noise_std) - 0.5 * penalty


def assert_matches(actual, expected, tolerance=1e-9):
    """Same shape, and each entry within `tolerance` × the largest expected magnitude."""
    expected = _float64(expected)
    bound = tolerance * expected.abs().max().item()
    torch.testing.assert_close(_float64(actual), expected, rtol=0, atol=bound)


def _float64(value):
    return torch.as_tensor(value, dtype=torch.float64).detach().cpu()


def _float64_copy(model):
    # These wrappers change neither the function nor the order of the parameters.
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        else:
            break
    # Pruning and weight_norm keep a non-leaf tensor as an attribute, which deepcopy refuses.
    memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    with torch.no_grad():  # or the copied parameters of a ScriptModule are not leaves
        model = copy.deepcopy(model, memo).cpu().double().eval()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return model


def _gradient(value, parameters):
    """The gradient of one number in all P weights, with zeros where it does not depend on one."""
    live = [p for p in parameters if p.requires_grad]
    found = iter(torch.autograd.grad(value, live, retain_graph=True, materialize_grads=True))
    parts = [next(found) if p.requires_grad else torch.zeros(p.shape) for p in parameters]
    return torch.cat([part.to_dense().double().reshape(-1) for part in parts])


def _output_hessian(output, likelihood, noise_std):
    if likelihood == "classification":
        p = output.softmax(0)
        return torch.diag(p) - torch.outer(p, p)
    if likelihood == "bernoulli":
        return torch.diag(torch.sigmoid(output) * torch.sigmoid(-output))
    if likelihood == "regression":
        return torch.diag(torch.ones_like(output) / noise_std**2)
    raise ValueError(f"unknown likelihood {likelihood!r}")
