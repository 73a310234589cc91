"""`predict_generated` speaks of the tokens that `generate` chose, with the logits that it had."""

import pytest
import torch
import transformers as hf
from torch.nn.functional import pad

import subnetlap as sl
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import seeded

PROMPT = torch.tensor([[3, 8], [4, 2], [9, 5], [6, 6]])


def gpt2(**special):
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
    special = {"bos_token_id": None, "eos_token_id": None, **special}
    config = hf.GPT2Config(**sizes, **special, initializer_range=1.0, tie_word_embeddings=False)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return hf.GPT2LMHeadModel(config).double()


def generated(model, **options):
    keep = {"return_dict_in_generate": True, "output_logits": True}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return model.eval().generate(PROMPT, max_new_tokens=5, **keep, **options)


def assert_scored(model, result, prompt, ends):
    laplace = sl.fit(model, [PROMPT], "next_token", [0])
    answer, tokens = laplace.predict_generated(result, prompt, samples=2), result.sequences[:, 2:]
    is_over = pad(torch.isin(tokens, torch.tensor(ends)).cumsum(dim=1)[:, :-1] > 0, (1, 0))
    assert is_over.any() == bool(ends)
    assert torch.equal(answer.classes, tokens.masked_fill(is_over, -1))
    assert torch.equal(answer.probs.isnan(), is_over)
    logits = torch.stack(result.logits, dim=1).gather(2, tokens[..., None])[..., 0]
    assert_matches(answer.mean[~is_over], logits[~is_over].double(), 1e-6)


@pytest.mark.parametrize(
    ("special", "do_sample"),
    [
        ({"pad_token_id": 0, "eos_token_id": 1}, False),
        ({"pad_token_id": 0, "eos_token_id": 1}, True),
        ({"eos_token_id": 0}, False),
        ({}, False),
    ],
)
def test_end_tokens_that_only_generate_was_given(special, do_sample):
    model, options = gpt2(**special), {"pad_token_id": 0, "do_sample": do_sample}
    first, *others = generated(model, eos_token_id=[], **options).sequences[:, 2:].tolist()
    ends = [next(token for token in first[:3] if any(token not in row for row in others))]
    assert_scored(model, generated(model, eos_token_id=ends, **options), PROMPT, ends)


def test_the_prompt_may_hold_the_settings_of_generate():
    model = gpt2()
    options = {"eos_token_id": list(range(10, 16)), "do_sample": True, "temperature": 9.0}
    prompt = {"input_ids": PROMPT, **options}
    assert_scored(model, generated(model, **options), prompt, options["eos_token_id"])


def test_an_end_token_of_the_config_that_generate_ignored():
    first = int(generated(gpt2()).sequences[0, 2])
    model = gpt2(eos_token_id=first, pad_token_id=0)
    assert_scored(model, generated(model, eos_token_id=[]), PROMPT, [])


def test_roberta_counts_positions_as_generate_does():
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.RobertaConfig(vocab_size=20, intermediate_size=4, is_decoder=True, **sizes)
    model = seeded(hf.RobertaForCausalLM(config))
    prompt = {"input_ids": PROMPT, "eos_token_id": []}
    assert_scored(model, generated(model, eos_token_id=[]), prompt, [])
