"""How many examples and directions to take at once, to stay within the memory limit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ... import cpu
from ...subnet import TensorPart
from ...support import budget
from ..engines.functional import DIRECTIONS_AT_ONCE
from ..engines.layerwise import Observe, Recording
from ..engines.rules.reducer import Reducer
from .profile import ForwardProfile

# Small activations stay in a CPU's cache, but every chunk reads all the weights, so a large model
# wants larger ones. Above the upper bound, the allocator maps fresh pages for each.
_CPU_ACTIVATION_BYTES = (2**23, 2**24)
# Below this, a backward pass on a CPU is mostly overhead, and batching directions pays.
_CPU_OVERHEAD_BYTES = 2**19
# Above this, one direction's cotangents are best summed while they are in the cache.
_CPU_DIRECTION_BYTES = 2**21
_CPU_GRAPH_BYTES = 2**28  # that every direction then goes through
_MOST_AT_ONCE = 64
_GATHERED_COPIES = 3  # of rows that are held whole, while they are multiplied
_DERIVED_COPIES = 5  # of a derived weight, that its backward pass holds for an example


@dataclass(frozen=True)
class Footprint:
    """The elements that the layer-wise rules need for one example."""

    fixed: int = 0
    per_direction: int = 0
    widest: int = 0  # of the readings of one use
    expanded: int = 0  # for each direction, if outer products are multiplied out
    gathered: int = 0  # for each direction, if all tensors' rows are held in their smallest form

    @classmethod
    def of(cls, recording: Recording) -> "Footprint":
        """Add up what the rules of a recorded pass have declared."""
        uses = recording.uses
        examples = len(recording.batch)
        counts = Counter(use.part.position for use in uses)
        dense = [
            use
            for use in uses
            if use.reducer.layer is None
            and (use.reducer.factor is None or counts[use.part.position] > 1)
        ]
        derived = [use.reducer for use in recording.derived_uses]
        held = sum(use.reducer.held for use in uses) + sum(reducer.held for reducer in derived)
        scratch = max((use.reducer.scratch for use in dense), default=0)
        scratch += max((reducer.scratch for reducer in derived), default=0)
        deferred = max((use.part.count for use in dense if use.keeps_cotangent), default=0)
        readings = [use.slot.numel() for use in uses]
        return cls(
            fixed=(held + scratch) // examples + _DERIVED_COPIES * recording.largest_derived,
            per_direction=2 * sum(readings) // examples + 3 * deferred,
            widest=max(readings, default=0) // examples,
            expanded=3 * max((use.part.count for use in uses if use.reducer.layer), default=0),
            gathered=sum(_smallest_size(use.reducer, use.part) for use in uses),
        )


def _smallest_size(reducer: Reducer, part: TensorPart) -> int:
    """The numbers in one use's share of a row, as two sides or else multiplied out."""
    if reducer.layer is None:
        return part.count if reducer.factor is None else sum(part.shape)
    form = reducer.layer.form
    return min(part.count, form.groups * reducer.layer.positions * (form.inputs + form.outputs))


@dataclass(frozen=True)
class ChunkSizes:
    """How much of a group's work is done at once."""

    examples: int  # in a chunk
    directions: int  # in one piece of a chunk's rows
    backward_width: int  # directions in one batched backward pass
    forward_width: int  # tangents in one forward-mode pass


@dataclass(frozen=True)
class RowRequest:
    """What the reader of the rows asks for, and needs beside them."""

    directions: int  # for each example
    multiple: int = 1  # pieces hold whole multiples of this many directions
    row_bytes: int = 0  # that it needs for each row
    example_bytes: int = 0  # that it needs for each example
    keeps_outer_products: bool = False  # it never multiplies a layer's outer products out
    gathers_rows: bool = False  # it holds all tensors' rows at once, as `held` does
    sums_directions: bool = False  # it loses nothing if they come one at a time
    counts_positions: bool = False  # it needs to know which of a layer's positions are padding
    observe: Observe | None = None  # if it wants to see the forward passes too

    def piece(self, affordable: int) -> int:
        """The number of directions in a piece, where there is room for `affordable` of them."""
        return min(self.directions, max(1, affordable // self.multiple) * self.multiple)


def functional_bytes(profile: ForwardProfile, parts: Sequence[TensorPart], itemsize: int) -> int:
    """What the functional engine needs for one example: it forms each tensor's whole gradient."""
    one_direction = 2 * itemsize * sum(part.size for part in parts) + 3 * profile.largest_bytes
    return 2 * profile.activation_bytes + DIRECTIONS_AT_ONCE * one_direction


def divide(
    limit: int,
    available: int,
    request: RowRequest,
    profile: ForwardProfile,
    footprint: Footprint,
    assigned: Mapping[str, Sequence[TensorPart]],
    itemsize: int,
) -> ChunkSizes:
    """Split `available` examples into chunks of even size."""
    # The bytes that one example needs whatever its directions, and for each of its rows.
    one_pass = 3 * profile.largest_bytes + itemsize * footprint.fixed
    fixed = profile.activation_bytes + one_pass + request.example_bytes
    row = request.row_bytes + itemsize * footprint.per_direction
    if not request.keeps_outer_products:
        row += itemsize * footprint.expanded
    if request.gathers_rows:
        row += _GATHERED_COPIES * itemsize * footprint.gathered
    row += 3 * itemsize * sum(p.count for e, ps in assigned.items() if e != "layerwise" for p in ps)
    if "functional" in assigned:
        fixed += functional_bytes(profile, assigned["functional"], itemsize)
        row += 16 * profile.outputs.numel()
    if "forward" in assigned:
        fixed += _tangent_bytes(profile)

    # As many examples as fit with all their directions, or on a CPU as suit its cache.
    usable = budget.CHUNK.of(limit)
    on_cpu = cpu.tuning_applies(profile.outputs.device)
    singly = on_cpu and request.sums_directions
    together = 1 if singly else request.directions
    most = max(1, usable // (fixed + together * row))
    if on_cpu:
        most = min(most, _cacheable(profile, together * footprint.widest * itemsize))
    if singly:
        most = min(most, max(1, max(_CPU_GRAPH_BYTES, 2 * profile.weight_bytes) // fixed))
    examples = 1 if profile.branches else math.ceil(available / math.ceil(available / most))

    # One example may be too large by itself; splitting directions further would not help then.
    directions = request.piece(max(usable // examples - fixed, usable // 8) // max(row, 1))
    if singly and examples * itemsize * footprint.per_direction > _CPU_DIRECTION_BYTES:
        directions = 1

    # What is left over goes to batching the passes.
    spare = max(0, usable - examples * (fixed + directions * row))
    backward = min(
        _MOST_AT_ONCE, 1 + spare // (examples * (one_pass + 16 * profile.outputs.numel()))
    )
    if on_cpu and (examples * one_pass > _CPU_OVERHEAD_BYTES or directions < 16):
        backward = 1
    weights = 2 * itemsize * sum(part.size for part in assigned.get("forward", ()))
    forward = min(_MOST_AT_ONCE, 1 + spare // (examples * _tangent_bytes(profile) + weights))
    if on_cpu:
        forward = min(forward, max(1, _cacheable(profile) // examples))
    return ChunkSizes(examples, directions, backward, forward)


def divide_for_samples(
    limit: int, profile: ForwardProfile, parts: Sequence[TensorPart], itemsize: int
) -> tuple[int, int]:
    """The examples in a chunk, and the samples of the weights to push through it at once."""
    half = budget.CHUNK.of(limit) // 2
    together = max(1, half // (_tangent_bytes(profile) + 96 * profile.outputs.numel()))
    if cpu.tuning_applies(profile.outputs.device):
        together = min(together, _cacheable(profile))
    # Samples that go together share the primal pass, but each needs its own copy of the weights.
    weights = 2 * itemsize * sum(part.size for part in parts)
    width = max(1, min(8, together, half // weights))
    return 1 if profile.branches else together // width, width


def _cacheable(profile: ForwardProfile, row_bytes: int = 0) -> int:
    """How many examples suit a CPU, if one tensor's rows take `row_bytes` for each."""
    low, high = _CPU_ACTIVATION_BYTES
    room = min(max(low, profile.weight_bytes), high)
    return max(1, room // max(profile.largest_bytes, row_bytes // 2))


def _tangent_bytes(profile: ForwardProfile) -> int:
    """Forward mode keeps no graph, only a few activations and their tangents."""
    return 6 * profile.largest_bytes + profile.activation_bytes // 4
