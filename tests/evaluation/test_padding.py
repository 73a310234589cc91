"""The same sentences with more padding are no less familiar."""

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import subnetlap as sl
from tests.helpers.problems.posterior import seeded

TOKENS = torch.randint(1, 9, (40, 6), generator=torch.Generator().manual_seed(0))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.out = nn.Linear(4, 4)

    def forward(self, input_ids, attention_mask, decoder_input_ids, decoder_attention_mask):
        context = (self.embed(input_ids) * attention_mask[..., None]).sum(dim=1, keepdim=True)
        return self.out((self.embed(decoder_input_ids) + context / 6).tanh())


def sentences(decoder_length):
    decoder_ids = pad(TOKENS.flip(1), (0, decoder_length - 6))
    return {
        "input_ids": TOKENS,
        "attention_mask": torch.ones_like(TOKENS),
        "decoder_input_ids": decoder_ids,
        "decoder_attention_mask": (decoder_ids > 0).long(),
    }


@pytest.mark.parametrize(
    ("likelihood", "targets"),
    [
        ("classification", TOKENS % 4),
        ("regression", TOKENS[..., None].expand(-1, -1, 4) / 9),
        ("heteroscedastic", TOKENS[..., None].expand(-1, -1, 2) / 9),
    ],
)
def test_more_decoder_padding_is_not_unfamiliar(likelihood, targets):
    data = [(sentences(6), targets)]
    laplace = sl.fit(seeded(Translator()), data, likelihood)
    report = laplace.evaluate(data, unfamiliar=sentences(30))
    found = [estimate.value for estimate in report.scores["unfamiliar_auroc"].values()]
    assert found == pytest.approx([0.5] * 3, abs=0.02)
