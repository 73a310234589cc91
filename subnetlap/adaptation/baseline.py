"""What calibration keeps of a classifier's validation data, and how new inputs differ from it."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch

from ..likelihoods.links.adjustment import Adjustment
from ..support.saved import Saved
from .readings import Readings, at_guesses

MOST_EXAMPLES = 4096

_STEM = "baseline."  # before the names of its tensors in a file
_LEAST_DEVIATION = 1e-3  # of a trait. They are logarithms, and may be constant but for rounding.
_POOLED_EXAMPLES = 5  # what the variance within all classes counts for, beside a class's own
_STANDARD_ERRORS = 2.0  # of a trait's mean, that are put down to chance
_FEWEST_EXPECTED = 5  # in a cell of the chi-squared test


@dataclass(frozen=True, eq=False)
class Baseline:
    """A uniform sample of m labelled calibration examples."""

    labels: np.ndarray  # (m,)
    guesses: np.ndarray  # (m,)
    confidences: np.ndarray  # (m,): the calibrated probability of each guess
    traits: np.ndarray  # (m, K), in float32
    mean_probs: np.ndarray  # (C,): the class shares that the calibrated link takes for granted

    @classmethod
    def of(cls, readings: Readings, labels: np.ndarray, by: Adjustment) -> Self:
        """Summarise examples with these labels, under the calibrated link `by`."""
        probs = readings.probs(by)
        guesses = readings.guesses()
        traits = readings.traits.float().numpy()
        mean_probs = probs.mean(axis=0).clip(min=1e-12)
        return cls(labels, guesses, at_guesses(probs, guesses), traits, mean_probs)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> int:
        """How many classes there are. A sigmoid has two."""
        return len(self.mean_probs)

    def accuracy(self) -> float:
        """The plain network's, on these examples."""
        return float(np.mean(self.labels == self.guesses))

    def threshold(self) -> float:
        """The confidence that as many examples exceed as are guessed rightly."""
        return float(np.quantile(self.confidences, 1 - self.accuracy()))

    def class_shares(self) -> np.ndarray:
        """The labels' shares, (C,). None is 0, as a class may have been missed by chance."""
        counts = np.bincount(self.labels, minlength=self.classes) + 0.5
        return counts / counts.sum()

    def resampled(self, rows: np.ndarray) -> Self:
        """The examples with these numbers, for a bootstrap."""
        names = "labels", "guesses", "confidences", "traits"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def p_value(self, guesses: np.ndarray, traits: np.ndarray) -> float:
        """Test that inputs with these guesses (n,) and traits (n, K) are drawn as the baseline was.

        Half of the level goes to the guesses' shares, and half to the traits' means.
        """
        by_trait = _t_tests(self.traits.astype(float), traits)
        by_shares = _chi_squared_test(self.guesses, guesses)
        return min(1.0, 2 * by_shares, 2 * len(by_trait) * float(by_trait.min()))

    def change_within_classes(self, traits: np.ndarray, shares: np.ndarray) -> float:
        """How far the traits (n, K) are from those of the baseline's classes, mixed in `shares`.

        That is the largest change of a mean beyond chance, in the baseline's standard deviations.
        It is about 0 if only the class shares have changed.
        """
        centre = self.traits.mean(axis=0, dtype=float)
        deviation = self.traits.std(axis=0, dtype=float).clip(min=_LEAST_DEVIATION)
        usual = (self.traits - centre) / deviation
        counts = np.bincount(self.labels, minlength=self.classes)
        means = self._sums_by_class(usual) / (counts[:, None] + 1)
        squares = (usual - means[self.labels]) ** 2
        pooled = _POOLED_EXAMPLES * squares.mean(axis=0)
        variances = (self._sums_by_class(squares) + pooled) / (counts[:, None] + _POOLED_EXAMPLES)

        changes = (traits.mean(axis=0) - centre) / deviation - shares @ means
        errors = np.sqrt((shares / len(traits) + shares**2 / (counts + 1)) @ variances)
        return max(0.0, float((np.abs(changes) - _STANDARD_ERRORS * errors).max()))

    def _sums_by_class(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros((self.classes, values.shape[1]))
        np.add.at(sums, self.labels, values)
        return sums

    def saved(self) -> Saved:
        """Its part of a file.

        Each field is the tensor `baseline.FIELD`. A single logit's classes are yes, and then no.
        """
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return Saved({}, {_STEM + name: torch.from_numpy(array) for name, array in arrays.items()})

    @classmethod
    def restore(cls, saved: Saved) -> Self | None:
        """The one in a file, if it has one. A KeyError says that no calibration gave it."""
        tensors = saved.under(_STEM).tensors
        if not tensors:
            return None
        dtypes = [torch.int64, torch.int64, torch.float64, torch.float32, torch.float64]
        ordered = [tensors[field.name] for field in fields(cls)]
        if [tensor.dtype for tensor in ordered] != dtypes:
            raise KeyError("baseline")
        baseline = cls(*(tensor.numpy().copy() for tensor in ordered))
        if not baseline._is_whole():
            raise KeyError("baseline")
        return baseline

    def _is_whole(self) -> bool:
        if self.traits.ndim != 2 or self.mean_probs.ndim != 1 or not self.traits.size:
            return False
        rows = self.traits.shape[:1]
        if any(column.shape != rows for column in (self.labels, self.guesses, self.confidences)):
            return False
        are_classes = np.isin([self.labels, self.guesses], np.arange(self.classes)).all()
        numbers = np.concatenate([self.traits.ravel(), self.confidences, self.mean_probs])
        return bool(are_classes and np.isfinite(numbers).all() and (self.mean_probs > 0).all())


def _t_tests(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two-sided p-values (K,) of the columns' having equal means, with their variance pooled."""
    from scipy.special import stdtr  # slow to import

    freedom = len(first) + len(second) - 2
    variance = (len(first) * first.var(axis=0) + len(second) * second.var(axis=0)) / freedom
    variance = variance.clip(min=_LEAST_DEVIATION**2)
    errors = np.sqrt(variance * (1 / len(first) + 1 / len(second)))
    tails: np.ndarray = stdtr(freedom, -np.abs(first.mean(axis=0) - second.mean(axis=0)) / errors)
    return 2 * tails


def _chi_squared_test(first: np.ndarray, second: np.ndarray) -> float:
    """The p-value of two lists of classes' having equal shares. Rare classes are pooled."""
    from scipy.special import chdtrc

    classes = 1 + max(first.max(), second.max())
    counts = np.stack([np.bincount(each, minlength=classes) for each in (first, second)], axis=1)
    counts = counts[np.argsort(counts.sum(axis=1), kind="stable")]
    sizes = counts.sum(axis=0)
    expected_in_smaller = counts.sum(axis=1) * sizes.min() / sizes.sum()
    cells = [np.zeros(2)]
    filled = 0.0
    for row, expected in zip(counts, expected_in_smaller, strict=True):
        if filled >= _FEWEST_EXPECTED:
            cells.append(np.zeros(2))
            filled = 0.0
        cells[-1] += row
        filled += expected
    if len(cells) < 2:
        return 1.0
    observed = np.stack(cells)
    expected = np.outer(observed.sum(axis=1), sizes / sizes.sum())
    return float(chdtrc(len(cells) - 1, ((observed - expected) ** 2 / expected).sum()))
