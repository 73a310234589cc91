"""What `Laplace.calibrate` found for predictions with no backward pass."""

from dataclasses import asdict, dataclass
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
    """The calibration for `backward=False`. A layer goes by its weight's position in the model."""

    layers: tuple[int, ...]  # whose inputs are scored
    last: int | None  # whose variance stands in for the posterior's, if one gives the outputs
    ridge: float  # of that layer's prior
    noise: float
    adjustment: Adjustment
    novelty: Novelty

    def saved(self) -> Saved:
        """Its part of a file."""
        novelty = self.novelty.saved()
        keys = {"layers": self.layers, "last": self.last, "ridge": self.ridge, "noise": self.noise}
        tensors = {_STEM + name: tensor for name, tensor in novelty.tensors.items()}
        return Saved({_KEY: {**keys, **asdict(self.adjustment), **novelty.header}}, tensors)

    @classmethod
    def restore(cls, saved: Saved, state: FitState) -> Self | None:
        """The one in a file, if it has one. A KeyError says that it does not fit the `state`."""
        header = saved.header.get(_KEY)
        if header is None:
            return None
        layers = tuple(header["layers"])
        known = {None, *(part.position for part in parts_of(state.subnet) if len(part.shape) > 1)}
        if not layers or not known.issuperset([*layers, header["last"]]):
            raise KeyError(_KEY)
        by = Adjustment(float(header["scale"]), float(header["onset"]), float(header["strength"]))
        novelty = Novelty.restore(Saved(header, saved.under(_STEM).tensors), state.curvature.device)
        return cls(layers, header["last"], header["ridge"], header["noise"], by, novelty)
