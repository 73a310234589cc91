"""A classifier's `Readings`, of the calibration data and of the inputs that it adapts to."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..adaptation.baseline import MOST_EXAMPLES, Baseline
from ..adaptation.readings import Readings, traits_of
from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..likelihoods.links.classes import ClassLink
from ..model.layout import OutputLayout
from ..novelty.features import NoveltyFeatures
from ..posterior.linearisation import require_finite
from ..prediction.calibration import Calibration
from ..prediction.choice import choose_predictor
from ..prediction.predictor import Measurement, Wanted
from ..support import budget
from ..support.devices import CPU, send
from ..support.reservoir import TableSample
from .bias import takes_bias
from .measured import Measured, joined

_MOST_INPUTS = 10_000
_MOST_BYTES = 2**25  # of either sample, which bounds the time that many classes take

Columns = dict[str, Tensor]  # the tensors of `Readings`, on any device


def baseline_of(calibration: Calibration, parts: Sequence[Measured], place: int) -> Baseline | None:
    """What `adapt` needs of these examples, or None if it is not for their outputs.

    The calibration's prior has this `place` among those of their spreads.
    """
    state = calibration.state
    link = state.likelihood.link
    layout = parts[0].layout
    has_one_softmax = layout.positions == 1 and all(part.layout == layout for part in parts)
    if not (takes_bias(state.likelihood) and has_one_softmax) or state.output.head is not None:
        return None
    assert isinstance(link, ClassLink)
    sample = TableSample(MOST_EXAMPLES, _MOST_BYTES)
    for part in joined(list(parts)):
        spread = part.columns["spreads"][:, :, place] / state.scale_at(state.noise)
        columns = _columns(calibration, part.f, spread, part.features())
        _, y = part.likelihood.unweighted(part.y)
        sample.add({**columns, "targets": link.shares(part.f, y)[:, 0]})
    columns = {name: column.to(CPU) for name, column in sample.sample().items()}
    is_finite = columns["traits"].isfinite().all(dim=1) & columns["novelty"].isfinite().flatten()
    is_kept = is_finite & (columns["targets"].sum(dim=1) > 0)
    if not is_kept.any():
        return None
    columns = {name: column[is_kept] for name, column in columns.items()}
    labels = _drawn_labels(columns.pop("targets").double().numpy())
    return Baseline.of(Readings.of(link, layout, columns), labels, calibration.adjustment)


def read_inputs(
    session: Session, calibration: Calibration, groups: Iterable[Batch], layout: OutputLayout
) -> list[Readings]:
    """Read the inputs once: a bounded sample for the link, and the same for any `forward_only`."""
    state = calibration.state
    link = state.likelihood.link
    assert isinstance(link, ClassLink)
    own = calibration.forward_only
    links = [calibration]
    predictor, groups = choose_predictor(
        session, state, calibration, groups, Wanted(for_scoring=True)
    )
    if own is not None:
        predictor.stand_in = own.stand_in
        links.append(replace(calibration, novelty=own.novelty, reads_variance=False))
    ridges = [state.covariance.ridge, *calibration.ridges]
    grid = send(torch.tensor(ridges, dtype=torch.float64, device=CPU), state.covariance.device)

    most_bytes = min(_MOST_BYTES, budget.CALIBRATION_SAMPLE.of(session.memory_limit))
    sample = TableSample(_MOST_INPUTS, most_bytes)
    for measurement in predictor.measure(groups, grid):
        if measurement.group.layout != layout:
            raise SubnetlapError("adapt needs the same classes for every example; pad them alike.")
        require_finite(measurement.outputs, measurement.group.batch)
        columns: Columns = {}
        for index, each in enumerate(links):
            measured = _measured_columns(each, measurement, is_forward_only=index > 0)
            columns |= {f"{name}.{index}": column for name, column in measured.items()}
        sample.add(columns)
    columns = sample.sample()
    return [Readings.of(link, layout, _of_link(columns, index)) for index in range(len(links))]


def _measured_columns(
    calibration: Calibration, measurement: Measurement, *, is_forward_only: bool
) -> Columns:
    """For a measurement under the calibration's own prior and the two that novelty compares."""
    state = calibration.state
    group = measurement.group
    f = measurement.novelty_outputs
    spreads = measurement.spreads.movedim(2, 0)
    # A stand-in's distances serve `backward=False` alone.
    has_distances = is_forward_only or state.activations is not None
    features = NoveltyFeatures.of(
        group.likelihood,
        group.layout,
        f,
        spreads[:0] if is_forward_only else spreads[1:],
        measurement.layer_scores,
        measurement.distances if has_distances else None,
    )
    return _columns(calibration, f, spreads[0] / state.scale_at(state.noise), features)


def _columns(
    calibration: Calibration, f: Tensor, spread: Tensor, features: NoveltyFeatures
) -> Columns:
    return {
        "f": f,
        "spread": spread if calibration.reads_variance else torch.zeros_like(spread),
        "novelty": calibration.novelty(features).view(-1, 1, 1),
        "traits": traits_of(features),
    }


def _of_link(columns: Columns, index: int) -> Columns:
    end = f".{index}"
    return {name.removesuffix(end): each for name, each in columns.items() if name.endswith(end)}


def _drawn_labels(targets: np.ndarray) -> np.ndarray:
    """(m, C) -> (m,). A soft label stands for a class drawn from it."""
    ends = targets.cumsum(axis=1)
    coins = np.random.default_rng(0).random((len(targets), 1))
    labels: np.ndarray = (ends <= coins * ends[:, -1:]).sum(axis=1, dtype=np.int64)
    return labels
