"""The same sentences with more padding are no less familiar."""

import pytest
import torch
import transformers as hf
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


@pytest.mark.parametrize("name", ["labels", "decoder_input_ids"])
def test_a_decoder_without_a_mask_is_padded_where_its_tokens_are(name):
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 1, "vocab_size": 9}
    model = seeded(hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0)))
    inputs, labels = {"input_ids": TOKENS[:8]}, TOKENS[8:16, :3]
    longer = pad(labels, (0, 5), value=-100)
    if name == "decoder_input_ids":
        longer = pad(labels[:, :-1], (1, 5))
    data = [inputs | {"labels": labels}]
    laplace = sl.fit(model, data, "classification", sl.select.Named("decoder.final_layer_norm"))
    report = laplace.evaluate(data, unfamiliar=[inputs | {name: longer}])
    found = [estimate.value for estimate in report.scores["unfamiliar_auroc"].values()]
    assert found == pytest.approx([0.5] * 3, abs=0.02)
