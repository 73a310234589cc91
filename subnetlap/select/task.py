"""What the selectors that read data have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..batches import Batch, unlabelled_batch
from ..calling import positional_arguments
from ..curvature.recipe import Recipe
from ..devices import DEFAULT_MEMORY_LIMIT
from ..errors import SubnetlapError, check_positive
from ..fingerprint import check_finite_weights
from ..likelihoods.resolve import resolve, with_noise
from ..lock import locked
from ..streams import Stream
from ..subnet import Subnet, weight_count
from .pool import Pool
from .ranking import check_size, to_count

POOL_EXAMPLES = 16384


@dataclass(frozen=True, eq=False)
class Task:
    """The fit that a subnet is being chosen for."""

    model: nn.Module
    pool: Pool
    recipe: Recipe
    curvature_scale: float = 1.0  # from the noise and the temperature
    prior_precision: float = 1.0
    engine: str = "auto"
    memory_limit: int = DEFAULT_MEMORY_LIMIT
    progress: bool | None = None


@dataclass(frozen=True, eq=False)
class DataSelector(ABC):
    n: int | float

    def __post_init__(self) -> None:
        check_size(self.n)
        if (precision := getattr(self, "prior_precision", None)) is not None:
            check_positive("prior_precision", precision)

    def __call__(
        self,
        model: nn.Module,
        data: Any = None,
        likelihood: Any = None,
        *,
        noise_std: Any = 1.0,
        class_dim: int | None = None,
        memory_limit: int = DEFAULT_MEMORY_LIMIT,
    ) -> Subnet:
        """Reads `data` once. Inside `fit`, the keywords are the fit's own."""
        count = to_count(self.n, weight_count(model))
        if data is None or likelihood is None:
            raise SubnetlapError(
                f"{type(self).__name__} needs data: call selector(model, data, likelihood)."
            )
        family, noise = with_noise(resolve(likelihood), noise_std)
        with locked():
            check_finite_weights(model)
        pool = Pool(POOL_EXAMPLES, memory_limit).read(
            Stream(data, memory_limit, None).labelled("Sample")
        )
        task = Task(
            model, pool, Recipe(family, class_dim=class_dim), noise**-2, memory_limit=memory_limit
        )
        return self._select(task, count)

    @abstractmethod
    def _select(self, task: Task, count: int) -> Subnet: ...


def first_batch(model: nn.Module, data: Any) -> Batch | None:
    """A look at the data, unless that would use it up."""
    stream = (
        data if isinstance(data, Stream) or data is None else Stream(data, DEFAULT_MEMORY_LIMIT)
    )
    if stream is None or isinstance(stream.data, Iterator):
        return None
    for number, item in stream.items():
        if len(batch := unlabelled_batch(item, number, positional_arguments(model)[0])):
            return batch
    return None
