"""What a batch's shapes leave open: whether it can be cut, in which dtype, and what is shared.

These are the roles of its inputs. The model is asked, once. A batch is taken whole only if the
model cannot run on a part of it. One that runs on parts, but mixes them, is left for the guards.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from torch import Tensor

from ..data.batches import UNCOUNTED, Batch, Hints, TokenAxes
from ..data.forms import ModelAnswers
from ..data.graphs import (
    as_arguments,
    attribute,
    is_taken_apart,
    is_uncuttable,
    lone_graph,
    seed_rows,
)
from ..data.padding import MASK
from ..data.values import length_of
from ..errors import SubnetlapError, UnsupportedModelError
from ..support.torch_internals import tree_flatten
from .attempts import attempt
from .columns import Columns, Orders
from .known_inputs import KnownInputs, input_names
from .members import refuse_mixed_members, with_one_member_changed
from .pairs import singles
from .sandbox import Call, Sandbox, sandboxed
from .shared_inputs import SharedInputs
from .signature import Signature
from .token_axes import HeadShapes, token_axes

_LARGEST_ROW = 2**24  # elements of an input that may be one example without its batch axis
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32)

_LazySandbox = Callable[[], Sandbox]
_Cast = frozenset[tuple[int, torch.dtype]]  # leaves, each with the dtype that it is given


class OtherRowsError(UnsupportedModelError):
    """The output does not have a row for each example."""


@dataclass(eq=False)
class InputRoles:
    """What has been decided so far about the roles of a model's inputs. It holds no data."""

    known: KnownInputs = field(default_factory=KnownInputs)
    shared: SharedInputs = field(default_factory=SharedInputs)
    cuttable: set[Hashable] = field(default_factory=set)  # trees of arguments
    casts: dict[Hashable, _Cast] = field(default_factory=dict)  # by `_dtypes`
    axes: dict[Hashable, int] = field(default_factory=dict)  # of a first input that the model took
    token_axes: dict[Hashable, TokenAxes] = field(default_factory=dict)  # by trees of arguments
    latest_columns: Orders = field(default_factory=dict)  # as `Columns.latest`
    members_apart: bool = False  # whether one graph of a batch was seen to leave the others alone


@dataclass(frozen=True, eq=False)
class Examiner(ModelAnswers):
    """Settles a batch's roles, and opens a sandbox only if the model must run for that."""

    call: Call
    roles: InputRoles
    signature: Signature
    memory_limit: int
    pairs: bool  # whether a batch holds the arguments of two calls
    columns: Columns
    head_shapes: HeadShapes

    def assign_roles(self, batch: Batch) -> Batch:
        if not len(batch):
            return batch.unless_refused()
        if batch.hints.columns:
            batch = self.columns.applied(batch, self.input_names(batch))
        batch = self.roles.known.applied(batch, self.input_names)
        with ExitStack() as stack:
            sandbox = cache(lambda: stack.enter_context(sandboxed(self.call)))
            if not batch.is_whole and not self.roles.known.whole:
                batch = self._cut_if_possible(batch, sandbox)
            if batch.is_whole or self.roles.known.whole:
                batch = self._whole(batch, sandbox)
            names = () if self.pairs else self.signature.positional
            batch = replace(batch.unless_refused(), hints=Hints(), argument_names=names)
            return self._with_token_axes(batch, sandbox)

    def note_axes(self, batch: Batch) -> None:
        if len(batch) and not batch.is_whole:
            self.roles.axes.setdefault(batch.tree, batch.tensors[0].ndim)

    def require_batch_axis(self, batch: Batch) -> None:
        # Or the model would fail on a part of the input, with shapes that were never passed.
        if batch.is_whole or not len(batch):
            return
        x = batch.tensors[0]
        known_axes = self.roles.axes.get(batch.tree)
        if x.ndim == known_axes:
            return
        # One example with two features would pass for the two examples that are tried.
        if self.output_shape(batch) is not None and (len(batch) != 2 or self._takes_three(batch)):
            self.note_axes(batch)
            return
        what = f"The model fails on an input of shape {tuple(x.shape)}"
        if x.numel() <= _LARGEST_ROW and self.output_shape(_as_one_example(batch)) is not None:
            raise SubnetlapError(
                f"{what}, which looks like one example without a batch axis; pass x[None], or "
                "frame.iloc[[row]], or stack several examples."
            )
        if known_axes is not None:
            raise SubnetlapError(
                f"{what}, and earlier ones had {known_axes} axes; put the examples on axis 0, each "
                "shaped as in the fit."
            )

    def output_shape(self, batch: Batch) -> tuple[int, ...] | None:
        with sandboxed(self.call) as sandbox:
            outputs = attempt(sandbox, batch[[0, -1]]).outputs
        return None if outputs is None else tuple(outputs.shape[1:])

    def input_names(self, batch: Batch) -> list[str]:
        """A name for each leaf, by forward's parameters. A pair's two sides have the same."""
        parameters = [parameter.name for parameter in self.signature.named]
        calls = singles(batch) if self.pairs else [batch]
        return [name for call in calls for name in input_names(call, parameters)]

    def _with_token_axes(self, batch: Batch, sandbox: _LazySandbox) -> Batch:
        """Also without a mask, if the model takes one: a served module has only one example."""
        real = None if len(batch.leaves) == 1 else batch.real
        if batch.is_whole or (real is None and MASK not in batch.argument_names):
            return batch
        tokens = batch.tensors[0] if real is None else real
        if tokens.ndim < 2 or tokens.shape[1] < 2:
            return batch
        known = self.roles.token_axes
        if batch.tree not in known:
            known[batch.tree] = token_axes(sandbox(), batch, tokens.shape[1], self.head_shapes)
        return replace(batch, token_axes=known[batch.tree])

    def _takes_three(self, pair: Batch) -> bool:
        with sandboxed(self.call) as sandbox:
            return attempt(sandbox, pair[[0, 1, 0]]).error is None

    def _cut_if_possible(self, batch: Batch, sandbox: _LazySandbox) -> Batch:
        """The batch in the first dtypes in which the model runs on a part of it; or else whole."""
        roles = self.roles
        is_single = len(batch) == 1 and not batch.hints.refusal  # so it need never be cut
        is_cuttable = is_single or batch.tree in roles.cuttable
        has_known_dtypes = not batch.hints.arrays or _dtypes(batch) in roles.casts
        if is_cuttable and len(batch.leaves) == 1 and not batch.hints.arrays:
            return batch  # the usual case, in which nothing is left to settle
        names = partial(self.input_names, batch)
        failures = []
        for cast, candidate in self._casts(replace(batch, targets=None)):
            inputs = roles.shared.applied(candidate, sandbox, names, self.memory_limit)
            cut = replace(inputs, targets=batch.targets)
            if is_cuttable and has_known_dtypes:
                return cut
            # Twice the same node makes one graph, so a pooled output shows by its rows.
            error = attempt(sandbox(), inputs if is_single else inputs[[0, 0]]).error
            if error is None:
                roles.casts[_dtypes(batch)] = cast
                if not is_single:
                    roles.cuttable.add(batch.tree)
                return cut
            failures.append((cast, cut, error))
        if not is_cuttable:
            for cast, cut, error in failures:
                rows = _rows_if_whole(cut, error, sandbox())
                if rows is not None:
                    roles.casts[_dtypes(batch)] = cast
                    return cut.as_whole(rows)
        _, cut, _ = failures[:2][-1]  # the second, if any, whose error is not one of dtypes
        if batch.targets is not None and len(batch.leaves) > 1:
            # Any error of the user's own call says more than that of a part of a graph.
            sandbox().run(cut.with_every_row().to(sandbox().device))
        return cut

    def _whole(self, batch: Batch, sandbox: _LazySandbox) -> Batch:
        """The batch taken whole, with only the rows that count."""
        roles = self.roles
        hints = batch.hints
        if not batch.is_whole:
            batch = batch.as_whole()
        graph_numbers = seeds = None
        args, _ = batch.arguments()
        if len(args) > 1 and is_taken_apart(args[0], self.signature.named):
            raise SubnetlapError(
                "This looks like one batch (graph, targets). Pass the graph alone, or a list of "
                "such batches."
            )
        graph = lone_graph(batch.arguments())
        if graph is not None:
            graph_numbers = attribute(graph, "batch")
            seeds = seed_rows(graph)
            leaves, tree = tree_flatten(as_arguments(graph, self.signature.named), is_uncuttable)
            batch = replace(batch, leaves=tuple(leaves), tree=tree, batched=(False,) * len(leaves))
        batch = self._in_dtypes_that_run(batch, sandbox)
        if batch.output_rows == UNCOUNTED:
            batch = batch.as_whole(len(sandbox().run(batch.to(sandbox().device))))
        may_mix = 0 in hints.marked  # on the user's word
        if not may_mix and not roles.members_apart:
            changed = with_one_member_changed(batch, graph_numbers)
            if changed is not None:
                refuse_mixed_members(sandbox(), batch, changed)
                roles.members_apart = True
        plain = Tensor | int | float | str | list | None
        if roles.known.is_open and all(isinstance(leaf, plain) for leaf in batch.leaves):
            roles.known.whole = True
        if hints.counted is not None:
            batch = batch[hints.counted]
        return batch[:seeds]

    def _in_dtypes_that_run(self, batch: Batch, sandbox: _LazySandbox) -> Batch:
        candidates = list(self._casts(batch))
        if len(candidates) == 1:
            return candidates[0][1]
        for cast, candidate in candidates:
            if attempt(sandbox(), candidate.with_every_row()).error is None:
                self.roles.casts[_dtypes(batch)] = cast
                return candidate
        return candidates[1][1]  # whose error is not one of dtypes

    def _casts(self, batch: Batch) -> Iterator[tuple[_Cast, Batch]]:
        """Arrays as they are; then with floats in the model's dtype; then whole numbers too.

        Whole numbers are tried as indices first, for which pandas' category codes are too narrow.
        """
        leaves = batch.leaves
        dtypes = (w.dtype for w in self.call.model.parameters() if w.is_floating_point())
        dtype = next(dtypes, None) if batch.hints.arrays else None
        if dtype is None:
            yield frozenset(), batch
            return
        unlike = [index for index in sorted(batch.hints.arrays) if leaves[index].dtype != dtype]
        floats = {index: dtype for index in unlike if leaves[index].is_floating_point()}
        reals = {index: dtype for index in unlike if not leaves[index].is_complex()}
        indices = {index: torch.long for index in unlike if leaves[index].dtype in _NARROW_INTEGERS}
        one_more = [floats | indices | {index: dtype} for index in reals]
        casts = [_Cast(cast.items()) for cast in ({}, floats, floats | indices, *one_more, reals)]
        if _dtypes(batch) in self.roles.casts:
            casts = [self.roles.casts[_dtypes(batch)]]
        for cast in dict.fromkeys(casts):
            yield cast, batch.with_leaves({index: leaves[index].to(new) for index, new in cast})


def _rows_if_whole(batch: Batch, error: Exception, sandbox: Sandbox) -> int | None:
    """The rows of the output, if a batch on a part of which the model raised `error` is whole."""
    x = batch.tensors[0]
    is_alone = sum(isinstance(leaf, Tensor) for leaf in batch.leaves) == 1
    # Other rows than examples need a further input, or targets, to say which belong where.
    may_be_pooled = isinstance(error, OtherRowsError) and (not is_alone or batch.hints.refusal)
    if isinstance(error, SubnetlapError) and not may_be_pooled:
        return None
    outputs = attempt(sandbox, batch.with_every_row()).outputs
    if outputs is None:
        return None
    if batch.targets is not None and length_of(batch.targets) != len(outputs):
        return None
    if batch.targets is None and is_alone and len(x) != len(outputs):
        return None
    may_be_one = x.numel() <= _LARGEST_ROW and (x.ndim == 1 or len(outputs) != len(x))
    if may_be_one and attempt(sandbox, _as_one_example(batch)[[0, 0]]).error is None:
        return None
    return len(outputs)


def _as_one_example(batch: Batch) -> Batch:
    """The inputs, taken for one example that lacked its batch axis."""
    changes = {
        index: leaf[None]
        for index, leaf in enumerate(batch.leaves)
        if isinstance(leaf, Tensor) and leaf.ndim and index not in batch.hints.marked
    }
    batched = tuple(index in changes for index in range(len(batch.leaves)))
    leaves = batch.with_leaves(changes).leaves
    return Batch(leaves, batch.tree, batched, targets=None, origin=batch.origin[:1])


def _dtypes(batch: Batch) -> Hashable:
    return batch.tree, *((i, batch.leaves[i].dtype) for i in sorted(batch.hints.arrays))
