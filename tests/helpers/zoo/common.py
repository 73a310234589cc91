"""Functions of weights alone that meet the batch later, on inputs (examples, 3 steps, 4 features).

These are many and all alike, so they stay out of `CASES`, where each would cost eight tests.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers.zoo.case import Net, seeded

STEPS, WIDTH = 3, 4
_SHAPES = {
    "scalar": (),
    "vector": (4,),
    "token": (1, 1, 4),
    "places": (1, 5, 4),
    "biases": (5, 2),  # by distance and head
    "matrix": (4, 4),
    "packed": (12, 4),
    "kernel": (3, 3, 2),
    "mixer": (3, 3),
}


def _steps(x):
    return torch.arange(STEPS, device=x.device)


def _distances(x):
    return _steps(x)[:, None] - _steps(x)  # negative ones count from the table's end


def _bias(m, x):
    return m.biases[_distances(x)].permute(2, 0, 1)


def _heads(x):
    return x.unflatten(2, (2, 2)).transpose(1, 2)


def _attend(x, mask):
    return F.scaled_dot_product_attention(_heads(x), _heads(x), _heads(x), mask)


def _zeros(x, *shape):
    return torch.zeros(*shape, dtype=torch.long, device=x.device)


def _added_in_place(m, x):
    h = m.table(_zeros(x, len(x), STEPS))
    h += x
    h += m.table(_steps(x))
    return h.mul_(m.vector.view(1, 1, 4))


def _assigned(m, x):
    x = x.clone()
    x[:, 0] = m.token[0]
    return x


def _assembled(m, x):
    table = x.new_zeros(STEPS, WIDTH)
    table[1:] = m.matrix[:2]
    table[:1].add_(m.vector)
    return x * table


def _changed_after_use(m, x):
    shift = m.vector * 2
    h = (x + shift).tanh()
    return h + shift.add_(m.scalar).sin()


def _bias_for_every_layer(m, x):
    bias = m.table(_distances(x) + 2)[..., :2].permute(2, 0, 1)[None]
    return _attend(_attend(x, bias).transpose(1, 2).flatten(2), bias)


def _standardised(m, x):
    flat, gain = m.kernel.reshape(1, 3, -1), m.vector[:3] / 2
    weight = F.batch_norm(flat, None, None, gain, training=True, momentum=0.0)
    return F.conv1d(x, weight.reshape_as(m.kernel))


def _packed(m, x):
    query, key, value = (F.linear(x, weight) for weight in m.packed.chunk(3))
    return (query @ key.mT).softmax(2) @ value


def _time_first(m, x):
    h = x.transpose(0, 1) * m.vector + m.places[0, :STEPS, None]
    h = torch.cat([m.token.repeat(1, len(x), 1), h])
    return F.layer_norm(m.layer(h), (4,), m.vector).cumsum(0).transpose(0, 1)


def _checkpointed(m, x):
    return checkpoint(lambda h: m.layer(h * (1 + m.vector)), m.layer(x), use_reentrant=False)


USES = {
    "positions": lambda m, x: x + m.table(_steps(x)),
    "positions in a row": lambda m, x: m.table(_steps(x)[None]) + x,
    "positions for each example": lambda m, x: x + m.table(_steps(x).expand(len(x), -1)),
    "positions expanded": lambda m, x: x + m.table(_steps(x))[None].expand_as(x),
    "positions sliced": lambda m, x: x + m.places[:, :STEPS].to(x),
    "positions resized": lambda m, x: x + F.interpolate(m.places.mT, STEPS, mode="linear").mT,
    "one table, shared and not": lambda m, x: (
        x * m.table(_steps(x)) + m.table(_zeros(x, len(x)))[:, None]
    ),
    "one layer, shared and not": lambda m, x: m.layer(x) @ m.layer(m.matrix.tanh()).T,
    "a network on constants": lambda m, x: x * m.layer(m.layer(m.table(_steps(x))).relu()),
    "class token": lambda m, x: torch.cat([m.token.expand(len(x), -1, -1), x], 1).cumsum(1),
    "class token repeated": lambda m, x: torch.cat([m.token.repeat(len(x), 2, 1), x], 1).cumsum(1),
    "class token stacked": lambda m, x: x * torch.stack([m.vector] * len(x))[:, None],
    "class token assigned": _assigned,
    "latent queries": lambda m, x: m.layer(m.places.expand(x.shape[0], 5, 4)).tanh() @ x.mT,
    "latent queries broadcast": lambda m, x: m.layer(m.places).tanh() @ x.mT,
    "expanded, but over steps": lambda m, x: x * m.vector.expand(STEPS, -1).cumsum(0),
    "repeated, but over features": lambda m, x: x @ m.vector.repeat(WIDTH, 1).tril(),
    "bias on scores": lambda m, x: (_heads(x) @ _heads(x).mT + _bias(m, x)).softmax(3),
    "bias as a mask": lambda m, x: _attend(x, _bias(m, x)[None]),
    "bias expanded as a mask": lambda m, x: _attend(x, _bias(m, x).expand(len(x), 2, 3, 3)),
    "bias with heads in the batch": lambda m, x: torch.baddbmm(
        _bias(m, x).repeat(len(x), 1, 1), _heads(x).flatten(0, 1), _heads(x).flatten(0, 1).mT
    ).reshape(len(x), -1),
    "bias in windows": lambda m, x: (x.reshape(-1, 2, 2) - m.biases[:2].exp()).view(x.shape),
    "bias for every layer": _bias_for_every_layer,
    "bias by the inputs": lambda m, x: m.biases[-(x > 0).long().sum(2)],
    "relative keys": lambda m, x: torch.einsum("btc,tkc->btk", x, m.places[0, _distances(x)]),
    "layer scale": lambda m, x: x.mT * m.vector.reshape(1, -1, 1),
    "temperature": lambda m, x: x / m.scalar.exp() - m.scalar,
    "powers and choices": lambda m, x: torch.where(x > 0, x.abs() ** m.vector.abs(), m.token),
    "one plus weight": lambda m, x: F.layer_norm(x, (4,), 1 + m.vector, m.token.flatten()),
    "in place": _added_in_place,
    "assembled in place": _assembled,
    "changed after use": _changed_after_use,
    "normalised": lambda m, x: F.linear(x, m.vector[:, None] * F.normalize(m.matrix)),
    "standardised": _standardised,
    "transposed": lambda m, x: F.linear((x @ m.matrix.t()).tanh(), m.packed[:4].T),
    "packed": _packed,
    "low rank merged": lambda m, x: F.linear(x, m.matrix + m.packed.T @ m.packed / 9),
    "on the left": lambda m, x: m.mixer @ x,
    "a vector's product": lambda m, x: x @ m.vector,
    "prelu": lambda m, x: F.prelu(x.mT, m.vector),
    "time first": _time_first,
    "checkpointed": _checkpointed,
}


def model_with(use):
    """In float64, with outputs (examples, 2). It holds many tensors that `use` leaves alone."""

    def run(self, x):
        hidden = use(self, x).flatten(1).tanh()
        return hidden @ self.mixing[: hidden.shape[1]]

    with seeded(0):
        weights = {name: nn.Parameter(torch.randn(shape) / 2) for name, shape in _SHAPES.items()}
        model = Net(run, table=nn.Embedding(5, 4), layer=nn.Linear(4, 4), **weights)
        model.register_buffer("mixing", torch.randn(32, 2))
    return model.double()
