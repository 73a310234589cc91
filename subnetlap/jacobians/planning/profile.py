"""Watching one example go through the model: how much memory it takes, and whether it branches."""

import math
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.batches import Batch
from ...data.padding import padding_mask
from ...errors import UnsupportedModelError
from ...model.interceptor import Args, Kwargs, TorchFunction
from ...model.sandbox import Sandbox
from ...model.writes import memory_of
from ...support.devices import is_out_of_memory
from ...support.torch_internals import in_reentrant_checkpoint, is_batch_norm, script_reads_values
from ..engines.provenance import Call, tensors_in
from ..guards.detached import DetachedWeights
from ..guards.graph import REENTRANT

_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}
_READS |= {"is_nonzero", "equal", "allclose"}
_ORDERINGS = {"gt", "lt", "ge", "le", "__gt__", "__lt__", "__ge__", "__le__"}
_VALIDATIONS = {"isnan", "isinf", "isfinite"}


@dataclass(frozen=True, eq=False)
class ForwardProfile:
    """What one example's forward pass needs and gives."""

    outputs: Tensor
    activation_bytes: int  # of all that the example's forward pass makes
    largest_bytes: int  # of the largest activation or convolution workspace
    weight_bytes: int
    rounding: float  # machine epsilon of the coarsest dtype on the way
    reads_values: bool  # Python code reads values that come from the input
    reads_data: bool  # and not only from its padding mask
    branches: bool  # the values matter, so the model must see one example at a time
    opaque_branches: bool  # TorchScript reads them, so which way it went is unknown
    operations: tuple[object, ...]  # those run, and the branches taken
    outlines: frozenset[int]  # of its calls, which show what has grown with a batch
    detached: frozenset[int]  # positions of weights that the outputs depend on behind a `detach`

    def without_values(self) -> "ForwardProfile":
        """A copy that is small enough to keep: sequences of many lengths make many profiles."""
        shape_only = self.outputs.new_zeros(()).expand(self.outputs.shape)
        return replace(self, outputs=shape_only, operations=())


def profile_forward(sandbox: Sandbox, batch: Batch, selected: set[int]) -> ForwardProfile:
    """Profile a pass of `batch`, normally one example. `selected` has parameters' positions."""
    mask = padding_mask(batch.named_inputs())
    watcher = _Watcher(sandbox, selected, are_masks=[tensor is mask for tensor in batch.tensors])
    restarts = sandbox.restarts
    outputs = sandbox.run(batch, watcher, watcher.see_input)
    if sandbox.restarts > restarts:  # the watcher saw the beginning twice
        return profile_forward(sandbox, batch, selected)
    # TorchScript runs out of the watcher's sight, so ask its code and autograd.
    scripts = [module for module in sandbox.modules if isinstance(module, torch.jit.ScriptModule)]
    opaque = any(map(script_reads_values, scripts))
    saved = _sizes_saved_for_backward(sandbox, batch) if scripts else []
    return ForwardProfile(
        outputs=outputs.detach(),
        activation_bytes=watcher.activation_bytes + sum(saved),
        largest_bytes=max(watcher.largest_bytes, outputs.nbytes, *saved),
        weight_bytes=sum(weight.numel() * weight.element_size() for weight in sandbox.constants),
        rounding=max(watcher.rounding, torch.finfo(outputs.dtype).eps),
        reads_values=watcher.reads_values or opaque,
        reads_data=watcher.reads_data or opaque,
        branches=(watcher.branches or opaque) and not batch.is_whole,
        opaque_branches=opaque,
        operations=tuple(watcher.operations),
        outlines=frozenset(watcher.outlines),
        detached=watcher.detached.behind(outputs),
    )


def profile_first_example(sandbox: Sandbox, pair: Batch, selected: set[int]) -> ForwardProfile:
    """Profile the first of two examples. Refuses a model that takes only several at once."""
    try:
        return profile_forward(sandbox, pair[:1], selected)
    except (RuntimeError, IndexError) as error:
        if len(pair) == 1 or is_out_of_memory(error):
            raise
        sandbox.run(pair)
        raise UnsupportedModelError(
            f"The model runs on two examples but fails on one ({error}); look for a .squeeze() "
            "without an axis, which takes the batch axis too."
        ) from error


def _sizes_saved_for_backward(sandbox: Sandbox, batch: Batch) -> list[int]:
    """The bytes of each activation that autograd keeps."""
    weights = {weight.untyped_storage().data_ptr() for weight in sandbox.constants}
    sizes = []

    def count(saved: Tensor) -> None:
        if saved.untyped_storage().data_ptr() not in weights:
            sizes.append(saved.nbytes)

    floats = [(i, w) for i, w in enumerate(sandbox.constants) if w.is_floating_point()]
    leaves = {position: weight.detach().requires_grad_() for position, weight in floats}
    with sandbox.weights(leaves), torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        sandbox.run(batch)
    return sizes


class _Watcher:
    """Runs each torch function of one pass, and tallies the fields of its profile."""

    def __init__(self, sandbox: Sandbox, selected: set[int], are_masks: list[bool]) -> None:
        self.activation_bytes = self.largest_bytes = 0
        self.rounding = 0.0
        self.reads_values = self.reads_data = self.branches = False
        self.operations: list[object] = []
        self.outlines: set[int] = set()
        self._weights = {id(weight): position for position, weight in enumerate(sandbox.constants)}
        self.detached = DetachedWeights(self._weights)
        self._model = sandbox.model
        self._selected = {id(sandbox.constants[position]) for position in selected}
        # By id: tensors that come from the input, and whether each is decisive, that is, whether
        # reading it would be a real branch.
        # A yes-or-no check of a whole batch of token ids or masks is not taken for one: it mostly
        # picks between paths with the same result. Spot checks catch the others.
        self._from_input: dict[int, tuple[Tensor, bool]] = {}
        self._from_data: set[int] = set()  # those of them that do not come from the mask alone
        self._are_masks = cycle(are_masks)  # for each input, also in a pass that starts again
        self._storages: set[int] = set()

    def __call__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        call = Call(func, args, kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        marks = [self._from_input[id(t)][1] for t in tensors if id(t) in self._from_input]
        if call.name != "__get__":
            self.outlines.add(call.outline(self._weights))
        if marks:
            _refuse_training_behaviour(self._model, call)
        # On inputs that need no gradient, a reentrant checkpoint leaves no trace in the graph.
        unrecorded = not torch.is_grad_enabled() and any(id(t) in self._selected for t in tensors)
        if unrecorded and in_reentrant_checkpoint():
            raise UnsupportedModelError(REENTRANT)
        result = func(*args, **kwargs)
        self.detached.see(call, result, on_examples=bool(marks))
        if marks and (call.name != "__get__" or isinstance(result, Tensor)):
            is_data = any(id(tensor) in self._from_data for tensor in tensors)
            self._follow_values(call, result, decisive=any(marks), is_data=is_data)
            self._count_hidden_work(call, result)
        return result

    def _follow_values(self, call: Call, result: object, decisive: bool, is_data: bool) -> None:
        """Note whether a call on the input's values lets Python see them, and mark its results."""
        name = call.name
        is_whole_number = name in _READS and isinstance(result, int)
        self.operations.append((name, result) if is_whole_number else name)
        index = call.args[1] if name == "__getitem__" else None
        indices = index if isinstance(index, tuple) else (index,)
        bounds = [end for i in indices if isinstance(i, slice) for end in (i.start, i.stop)]
        if name in _READS or any(id(bound) in self._from_input for bound in bounds):
            self.reads_values = True
            self.reads_data |= is_data
            self.branches |= decisive or not isinstance(result, bool)
        picks_an_example = bool(indices) and isinstance(indices[0], int)
        decisive = (decisive or name in _ORDERINGS or picks_an_example) and name not in _VALIDATIONS
        for tensor in call.made(result):
            self._mark_from_input(tensor, decisive, is_data)

    def see_input(self, tensor: Tensor) -> None:
        """Note the next of the model's inputs."""
        self._mark_from_input(tensor, decisive=False, is_data=not next(self._are_masks))

    def _mark_from_input(self, tensor: Tensor, decisive: bool, is_data: bool) -> None:
        """Note a tensor that comes from the input, and count its memory."""
        if is_data:
            self._from_data.add(id(tensor))
        self._from_input[id(tensor)] = (tensor, decisive or tensor.is_floating_point())
        if tensor.is_floating_point():
            self.rounding = max(self.rounding, torch.finfo(tensor.dtype).eps)
        memory = memory_of(tensor)
        if memory not in self._storages and tensor.layout == torch.strided and not tensor.is_nested:
            size = tensor.untyped_storage().nbytes() if memory else tensor.nbytes
            self._storages |= {memory} - {0}
            self.activation_bytes += size
            self.largest_bytes = max(self.largest_bytes, size)

    def _count_hidden_work(self, call: Call, result: Any) -> None:
        """Count memory that an operation uses inside, where its results do not show it."""
        tensors = tensors_in(call.args)
        if call.name.startswith("conv") and len(tensors) > 1 and isinstance(result, Tensor):
            # oneDNN unfolds nothing, and a GPU one example at a time or within the room it finds.
            if result.is_cpu and result.dtype != torch.float32:
                unfolded = max(tensors[0].nbytes, result.nbytes) * math.prod(tensors[1].shape[2:])
                self.largest_bytes = max(self.largest_bytes, unfolded // 2)
        elif call.func is F.scaled_dot_product_attention and len(tensors) > 1:
            query, key = tensors[:2]
            self.activation_bytes += 2 * query.nbytes // query.shape[-1] * key.shape[-2]
        elif call.func is F.multi_head_attention_forward:
            query, key, _, width, heads = call.args[:5]
            self.activation_bytes += 6 * query.nbytes + 2 * heads * len(key) * query.nbytes // width
        elif call.name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            self.activation_bytes += 4 * len(tensors) * result[0].nbytes


def _refuse_training_behaviour(model: nn.Module, call: Call) -> None:
    """A comparison of outputs could miss these, as under a last layer that starts at zero."""
    if not call.kwargs.get("training"):
        return
    if "dropout" in call.name and call.kwargs.get("p"):
        raise UnsupportedModelError(
            "The model applies dropout in eval mode, so its outputs are random; "
            "pass training=self.training to the dropout call."
        )
    if call.func is F.batch_norm:
        for path, module in model.named_modules():
            if is_batch_norm(module) and (module.training or module.running_mean is None):
                raise UnsupportedModelError(
                    f"The BatchNorm layer {path!r} uses no running statistics, so it mixes the "
                    "examples of a batch; give it track_running_stats=True and eval mode."
                )
