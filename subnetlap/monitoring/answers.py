"""Reading one novelty for each request from a prediction, or from a served module's answer."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..decisions.held_back import mean_novelty
from ..errors import SubnetlapError
from ..prediction.result import Prediction, real_novelties
from ..support.devices import CPU


class Answer(NamedTuple):
    """What a monitor reads of a batch, on the CPU. Tensors have the shape of `novelty`."""

    novelty: Tensor
    p_values: Tensor | None
    real: Tensor | None  # false at padding
    is_uncalibrated: bool

    @classmethod
    def of(cls, answer: object, mask: object = None) -> "Answer":
        """Read a `Prediction`, a module's dict of tensors or arrays, or the first of some heads."""
        answer = _first_head(answer)
        p_values = None
        real = None
        if isinstance(answer, Prediction) and hasattr(answer, "novelty"):
            novelty = _tensor(answer.novelty)
            p_values = getattr(answer, "novelty_p_value", None)
            real = real_novelties(answer)
        elif isinstance(answer, Mapping) and "novelty" in answer:
            novelty = _tensor(answer["novelty"])
            p_values = answer.get("novelty_p_value")
        else:
            raise SubnetlapError(
                "update takes what predict or a served module returned, with its novelty; got a "
                f"{type(answer).__name__} that has none."
            )
        if mask is not None:
            real = _spread_over(_tensor(mask) != 0, novelty)
        return cls(
            novelty,
            None if p_values is None else _tensor(p_values),
            None if real is None else _tensor(real),
            # A user may pass on the novelty alone, which shows nothing of where it came from.
            p_values is None and (isinstance(answer, Prediction) or "mean" in answer),
        )

    def by_request(self) -> np.ndarray:
        """The mean over each request's real positions, (requests,)."""
        return mean_novelty(self.novelty, self.real)[:, 0].double().numpy()


def _first_head(answer: object) -> object:
    heads = []
    if isinstance(answer, Mapping) and "novelty" not in answer:
        heads = list(answer.values())
    elif isinstance(answer, tuple):
        heads = list(answer)
    return next((head for head in heads if isinstance(head, Prediction | Mapping)), answer)


def _tensor(values: object) -> Tensor:
    return torch.atleast_1d(torch.as_tensor(values).detach().to(CPU))


def _spread_over(mask: Tensor, novelty: Tensor) -> Tensor | None:
    if novelty.ndim == 1:  # the model has pooled its tokens
        return None
    if mask.shape != novelty.shape[: mask.ndim]:
        raise SubnetlapError(
            f"mask has the shape {tuple(mask.shape)}, and the novelty {tuple(novelty.shape)}; pass "
            "the attention mask of the batch that this answer is for."
        )
    return mask.reshape(*mask.shape, *[1] * (novelty.ndim - mask.ndim)).expand_as(novelty)
