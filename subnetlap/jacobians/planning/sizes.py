"""How many examples and directions to take at once, to stay within the memory limit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...subnet import TensorPart
from ..engines.functional import DIRECTIONS_AT_ONCE
from ..engines.layerwise import Recording
from .profile import ForwardProfile

# The rest is for the group of inputs, the previous chunk's rows and the allocator's slack.
_USABLE_SHARE = 0.6
# Small activations stay in a CPU's cache, but every chunk reads all the weights, so a large model
# wants larger ones. Above the upper bound, the allocator maps fresh pages for each.
_CPU_ACTIVATION_BYTES = (2**23, 2**24)
# Below this, a backward pass on a CPU is mostly overhead, and batching directions pays.
_CPU_OVERHEAD_BYTES = 2**19
# Above this, one direction's cotangents are best summed while they are in the cache.
_CPU_DIRECTION_BYTES = 2**21
_CPU_GRAPH_BYTES = 2**28  # that every direction then goes through
_MOST_AT_ONCE = 64
_PULLBACK_COPIES = 5  # of a common tensor, that its backward pass holds for an example


@dataclass(frozen=True)
class Footprint:
    """Elements that the layer-wise rules need for one example."""

    fixed: int = 0
    per_direction: int = 0
    widest: int = 0  # of the readings of one use
    expanded: int = 0  # for each direction, if rows kept as a layer's two sides are multiplied out

    @classmethod
    def of(cls, recording: Recording) -> "Footprint":
        uses, examples = recording.uses, len(recording.batch)
        positions = [use.part.position for use in uses]
        layers = [use for use in uses if use.reducer.layer is not None]
        unfactored = [
            u
            for u in uses
            if u.reducer.layer is None
            and (u.reducer.factor is None or positions.count(u.part.position) > 1)
        ]
        scratch = max((use.reducer.scratch for use in unfactored), default=0)
        scratch += max((feed.reducer.scratch for feed in recording.feeds), default=0)
        deferred = max((use.part.count for use in unfactored if use.keeps_cotangent), default=0)
        readings = sum(use.slot.numel() for use in uses)
        widest = max((use.slot.numel() for use in uses), default=0)
        held = sum(use.reducer.held for use in uses)
        held += sum(feed.reducer.held for feed in recording.feeds)
        expanded = 3 * max((use.part.count for use in layers), default=0)
        fixed = (held + scratch) // examples + _PULLBACK_COPIES * recording.largest_common
        return cls(fixed, 2 * readings // examples + 3 * deferred, widest // examples, expanded)


@dataclass(frozen=True)
class ChunkSizes:
    examples: int  # in a chunk
    directions: int  # in one piece of a chunk's rows
    backward_width: int  # directions in one batched backward pass
    forward_width: int  # tangents in one forward-mode pass


@dataclass(frozen=True)
class RowRequest:
    """What the reader of the rows asks for, and needs beside them."""

    directions: int  # for each example
    multiple: int = 1  # pieces hold whole multiples of this many directions
    row_bytes: int = 0
    example_bytes: int = 0
    keeps_sides: bool = False  # it never multiplies a layer's two sides out
    sums_directions: bool = False  # it loses nothing if they come one at a time
    counts_positions: bool = False  # it needs to know which of a layer's positions are padding


def functional_bytes(profile: ForwardProfile, parts: Sequence[TensorPart], itemsize: int) -> int:
    """For one example: reverse mode forms the whole gradient of each tensor that it touches."""
    gradients = 2 * itemsize * sum(part.size for part in parts)
    return 2 * profile.activation_bytes + DIRECTIONS_AT_ONCE * (
        gradients + 3 * profile.largest_bytes
    )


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
    usable = int(limit * _USABLE_SHARE)
    one_pass = 3 * profile.largest_bytes + itemsize * footprint.fixed
    fixed = profile.activation_bytes + one_pass + request.example_bytes
    row = request.row_bytes + itemsize * footprint.per_direction
    row += 0 if request.keeps_sides else itemsize * footprint.expanded
    row += 3 * itemsize * sum(p.count for e, ps in assigned.items() if e != "layerwise" for p in ps)
    if "functional" in assigned:
        fixed += functional_bytes(profile, assigned["functional"], itemsize)
        row += 16 * profile.outputs.numel()
    one_tangent = _tangent_bytes(profile)
    if "forward" in assigned:
        fixed += one_tangent

    on_cpu = profile.outputs.is_cpu
    singly = on_cpu and request.sums_directions
    together = 1 if singly else request.directions
    most = max(1, usable // (fixed + together * row))
    if on_cpu:
        most = min(most, _cacheable(profile, together * footprint.widest * itemsize))
    if singly:
        most = min(most, max(1, max(_CPU_GRAPH_BYTES, 2 * profile.weight_bytes) // fixed))
    examples = 1 if profile.branches else math.ceil(available / math.ceil(available / most))
    # One example may be too large by itself; splitting directions further would not help then.
    affordable = max(usable // examples - fixed, usable // 8) // max(row, 1)
    directions = min(request.directions, max(1, affordable // request.multiple) * request.multiple)

    one_direction = examples * itemsize * footprint.per_direction
    if singly and one_direction > _CPU_DIRECTION_BYTES:
        directions = 1

    spare = max(0, usable - examples * (fixed + directions * row))
    backward = 1 + spare // (examples * (one_pass + 16 * profile.outputs.numel()))
    if on_cpu and (examples * one_pass > _CPU_OVERHEAD_BYTES or directions < 16):
        backward = 1
    weights = 2 * itemsize * sum(part.size for part in assigned.get("forward", ()))
    forward = 1 + spare // (examples * one_tangent + weights)
    if on_cpu:
        forward = min(forward, max(1, _cacheable(profile) // examples))
    return ChunkSizes(
        examples, directions, min(backward, _MOST_AT_ONCE), min(forward, _MOST_AT_ONCE)
    )


def divide_for_samples(
    limit: int, profile: ForwardProfile, parts: Sequence[TensorPart], itemsize: int
) -> tuple[int, int]:
    """Examples in a chunk, and samples of the weights to push through it at once."""
    usable = int(limit * _USABLE_SHARE)
    one_tangent = _tangent_bytes(profile) + 96 * profile.outputs.numel()
    together = max(1, usable // 2 // one_tangent)
    if profile.outputs.is_cpu:
        together = min(together, _cacheable(profile))
    weights = 2 * itemsize * sum(part.size for part in parts)
    # Samples that go together share the primal pass, but each needs its own copy of the weights.
    width = max(1, min(8, together, usable // 2 // weights))
    return 1 if profile.branches else together // width, width


def _cacheable(profile: ForwardProfile, row_bytes: int = 0) -> int:
    """How many examples suit a CPU, if one tensor's rows take `row_bytes` for each."""
    low, high = _CPU_ACTIVATION_BYTES
    return max(
        1, min(max(low, profile.weight_bytes), high) // max(profile.largest_bytes, row_bytes // 2)
    )


def _tangent_bytes(profile: ForwardProfile) -> int:
    """Forward mode keeps no graph, only a few activations and their tangents."""
    return 6 * profile.largest_bytes + profile.activation_bytes // 4
