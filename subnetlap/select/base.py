"""The one protocol for selectors, and what a selector is told.

Selectors are public, and their methods are not: a new one overrides `_select`, and the rest of the
package runs it through `choose_subnet` and `known_size`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import nn

from ..data.batches import Batch, check_finite
from ..data.graphs import Split
from ..data.streams import Stream, empty_data_error
from ..data.subsample import Subsample
from ..errors import SubnetlapError
from ..likelihoods.registry import LikelihoodLike, resolve
from ..model.calling import ModelCall
from ..model.fingerprint import check_finite_weights
from ..model.output_reader import OutputLike, OutputReader
from ..model.sandbox import sandboxed
from ..posterior.curvature import CurvatureSpec
from ..posterior.placeholders import with_placeholders
from ..subnet import Subnet, weight_count
from ..support.lock import locked
from ..support.memory import DEFAULT_MEMORY_LIMIT
from ..support.ranks import Ranks
from ..types import Data, Numbers
from .progress import Progress
from .ranking import check_size, to_count

SUBSAMPLE_EXAMPLES = 16384
_READING_PERCENT = 10


@dataclass(frozen=True, eq=False)
class SelectionTask:
    """The fit that a subnet is being chosen for. Data and likelihood are checked on use."""

    call: ModelCall
    open_stream: Callable[[], Stream] | None  # None if there is no data
    open_spec: Callable[[], CurvatureSpec]
    likelihood: LikelihoodLike | None  # as the user gave it
    ranks: Ranks
    data_is_needed_again: bool = False
    temperature: float = 1.0
    prior_precision: float = 1.0
    engine: str = "auto"

    @property
    def model(self) -> nn.Module:
        """The user's model."""
        return self.call.model

    @cached_property
    def stream(self) -> Stream:
        """The fit's data, which there must be."""
        assert self.open_stream is not None
        return self.open_stream()

    @cached_property
    def spec(self) -> CurvatureSpec:
        """The fit's likelihood and kind of curvature."""
        return self.open_spec()

    @cached_property
    def has_targets(self) -> bool:
        """Whether this rank's data has any. If not, those of the `subsample` are made up."""
        return self.stream.has_targets(is_first=True) is not False

    @property
    def curvature_scale(self) -> float:
        """What the summed curvature is multiplied by, for the noise and the temperature."""
        return 1 / (self.temperature * self.spec.likelihood.noise.factor**2)

    @cached_property
    def progress(self) -> Progress:
        """The selection's one progress bar."""
        return Progress(self.stream.progress)

    @cached_property
    def subsample(self) -> Subsample:
        """A subsample of all the ranks' data, which all must first ask for at the same time."""
        shard = self.ranks.together(self._read_subsample)
        return Subsample.merged(self.ranks.gather(shard))

    def _read_subsample(self) -> Subsample:
        step = self.progress.stage(_READING_PERCENT, self.stream.expected_examples())

        def groups() -> Iterator[Batch]:
            for group in self._labelled_groups():
                yield group
                step(len(group))

        return Subsample(SUBSAMPLE_EXAMPLES, self.stream.memory_limit).read(groups())

    def _labelled_groups(self) -> Iterator[Batch]:
        quiet = replace(self.stream, progress=False)
        if self.has_targets:
            yield from quiet.labelled("Sample", split=Split.TRAINING, allow_empty=True)
            return
        spec = self.spec
        for group in quiet.without_targets():
            check_finite(group)
            with sandboxed(self.call) as sandbox:
                example = group[:1].to(sandbox.device)
                shape = self.call.shape_for(example, sandbox.run(example))
                labelled, spec = with_placeholders(group, spec, sandbox, shape)
            yield labelled

    def require_rereadable(self, reader: object) -> None:
        """Refuse to let `reader` use up data that can be read only once, if the fit needs it."""
        if self.data_is_needed_again and self.stream.one_shot:
            raise SubnetlapError(
                "The data is a one-shot iterator, but it must be read twice: by "
                f"{type(reader).__name__} and by the fit. Pass a DataLoader or a list, or select "
                "the subnet first."
            )


class Selector(ABC):
    """Whatever `fit` takes as `subnet=` becomes one of these. A new one defines `_select`."""

    def __call__(
        self,
        model: nn.Module,
        data: Data | None = None,
        likelihood: LikelihoodLike | None = None,
        *,
        output: OutputLike | None = None,
        noise_std: Numbers = 1.0,
        class_dim: int | None = None,
        memory_limit: int = DEFAULT_MEMORY_LIMIT,
    ) -> Subnet:
        """Select now, reading `data` once if it is needed. Inside `fit`, all this is the fit's."""
        call = ModelCall(model, output=OutputReader.of(output))
        if likelihood is not None:
            call = resolve(likelihood).labels.configure(call)

        def open_spec() -> CurvatureSpec:
            assert likelihood is not None
            resolved = resolve(likelihood)
            noisy = resolved.with_noise(resolved.noise.given(noise_std))
            return CurvatureSpec(noisy, class_dim=class_dim)

        opener = None if data is None else partial(call.stream, data, memory_limit, progress=None)
        task = SelectionTask(call, opener, open_spec, likelihood, Ranks(None, model))
        return self._choose(task)

    def _size(self, model: nn.Module) -> int | None:
        """The subnet's size, where selecting is slow and the size is known beforehand."""
        return None

    def _choose(self, task: SelectionTask) -> Subnet:
        """Every rank calls this, and gets the same subnet."""
        return task.ranks.from_leader(lambda: self._select(task))

    @abstractmethod
    def _select(self, task: SelectionTask) -> Subnet:
        """Choose the weights. Only the first rank calls this."""


def choose_subnet(selector: Selector, task: SelectionTask) -> Subnet:
    """Run a selector for a fit. Every rank must call this, and all get the same subnet."""
    return selector._choose(task)


def known_size(selector: Selector, model: nn.Module) -> int | None:
    """The size that the subnet will have, if the selector is slow and knows it beforehand."""
    return selector._size(model)


@dataclass(frozen=True, eq=False)
class SizedSelector(Selector):
    """A selector that takes `n` weights: a count, or a fraction of all."""

    n: int | float

    def __post_init__(self) -> None:
        check_size(self.n)


class DataSelector(SizedSelector):
    """A selector that takes its weights by what they do on the task's subsample."""

    def _size(self, model: nn.Module) -> int:
        return to_count(self.n, weight_count(model))

    def _choose(self, task: SelectionTask) -> Subnet:
        task.ranks.together(lambda: self._check(task))
        try:
            if not task.subsample.population:
                raise empty_data_error()
            subnet = super()._choose(task)
            task.progress.reach(100)
            return subnet
        finally:
            task.progress.close()

    def _check(self, task: SelectionTask) -> None:
        self._size(task.model)
        if task.open_stream is None or task.likelihood is None:
            raise SubnetlapError(
                f"{type(self).__name__} needs data: call selector(model, data, likelihood)."
            )
        task.open_spec()
        task.require_rereadable(self)
        if not task.data_is_needed_again:  # or the fit has checked
            with locked():
                check_finite_weights(task.model)
