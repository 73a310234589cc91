"""A width for each real output, however many there are and whatever their units.

The link's search sees residuals that are divided by those widths, so that every output has the same
say in it. Its result is then multiplied by them again.

The widths are drawn together by as much as best predicts each example's errors from the others'.
The entries of an axis share a width if its length varies or it follows padded tokens, and take
their average where it has another length than in calibration. An output with no targets takes the
width of all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..likelihoods.labels import residuals
from ..likelihoods.links.real import Normal, folded_factors
from ..support.devices import CPU
from .measured import Measured

# How many made-up residuals, of the size that is typical of all outputs, may join each one's own.
# The least leaves apart units that differ a millionfold, and the most gives all one width.
_PSEUDO_COUNTS = (1e-16, 1e-12, 1e-8, 1e-6, *(10 ** (step / 2) for step in range(-8, 9)), 1e12)
_TINY = 1e-150


@dataclass(frozen=True, eq=False)
class OutputWidths:
    """How the plain network's errors differ between its outputs."""

    # Each output's mean squared error over that of all, on the CPU. An axis along which the outputs
    # share their width has length 1.
    ratios: Tensor

    @classmethod
    def of(cls, parts: Sequence[Measured], plain: Sequence[Normal]) -> Self | None:
        """Measure the errors of the `plain` predictions. None if all share one width."""
        shape = _own_axes(parts, plain)
        if all(length == 1 for length in shape):
            return None
        ratios, _ = _mean_squares(parts, plain, shape)
        return cls(ratios)

    @property
    def span(self) -> float:
        """The largest width over the smallest."""
        return float((self.ratios.max() / self.ratios.min()).sqrt())

    def folded(self, plain: Normal, part: Measured) -> Tensor:
        """The widths, lined up with the examples' means: (1, positions, D)."""
        return folded_factors(self.ratios[None], plain.mean, part.layout).sqrt()

    def standardised(self, part: Measured, plain: Normal) -> Measured:
        """The examples with targets whose residuals are in units of each output's width."""
        values = plain.mean + (part.observed - plain.mean) / self.folded(plain, part)
        y = torch.cat([values, part.y[..., values.shape[2] :]], dim=2)
        return replace(part, columns={**part.columns, "y": y})

    def factors(self, parts: Sequence[Measured], tuned: Sequence[Normal]) -> Tensor:
        """Give `Adjustment.by_output`, from the `tuned` predictions of `standardised` examples."""
        shape = self.ratios.shape
        balance = self._balance(parts, tuned)
        on_epistemic = torch.stack([balance, torch.ones_like(balance)])
        pairs = zip(parts, tuned, strict=True)
        balanced = [normal.by_output(on_epistemic, part.layout) for part, normal in pairs]
        # The epistemic variance explains more of some outputs' errors than of others'.
        corrections, after = _mean_squares(parts, balanced, shape)
        _, before = _mean_squares(parts, tuned, shape)
        return on_epistemic * self.ratios * corrections * (after / before)

    def _balance(self, parts: Sequence[Measured], tuned: Sequence[Normal]) -> Tensor:
        """A further factor on each output's epistemic variance, for the noise that the fit lacked.

        Variance from an output's own weights would have followed its noise, and that from weights
        which wider outputs share would not. Between those ends, all get one share of their noise.
        """
        log_shares = [normal.share.clamp(min=_TINY).log() for normal in tuned]
        sums, counts = _by_example(parts, log_shares, self.ratios.shape)
        shares = (sums.sum(dim=0) / counts.sum(dim=0).clamp(min=1)).exp()
        typical = (self.ratios * shares).sum() / self.ratios.sum()
        unscaled = 1 / self.ratios
        return (typical / shares).clamp(unscaled.clamp(max=1), unscaled.clamp(min=1))


def _own_axes(parts: Sequence[Measured], plain: Sequence[Normal]) -> tuple[int, ...]:
    """The shape of one example's targets, with 1 for an axis that varies or is padded."""
    pairs = zip(parts, plain, strict=True)
    shapes = [part.layout.unfold(normal.mean).shape[1:] for part, normal in pairs]
    if len(set(map(len, shapes))) > 1:
        return ()
    padded = {axis for part in parts for axis in part.token_axes}
    by_axis = enumerate(zip(*shapes, strict=True), start=1)
    return tuple(1 if len(set(sizes)) > 1 or at in padded else sizes[0] for at, sizes in by_axis)


def _mean_squares(
    parts: Sequence[Measured], normals: Sequence[Normal], shape: Sequence[int]
) -> tuple[Tensor, float]:
    """Each output's mean squared residual in variances, over that of all; and the latter.

    The outputs are drawn together by as much as best predicts each example from the others.
    """
    squares = []
    for part, normal in zip(parts, normals, strict=True):
        values = residuals(part.observed, normal.mean).square() / normal.total_variance
        squares.append(values.masked_fill(part.observed.isnan(), torch.nan))
    sums, counts = _by_example(parts, squares, shape)
    overall = float(sums.sum() / counts.sum())
    if not _TINY < overall < torch.inf:
        return sums.new_ones(*shape), 1.0
    sums = sums / overall
    other_sums = (sums.sum(dim=0) - sums).clamp(min=0)
    other_counts = counts.sum(dim=0) - counts

    def left_out_nll(pseudo_count: float) -> float:
        variances = (other_sums + pseudo_count) / (other_counts + pseudo_count)
        return float((counts * variances.log() + sums / variances).sum())

    best = min(_PSEUDO_COUNTS, key=left_out_nll)
    return (sums.sum(dim=0) + best) / (counts.sum(dim=0) + best), overall


def _by_example(
    parts: Sequence[Measured], values: Sequence[Tensor], shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The sums and counts (examples, *shape) of folded values that are not NaN, on the CPU."""
    sums = []
    counts = []
    for part, folded in zip(parts, values, strict=True):
        unfolded = part.layout.unfold(folded).to(CPU)
        is_nan = unfolded.isnan()
        sums.append(unfolded.masked_fill(is_nan, 0).sum_to_size(len(unfolded), *shape))
        counts.append((~is_nan).double().sum_to_size(len(unfolded), *shape))
    return torch.cat(sums), torch.cat(counts)
