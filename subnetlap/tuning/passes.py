"""Reading validation data into the rows that give its outputs' covariances."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..posterior.linearisation import LinearChunk, Linearisation
from ..structures.base import Covariance

# Opens one pass over the labelled validation data, and gives a session and the groups of examples.
# It is called with None for the whole model, or with a head's index for that head's view.
Read = Callable[[int | None], AbstractContextManager[tuple[Session, Iterable[Batch]]]]


def output_chunks(
    group: Linearisation, covariance: Covariance, *, copies: int = 1, row_bytes: int = 0
) -> Iterator[LinearChunk]:
    """Chunks with a row for each output, whose reader may hold `copies` of their covariances.

    `row_bytes` is what it needs for each row, beyond the covariance's own working memory.
    """
    cure = "Tune on the evidence instead, with no data."
    request = group.covariance_request(covariance.row_bytes + row_bytes, cure=cure, copies=copies)
    return group.chunks(request, group.centred_outputs)
