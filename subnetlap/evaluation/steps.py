"""Evaluation's steps in order: read, fit the rival, score each method, compare them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..support.devices import CPU
from ..support.randomness import generator
from ..support.reservoir import Reservoir
from . import statistics
from .figure import Curves, risk_curve
from .kinds import ABSENT_CLASS, LEVEL, Columns, Kind, blocks, kind_of
from .reading import MOST_POSITIONS, Reader
from .report import Report, compared
from .statistics import Statistic

_FOLDS = 5
_METHODS = ("laplace", "temperature", "plain")
_MEANS = ("nll", "coverage", "size")
_Table = dict[str, dict[str, Statistic]]  # by method, then by metric


def evaluate(
    state: FitState,
    calibration: Calibration | None,
    session: Session,
    groups: Iterable[Batch],
    unfamiliar: Iterable[Batch] | None,
    new_reader: type[Reader] = Reader,
) -> Report:
    scale = calibration.rival_scale if calibration else None
    reader = new_reader(state, calibration, session, scale).read(groups)
    kind, sample = reader.kind, reader.labelled.sample()
    owners = sample.get("owner", torch.empty(0, device=CPU))
    if (examples := len(owners.unique())) < 2:
        raise SubnetlapError(
            f"evaluate needs at least 2 examples with a target, but has {examples}; pass more."
        )
    scores = {method: own for method in _METHODS if (own := _under(method, sample))}
    if kind and scale is None:
        scale = kind.best_scale(sample["plain"], sample["targets"])
        # The order of the doubts stays that of one scale, which the folds would only blur.
        doubt = _scored(kind, sample, scale)["doubt"]
        scores["temperature"] = _scored(kind, sample, _cross_fitted(kind, sample)) | {
            "doubt": doubt
        }
    scores = {method: scores[method] for method in _METHODS if method in scores}
    table = {method: _summary(kind, own, owners) for method, own in scores.items()}
    for name, values in _under("conformal", sample).items():
        known = ~values.isnan()
        table["laplace"][f"conformal_{name}"] = statistics.mean(values[known], owners[known])
    alarms = {"data": _alarms(reader, scale)}
    if unfamiliar is not None:
        others = new_reader(state, calibration, session, scale).read(unfamiliar)
        alarms["unfamiliar"] = _alarms(others, scale)
        _add_detection(table, alarms["data"], alarms["unfamiliar"])
    curves = Curves(
        {method: kind.reliability(own) for method, own in scores.items()} if kind else {},
        {method: risk_curve(s["doubt"], s["loss"]) for method, s in scores.items()} if kind else {},
        {name: each["laplace"] for name, each in alarms.items()},
    )
    temperature = kind.temperature(scale) if kind and scale else None
    notes = list(_notes(reader, len(owners), temperature, table))
    return Report(*compared(table), temperature, reader.examples, notes, kind, curves)


def rival_scale(
    likelihood: FoldedLikelihood,
    labelled: Iterable[tuple[OutputLayout, Tensor, Tensor]],
    memory_limit: int,
) -> float:
    """The best scale for the plain network, from folded outputs and targets."""
    kind, sample = None, Reservoir(MOST_POSITIONS, memory_limit / 8, ABSENT_CLASS)
    for layout, f, y in labelled:
        if (kind := kind_of(own := likelihood.link.without_variance(f, layout))) is None:
            break
        plain = kind.plain(own, layout)
        targets, counted = kind.targets(likelihood.labels.observed(y).to(CPU), plain)
        sample.add({"plain": plain[counted], "targets": targets[counted]})
    return kind.best_scale(**sample.sample()) if kind else 1.0


def _under(prefix: str, sample: Columns) -> Columns:
    pairs = ((*name.partition("."), values) for name, values in sample.items())
    return {name: values for first, _, name, values in pairs if first == prefix and name}


def _cross_fitted(kind: Kind, sample: Columns) -> Tensor:
    """For each position, a scale that its example had no part in."""
    examples, index = sample["owner"].unique(return_inverse=True)
    folds = torch.from_numpy(generator(0).permutation(len(examples)) % _FOLDS)[index]
    plain, targets = sample["plain"], sample["targets"]
    scales = [kind.best_scale(plain[folds != k], targets[folds != k]) for k in folds.unique()]
    return plain.new_tensor(scales)[folds]


def _scored(kind: Kind, sample: Columns, scale: Tensor | float) -> Columns:
    plains, scales = blocks(sample["plain"]), torch.ones_like(sample["plain"][:, 0]) * scale
    targets, factors = (each.split(len(plains[0])) for each in (sample["targets"], scales[:, None]))
    pieces = [
        kind.score(kind.scaled(plain, factor), own)
        for plain, factor, own in zip(plains, factors, targets, strict=True)
    ]
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def _summary(kind: Kind | None, scores: Columns, owners: Tensor) -> dict[str, Statistic]:
    means = {name: statistics.mean(scores[name], owners) for name in _MEANS if name in scores}
    return means | (kind.summarise(scores, owners) if kind else {})


def _alarms(reader: Reader, scale: float | None) -> Columns:
    """How unfamiliar each method finds each example, as a mean over its positions."""
    kind, sample = reader.kind, reader.inputs.sample()
    values = {method: own["alarm"] for method in _METHODS if (own := _under(method, sample))}
    if kind and scale and "plain" in sample:
        pieces = [kind.entropy(kind.scaled(each, scale)) for each in blocks(sample["plain"])]
        values["temperature"] = torch.cat(pieces)
    sums = {method: statistics.by_example(v, sample["owner"]) for method, v in values.items()}
    # Rounded, so that examples of other lengths with the same value at each position still tie.
    return {method: (total / count).float() for method, (total, count) in sums.items()}


def _add_detection(table: _Table, familiar: Columns, unfamiliar: Columns) -> None:
    for method, usual in familiar.items():
        scores = torch.cat([usual, unfamiliar[method]])
        owners = torch.arange(len(scores), device=CPU)
        table[method]["unfamiliar_auroc"] = statistics.auroc(scores, owners >= len(usual), owners)


def _notes(reader: Reader, kept: int, temperature: float | None, table: _Table) -> Iterator[str]:
    if reader.kind is None:
        yield "Your own likelihood has no temperature, and its NLL is that of whole examples."
    else:
        rival = f"{reader.kind.rival.capitalize()} (a factor of {temperature:.3g}) was"
        if reader.calibration is None:
            yield f"{rival} cross-fitted on this data, as the posterior is not calibrated."
        else:
            yield f"{rival} fitted on the calibration data."
            gap, error = (table["laplace"]["nll"] - table["temperature"]["nll"]).estimate()
            if gap > 2 * error:
                yield "calibrate gives up some NLL for caution elsewhere; tolerance= sets how much."
            if "conformal_size" not in table["laplace"]:
                yield f"There were too few calibration examples for a guarantee at {LEVEL:.0%}."
        if "unfamiliar_auroc" in table["laplace"]:
            yield "Laplace tells unfamiliar inputs by their novelty, and the others by entropy."
    if reader.state.shift is not None:
        yield "The mean was moved, and every method here starts from the moved outputs."
    if kept < reader.labelled.seen:
        yield f"To bound memory, {kept:,} of {reader.labelled.seen:,} targets were drawn at random."
