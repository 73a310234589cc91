"""The steps of an update: with targets or without, around the old mean or to a new one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from ..data.batches import Batch, check_finite
from ..data.forms import are_two_batches
from ..data.graphs import is_graph, labels_in
from ..data.labelling import with_packed, with_part
from ..data.noise import is_noise_alone
from ..data.reading import make_batch
from ..data.streams import Stream
from ..errors import SubnetlapError
from ..jacobians.differentiator import Differentiator, Session
from ..posterior.state import FitState
from ..support.ranks import Ranks
from .misfit import warn_if_mean_should_move
from .moving import check_movable, moved
from .steps import extend

_SHARE_OF_MEMORY = 4  # one in this many bytes of the limit holds data that is needed again
_NO_TARGETS = "its curvature counts inputs without targets, which have no likelihood"


def update(
    state: FitState, differentiator: Differentiator, stream: Stream, ranks: Ranks, move_mean: bool
) -> FitState:
    ranks.require_same("values of move_mean", "pass the same on all", move_mean)
    if move_mean:
        check_movable(state)
    lacking = ranks.together(lambda: _lacks_targets(stream))
    ranks.require_same("kinds of data", "give targets on all or on none", lacking)
    if any(ranks.gather(lacking)):
        _check_without_targets(state, move_mean)
        return _with_inputs_alone(state, differentiator, stream, ranks)
    if move_mean:
        data = _Rereadable(stream)
        new = extend(state, differentiator, stream, ranks, lambda _: data.read())
        return moved(state, new, differentiator, data.reread, ranks)
    new = extend(state, differentiator, stream, ranks)
    warn_if_mean_should_move(state, new, differentiator)
    return new


def _lacks_targets(stream: Stream) -> bool | None:
    """By the first batch, from which the next reading goes on. None if there is no batch."""
    data = stream.data
    is_one = _is_array(data) or isinstance(data, Mapping | PackedSequence)
    if stream.adapter_keeps_all and is_one:
        return _is_input_alone(data)
    is_one |= type(data) is tuple and _are_arguments(data, stream.arity)
    may_be_input = is_one and not isinstance(data, Mapping)  # which no adapter sees
    if may_be_input and (stream.adapter_keeps_all or _model_takes(data, stream)):
        return True
    items = stream.items(may_be_a_pair=stream.adapter_keeps_all and not are_two_batches(data))
    first = list(islice(items, 1))
    stream.begun.append(chain(first, items))
    if not first:
        return None
    if _are_arguments(item := first[0][1], stream.arity):  # or (x, y), if the model needs only x
        return len(item) > 2 or not _model_takes(item[0], stream)
    return _is_input_alone(item)


def _are_arguments(value: Any, arity: int) -> bool:
    """Whether these are as many arrays as the fit's batches had for inputs."""
    fits = type(value) in (tuple, list) and len(value) == arity > 1
    return fits and all(_is_array(each) or isinstance(each, PackedSequence) for each in value)


def _model_takes(inputs: Any, stream: Stream) -> bool:
    try:
        batch = stream.model.assign_roles(make_batch(inputs))
    except SubnetlapError:  # such as a frame that also has the targets
        return False
    return not len(batch) or stream.model.output_shape(batch) is not None


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape")


def _is_input_alone(item: Any) -> bool:
    """Anything malformed counts as labelled, for which the error shows every form."""
    if isinstance(item, Mapping):
        item = item, item.get("labels")
    if is_graph(item):
        return labels_in(item) is None
    if isinstance(item, PackedSequence):
        return True
    if isinstance(item, tuple | list):
        return len(item) == 1 or (len(item) == 2 and (item[1] is None or is_noise_alone(item[1])))
    return _is_array(item)


def _check_without_targets(state: FitState, move_mean: bool) -> None:
    cure = "pass batches (inputs, targets), or mappings with 'labels'"
    if move_mean:
        raise SubnetlapError(f"move_mean=True needs targets, and this data has none; {cure}.")
    if state.spec.kind == "ef":
        raise SubnetlapError(
            f'curvature="ef" is made of the targets, and this data has none; {cure}, or fit with '
            'curvature="ggn" or "mc".'
        )


def _with_inputs_alone(
    state: FitState, differentiator: Differentiator, stream: Stream, ranks: Ranks
) -> FitState:
    """The GGN is the same for any targets, so some are made up and their sums then dropped."""

    def read(session: Session) -> Iterator[Batch]:
        for group in stream.without_targets():
            check_finite(group)
            spec, layout = state.spec.for_outputs(session.output_shape(group))
            labelled = spec.likelihood.labels.with_placeholders(group, layout)
            if labelled is None:
                raise SubnetlapError(
                    "This data has no targets, but the likelihood's curvature may depend on them, "
                    "as it does with class weights; pass batches (inputs, targets)."
                )
            if group.target_parts:  # the examples' own noise
                parts = labelled.targets, with_part(group, 1).targets
                labelled = with_packed(labelled, [each for each in parts if each is not None])
            yield labelled

    new = extend(state, differentiator, stream, ranks, read)
    counted = {name: getattr(new.totals, name) for name in ("examples", "drawn")}
    return replace(
        new,
        totals=replace(state.totals, **counted),
        residual_squares=None if new.residual_squares is None else state.residual_squares,
        no_evidence=_NO_TARGETS,
    )


@dataclass(eq=False)
class _Rereadable:
    """Labelled data, which is kept from its first reading unless it is too large."""

    stream: Stream
    _kept: list[Batch] | None = field(default_factory=list)

    def read(self) -> Iterator[Batch]:
        room = self.stream.memory_limit // _SHARE_OF_MEMORY
        for group in self.stream.labelled("Fit", allow_empty=True):
            if (room := room - len(group) * group.example_bytes) < 0:
                self._kept = None
            if self._kept is not None:
                self._kept.append(group.clone().on_host())  # a loader may refill its buffers
            elif self.stream.one_shot:
                raise SubnetlapError(
                    "move_mean=True needs the data three times, and this one-shot iterator holds "
                    "more than a quarter of memory_limit. Pass a DataLoader or a list."
                )
            yield group

    def reread(self) -> Iterator[Batch]:
        if self._kept is not None:
            return iter(self._kept)
        return self.stream.labelled("Move", allow_empty=True)
