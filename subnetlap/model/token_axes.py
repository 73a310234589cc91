"""Which axes of the outputs run over the input's tokens. Sizes cannot tell, but the model can."""

from collections.abc import Callable

from torch import Tensor

from ..data.batches import Batch, TokenAxes
from .attempts import attempt
from .sandbox import Sandbox

# From a batch and its outputs, to one example's output shape for each head.
HeadShapes = Callable[[Batch, Tensor], list[tuple[int, ...]]]


def token_axes(sandbox: Sandbox, batch: Batch, tokens: int, shapes_of: HeadShapes) -> TokenAxes:
    """For each head, the axes that shrink by one when the inputs lose one of their `tokens`."""

    def shapes(example: Batch) -> list[tuple[int, ...]]:
        outputs = attempt(sandbox, example).outputs
        return [] if outputs is None else shapes_of(example, outputs)

    def shortened(x: Tensor) -> Tensor:
        return x[:, :-1] if x.ndim > 1 and x.shape[1] == tokens else x

    long = shapes(batch[:1])
    if not any(tokens in shape for shape in long):
        return ()
    short = shapes(batch[:1].map(shortened))
    by_head = (enumerate(zip(*pair, strict=False), 1) for pair in zip(long, short, strict=False))
    return tuple(
        tuple(axis for axis, sizes in axes if sizes == (tokens, tokens - 1)) for axes in by_head
    )
