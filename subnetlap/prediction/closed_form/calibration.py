"""What `Laplace.calibrate` found for predictions with no backward pass."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ...activations.statistics import ActivationStatistics
from ...decisions.guarantees import Guarantees
from ...likelihoods.links.adjustment import Adjustment
from ...novelty.combined import Novelty
from ...posterior.state import FitState
from ...subnet import parts_of, tensor_count
from ...support.saved import Saved

_KEY = "forward_only"
_LINK = f"{_KEY}.link."
_NOVELTY = f"novelty.{_KEY}."


class ScoredFactors(NamedTuple):
    """What a version-2 file reads in place of distances. Layers go by their weights' positions."""

    layers: tuple[int, ...]  # whose inputs are scored against their Kronecker factors
    last: int | None  # whose variance the link reads, if one gives the outputs
    ridge: float  # of that layer's prior


@dataclass(frozen=True, eq=False)
class ForwardOnly:
    """A second link and novelty, for `backward=False`, which read no variance."""

    noise: float
    adjustment: Adjustment
    novelty: Novelty
    stand_in: ActivationStatistics | None = None  # of validation data, if the fit kept none
    factors: ScoredFactors | None = None
    guarantees: Guarantees | None = None  # for its own numbers; a version-2 file has none

    def saved(self) -> Saved:
        """Its part of a file.

        The header's `forward_only` has this link's numbers, its `noise` and its `novelty_scores`.
        Version 3 may add its own `activations` and `held_back`, and version 2 has the fields of
        `ScoredFactors` instead. Novelty's tensors begin with `novelty.forward_only.`, and all
        others with `forward_only.`.
        """
        novelty = self.novelty.saved()
        link = self.adjustment.saved()
        header = {"noise": self.noise, **link.header, **novelty.header}
        tensors = {_NOVELTY + name: tensor for name, tensor in novelty.tensors.items()}
        tensors |= {_LINK + name: tensor for name, tensor in link.tensors.items()}
        if self.factors is not None:
            header |= self.factors._asdict()
        for part in self.stand_in, self.guarantees:
            if part is not None:
                saved = part.saved()
                header |= saved.header
                tensors |= {f"{_KEY}.{name}": tensor for name, tensor in saved.tensors.items()}
        return Saved({_KEY: header}, tensors)

    @classmethod
    def restore(cls, saved: Saved, state: FitState) -> Self | None:
        """The one in a file, if it has one. A KeyError says that it does not fit the `state`."""
        header = saved.header.get(_KEY)
        if header is None:
            return None
        device = state.curvature.device
        by = Adjustment.restore(Saved(header, saved.under(_LINK).tensors), device)
        novelty = Novelty.restore(Saved(header, saved.under(_NOVELTY).tensors), device)
        if "layers" in header:
            factors = ScoredFactors(tuple(header["layers"]), header["last"], header["ridge"])
            _require_known(factors, state)
            return cls(header["noise"], by, novelty, factors=factors)
        own = Saved(header, saved.under(f"{_KEY}.").tensors)
        stand_in = ActivationStatistics.restore(own, tensor_count(state.subnet))
        if stand_in is None and state.activations is None:
            raise KeyError(_KEY)
        guarantees = Guarantees.restore(own, state.spec.class_dim)
        return cls(header["noise"], by, novelty, stand_in, guarantees=guarantees)


def _require_known(factors: ScoredFactors, state: FitState) -> None:
    known = {None, *(part.position for part in parts_of(state.subnet) if len(part.shape) > 1)}
    if not factors.layers or not known.issuperset([*factors.layers, factors.last]):
        raise KeyError(_KEY)
