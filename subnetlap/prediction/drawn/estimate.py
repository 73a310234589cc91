"""A prediction's fields from a few draws, before and after calibration."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from ...data.batches import Batch
from ...errors import SubnetlapError
from ...jacobians.differentiator import Session
from ...jacobians.directions import Directions
from ...jacobians.planning.sizes import RowRequest
from ...likelihoods.links.base import Fields
from ...likelihoods.links.softmax import entropy_of
from ...model.layout import OutputLayout
from ...novelty.features import NoveltyFeatures, as_field, share_of_prior
from ...posterior.state import FitState
from ...support.devices import to_float64, widen
from ..calibration import Calibration
from .draws import PRIOR_ALONE, Draws, plain_draws, weight_count
from .passes import Passes, Piece, Tally, of_classes, slices

# A spread sums over nine directions as well, so few draws will do. Calibrated files depend on it.
SPREAD_DRAWS = 8

_CHEAP_WORK = 10**10  # multiply-adds for one example, up to which `top_k` stays exact


class Spreads(Tally):
    """The changes of the likeliest classes, along each set of draws."""

    def __init__(self, piece: Piece, f: Tensor, top_k: int = 0) -> None:
        self._probed = piece.likelihood.link.contrast_count(f.shape[2]) + 1
        super().__init__(piece, f, f.topk(max(self._probed, top_k), dim=2).indices)
        self._changes: dict[Draws, list[Tensor]] = {}

    def add(self, draws: Draws, changes: Tensor) -> None:
        self._changes.setdefault(draws, []).append(changes)

    @property
    def held_bytes(self) -> int:
        return 8 * SPREAD_DRAWS * self.logits.nbytes

    def changes(self, draws: Draws) -> Tensor:
        """(count, examples, positions, k) in float64."""
        return to_float64(torch.cat(self._changes[draws]))

    def spread(self, draws: Draws) -> Tensor:
        """(examples, positions, 1, 1), as the likelihood defines it, from the first few draws."""
        changes = self.changes(draws)[:SPREAD_DRAWS, ..., : self._probed]
        probes = self.piece.likelihood.link.contrasts(changes[0, :1, :1])
        assert probes is not None
        return (changes @ probes[0, 0].T).square().sum(dim=3).mean(dim=0)[..., None, None]

    def signs(self, spreads: Tensor) -> NoveltyFeatures:
        """For spreads at the weak and at the calibrated prior, along a new first axis."""
        likeliest = to_float64(self.logits[..., : self._probed])
        return NoveltyFeatures.of(
            self.piece.likelihood, self.piece.layout, likeliest, spreads, None
        )


class _Sums(Spreads):
    """Also sums over `main`, for all classes: of squares, and of mirrored draws' softmaxes."""

    def __init__(
        self, piece: Piece, f: Tensor, top_k: int, main: Draws, squares: bool, probs: bool
    ) -> None:
        super().__init__(piece, f, top_k)
        self.f, self.main, dtype = f, main, self.logits.dtype
        self.squares = f.new_zeros(f.shape, dtype=dtype) if squares else None
        self.probs = f.new_zeros(f.shape, dtype=dtype) if probs else None
        self.entropy = f.new_zeros(f.shape[:2], dtype=dtype)

    def needs_all_classes(self, draws: Draws) -> bool:
        return draws == self.main and (self.squares is not None or self.probs is not None)

    @property
    def held_bytes(self) -> int:
        if self.squares is not None:  # then all three become results
            return super().held_bytes
        return super().held_bytes + self.f.nbytes * (1 if self.probs is None else 2)

    def add(self, draws: Draws, changes: Tensor) -> None:
        if not self.needs_all_classes(draws):
            super().add(draws, changes)
            return
        super().add(draws, of_classes(changes, self.classes))
        for change in changes if self.squares is not None else ():
            self.squares.addcmul_(change, change)  # type: ignore[union-attr]
        if self.probs is None:
            return
        f, probs, entropy = self.f.flatten(0, 1), self.probs.flatten(0, 1), self.entropy.flatten()
        changes = changes.flatten(1, 2)
        for rows in slices(len(f), len(changes) * f.shape[1], f.device):
            for sign in 1, -1:  # a mirrored draw is free, and cancels the first-order error
                log_p = widen(f[rows]).add(changes[:, rows], alpha=sign).log_softmax(dim=2)
                p = log_p.clamp_(min=_least_log(log_p.dtype)).exp()
                probs[rows] += p.sum(dim=0)
                entropy[rows] -= p.mul_(log_p).sum(dim=(0, 2))


@dataclass(eq=False)
class Estimator:
    session: Session
    state: FitState
    calibration: Calibration | None
    samples: int | None = None
    seed: int = 0
    top_k: int | None = None
    with_variance: bool = True

    def read(self, groups: Iterable[Batch]) -> Iterator[tuple[Piece, Fields]]:
        """A few examples at a time."""
        if (first := next(groups := iter(groups), None)) is None:
            return
        groups = chain([first], groups)
        layout = self.state.spec.for_outputs(self.session.output_shape(first))[1]
        if self.calibration:
            own, other = Draws(SPREAD_DRAWS), Draws(SPREAD_DRAWS, self.calibration.ridges[0])
            main = Draws(self.samples or SPREAD_DRAWS, None, self.seed)
        else:
            main = own = Draws(self.samples or plain_draws(self.session, layout), None, self.seed)
            other = Draws(min(main.number, SPREAD_DRAWS), PRIOR_ALONE, self.seed)
        if self.top_k and self.top_k > layout.width:
            raise SubnetlapError(f"top_k={self.top_k} is above the {layout.width:,} classes.")
        squares = self.with_variance and not self.top_k

        def new(piece: Piece, f: Tensor) -> _Sums:
            return _Sums(piece, f, self.top_k or 0, main, squares, not self.calibration)

        for sums in Passes(self.session, self.state, [own, other, main]).tallies(groups, new):
            piece, fields = sums.piece, self._fields(sums, sums.spread(own), sums.spread(other))
            del sums
            yield piece, fields
            del fields

    def _fields(self, sums: _Sums, spread: Tensor, other: Tensor) -> Fields:
        layout, f = sums.piece.layout, sums.f
        if self.calibration:
            signs = sums.signs(torch.stack([other, spread]))
            novelty = self.calibration.novelty_of(signs, layout)
            probs, entropy, information = self._calibrated(sums, spread, novelty)
        else:
            assert sums.probs is not None
            novelty = as_field(share_of_prior(spread, other, layout), layout)
            probs = sums.probs.div_(2 * sums.main.number)
            entropy = torch.stack([entropy_of(each.log()) for each in probs])
            information = (entropy - sums.entropy / (2 * sums.main.number)).clamp(min=0)
        shape, by_class = (len(f), *layout.position_shape), {"mean": f, "probs": probs}
        fields = {
            "entropy": entropy.reshape(shape),
            "mutual_information": information.reshape(shape),
            "novelty": novelty,
        }
        if sums.squares is not None:
            by_class["variance"] = sums.squares.div_(sums.main.number)
        if self.top_k:
            classes, covariance = sums.classes[..., : self.top_k], self._top_covariance(sums)
            by_class = {name: values.gather(2, classes) for name, values in by_class.items()}
            by_class |= {"variance": covariance.diagonal(dim1=2, dim2=3), "classes": classes}
            fields["covariance"] = covariance.reshape(*shape, self.top_k, self.top_k)
        return {name: layout.unfold(values) for name, values in by_class.items()} | fields

    def _calibrated(self, sums: _Sums, spread: Tensor, novelty: Tensor) -> list[Tensor]:
        """Probabilities, entropy and mutual information, each position as an example of its own."""
        assert self.calibration is not None
        f, spread, novelty = sums.f.flatten(0, 1), spread.flatten(0, 1), novelty.flatten()
        alone, rest = OutputLayout((f.shape[1],), 1), []
        probs = f.new_empty(f.shape, dtype=sums.logits.dtype)
        for rows in slices(len(f), 2 * f.shape[1], f.device):
            inputs = to_float64(f[rows, None]), spread[rows, None], novelty[rows]
            fields = self.calibration.fields(sums.piece.likelihood, alone, *inputs)
            probs[rows] = fields["probs"].to(probs.dtype).to(probs.device)
            rest.append(torch.stack([fields["entropy"], fields["mutual_information"]]))
        return [probs.view(sums.f.shape), *torch.cat(rest, dim=1)]

    def _top_covariance(self, sums: _Sums) -> Tensor:
        """(examples, positions, k, k): exact where that is promised or cheap."""
        assert self.top_k is not None
        k, (batch, layout) = self.top_k, (sums.piece.batch, sums.piece.layout)
        work = k * layout.positions**2 * weight_count(self.session)
        if sums.piece.likelihood.labels.are_shifted and work > _CHEAP_WORK:
            changes = sums.changes(sums.main)[..., :k]
            return torch.einsum("nbpi,nbpj->bpij", changes, changes) / len(changes)
        covariance, blocks = self.state.covariance, []
        row_bytes = covariance.row_bytes + 12 * math.prod(layout.shape)
        held = 8 * k * math.prod(layout.shape)
        request = RowRequest(k * layout.positions, k, row_bytes, held, keeps_sides=True)

        def choose_directions(outputs: Tensor, place: slice) -> Directions:
            classes = sums.classes[place, :, :k, None]
            units = outputs.new_zeros(*classes.shape[:3], layout.width).scatter_(3, classes, 1.0)
            return Directions(units, layout)

        for chunk in self.session.chunks(batch, request, choose_directions):
            pieces = (covariance.diagonal_blocks(rows, k) for rows in chunk.pieces())
            blocks.append(torch.cat([p.unflatten(0, (len(chunk.outputs), -1)) for p in pieces], 1))
            del chunk
        return torch.cat(blocks)


def _least_log(dtype: torch.dtype) -> float:
    """Below it lie subnormal numbers, which are a hundred times slower."""
    return math.log(torch.finfo(dtype).tiny) + 8
