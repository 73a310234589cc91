"""A small causal model whose vocabulary is large enough for estimates, and text that it fits."""

import functools

import torch
from torch import nn


class Causal(nn.Module):
    def __init__(self, vocabulary, after=None, inside=torch.tanh):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(vocabulary, 4), nn.Linear(8, 6)
        self.head, self.after, self.inside = nn.Linear(6, vocabulary), after, inside
        nn.init.normal_(self.head.weight, std=1.5)

    def forward(self, input_ids, attention_mask=None):
        own = self.embedding(input_ids)
        own = own if attention_mask is None else own * attention_mask[..., None]
        logits = self.head(self.inside(self.mix(torch.cat([own, own.cumsum(dim=1)], dim=2))))
        return logits if self.after is None else self.after(logits)


def causal(vocabulary=600, dtype=torch.float64, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Causal(vocabulary, **options).to(dtype)


@functools.cache
def text(sequences, length, seed, vocabulary=600, temperature=1.0):
    """Drawn from the model itself, which a temperature above 1 makes overconfident."""
    model, generator = causal(vocabulary), torch.Generator().manual_seed(seed)
    tokens = torch.randint(vocabulary, (sequences, 1), generator=generator)
    while tokens.shape[1] < length:
        probs = (model(tokens)[:, -1] / temperature).softmax(dim=1)
        tokens = torch.cat([tokens, torch.multinomial(probs, 1, generator=generator)], dim=1)
    return tokens
