"""The bounded sampler gives the rows with the lowest keys, however the stream is split."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from subnetlap.support.reservoir import BoundedSample, Sizing, Table, TableSample

ROWS = 200
cuts = st.lists(st.integers(0, ROWS), max_size=12)


def spans(inner):
    return list(pairwise([0, *sorted(inner), ROWS]))


def kept(sample):
    return [int(row) for piece in sample.pieces() for row in piece.rows]


@pytest.mark.parametrize("sizing", Sizing)
@given(cuts, st.integers(1, ROWS + 5), st.integers(1, 3000), st.integers(1, 8), st.integers(1, 5))
def test_the_sample_is_the_lowest_keys_that_fit(sizing, inner, most, most_bytes, fewest, step):
    keys = np.random.default_rng(0).random(ROWS)
    sizes = np.repeat([8, 40, 1, 16], ROWS // 4)
    eligible = np.arange(ROWS) % step == 0
    sample = BoundedSample(most, most_bytes, fewest_rows=fewest, sizing=sizing)
    for start, stop in spans({*inner, 50, 100, 150} - {0, ROWS}):
        sample.offer(np.arange(start, stop), sizes[start], eligible=eligible[start:stop])
    order = [row for row in keys.argsort() if eligible[row]]
    if sizing is Sizing.WIDEST:
        affordable = most_bytes // 40
    else:
        affordable = (sizes[order].cumsum() <= most_bytes).sum()
    assert kept(sample) == sorted(order[: min(most, max(fewest, affordable))])
    assert sample.seen == ROWS


@given(cuts, st.integers(1, 30))
def test_rows_with_equal_keys_count_as_one(inner, most):
    keys = np.uint64(2**64 - 1) - np.arange(ROWS, dtype=np.uint64) % np.uint64(23)
    sample = BoundedSample(most)
    for start, stop in spans(inner):
        sample.offer(np.arange(start, stop), 1, keys=keys[start:stop])
    assert kept(sample) == [row for row in range(ROWS) if row % 23 >= 23 - most]


@pytest.mark.parametrize("sizing, rows", [(Sizing.WIDEST, 160), (Sizing.EXACT, 130)])
def test_little_more_than_the_bound_is_ever_held(sizing, rows):
    held = []

    def count(pieces):
        held.append(sum(len(piece.keys) for piece in pieces))
        return pieces

    sample = BoundedSample(10**6, 800, sizing=sizing, merge=count)
    for start in range(0, rows, 10):
        sample.offer(np.arange(start, start + 10), 8)
    assert held == [rows]  # thinned unasked, as soon as the slack was used up
    assert len(kept(sample)) == 100


@given(cuts, st.integers(1, ROWS))
def test_tables_are_padded_to_the_widest_row_that_was_offered(inner, most):
    sample = TableSample(most, fills={"ragged": -1})
    for start, stop in spans({*inner, 199}):
        ragged = torch.ones(stop - start, 3 if start == 199 else 2)
        sample.add({"number": torch.arange(start, stop), "ragged": ragged})
    order = np.random.default_rng(0).random(ROWS).argsort()[:most].tolist()
    assert sample.sample(by_key=True)["number"].tolist() == order
    columns = sample.sample()
    assert columns["number"].tolist() == sorted(order)
    assert columns["ragged"].tolist() == [[1, 1, 1 if n == 199 else -1] for n in sorted(order)]


def test_a_sample_of_no_rows_keeps_its_columns():
    sample = TableSample(5)
    assert sample.sample() == {}
    sample.add({"scores": torch.zeros(0, 4)})
    assert sample.sample()["scores"].shape == (0, 4)


def test_rows_are_copied_out_of_the_callers_buffer():
    buffer = torch.ones(3)
    sample = BoundedSample(5)
    sample.offer(Table({"x": buffer}), 4)
    buffer.zero_()
    assert sample.pieces()[0].rows.columns["x"].tolist() == [1, 1, 1]
