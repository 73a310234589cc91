"""Float64 loops of autograd over the rows of one call. Imports nothing from the package."""

import torch

from tests.helpers import oracle


def jacobian(model, call):
    """(J, f) in all weights, for `call(model)` of a float64 model."""
    f, weights = call(model.eval()), list(model.parameters())
    rows = [
        torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
        for value in f.flatten()
    ]
    J = torch.stack([torch.cat([each.flatten() for each in row]) for row in rows])
    return J.view(*f.shape, -1), f.detach()


def kronecker_block(model, call, layer, likelihood, rows):
    """For a Linear layer's weight: a position is an example with a row that it depends on."""
    seen = []
    hook = layer.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output]))
    f = call(model)
    hook.remove()
    inputs, output = seen
    left, positions = 0, []
    for values in f[rows]:
        slopes = torch.stack([torch.autograd.grad(v, output, retain_graph=True)[0] for v in values])
        hessian = oracle.ggn(torch.eye(len(values))[None], values[None], likelihood)
        left = left + torch.einsum("kl,kto,ltp->op", hessian, slopes, slopes)
        positions.append(inputs.detach()[slopes.abs().sum(dim=(0, 2)) > 0])
    positions = torch.cat(positions)
    return torch.kron(left.contiguous(), positions.T @ positions / len(positions))
