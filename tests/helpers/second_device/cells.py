"""The fused recurrent cells, which torch uses on every accelerator and lacks on the CPU."""

import torch


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def lstm_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    grad_c = _biased(grad_hy * o * (1 - cy.tanh() ** 2), grad_cy)
    slopes = g * i * (1 - i), cx * f * (1 - f), i * (1 - g**2)
    gates = torch.cat([*(grad_c * each for each in slopes), grad_hy * cy.tanh() * o * (1 - o)], 1)
    return gates, grad_c * f, gates.sum(0) if has_bias else None


def gru(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    (ir, iz, inew), (hr, hz, hnew) = (
        _biased(*pair).chunk(3, 1)
        for pair in ((input_gates, input_bias), (hidden_gates, hidden_bias))
    )
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    new = (inew + r * hnew).tanh()
    return new + z * (hx - new), torch.cat([r, z, new, hx, hnew], 1)


def gru_backward(grad_hy, workspace, has_bias):
    r, z, new, hx, hnew = workspace.chunk(5, 1)
    grad_new = grad_hy * (1 - z) * (1 - new**2)
    shared = grad_new * hnew * r * (1 - r), grad_hy * (hx - new) * z * (1 - z)
    gates = torch.cat([*shared, grad_new], 1), torch.cat([*shared, grad_new * r], 1)
    return *gates, grad_hy * z, *(each.sum(0) if has_bias else None for each in gates)


CELLS = {
    "_thnn_fused_lstm_cell": lstm,
    "_thnn_fused_lstm_cell_backward_impl": lstm_backward,
    "_thnn_fused_gru_cell": gru,
    "_thnn_fused_gru_cell_backward": gru_backward,
}
