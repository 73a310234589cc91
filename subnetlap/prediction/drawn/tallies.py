"""What the drawn predictor keeps of the draws: spreads, and sums over all classes."""

import math

import torch
from torch import Tensor

from ...posterior.linearisation import Linearisation
from ...support.devices import to_float64, widen
from ...support.pieces import slices
from .draws import Draws
from .passes import Tally, of_classes

# A spread sums over nine directions as well, so few draws will do. Calibrated files depend on it.
SPREAD_DRAWS = 8


class DrawSums(Tally):
    """Keeps the logits `f`, and the likeliest classes' changes along each set of draws.

    Along the set `main` it can also sum, for all classes, the changes' `squares` and the softmaxes
    of mirrored draws, in `probs` and `entropy`.
    """

    def __init__(
        self,
        group: Linearisation,
        f: Tensor,
        *,
        top_k: int = 0,
        main: Draws | None = None,
        squares: bool = False,
        probs: bool = False,
    ) -> None:
        self._contrasted = group.likelihood.link.contrast_count(f.shape[2]) + 1
        super().__init__(group, f, f.topk(max(self._contrasted, top_k), dim=2).indices)
        self.f = f
        self._main = main
        self._changes: dict[Draws, list[Tensor]] = {}
        dtype = self.logits.dtype
        self.squares = f.new_zeros(f.shape, dtype=dtype) if squares else None
        self.probs = f.new_zeros(f.shape, dtype=dtype) if probs else None
        self.entropy = f.new_zeros(f.shape[:2], dtype=dtype)
        self.held_bytes = 8 * SPREAD_DRAWS * self.logits.nbytes  # for the changes
        if not squares:  # or else all that is as large as f becomes a result
            self.held_bytes += f.nbytes * (2 if probs else 1)

    def needs_all_classes(self, draws: Draws) -> bool:
        return draws == self._main and (self.squares is not None or self.probs is not None)

    def add(self, draws: Draws, changes: Tensor) -> None:
        if self.needs_all_classes(draws):
            if self.squares is not None:
                for change in changes:
                    self.squares.addcmul_(change, change)
            if self.probs is not None:
                self._add_softmaxes(changes.flatten(1, 2), self.probs.flatten(0, 1))
            changes = of_classes(changes, self.classes)
        self._changes.setdefault(draws, []).append(changes)

    @property
    def likeliest(self) -> Tensor:
        """The largest logits, between which the spreads are taken, in float64."""
        return to_float64(self.logits[..., : self._contrasted])

    def changes(self, draws: Draws) -> Tensor:
        """Those of the likeliest classes, (draws, examples, positions, k) in float64."""
        return to_float64(torch.cat(self._changes[draws]))

    def spread(self, draws: Draws) -> Tensor:
        """(examples, positions, 1, 1), as the link defines it, from the set's first few draws."""
        changes = self.changes(draws)[:SPREAD_DRAWS, ..., : self._contrasted]
        contrasts = self.group.likelihood.link.contrasts(changes[0, :1, :1])
        assert contrasts is not None
        return (changes @ contrasts[0, 0].T).square().sum(dim=3).mean(dim=0)[..., None, None]

    def _add_softmaxes(self, changes: Tensor, probs: Tensor) -> None:
        f = self.f.flatten(0, 1)
        entropy = self.entropy.flatten()
        # Below this lie subnormal numbers, which are a hundred times slower.
        least_log = math.log(torch.finfo(probs.dtype).tiny) + 8
        for rows in slices(len(f), len(changes) * f.shape[1], f.device):
            for sign in 1, -1:  # a mirrored draw is free, and cancels the first-order error
                log_p = widen(f[rows]).add(changes[:, rows], alpha=sign).log_softmax(dim=2)
                p = log_p.clamp_(min=least_log).exp()
                probs[rows] += p.sum(dim=0)
                entropy[rows] -= p.mul_(log_p).sum(dim=(0, 2))
