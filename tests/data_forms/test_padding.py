"""A batch knows its real positions, wherever the model's call has the mask."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.data.batches import join
from subnetlap.model.calling import ModelCall
from subnetlap.model.layout import TOGETHER, OutputLayout, real_positions

IDS = torch.arange(24).reshape(4, 6) % 7
MASK = (torch.arange(6) < torch.tensor([[6], [2], [4], [1]])).long()


class Tagger(nn.Embedding):
    def forward(self, ids, attention_mask=None, decoder_input_ids=None, **_):
        return super().forward(ids if decoder_input_ids is None else decoder_input_ids)


def parsed(inputs):
    (batch,) = ModelCall(Tagger(7, 3)).stream([(inputs,)], 2**30).inputs("Predict")
    return batch


@pytest.mark.parametrize(
    "inputs",
    [
        (IDS, MASK),
        (IDS.numpy(), MASK.numpy()),
        {"ids": IDS, "attention_mask": MASK},
        (sl.shared(IDS), sl.shared(MASK)),
        {
            "ids": IDS,
            "attention_mask": 1 - MASK,
            "decoder_input_ids": IDS,
            "decoder_attention_mask": MASK,
        },
    ],
)
def test_the_mask_follows_the_examples(inputs):
    batch = parsed(inputs)
    assert torch.equal(batch.real, MASK.bool())
    assert torch.equal(batch[[2, 1]].real, MASK[[2, 1]].bool())
    if not batch.is_whole:
        assert torch.equal(join([batch[3:], batch[:2]]).real, MASK[[3, 0, 1]].bool())


@pytest.mark.parametrize(
    "inputs",
    [
        (IDS,),
        (IDS, MASK[:, None]),
        (IDS, sl.shared(torch.ones(4, 4).tril())),
        {"ids": IDS, "attention_mask": MASK, "decoder_input_ids": IDS},
    ],
)
def test_other_masks_mark_no_padding_of_the_outputs(inputs):
    assert parsed(inputs).real is None


def test_one_row_serves_all_examples():
    assert torch.equal(parsed((IDS, MASK[1:2])).real, MASK[[1] * 4].bool())


def test_the_mask_lines_up_only_with_a_vector_for_each_token():
    batch = parsed((IDS, MASK))
    assert torch.equal(real_positions(batch, OutputLayout((6, 3), 2)), MASK.bool())
    assert torch.equal(real_positions(batch, OutputLayout((3, 6), 1)), MASK.bool())
    by_output = real_positions(batch, OutputLayout((6, 2), None))
    assert torch.equal(by_output, torch.stack([MASK, MASK], dim=2).bool())
    assert batch.token_axes == ((1,),)
    batch = replace(batch, token_axes=())  # as if the sizes were equal by chance
    for shape, axis in ((6,), 1), ((6,), None), ((5, 3), 2), ((6, 3), 1), ((6, 3), TOGETHER):
        assert real_positions(batch, OutputLayout(shape, axis)) is None
