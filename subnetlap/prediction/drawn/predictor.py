"""The drawn predictor: a prediction's fields from a few draws, before and after calibration."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.batches import Batch
from ...decisions.scores import MARGIN, top_margin
from ...errors import SubnetlapError
from ...jacobians.directions import Directions
from ...jacobians.planning.sizes import RowRequest
from ...likelihoods.links.base import Fields
from ...likelihoods.links.softmax import entropy_of
from ...model.layout import OutputLayout
from ...novelty.features import NoveltyFeatures, as_field, share_of_prior
from ...posterior.linearisation import Outputs, linearise
from ...support.devices import to_float64
from ...support.pieces import slices
from ..calibration import Calibration
from ..predictor import CovarianceRoom, Measurement, Predicted, Predictor, Wanted
from .draws import PRIOR_ALONE, Draws, plain_draws, weight_count
from .passes import Passes
from .tallies import SPREAD_DRAWS, DrawSums

_CHEAP_WORK = 10**10  # multiply-adds for one example, up to which `top_k` stays exact


class _DrawSets(NamedTuple):
    """The draws that one prediction takes."""

    spread: Draws  # for the link and novelty
    weaker: Draws  # under the prior that novelty compares the posterior's with
    main: Draws  # for variances and plain probabilities


class DrawnPredictor(Predictor):
    """Estimates variances over a real vocabulary, with a forward-mode pass for each draw."""

    sweeps_ridges = False

    @property
    def novelty_scale(self) -> float:
        return self.state.covariance.scale

    def predict(self, groups: Iterable[Batch], wanted: Wanted) -> Iterator[Predicted]:
        groups = iter(groups)
        first = next(groups, None)
        if first is None:
            return
        layout = linearise(self.session, self.state.spec, first).layout
        top_k = wanted.top_k or 0
        if top_k > layout.width:
            raise SubnetlapError(f"top_k={top_k} is above the {layout.width:,} classes.")
        sets = self._draw_sets(wanted, layout)
        squares = not wanted.for_scoring and not top_k
        new = partial(
            DrawSums, top_k=top_k, main=sets.main, squares=squares, probs=self.calibration is None
        )
        room = CovarianceRoom(wanted.covariance, self.session.dtype)
        passes = Passes(self.session, self.state, list(sets))
        for sums in passes.tallies(chain([first], groups), new):
            predicted = Predicted(sums.group, self._fields(sums, sets, top_k, room))
            del sums
            yield predicted
            del predicted

    def measure(self, groups: Iterable[Batch], ridges: Tensor) -> Iterator[Measurement]:
        covariance = self.state.covariance
        sets = [
            Draws(SPREAD_DRAWS, None if math.isclose(ridge, covariance.ridge) else ridge)
            for ridge in ridges.tolist()
        ]
        for sums in Passes(self.session, self.state, sets).tallies(groups, DrawSums):
            spreads = torch.stack([sums.spread(draws) for draws in sets], dim=2) * covariance.scale
            yield Measurement(sums.group, sums.f, spreads, None, sums.likeliest)
            del sums

    def _draw_sets(self, wanted: Wanted, layout: OutputLayout) -> _DrawSets:
        if self.calibration is not None:
            main = Draws(wanted.samples or SPREAD_DRAWS, seed=wanted.seed)
            weak_ridge, _ = self.calibration.ridges
            return _DrawSets(Draws(SPREAD_DRAWS), Draws(SPREAD_DRAWS, weak_ridge), main)
        main = Draws(wanted.samples or plain_draws(self.session, layout), seed=wanted.seed)
        of_prior = Draws(min(main.number, SPREAD_DRAWS), PRIOR_ALONE, wanted.seed)
        return _DrawSets(spread=main, weaker=of_prior, main=main)

    def _fields(self, sums: DrawSums, sets: _DrawSets, top_k: int, room: CovarianceRoom) -> Fields:
        layout = sums.group.layout
        spread = sums.spread(sets.spread)
        weaker = sums.spread(sets.weaker)
        if self.calibration is None:
            novelty = as_field(share_of_prior(spread, weaker, layout), layout)
            probs, entropy, information = _averaged(sums, sets.main)
        else:
            spreads = torch.stack([weaker, spread])
            likelihood = sums.group.likelihood
            features = NoveltyFeatures.of(likelihood, layout, sums.likeliest, spreads, None)
            novelty = self.calibration.novelty_of(features, layout)
            probs, entropy, information = _calibrated(sums, self.calibration, spread, novelty)
        shape = (len(sums.f), *layout.position_shape)
        fields = {
            "entropy": entropy.reshape(shape),
            "mutual_information": information.reshape(shape),
            "novelty": novelty,
        }
        by_class = {"mean": sums.f, "probs": probs}
        if sums.squares is not None:
            by_class["variance"] = sums.squares.div_(sets.main.number)
        if top_k:
            classes = sums.classes[..., :top_k]
            fields[MARGIN], _ = top_margin(sums.logits)
            covariance = self._top_covariance(sums, sets.main, top_k)
            by_class = {name: values.gather(2, classes) for name, values in by_class.items()}
            by_class |= {"variance": covariance.diagonal(dim1=2, dim2=3), "classes": classes}
            if room.takes(len(sums.f), OutputLayout((layout.positions, top_k), 2)):
                fields["covariance"] = covariance.reshape(*shape, top_k, top_k)
        return {name: layout.unfold(values) for name, values in by_class.items()} | fields

    def _top_covariance(self, sums: DrawSums, draws: Draws, k: int) -> Tensor:
        """(examples, positions, k, k): exact where that is promised or cheap."""
        group = sums.group
        layout = group.layout
        work = k * layout.positions**2 * weight_count(self.session)
        if group.likelihood.labels.are_shifted and work > _CHEAP_WORK:
            changes = sums.changes(draws)[..., :k]
            return torch.einsum("nbpi,nbpj->bpij", changes, changes) / len(changes)

        def top_classes(outputs: Outputs) -> Directions:
            classes = sums.classes[outputs.place, :, :k, None].to(outputs.f.device)
            units = outputs.f.new_zeros(*classes.shape[:3], layout.width)
            return Directions(units.scatter_(3, classes, 1.0), layout)

        covariance = self.state.covariance
        size = math.prod(layout.shape)
        row_bytes = covariance.row_bytes + 12 * size
        request = RowRequest(
            k * layout.positions, k, row_bytes, 8 * k * size, keeps_outer_products=True
        )
        blocks = []
        for chunk in group.chunks(request, top_classes):
            blocks.append(chunk.blocks(lambda rows: covariance.diagonal_blocks(rows, k)))
            del chunk
        return torch.cat(blocks)


def _averaged(sums: DrawSums, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
    """Plain Laplace's probabilities, entropy and mutual information, over the mirrored draws."""
    assert sums.probs is not None
    count = 2 * draws.number
    probs = sums.probs.div_(count)
    entropy = torch.stack([entropy_of(example.log()) for example in probs])
    return probs, entropy, (entropy - sums.entropy / count).clamp(min=0)


def _calibrated(
    sums: DrawSums, calibration: Calibration, spread: Tensor, novelty: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The same by the calibrated link, which takes each position as an example of its own."""
    f = sums.f.flatten(0, 1)
    spread = spread.flatten(0, 1)
    one_position = OutputLayout((f.shape[1],), 1)
    probs = f.new_empty(f.shape, dtype=sums.logits.dtype)
    entropies = []
    for rows in slices(len(f), 2 * f.shape[1], f.device):
        fields = calibration.fields(
            sums.group.likelihood,
            one_position,
            to_float64(f[rows, None]),
            spread[rows, None],
            novelty.flatten()[rows],
        )
        probs[rows] = fields["probs"].to(probs.dtype).to(probs.device)
        entropies.append(torch.stack([fields["entropy"], fields["mutual_information"]]))
    entropy, information = torch.cat(entropies, dim=1)
    return probs.view(sums.f.shape), entropy, information
