"""Class shares: the user's, the likeliest ones, and the offsets that restore them."""

from typing import Literal

import numpy as np

from ..errors import SubnetlapError
from ..model.layout import OutputLayout
from ..support.numbers import host_values

SAME: Literal["same"] = "same"
# Those of the calibration data, known ones (C,), or unknown.
Shares = Literal["same"] | np.ndarray | None

_LEAST_SHARE = 1e-6  # so that a class which is said to be absent has a finite bias
_MOST_ROUNDS = 200
_SETTLED = 1e-6
_CHANCE = 0.01  # that sampling alone parts the shares far enough to be corrected at all
_OFFSET_DEVIATION = 5.0  # of a weak prior, for shares that no finite offsets give


def checked(class_shares: object, classes: int) -> Shares:
    """Read the user's argument, for a model with so many classes. Counts become shares."""
    forms = f'class_shares must be "same", None, or a share for each of the {classes} classes'
    if class_shares is None:
        return None
    if isinstance(class_shares, str):
        if class_shares != SAME:
            raise SubnetlapError(f"{forms}; got {class_shares!r}.")
        return SAME
    # pandas' value_counts are in the order of their size, and name each one's class.
    if callable(getattr(class_shares, "items", None)):
        by_class = dict(class_shares.items())  # type: ignore[attr-defined]
        if not by_class.keys() <= set(range(classes)):
            raise SubnetlapError(f"{forms}, by their numbers from 0; got {list(by_class)[:8]}.")
        class_shares = [by_class.get(label, 0) for label in range(classes)]
    values = host_values("class_shares", class_shares).numpy()
    if values.shape != (classes,):
        raise SubnetlapError(f"{forms}; got the shape {values.shape}.")
    if not np.isfinite(values).all() or values.min() < 0 or not values.any():
        raise SubnetlapError("class_shares must be finite, none below 0, and not all 0.")
    are_counts = (values == values.round()).all()
    if not are_counts and abs(values.sum() - 1) > 0.05:
        raise SubnetlapError(
            f"class_shares must add up to 1, or be whole counts; these add up to {values.sum():g}."
        )
    shares: np.ndarray = values / values.sum()
    return shares


def in_other_order(values: np.ndarray, layout: OutputLayout) -> np.ndarray:
    """Values (C,) by label in the link's order, or the reverse. A sigmoid's link has yes first."""
    return values[::-1].copy() if layout.width == 1 else values


def offsets_between(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Bayes' rule for a change of the shares (C,) alone."""
    offsets: np.ndarray = np.log(after.clip(min=_LEAST_SHARE) / before.clip(min=_LEAST_SHARE))
    return offsets


def with_offsets(probs: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Probabilities (n, C) whose logarithms have these offsets (C,) added."""
    weighted: np.ndarray = probs * np.exp(offsets - offsets.max())
    return weighted / weighted.sum(axis=1, keepdims=True)


def likeliest(probs: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The shares (C,) behind probabilities (n, C) that take the shares `before` for granted.

    This is EM (Saerens et al., 2002), with a prior of one example for each class on average.
    """
    prior = len(before) * before
    shares = before
    for _ in range(_MOST_ROUNDS):
        ratios = shares / before
        counts = ratios * (1 / (probs @ ratios) @ probs) + prior
        previous = shares
        shares = counts / counts.sum()
        if np.abs(shares - previous).max() < _SETTLED:
            break
    return shares


def beyond_chance(seen: np.ndarray, expected: np.ndarray, examples: float) -> float:
    """How much of the gap between two sets of shares (C,) is not sampling noise, from 0 to 1.

    Shares of so many `examples` are never exact, and to force them would overrule right answers.
    """
    from scipy.special import chdtri  # slow to import

    statistic = float(((seen - expected) ** 2 / (expected + 0.5 / examples)).sum() * examples)
    noise = float(chdtri(len(seen) - 1, _CHANCE))
    return 1 - noise / max(statistic, noise)


def restoring(probs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The offsets (C,) after which the probabilities (n, C) have these mean `shares`.

    They solve the dual of entropic optimal transport from the examples to the classes.
    """
    from scipy.optimize import minimize

    def loss_and_gradient(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(offsets)
        totals = probs @ weights
        loss = np.log(totals).sum() - counts @ offsets + precision * offsets @ offsets / 2
        return float(loss), weights * (1 / totals @ probs) - counts + precision * offsets

    counts = len(probs) * shares
    precision = _OFFSET_DEVIATION**-2
    bounds = [(-50, 50)] * len(shares)
    start = np.zeros(len(shares))
    offsets: np.ndarray = minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
    return offsets
