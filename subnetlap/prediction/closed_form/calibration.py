"""What `Laplace.calibrate` found for predictions with no backward pass."""

from dataclasses import asdict, dataclass, fields
from typing import Self

from ...likelihoods.links.adjustment import Adjustment
from ...novelty.combined import Novelty
from ...posterior.state import FitState
from ...subnet import parts_of
from ...support.saved import Saved

_KEY = "forward_only"
_STEM = f"novelty.{_KEY}."


@dataclass(frozen=True, eq=False)
class ForwardOnly:
    """Layers go by the positions of their weights among the model's parameters."""

    layers: tuple[int, ...]  # whose inputs are scored
    last: int | None  # whose variance stands in for the posterior's, if one gives the outputs
    ridge: float  # of that layer's prior
    noise: float
    adjustment: Adjustment
    novelty: Novelty

    def saved(self) -> Saved:
        own = {"layers": self.layers, "last": self.last, "ridge": self.ridge, "noise": self.noise}
        novelty = Novelty.saved(self.novelty)
        tensors = {_STEM + name: tensor for name, tensor in novelty.tensors.items()}
        return Saved({_KEY: {**own, **asdict(self.adjustment), **novelty.header}}, tensors)

    @classmethod
    def restore(cls, saved: Saved, state: FitState) -> Self | None:
        if (header := saved.header.get(_KEY)) is None:
            return None
        layers, last = tuple(header["layers"]), header["last"]
        known = {None, *(part.position for part in parts_of(state.subnet) if len(part.shape) > 1)}
        if not layers or not known.issuperset([*layers, last]):
            raise KeyError(_KEY)
        by = Adjustment(*(float(header[each.name]) for each in fields(Adjustment)))
        novelty = Novelty.restore(Saved(header, saved.under(_STEM).tensors), state.curvature.device)
        return cls(layers, last, float(header["ridge"]), float(header["noise"]), by, novelty)
