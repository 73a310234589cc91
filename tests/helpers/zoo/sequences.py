"""Recurrent and attention layers, which use their weights without calling a submodule."""

import torch
from torch import nn

from tests.helpers.zoo.case import Case, Net, case, head, inputs


def _recurrent(kind, width=5, **options):
    def run(self, x):
        return self.head(self.layer(x)[0].mean(1))

    return Net(run, layer=kind(2, 5, batch_first=True, **options), head=head(width)), inputs(3, 2)


VARIANTS = [
    Case("lstm", lambda: _recurrent(nn.LSTM, 10, bidirectional=True)),
    # Float32 takes a fused kernel on the CPU.
    Case("lstm_float32", lambda: _recurrent(nn.LSTM), dtype=torch.float32),
    Case("gru", lambda: _recurrent(nn.GRU)),
    Case("rnn", lambda: _recurrent(nn.RNN, num_layers=2)),
]


@case()
def multihead_attention():
    """`out_proj` is a Linear that is never called."""

    def run(self, x):
        return self.head(self.attention(x, x, x)[0].mean(1))

    attention = nn.MultiheadAttention(6, 2, batch_first=True)
    return Net(run, attention=attention, head=head(6)), inputs(3, 6)


@case(per_tensor=3)
def transformer_encoder_with_padding_mask():
    """The mean includes padded steps, which only the no-grad fast path sets to zero."""

    def run(self, x, padding):
        return self.head(self.encoder(x, src_key_padding_mask=padding).mean(1))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 6, batch_first=True), 1)
    padding = torch.arange(5) >= torch.tensor([[3], [5], [2], [4]])
    return Net(run, encoder=encoder, head=head(8)), (inputs(5, 8), padding)
