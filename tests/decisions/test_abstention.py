"""The thresholds of abstention, over many draws from populations whose error rates are known."""

import re

import numpy as np
import pytest
from scipy.special import expit, ndtri
from scipy.stats import binom

from subnetlap.decisions.abstention import Record

SIZE = 4000
MARGINS = np.linspace(8, 0, SIZE) ** 2 / 8  # of the population, from the surest down
TRUE_ERRORS = {
    "calibrated": expit(-MARGINS),
    "overconfident": expit(-MARGINS / 2),
    "wrong where surest": np.where(MARGINS > 7.8, 0.5, expit(-MARGINS)),
    "just too often wrong": np.full(SIZE, 0.101),
    "too often wrong by turns": np.where(np.arange(SIZE) % 400 < 45, 0.9, 0.0),
}


def risks_of(chances):
    """The error rate among none, the surest one, the surest two, and so on."""
    return np.concatenate([[0], chances.cumsum() / np.arange(1, len(chances) + 1)])


def gaussian_classes(error_rate):
    """The margins and chances of error of the best classifier for two overlapping Gaussians."""
    gap = ndtri(1 - error_rate)
    margins = np.sort(np.abs(2 * gap * (gap + ndtri((np.arange(SIZE) + 0.5) / SIZE))))[::-1]
    return margins, expit(-margins)


def draw(margins, chances, shape, rng, shared_luck=False):
    drawn = rng.integers(SIZE, size=shape)
    wrong = rng.random((shape[0], 1) if shared_luck else shape) < chances[drawn]
    lengths = rng.integers(1 + shape[1] // 6, shape[1] + 1, size=(shape[0], 1))
    return Record(np.where(np.arange(shape[1]) < lengths, margins[drawn], np.nan), wrong)


@pytest.mark.parametrize("positions", [1, 8])
@pytest.mark.parametrize("case", TRUE_ERRORS)
def test_the_risk_is_kept_and_most_of_what_is_safe_is_accepted(case, positions):
    """An example's positions err together, so that they are worth little more than one."""
    rng, risks = np.random.default_rng(0), risks_of(TRUE_ERRORS[case])
    records = [draw(MARGINS, TRUE_ERRORS[case], (1000, positions), rng, True) for _ in range(60)]
    counts = [(record.lowest_safe(0.1, 0.9) < MARGINS).sum() for record in records]
    assert np.mean(risks[counts] > 0.1) <= 0.1
    least = {"calibrated": 0.85, "overconfident": 0.4, "wrong where surest": 0.8}.get(case, 0)
    assert np.mean(counts) >= least * np.flatnonzero(risks <= 0.1).max()


def test_the_scale_of_the_logits_does_not_matter():
    record = draw(MARGINS, TRUE_ERRORS["calibrated"], (500, 1), np.random.default_rng(0))
    lowest = record.lowest_safe(0.1, 0.9)
    for scale in 1e-3, 1e3:
        scaled = Record(scale * record.sureness, record.wrong)
        assert scaled.lowest_safe(0.1, 0.9) == pytest.approx(scale * lowest, rel=0.01)


@pytest.mark.parametrize("first", [45, 100, 150])
def test_300_labels_answer_as_many_as_one_sequence_of_binomial_tests(first):
    rng, (margins, chances) = np.random.default_rng(1), gaussian_classes(0.05)
    ours = theirs = 0
    for _ in range(30):
        record = draw(margins, chances, (300, 1), rng)
        ours += (margins > record.lowest_safe(0.05, 0.9)).sum()
        order = np.argsort(-record.sureness[:, 0])
        for count in range(first, 301, 5):
            if binom.cdf(record.wrong[order[:count]].sum(), count, 0.05) > 0.1:
                break
            lowest = record.sureness[order[count - 1], 0]
        theirs += (margins >= lowest).sum() if count > first else 0
    assert ours > 0.95 * theirs > 0.8 * 30 * SIZE


def test_a_tagger_with_2_percent_errors_needs_180_sentences_even_if_they_come_at_random():
    rng = np.random.default_rng(0)
    records = [draw(MARGINS, np.full(SIZE, 0.02), (180, 30), rng) for _ in range(20)]
    one_position = [Record(each.sureness[:, :1], each.wrong[:, :1]) for each in records]

    def accepted(records):
        return np.mean([record.lowest_safe(0.05, 0.9) < MARGINS for record in records])

    assert accepted(records) > 0.9 > 0.7 > accepted(one_position)


def test_the_labels_that_are_asked_for_mostly_do():
    rng, chances, enough = np.random.default_rng(0), np.full(SIZE, 0.03), []
    for _ in range(30):
        record = draw(MARGINS, chances, (200, 1), rng)
        asked = re.search(r"about ([\d,]+) labelled", record.shortfall(0.05, 0.9, 1))
        if asked and record.lowest_safe(0.05, 0.9) == np.inf:
            more = draw(MARGINS, chances, (min(20_000, int(asked[1].replace(",", ""))), 1), rng)
            enough.append(more.lowest_safe(0.05, 0.9) < np.inf)
    assert len(enough) > 10 and np.mean(enough) > 0.6
    hopeless = draw(MARGINS, np.full(SIZE, 0.4), (200, 1), rng)
    assert "no sign that more labels would help" in hopeless.shortfall(0.05, 0.9, 1)
