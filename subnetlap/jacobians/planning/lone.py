"""One example of a new length, which is planned for by its own pass and no other.

Measuring a form of input takes two passes, and sentences come in hundreds of lengths. So a larger
form that has been measured stands in, as its needs bound this one's.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...data.batches import Batch
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ..engines.layerwise import Recording
from .knowledge import ModelKnowledge
from .profile import ForwardProfile
from .sizes import Footprint


@dataclass(frozen=True, eq=False)
class LonePass:
    example: Batch
    recording: Recording
    profile: ForwardProfile  # not to be kept, as it does not hold for several examples

    @classmethod
    def of(
        cls,
        example: Batch,
        knowledge: ModelKnowledge,
        sandbox: Sandbox,
        parts: Sequence[TensorPart],
    ) -> "LonePass | None":
        """None if the form is to be measured as usual, or has been."""
        if len(example) != 1 or example.is_whole or (form := example.form) in knowledge.profiles:
            return None
        larger = [found for other, found in knowledge.profiles.items() if _bounds(other, form)]
        engines = knowledge.latest_plan.engines
        if not larger or any(engines.get(part.name) != "layerwise" for part in parts):
            return None
        batch = example.map(Tensor.detach).to(sandbox.device)
        recording = Recording(sandbox, batch, parts, by_layer=knowledge.by_layer)
        nearest = min(larger, key=lambda profile: profile.activation_bytes)
        return cls(example, recording, replace(nearest, outputs=recording.outputs.detach()))

    @property
    def footprint(self) -> Footprint:
        return Footprint.of(self.recording)


def _bounds(larger: Hashable, form: Hashable) -> bool:
    """Whether two of `Batch.form` differ only in lengths, none of which is greater in `form`."""
    match larger, form:
        case (tree, tuple(leaves)), (own_tree, tuple(own_leaves)) if tree == own_tree:
            return all(map(_leaf_bounds, leaves, own_leaves))
    return False


def _leaf_bounds(larger: Any, own: Any) -> bool:
    match larger, own:
        case (shape, *rest), (own_shape, *own_rest) if len(shape) == len(own_shape):
            return rest == own_rest and all(a >= b for a, b in zip(shape, own_shape, strict=True))
    return larger == own
