"""Calibration's steps in order: measure, split, learn what is usual, search, hold back."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..data.batches import Batch
from ..decisions.guarantees import Guarantees
from ..decisions.held_back import HeldBackScores, held_back
from ..errors import SubnetlapError, warn
from ..evaluation import rival_scale
from ..jacobians.differentiator import Session
from ..likelihoods.links.quadrature import Quadrature
from ..model.layout import TOGETHER
from ..novelty.scores import Novelty, NoveltyFeatures, is_flat
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.closed_form.calibration import ForwardOnly
from ..support.devices import CPU, to_float64
from .forward_only import ForwardMeasurer, usable_layers
from .measuring import NOVELTY_RIDGES, Measured, candidate_ridges, measure
from .search import Choice, Positions, Search

_FEWEST_EXAMPLES = 6
# The search takes at most this many positions, and fewer of many classes, to bound its time.
_MOST_POSITIONS, _FEWEST_POSITIONS, _MOST_OUTPUTS = 20_000, 500, 2**21


def check_tolerance(value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
        raise SubnetlapError(
            f"tolerance must be a finite number of nats, 0 or more; got {value!r}."
        )
    return float(value)


def calibrate(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    shifted: Iterable[Batch] | None,
    tolerance: float | None,
    level: float | None = None,
) -> Calibration:
    """With a `level`, the prior is not searched for: another head's calibration has chosen it."""
    ridges, most_bytes = candidate_ridges(state), session.owner.memory_limit // 4
    among = _candidates(state, ridges, level)
    if level is not None:  # a vocabulary's search keeps to no grid
        ridges[among] = level / state.scale_at(state.noise)
    forward = ForwardMeasurer(state, session, ridges)
    tuning, held = _split(measure(state, session, groups, ridges, most_bytes, forward))
    _warn_of_training_data(state, [*tuning, *held])
    others = None
    if shifted is not None:
        others = _joined(measure(state, session, shifted, ridges, most_bytes, forward))
    novelty, choice, noise = _tuned(state, session, tuning, others, tolerance, among)
    forward_only = _forward_only(forward, tuning, others, tolerance)
    level = float(ridges[choice.ridge]) * state.scale_at(noise)
    state = state.rescaled(level / state.covariance.level, noise)
    weak, reference = ridges[NOVELTY_RIDGES].tolist()
    calibration = Calibration(state, choice.adjustment, (weak, reference), novelty)
    guarantees = _guarantees(calibration, choice.ridge, held, session.dtype)
    labelled = ((each.layout, each.f, each.y) for each in (*tuning, *held))
    rival = rival_scale(state.likelihood, labelled, session.owner.memory_limit)
    return replace(calibration, guarantees=guarantees, rival_scale=rival, forward_only=forward_only)


def _tuned(
    state: FitState,
    session: Session,
    tuning: Sequence[Measured],
    shifted: Sequence[Measured] | None,
    tolerance: float | None,
    among: slice = slice(0, None),
) -> tuple[Novelty, Choice, float]:
    """And the noise factor."""
    novelty, own = _learn_novelty(tuning)
    search = Search(state, Quadrature(session.dtype), _at(_positions(tuning, own), among))
    choice = search.widest(tolerance)
    if shifted is not None:
        if not (positions := _positions(shifted, [novelty(each.signs()) for each in shifted])):
            raise SubnetlapError("shifted has no targets that count; leave it out, or label it.")
        choice = search.for_shift(choice, _at(positions, among), tolerance)
    return novelty, choice._replace(ridge=among.start + choice.ridge), search.noise(choice)


def _forward_only(
    forward: ForwardMeasurer,
    tuning: Sequence[Measured],
    shifted: Sequence[Measured] | None,
    tolerance: float | None,
) -> ForwardOnly | None:
    """The same search, on what a forward pass alone saw of the same examples."""
    every = [*tuning, *(shifted or ())]
    if not (layers := usable_layers([each.forward_layers for each in every])):
        return None
    finite = all(bool(each.forward_spreads.isfinite().all()) for each in every)
    last = forward.last_positions[0] if forward.last_positions and finite else None
    tuning = [each.without_backward(layers, last is not None) for each in tuning]
    shifted = shifted and [each.without_backward(layers, last is not None) for each in shifted]
    novelty, choice, noise = _tuned(forward.state, forward.session, tuning, shifted, tolerance)
    positions = tuple(forward.layers[index].positions[0] for index in layers)
    ridge = float(forward.ridges[choice.ridge])
    return ForwardOnly(positions, last, ridge, noise, choice.adjustment, novelty)


def _candidates(state: FitState, ridges: Tensor, level: float | None) -> slice:
    if level is None:
        return slice(0, None)
    place = int((ridges * state.scale_at(state.noise) / level).log().abs().argmin())
    return slice(place, place + 1)


def _at(positions: Sequence[Positions], ridges: slice) -> list[Positions]:
    return [replace(each, spreads=each.spreads[:, :, ridges]) for each in positions]


def _warn_of_training_data(state: FitState, sample: Sequence[Measured]) -> None:
    totals = state.totals
    if sum(len(each.keys) for each in sample) != totals.examples:
        return
    terms = torch.stack([torch.stack(e.likelihood.evidence_terms(e.f, e.y)) for e in sample]).sum(
        dim=0
    )
    pairs = zip(terms.tolist(), (totals.log_likelihood, totals.squares), strict=True)
    if all(math.isclose(found, fitted, rel_tol=1e-5) for found, fitted in pairs):
        warn(
            "This looks like the data of the fit. New inputs will then seem novel, and no "
            "guarantee holds; calibrate on examples that are new to the network and the fit."
        )


def _split(sample: Sequence[Measured]) -> tuple[list[Measured], list[Measured]]:
    """The examples to tune on, and those that nothing but the guarantees may see."""
    tuning, held, labelled = [], [], 0
    for each in sample:
        first, last = int(each.numbers[0]), int(each.numbers[-1])
        back = held_back(first, last + 1 - first)[each.numbers - first]
        counts = each.likelihood.labels.counted(each.y, each.layout).any(dim=1).to(CPU)
        labelled += int(counts.sum())
        tuning.append(each.where(~back & counts))
        held.append(each.where(back))
    if labelled < _FEWEST_EXAMPLES or sum(len(each.keys) for each in tuning) < 3:
        raise SubnetlapError(
            f"calibrate needs at least {_FEWEST_EXAMPLES} examples with a target, and does well "
            f"from a few hundred, but has {labelled}. Pass more; or, if their outputs are so large "
            "that no more fit in a quarter of memory_limit, raise that."
        )
    return _joined(tuning), [each for each in held if len(each.keys)]


def _joined(sample: Sequence[Measured]) -> list[Measured]:
    """As few as the shapes allow."""
    alike: dict[object, list[Measured]] = {}
    for each in sample:
        if len(each.keys):
            alike.setdefault((each.layout, each.y.shape[1:], each.y.dtype), []).append(each)
    return [Measured.joined(pieces) for pieces in alike.values()]


def _learn_novelty(sample: Sequence[Measured]) -> tuple[Novelty, list[Tensor]]:
    """From the positions with a target. Also each one's novelty, and zero at the others."""
    signs, owners, masks = [], [], []
    for each in sample:
        counted = each.likelihood.labels.counted(each.y, each.layout)
        counted = counted.any(dim=1, keepdim=True) if is_flat(each.layout) else counted
        masks.append(counted.flatten())
        signs.append(each.signs().rows(masks[-1]))
        owners.append(each.numbers.to(counted.device)[:, None].expand_as(counted)[counted])
    joined = NoveltyFeatures(*map(torch.cat, zip(*signs, strict=True)))
    novelty, own = Novelty.fit(joined, torch.cat(owners))
    pieces = zip(masks, own.split([len(each) for each in owners]), strict=True)
    return novelty, [own.new_zeros(len(mask)).masked_scatter(mask, some) for mask, some in pieces]


def _positions(sample: Sequence[Measured], novelties: Sequence[Tensor]) -> list[Positions]:
    masks = [each.likelihood.labels.counted(each.y, each.layout) for each in sample]
    most = min(_MOST_POSITIONS, max(_FEWEST_POSITIONS, _MOST_OUTPUTS // sample[0].layout.width))
    share = most / max(1, sum(int(mask.sum()) for mask in masks))
    alike: dict[object, list[tuple[Measured, tuple[Tensor, ...]]]] = {}
    for each, novelty, mask in zip(sample, novelties, masks, strict=True):
        mask = mask & (_lottery(each) < share).to(mask.device)
        whole = each.layout.axis == TOGETHER  # targets of any form, one for each example
        y = each.y[mask[:, 0]] if whole else each.y[mask].unsqueeze(1)
        novelty = novelty.view(len(mask), -1, 1).expand(*mask.shape, 1)
        outputs, spreads, novelty = (
            v[mask][:, None] for v in (each.outputs, each.spreads, novelty)
        )
        if len(y):
            key = whole and each.layout, each.layout.width, y.shape[1:], y.dtype
            alike.setdefault(key, []).append((each, (to_float64(outputs), y, spreads, novelty)))
    return [
        Positions(
            pieces[0][0].likelihood, *map(torch.cat, zip(*(v for _, v in pieces), strict=True))
        ).unweighted()
        for pieces in alike.values()
    ]


def _lottery(examples: Measured) -> Tensor:
    """(examples, positions) in [0, 1), spread evenly, and the same under any batching."""
    places = torch.arange(examples.layout.positions, dtype=torch.float64, device=CPU)
    return (1e6 * examples.keys.unsqueeze(1) + places * (math.sqrt(5) - 1) / 2).frac()


def _guarantees(
    calibration: Calibration,
    ridge: int,
    held: Sequence[Measured],
    dtype: torch.dtype,
) -> Guarantees:
    state = calibration.state
    scores = HeldBackScores(state.likelihood)
    for each in held:
        likelihood, layout = each.likelihood.at_noise_factor(state.noise), each.layout
        spread = each.spreads[:, :, ridge] / state.scale_at(state.noise)
        novelty = calibration.novelty_of(each.signs(), layout)
        fields = calibration.fields(likelihood, layout, each.f, spread, novelty)
        fields = {name: value.to(dtype) for name, value in {**fields, "novelty": novelty}.items()}
        scores.add(fields, each.y, layout)
    return scores.finish()
