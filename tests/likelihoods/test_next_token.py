"""The likelihood "next_token" on a tiny GPT-2, against float64 loops and the model's own loss."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.language import causal

transformers = pytest.importorskip("transformers")

TOKENS = torch.tensor([[1, 4, 2, 0], [3, 3, 1, 2], [0, 2, 4, 1]])
MASK = torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1], [0, 1, 1, 1]])
LABELS = torch.tensor([[1, 4, 2, 0], [3, -100, 1, 2], [0, 2, 4, 1]])  # the padding is not marked
FOLLOWING = torch.tensor([[4, 2, -100, -100], [-100, 1, 2, -100], [-100, 4, 1, -100]])
X = {"input_ids": TOKENS, "attention_mask": MASK}
BATCH = X | {"labels": LABELS}


@functools.cache
def gpt2():
    sizes = {"vocab_size": 5, "n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, initializer_range=0.7, bos_token_id=0, eos_token_id=0)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(config).double().eval()


@functools.cache
def truth():
    """The subnet, and J and f at every position."""
    subnet = sl.select.Named("*.attn.c_attn", "*.ln_f")(gpt2())
    return subnet, *oracle.jacobian(gpt2(), X, subnet.indices)


def fit(data=(BATCH,), likelihood="next_token", **options):
    return sl.fit(gpt2(), list(data), likelihood, truth()[0], **options)


@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_it_matches_the_oracle_and_survives_the_file(structure, tmp_path):
    (subnet, J, f), counted = truth(), FOLLOWING >= 0
    laplace = fit(structure=structure)
    precision = oracle.ggn(J[counted], f[counted], "classification") + torch.eye(len(subnet))
    if structure == "diag":
        precision = precision.diagonal().diag()
    if structure == "kron":  # whose factors are checked against their definition elsewhere
        assert_matches(laplace.precision()[-8:, -8:], precision[-8:, -8:])
        precision = fit([(X, FOLLOWING)], "classification", structure="kron").precision()
    assert_matches(laplace.precision(), precision)
    penalty = oracle.weights(gpt2(), subnet.indices).square().sum() + precision.logdet()
    evidence = oracle.log_likelihood(f, FOLLOWING, "classification") - penalty / 2
    assert_matches(laplace.log_evidence(), evidence)
    laplace.save(tmp_path / "posterior")
    loaded = sl.load(tmp_path / "posterior", gpt2())
    covariance = oracle.output_covariance(J.flatten(0, 1), precision).view(3, 4, 5, 5)
    assert_matches(loaded.predict(X).covariance[MASK == 1], covariance[MASK == 1])
    assert loaded.update([X]).examples == 6


def test_the_nll_is_the_models_own_loss():
    labels = LABELS.masked_fill(MASK == 0, -100)[:2]
    batch = oracle.take(X, slice(2)) | {"labels": labels}
    prediction = fit(prior_precision=1e14).predict([batch])
    assert sl.metrics.nll(prediction, labels) == pytest.approx(gpt2()(**batch).loss.item(), 1e-5)


def test_tokens_are_their_own_labels_in_any_form():
    wanted = fit([(TOKENS, pad(TOKENS[:, 1:], (0, 1), value=-100))], "classification").precision()
    forms = [TOKENS, TOKENS], [{"input_ids": TOKENS}], TOKENS
    for data in *forms, DataLoader(TensorDataset(TOKENS.int()), 2):
        assert_matches(sl.fit(gpt2(), data, "next_token", truth()[0]).precision(), wanted)


def test_two_batches_of_tokens_are_not_taken_for_tokens_and_labels():
    model, text = (
        nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5)),
        torch.cat([TOKENS, 4 - TOKENS]),
    )
    forms = text.split(3), [TOKENS, 4 - TOKENS], [TOKENS, LABELS], (TOKENS, 4 - TOKENS)
    assert [sl.fit(model, data, "next_token", 3).examples for data in forms] == [6, 6, 3, 3]


def test_a_mask_counts_by_position_as_by_name():
    named, placed = (
        sl.fit(causal(5), [(x, LABELS)], "next_token", range(20, 30)) for x in (X, (TOKENS, MASK))
    )
    assert_matches(placed.precision(), named.precision())
    nll = sl.metrics.nll(placed.predict((TOKENS, MASK)), LABELS)
    assert nll == pytest.approx(sl.metrics.nll(named.predict(X).probs, FOLLOWING))


def test_batches_of_several_lengths():
    short, long = TOKENS[:1, :3], TOKENS[1:2]
    laplace, padded = fit([short, long]), oracle.take(X, slice(2))
    assert_matches(laplace.precision(), fit([padded]).precision())
    ragged, whole = laplace.predict([short, long]), laplace.predict(padded)
    assert ragged.probs[0, 3].isnan().all()
    assert_matches(ragged.probs[MASK[:2] == 1], whole.probs[MASK[:2] == 1], 1e-6)
    by_hand = whole.probs[:, :-1], TOKENS[:2, 1:].masked_fill(MASK[:2, 1:] == 0, -100)
    for metric in sl.metrics.nll, sl.metrics.brier, sl.metrics.calibration_error:
        assert metric(ragged, [short, long]) == pytest.approx(metric(*by_hand), abs=1e-6)
        assert metric(whole, TOKENS[:2]) == metric(whole, TOKENS[:2, 1:]) == metric(*by_hand)
    sure = laplace.replace(prior_precision=1e4)
    top = sure.predict([short, long], top_k=2)
    assert top.classes[0, 3].tolist() == [-1, -1]
    error = sl.metrics.calibration_error(top, [short, long])
    assert error == pytest.approx(sl.metrics.calibration_error(sure.predict(padded), TOKENS[:2]))


def test_generated_tokens_get_the_logits_that_chose_them():
    prompt = {"input_ids": torch.tensor([[0, 3], [4, 2]]), "attention_mask": MASK[[2, 1], :2]}
    options = {"do_sample": True, "temperature": 50.0, "num_return_sequences": 3, "pad_token_id": 0}
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        result = gpt2().generate(
            **prompt, **options, max_new_tokens=3, return_dict_in_generate=True, output_logits=True
        )
    laplace, tokens = fit(), result.sequences[:, 2:]
    answer = laplace.predict_generated(result, prompt)
    ended = pad((tokens == 0).cumsum(dim=1)[:, :-1] > 0, (1, 0))
    assert ended.any() and torch.equal(answer.classes, tokens.masked_fill(ended, -1))
    assert torch.equal(answer.entropy.isnan(), ended)
    logits = torch.stack(result.logits, dim=1).gather(2, tokens[..., None])[..., 0]
    assert_matches(answer.mean[~ended], logits[~ended], 1e-6)
    alone = laplace.predict(result.sequences[:1, 1:-1])  # without its padding
    assert_matches(answer.probs[0, 0], alone.probs[0, 0, tokens[0, 0]], 1e-6)
    assert_matches(answer.mutual_information[0, 0], alone.mutual_information[0, 0], 1e-6)


def test_mistakes_are_named():
    for data, words in [
        ((TOKENS, TOKENS[:, 1:]), "not shifted"),
        ((TOKENS, TOKENS + 3), "Label 7 in batch 0, row 0"),
        (BATCH | {"decoder_input_ids": TOKENS}, "encoder-decoder"),
    ]:
        with pytest.raises(sl.SubnetlapError, match=words):
            fit([data])
    with pytest.raises(sl.SubnetlapError, match="positions, vocabulary"):
        sl.fit(nn.Linear(3, 4), [(torch.randn(2, 3), torch.tensor([0, 1]))], "next_token")
    with pytest.raises(sl.SubnetlapError, match="2 more positions"):
        fit(output=lambda out: pad(out.logits, (0, 0, 2, 0)))
    with pytest.warns(sl.SubnetlapWarning, match="shifted already"):
        fit([(TOKENS, TOKENS.roll(-1, 1))])
    with pytest.warns(sl.SubnetlapWarning, match='use the likelihood "next_token"'):
        unshifted = fit(likelihood="classification")
    with pytest.raises(sl.SubnetlapError, match="next_token"):
        unshifted.predict_generated(TOKENS, TOKENS[:, :2])
    for prompt, words in [
        (TOKENS[:, 1:3], "begin with their prompt"),
        ({"input_ids": TOKENS[:, :2], "attention_mask": MASK[:, 2:]}, "padded on the right"),
        ("some text", "token ids"),
    ]:
        with pytest.raises(sl.SubnetlapError, match=words):
            fit().predict_generated(TOKENS, prompt)


def test_an_update_without_labels_skips_padding_whose_mask_comes_by_position():
    model, left_padded = causal(vocabulary=5), (TOKENS, torch.tensor([[0, 0, 1, 1]] * 3))
    labelled = [(left_padded, TOKENS)]
    laplace = sl.fit(model, labelled, "next_token", sl.select.Named("mix"))
    wanted = laplace.update(labelled).precision()
    for data in [(left_padded,)], [left_padded], left_padded:
        assert_matches(laplace.update(data).precision(), wanted)
    unlabelled = sl.fit(model, [(left_padded,)], "next_token", laplace.subnet)
    assert_matches(unlabelled.log_evidence(), laplace.log_evidence())
    assert_matches(wanted, 2 * laplace.precision() - torch.eye(len(wanted)))


def test_tokens_are_their_own_labels_in_an_update():
    laplace = sl.fit(causal(5), [TOKENS], "next_token", range(20, 30))
    wanted = laplace.update([(TOKENS, TOKENS), (4 - TOKENS, 4 - TOKENS)])
    text = torch.cat([TOKENS, 4 - TOKENS])
    loader = DataLoader(TensorDataset(text), 4)
    for data in text, [text], [TOKENS, 4 - TOKENS], {"input_ids": text}, loader, iter([text]):
        assert_matches(laplace.update(data).log_evidence(), wanted.log_evidence())
    moved = laplace.update([text], move_mean=True).predict(text).mean
    assert_matches(moved, laplace.update([(text, text)], move_mean=True).predict(text).mean)


def test_shift_labels_count_as_in_the_models_own_loss():
    shifted = torch.tensor([[2, -100, 3, -100], [1, 1, 0, 4], [-100, 0, -100, 2]])
    batch = BATCH | {"shift_labels": shifted}
    laplace = fit([batch])
    assert_matches(laplace.log_evidence(), fit([(X, shifted)], "classification").log_evidence())
    plain = laplace.evaluate([batch]).scores["nll"]["plain"].value
    assert plain == pytest.approx(gpt2()(**batch).loss.item(), 1e-5)
    with pytest.raises(sl.SubnetlapError, match='shift_labels.*"next_token"'):
        fit([batch], "classification")
