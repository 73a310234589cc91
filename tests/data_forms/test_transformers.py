"""Answer tokens, multiple choice and encoder-decoders, on tiny models from Hugging Face."""

import pytest
import torch
import transformers as hf

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.operations import recorded
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.heads import Wrapped, assert_predicted, quiet, with_prior
from tests.helpers.problems.posterior import normal, seeded

pytestmark = quiet

VOCABULARY, TOKENS, LENGTHS = 13, [7, 2, 5], [3, 5, 1, 4]
IDS = torch.randint(1, VOCABULARY, (4, 5), generator=torch.Generator().manual_seed(0))
MASK, Y = (torch.arange(5) < torch.tensor(LENGTHS)[:, None]).long(), torch.tensor([0, 2, 1, 1])
SIZES = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 1}
BERT = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6}


def gpt2():
    return seeded(hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=4, n_layer=1, n_head=2, **SIZES)))


def padded(side):
    rows = zip(IDS * MASK, MASK, LENGTHS, strict=True)
    turned = [torch.stack([ids, mask]).roll(-n * (side == "left"), 1) for ids, mask, n in rows]
    return dict(zip(("input_ids", "attention_mask"), torch.stack(turned, dim=1), strict=True))


def alone(model, indices):
    """The Jacobian and the logits of each prompt without any padding."""
    wrapped = Wrapped(model, lambda result: result.logits[:, -1, TOKENS])
    each = [oracle.jacobian(wrapped, IDS[i : i + 1, :n], indices) for i, n in enumerate(LENGTHS)]
    return map(torch.cat, zip(*each, strict=True))


@pytest.mark.parametrize(
    ("structure", "side"), [("full", "left"), ("gram", "right"), ("diag", "left")]
)
def test_answers_are_those_of_each_prompt_alone(structure, side, tmp_path):
    model, answers = gpt2(), sl.AnswerTokens(TOKENS)
    subnet, data = sl.select.Named("*.wte", "*.attn.c_attn")(model), [{**padded(side), "labels": Y}]
    fitted = sl.fit(model, data, "classification", subnet, output=answers, structure=structure)
    fitted.save(tmp_path / "posterior")
    laplace, (J, f) = sl.load(tmp_path / "posterior", model), alone(model, subnet.indices)
    wanted = with_prior(oracle.ggn(J, f, "classification"))
    wanted = wanted.diag().diag() if structure == "diag" else wanted
    assert_matches(laplace.precision(), wanted)
    prediction = laplace.predict(padded("left"))
    assert_matches(prediction.mean, f)
    assert_matches(prediction.covariance, oracle.output_covariance(J, wanted))


def test_kronecker_factors_over_an_adapter_ignore_the_padding():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model, options = seeded(get_peft_model(gpt2(), lora)), {"structure": "kron"}
    data = [({"input_ids": IDS[i : i + 1, :n]}, Y[i : i + 1]) for i, n in enumerate(LENGTHS)]
    last = sl.fit(
        model, data, "classification", output=lambda r: r.logits[:, -1, TOKENS], **options
    )
    options["output"] = sl.AnswerTokens(torch.tensor(TOKENS)[:, None])
    laplace = sl.fit(model, [(padded("left"), Y)], "classification", **options)
    assert_matches(laplace.precision(), last.precision())
    assert set(laplace.plan.engines.values()) == {"layerwise"}
    prediction, operations = recorded(laplace.predict, padded("right"))
    J, _ = alone(model, laplace.subnet.indices)
    assert_matches(prediction.covariance, oracle.output_covariance(J, laplace.precision()))
    heads = [each for each in operations.named("mm") if each.inputs[1].shape == (4, VOCABULARY)]
    assert max(len(each.inputs[0]) for each in heads) == len(Y)  # one position of each prompt

    data = {name: each.repeat(3, 1) for name, each in padded("right").items()}
    module = laplace.calibrate([(data, Y.repeat(3))]).to_module(backward=False)
    assert_matches(module(**padded("left"))["novelty"], module(**padded("right"))["novelty"])


def test_the_padding_token_stands_in_for_a_mask():
    model, answers = gpt2(), sl.AnswerTokens(TOKENS)
    model.config.pad_token_id = 0
    assert_matches(
        sl.jacobian(model, [0], IDS * MASK, output=answers)[1], list(alone(model, [0]))[1]
    )


@pytest.mark.parametrize(
    ("tokens", "inputs", "words"),
    [
        (["yes", "no"], {}, "one distinct token id"),
        ([[1, 2], [3]], {}, "one distinct token id"),
        ([1, 1], {}, "one distinct token id"),
        ([1, 2, 99], {}, "vocabulary has only 13"),
        (TOKENS, {"attention_mask": MASK * Y[:, None]}, "batch 0, row 0.*NaN"),
        (TOKENS, {"lengths": torch.tensor(LENGTHS)}, "whether lengths marks padding"),
        (TOKENS, {"attention_mask": MASK, "extra": MASK}, "whether extra has a value"),
    ],
)
def test_mistakes_with_answer_tokens(tokens, inputs, words):
    data = [{"input_ids": IDS, "labels": Y, **inputs}]
    with pytest.raises(sl.SubnetlapError, match=words):
        sl.fit(gpt2(), data, "classification", [0], output=sl.AnswerTokens(tokens))


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_multiple_choice(structure):
    model = seeded(hf.BertForMultipleChoice(hf.BertConfig(**BERT, **SIZES)))
    x = {name: each[torch.tensor([[0, 1, 2], [3, 1, 0]])] for name, each in padded("right").items()}
    subnet = sl.select.Named("*.query", "*.pooler", "classifier")
    laplace = sl.fit(model, [{**x, "labels": Y[:2]}], "classification", subnet, structure=structure)
    assert set(laplace.plan.engines.values()) == {"layerwise"}
    assert_predicted(laplace.predict(x), model, x, laplace)
    if structure == "full":
        J, f = oracle.jacobian(model, x, laplace.subnet.indices)
        assert_matches(laplace.precision(), with_prior(oracle.ggn(J, f, "classification")))


def test_whisper_gets_the_decoder_inputs_of_its_own_loss():
    sides = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    sizes = {f"{side}_{name}": n for name, n in sides.items() for side in ("encoder", "decoder")}
    special = {"pad_token_id": 0, "decoder_start_token_id": 3, **SIZES}
    config = hf.WhisperConfig(d_model=4, num_mel_bins=2, max_source_positions=3, **sizes, **special)
    model, x = seeded(hf.WhisperForConditionalGeneration(config)), normal(2, 2, 6)
    labels = torch.tensor([[4, -100, 5], [6, 7, -100]])
    data = [({"input_features": x}, labels)]
    laplace = sl.fit(model, data, "classification", sl.select.Named("*.fc2"), structure="full")
    J, f = oracle.jacobian(model, {"input_features": x, "labels": labels}, laplace.subnet.indices)
    wanted = oracle.ggn(J[labels >= 0], f[labels >= 0], "classification")
    assert_matches(laplace.precision(), with_prior(wanted))
    assert_matches(laplace.predict([(x, labels)]).mean, f)
    assert_matches(laplace.predict({"input_features": x, "labels": labels}).mean, f)
    first = sl.jacobian(model, [0], x, output=sl.AnswerTokens(TOKENS))[1]
    assert_matches(first, f[:, 0, TOKENS])


def test_question_answering_on_texts_of_several_lengths(tmp_path):
    model, both = seeded(hf.BertForQuestionAnswering(hf.BertConfig(**BERT, **SIZES))), (0, 1)
    generator, data = torch.Generator().manual_seed(0), []
    for length in 3, 12:
        ids = torch.randint(VOCABULARY, (9, length), generator=generator)
        start, end = torch.randint(length, (2, 9), generator=generator)
        end[0] = 99  # beyond the text
        data.append({"input_ids": ids, "start_positions": start, "end_positions": end})
    subnet = sl.select.Named("qa_outputs", "*.intermediate")(model)
    few = [oracle.take(batch, slice(2)) for batch in data]
    laplace, total = sl.fit(model, few, ("classification",) * 2, subnet, structure="gram"), 0
    heads = [Wrapped(model, lambda result, head=head: result[head]) for head in both]
    for batch in few:
        for head in both:
            J, f = oracle.jacobian(heads[head], batch["input_ids"][head:], subnet.indices)
            total += oracle.ggn(J, f, "classification")
    assert_matches(laplace.precision(), with_prior(total))

    laplace.tune(few, bounds=(0.1, 10)).calibrate(data).save(tmp_path / "posterior")
    laplace = sl.load(tmp_path / "posterior", model)
    end, short = laplace.predict(data)[1], laplace.predict(data[0]["input_ids"])[1]
    assert_matches(end.probs[:9], torch.nn.functional.pad(short.probs, (0, 9)))
    assert not end.prediction_set(0.5)[:9, 3:].any()
    labels = torch.cat([batch["end_positions"] for batch in data])
    nll = -end.probs[labels < 99].gather(1, labels[labels < 99, None]).log().mean()
    scores = laplace.evaluate(data)[1].scores["nll"]
    assert scores["laplace"].value == pytest.approx(float(nll))
    assert scores["temperature"].value <= scores["plain"].value


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_to_keep_does_not_make_padding_the_answer(side):
    model, answers = gpt2(), sl.AnswerTokens(TOKENS)
    subnet = sl.select.Named("*.ln_f")(model)
    found = sl.jacobian(model, subnet, padded(side) | {"logits_to_keep": 1}, output=answers)
    for mine, wanted in zip(found, alone(model, subnet.indices), strict=True):
        assert_matches(mine, wanted)

    class Last(Wrapped):
        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask, logits_to_keep=1)

    with pytest.raises(sl.SubnetlapError, match="only the last 1 of 5.*logits_to_keep"):
        sl.jacobian(Last(model, None), [0], padded(side), output=answers)
