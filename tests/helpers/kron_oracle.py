"""Kronecker factors from module hooks and float64 loops. Imports nothing from the package."""

import copy
from collections import defaultdict

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import oracle

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
LAYERS = nn.Linear, nn.Embedding, *CONVOLUTIONS, *TRANSPOSED


def kronecker_blocks(model, x, likelihood, real=None):
    """{module name: (flat indices into all weights, G's block for them)}.

    `real` (examples, T) marks the positions that count in layers that have T of them.
    """
    model = copy.deepcopy(model).cpu().double().eval().requires_grad_()
    x = oracle.map_inputs(lambda t: t.cpu().double() if t.is_floating_point() else t.cpu(), x)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, LAYERS)}
    calls, sums = [], defaultdict(lambda: [0, 0, 0])
    for layer in layers.values():
        layer.register_forward_hook(lambda m, i, o: calls.append((m, i[0].clone(), o)) or o.clone())
    for example in range(oracle.count(x)):
        calls.clear()
        f = oracle.call(model, oracle.take(x, slice(example, example + 1)))
        outputs = [output for _, _, output in calls]
        slopes = [
            torch.autograd.grad(value, outputs, retain_graph=True, materialize_grads=True)
            for value in f.reshape(-1)
        ]
        units = torch.eye(f.numel(), dtype=torch.float64).view(*f.shape, -1)
        hessian = oracle.ggn(units, f, likelihood)
        for index, (layer, inputs, _) in enumerate(calls):
            deltas = torch.stack([by_position(layer, each[index]) for each in slopes])
            seen = patches(layer, inputs.detach())
            if real is not None and seen.shape[1] == real.shape[1]:
                seen = seen[:, real[example]]
            own = sums[id(layer.weight)]
            own[0] += torch.einsum("kl,kgto,lgtp->gop", hessian, deltas, deltas)
            own[1] += seen.mT @ seen
            own[2] += seen.shape[1]
    starts = torch.tensor([0, *(p.numel() for p in model.parameters())]).cumsum(0)
    starts = {id(p): start for p, start in zip(model.parameters(), starts, strict=False)}
    blocks = {}
    for name, layer in layers.items():
        if id(layer.weight) in sums:
            left, right, count = sums[id(layer.weight)]
            block = torch.block_diag(*map(torch.kron, left.contiguous(), right / count))
            blocks[name] = indices_of(layer, starts), block
    return blocks


def by_position(layer, outputs):
    """(groups, positions, a group's outputs)."""
    if isinstance(layer, nn.Linear | nn.Embedding):
        return outputs.reshape(1, -1, outputs.shape[-1])
    return outputs.transpose(0, 1).reshape(layer.groups, layer.out_channels // layer.groups, -1).mT


def patches(layer, inputs):
    """(groups, positions, inputs): how each group's first output answers each of its weights."""
    if isinstance(layer, nn.Embedding):
        return F.one_hot(inputs.flatten(), layer.num_embeddings).double()[None]
    numbers = as_matrices(layer, torch.arange(layer.weight.numel()).view(layer.weight.shape))
    has_bias, columns = layer.bias is not None, []
    for entries in numbers[:, 0].T:
        unit = torch.zeros(layer.weight.numel(), dtype=torch.float64).index_fill(0, entries, 1)
        twin = copy.deepcopy(layer) if not columns else twin  # noqa: F821
        twin.weight.data, twin.bias = unit.view(layer.weight.shape), None
        columns.append(by_position(layer, twin.forward(inputs).detach())[..., 0])
    return torch.stack(columns + [torch.ones_like(columns[0])] * has_bias, dim=2)


def as_matrices(layer, weight):
    if isinstance(layer, nn.Embedding):
        return weight.T[None]
    groups = getattr(layer, "groups", 1)
    weight = weight.unflatten(0, (groups, -1))
    return (weight.transpose(1, 2) if isinstance(layer, TRANSPOSED) else weight).flatten(2)


def indices_of(layer, starts):
    numbers = torch.arange(layer.weight.numel()).view(layer.weight.shape)
    matrices = as_matrices(layer, numbers + starts[id(layer.weight)])
    if getattr(layer, "bias", None) is not None:
        bias = torch.arange(len(layer.bias)) + starts[id(layer.bias)]
        matrices = torch.cat([matrices, bias.view(len(matrices), -1, 1)], dim=2)
    return matrices.flatten()


def curvature_of(laplace):
    precision = laplace.precision().cpu()
    prior = torch.as_tensor(laplace.prior_precision, dtype=torch.float64)
    return precision - prior.expand(len(precision)).diag()


def assert_one_gaussian(laplace, model, x, tolerance=1e-8):
    """Covariances, joint covariances and the log-determinant are those of `precision()`."""
    J, f = oracle.jacobian(model, x, laplace.subnet.indices)
    precision = laplace.precision().cpu()
    joint = oracle.output_covariance(J[None], precision)[0]
    prediction = laplace.predict(x, joint=True)
    oracle.assert_matches(prediction.joint_covariance.reshape(joint.shape), joint, tolerance)
    oracle.assert_matches(laplace.predict(x).variance, joint.diagonal().view(f.shape), tolerance)
    # Tempering divides the likelihood's term, so two temperatures leave the determinants alone.
    prior = torch.as_tensor(laplace.prior_precision, dtype=torch.float64).expand(len(precision))
    penalty = (prior * oracle.weights(model, laplace.subnet.indices) ** 2).sum()
    terms = []
    for temperature in 1.0, 2.0:
        tempered = laplace.replace(temperature=temperature)
        volume = tempered.precision().cpu().logdet() - prior.log().sum()
        terms.append((tempered.log_evidence() + (penalty + volume) / 2) * temperature)
    oracle.assert_matches(terms[0], terms[1], max(tolerance, 1e-7))
