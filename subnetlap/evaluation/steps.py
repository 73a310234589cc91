"""Evaluation's steps in order: read, fit the rival, score each method, compare them.

The methods are "laplace", "temperature" (the rival of scorers.py) and "plain".
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..posterior.linearisation import Linearisation, linearise
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.choice import choose_predictor
from ..prediction.predictor import Predictor
from ..support.devices import CPU
from ..support.pieces import slices
from ..support.randomness import generator
from . import promises, statistics
from .figure import Curves
from .ranked import VocabularyScorer
from .reading import FOR_SCORING, Reader, columns_of
from .report import ByMethod, Report, scores_and_differences
from .scorers import LEVEL, Columns, Scorer, scorer_for

_FOLDS = 5
_METHODS = ("laplace", "temperature", "plain")
_MEANS = ("nll", "coverage", "size")


def evaluate(
    session: Session,
    state: FitState,
    calibration: Calibration | None,
    groups: Iterable[Batch],
    *,
    unfamiliar: Iterable[Batch] | None = None,
) -> Report:
    """Score the posterior beside its rivals on labelled `groups`, each of which is read once."""
    predictor, groups = choose_predictor(session, state, calibration, groups, FOR_SCORING)
    first = linearise(session, state.spec, next(groups))
    scorer = choose_scorer(predictor, first)

    scale = calibration.rival_scale if calibration else None
    reader = Reader(predictor, scorer, scale).read(chain([first.batch], groups))
    sample = reader.labelled.sample()
    labelled = len(sample["example"].unique()) if sample else 0
    if labelled < 2:
        raise SubnetlapError(
            f"evaluate needs at least 2 examples with a target, but has {labelled}; pass more."
        )

    scores = {method: columns_of(method, sample) for method in _METHODS}
    if scorer and scale is None:
        scale = scorer.best_scale(sample["rows"], sample["targets"])
        scores["temperature"] = _cross_fitted_scores(scorer, sample, scale)
    scores = {method: columns for method, columns in scores.items() if columns}
    table = _summarise(scorer, scores, sample)
    kept = promises.Kept({})
    if scorer and scorer.guarantees:
        kept = promises.summarise(columns_of("conformal", sample), sample["example"])
    table["laplace"] |= kept.metrics

    alarms = _alarms(reader, scale)
    novelty = {"data": alarms["laplace"]}
    if unfamiliar is not None:
        strange = _alarms(Reader(predictor, scorer, scale).read(unfamiliar), scale)
        novelty["unfamiliar"] = strange["laplace"]
        for method, usual in alarms.items():
            table[method]["unfamiliar_auroc"] = statistics.detection_auroc(usual, strange[method])

    temperature = None
    names = {"laplace": "Laplace", "plain": "plain network"}
    curves = Curves(novelty)
    if scorer and scale:
        temperature = scale**scorer.temperature_power
        names["temperature"] = scorer.rival
        reliability = {method: scorer.reliability(columns) for method, columns in scores.items()}
        risk = {name: statistics.risk_curve(c["doubt"], c["loss"]) for name, c in scores.items()}
        curves = Curves(novelty, reliability, risk, scorer.axis_labels)
    names = {method: names[method] for method in scores}
    notes = list(_notes(reader, len(sample["example"]), temperature, table))
    if kept.worst_class is not None:
        notes.append(
            f"Class {kept.worst_class} is covered worst; by_class=True promises each its own."
        )
    estimates, differences = scores_and_differences(table)
    return Report(estimates, differences, temperature, reader.examples, notes, names, curves)


def choose_scorer(predictor: Predictor, group: Linearisation) -> Scorer | None:
    """Choose the scorer for outputs like the group's. A user's own likelihood has none."""
    guarantees = predictor.calibration.guarantees if predictor.calibration else None
    if guarantees and not guarantees.reaches(LEVEL):
        guarantees = None
    if not predictor.sweeps_ridges:
        return VocabularyScorer(classes=group.layout.width, guarantees=guarantees)
    return scorer_for(group.likelihood.link, group.layout, guarantees)


def _cross_fitted_scores(scorer: Scorer, sample: Columns, overall_scale: float) -> Columns:
    """Score the rival at each position with a scale that its example had no part in."""
    rows = sample["rows"]
    targets = sample["targets"]
    examples, index = sample["example"].unique(return_inverse=True)
    folds = torch.from_numpy(generator(0).permutation(len(examples)) % _FOLDS)[index]
    by_fold = [scorer.best_scale(rows[folds != k], targets[folds != k]) for k in folds.unique()]
    scales = rows.new_tensor(by_fold)[folds].unsqueeze(1)
    pieces = []
    for block in slices(len(rows), rows.shape[1], CPU):
        scores = scorer.score(scorer.scaled(rows[block], scales[block]), targets[block])
        # The order of the doubts stays that of one scale, which the folds would only blur.
        overall = scorer.score(scorer.scaled(rows[block], overall_scale), targets[block])
        pieces.append(scores | {"doubt": overall["doubt"]})
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def _summarise(scorer: Scorer | None, scores: dict[str, Columns], sample: Columns) -> ByMethod:
    examples = sample["example"]
    table = {}
    for method, columns in scores.items():
        names = [name for name in _MEANS if name in columns]
        means = {name: statistics.mean(columns[name], examples) for name in names}
        table[method] = means | (scorer.summarise(columns, examples) if scorer else {})
    return table


def _alarms(reader: Reader, scale: float | None) -> Columns:
    """How unfamiliar each method finds each example, as a mean over its positions."""
    sample = reader.inputs.sample()
    if reader.scorer and scale and "rows" in sample:
        rows = sample["rows"]
        blocks = slices(len(rows), rows.shape[1], CPU)
        scaled = (reader.scorer.scaled(rows[block], scale) for block in blocks)
        sample["temperature.alarm"] = torch.cat([reader.scorer.entropy(part) for part in scaled])
    alarms = {}
    for method in _METHODS:
        if f"{method}.alarm" in sample:
            sums, counts = statistics.by_example(sample[f"{method}.alarm"], sample["example"])
            # Rounded, so that examples of other lengths with one value at every position still tie.
            alarms[method] = (sums / counts).float()
    return alarms


def _notes(reader: Reader, kept: int, temperature: float | None, table: ByMethod) -> Iterator[str]:
    if reader.scorer is None:
        yield "Your own likelihood has no temperature, and its NLL is that of whole examples."
    else:
        rival = f"{reader.scorer.rival.capitalize()} (a factor of {temperature:.3g}) was"
        if reader.predictor.calibration is None:
            yield f"{rival} cross-fitted on this data, as the posterior is not calibrated."
        else:
            yield f"{rival} fitted on the calibration data."
            gap, error = (table["laplace"]["nll"] - table["temperature"]["nll"]).estimate()
            if reader.predictor.calibration.adaptation is not None:
                yield "An adapted posterior has no guarantees, so there are no sets to score."
            elif gap > 2 * error:
                yield "calibrate gives up some NLL for caution elsewhere; tolerance= sets how much."
            has_sets = "conformal_size" in table["laplace"]
            if not has_sets and reader.predictor.calibration.adaptation is None:
                yield f"There were too few calibration examples for a guarantee at {LEVEL:.0%}."
        if "unfamiliar_auroc" in table["laplace"]:
            yield "Laplace tells unfamiliar inputs by their novelty, and the others by entropy."
    if reader.predictor.state.shift is not None:
        yield "The mean was moved, and every method here starts from the moved outputs."
    if kept < reader.labelled.seen:
        yield f"To bound memory, {kept:,} of {reader.labelled.seen:,} targets were drawn at random."
