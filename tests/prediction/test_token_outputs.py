"""Outputs that run over the input's tokens give the same numbers at any padding."""

import functools
from dataclasses import dataclass

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import pad

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.heads import everything, quiet, with_prior
from tests.helpers.problems.posterior import normal, seeded
from tests.helpers.second_device.comparing import assert_same_on_devices

pytestmark = quiet

RANDOM = torch.Generator().manual_seed(0)
IDS, PLACES = (
    torch.randint(1, 9, (36, 6), generator=RANDOM),
    torch.randint(6, (36,), generator=RANDOM),
)


class Tagger(nn.Module):
    def __init__(self, outputs, finish=lambda logits: logits):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(9, 3), nn.Linear(3, 3), nn.Linear(3, outputs)
        self.finish = finish
        seeded(self)

    def forward(self, input_ids, attention_mask=None):
        own = self.embed(input_ids)
        real = (input_ids > 0).unsqueeze(2)
        return self.finish(self.head((own + self.mix((own * real).sum(1, True)) / 6).tanh()))


def pointer():
    return Tagger(1, lambda logits: logits[..., 0])


def padded(rows, left=0, right=0):
    ids = pad(IDS[rows], (left, right))
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@functools.cache
def calibrated(left=0, right=0):
    train, held = ([(padded(r, left, right), PLACES[r] + left)] for r in (slice(9), slice(9, 33)))
    return sl.fit(pointer(), train, "classification", everything(pointer())).calibrate(held)


def test_a_fit_over_tokens_leaves_out_the_padding():
    model, rows = pointer(), slice(5)
    J, f = oracle.jacobian(model, IDS[rows], everything(model))
    wanted = with_prior(oracle.ggn(J, f, "classification"))
    laplace = sl.fit(model, [(padded(rows, 2, 3), PLACES[rows] + 2)], "classification")
    assert_matches(laplace.precision(), wanted)
    assert_matches(
        laplace.update(padded(rows, 2, 3)).precision(), 2 * wanted - torch.eye(len(wanted))
    )
    beyond = laplace.update([(padded(rows, 0, 3), torch.full((5,), 7))])
    assert_matches(beyond.precision(), wanted)
    covariance = laplace.predict(padded(rows, 0, 3)).covariance
    assert_matches(covariance, pad(oracle.output_covariance(J, wanted), (0, 3, 0, 3)))


@pytest.mark.parametrize(("left", "right"), [(0, 2), (0, 18), (7, 0)])
def test_calibrated_numbers_over_tokens_are_the_same_at_any_padding(left, right):
    rows = slice(33, 36)
    short, long = padded(rows), padded(rows, left, right)
    wanted = calibrated().predict(short)
    for laplace in calibrated(), calibrated(0, 18):
        found = laplace.predict(long)
        assert_matches(found.probs, pad(wanted.probs, (left, right)), 1e-5)
        assert_matches(found.novelty, wanted.novelty, 1e-5)
        assert_matches(laplace.predict(long, top_k=2).probs, wanted.probs.topk(2).values, 1e-5)
        assert torch.equal(
            found.prediction_set(0.8), pad(wanted.prediction_set(0.8), (left, right))
        )
    nlls = [
        calibrated().evaluate([batch]).scores["nll"]
        for batch in ((short, PLACES[rows]), (long, PLACES[rows] + left))
    ]
    torch.testing.assert_close(*nlls)


def test_the_default_reads_one_pass_without_padding_everywhere():
    model, rows = pointer(), slice(30, 36)
    laplace = sl.fit(model, [(padded(slice(9)), PLACES[:9])], "classification")
    laplace = laplace.calibrate([(padded(slice(9, 30)), PLACES[9:30])])
    wanted, x = laplace.predict(padded(rows)).probs, padded(rows, 0, 5)
    module = laplace.to_module(backward=False)
    assert_matches(module(**x)["probs"], pad(wanted, (0, 5)), 1e-6)
    nll = laplace.evaluate([(x, PLACES[rows])]).scores["nll"]["laplace"].value
    assert nll == pytest.approx(sl.metrics.nll(wanted, PLACES[rows]))


def test_no_link_gives_padding_a_chance():
    laplace, x = calibrated(), padded(slice(3), 0, 4)
    for link in "sobol", "probit", "sampled", "network":
        assert laplace.predict(x, link, samples=8).probs[:, 6:].max() < 1e-30
    assert laplace.sample_targets(x, 50, seed=0).max() < 6
    bridged = laplace.predict(padded(slice(3)), "bridge").probs
    assert_matches(laplace.predict(padded(slice(3), 2, 4), "bridge").probs, pad(bridged, (2, 4)))


def test_question_answering_at_any_padding():
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = seeded(
        hf.BertForQuestionAnswering(hf.BertConfig(vocab_size=9, intermediate_size=4, **sizes))
    )

    def batch(rows, right=0):
        return padded(rows, 0, right) | {
            "start_positions": PLACES[rows],
            "end_positions": 5 - PLACES[rows],
        }

    both, subnet = ("classification",) * 2, sl.select.Named("qa_outputs")
    short, long = (sl.fit(model, [batch(slice(4), right)], both, subnet) for right in (0, 3))
    assert_matches(long.precision(), short.precision())
    laplace = short.calibrate([batch(slice(4, 22))])
    x = padded(slice(33, 36), 0, 18)
    answers = laplace.predict(padded(slice(33, 36))), laplace.predict(x), laplace.to_module()(**x)
    for wanted, found, served in zip(*answers, strict=True):
        assert_matches(found.probs, pad(wanted.probs, (0, 18)), 1e-6)
        assert_matches(found.novelty, wanted.novelty, 1e-6)
        assert_matches(served["probs"], found.probs, 1e-6)


def test_as_many_classes_as_tokens_by_chance_are_all_possible():
    model, x = Tagger(8, lambda logits: logits[:, 0]), padded(slice(4), 0, 2)
    prediction = sl.fit(model, [(x, PLACES[:4] + 2)], "classification", 5).predict(x)
    assert_matches(prediction.mean, model(**x))


def test_a_yes_or_no_for_each_token_adds_nothing_at_padding():
    laplace = sl.fit(pointer(), [(padded(slice(3)), IDS[:3] % 2)], "bernoulli")
    short, long = (laplace.update(padded(slice(3), 0, right)) for right in (0, 4))
    assert_matches(long.precision(), short.precision())


@pytest.mark.parametrize("likelihood", ["classification", "bernoulli", "regression"])
def test_batches_of_several_lengths_are_filled_up_with_nan(likelihood):
    model, ids = Tagger(3), [IDS[:2, :4], IDS[2:5]]
    targets = {
        "classification": [each % 3 for each in ids],
        "bernoulli": [(normal(*each.shape, 3) > 0).double() for each in ids],
        "regression": [normal(*each.shape, 3) for each in ids],
    }[likelihood]
    data = list(zip(ids, targets, strict=True))
    laplace = sl.fit(model, data, likelihood, 9)
    whole, (short, long) = laplace.predict(data), map(laplace.predict, ids)
    for name in "mean", "variance", "entropy", "novelty":
        assert getattr(whole, name)[:2, 4:].isnan().all()
        assert_matches(getattr(whole, name)[:2, :4], getattr(short, name))
        assert_matches(getattr(whole, name)[2:], getattr(long, name))
    nll = (8 * sl.metrics.nll(short, targets[0]) + 18 * sl.metrics.nll(long, targets[1])) / 26
    assert sl.metrics.nll(whole, targets) == pytest.approx(nll)
    samples = laplace.sample_outputs(data, 2, seed=0)
    assert samples[:, :2, 4:].isnan().all()
    assert_matches(samples[:, :2, :4], laplace.sample_outputs(ids[0], 2, seed=0))


@dataclass
class Texts:
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.second_device
def test_on_another_device():
    def compute(p):
        x = {"input_ids": p.x, "attention_mask": p.x > 0}
        laplace = sl.fit(p.model, [(x, p.y)], "classification", range(27, 36)).update(x)
        return laplace.precision(), laplace.predict(x, "probit").probs

    assert_same_on_devices(compute, Texts(pointer(), pad(IDS[:3], (1, 2)), PLACES[:3] + 1), True)
