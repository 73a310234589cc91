"""Running a user's model on our own view of its weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batches import Batch
from ..errors import SubnetlapError, UnsupportedModelError
from ..support.devices import CPU, refuse_offloaded
from ..support.lock import holding
from ..support.randomness import generators_restored
from ..support.torch_internals import (
    asks_for_node,
    in_function_transform,
    is_mixed_tf32_flags,
    own_buffers,
)
from .interceptor import Args, Handler, Kwargs, TorchFunction, intercepting
from .inventory import LatestInventory
from .isolation import Loan, exact_autograd, modules_restored, older_cudnn_flag_off
from .recurrence import call_without_cudnn, keep_recurrent_layers_off_cudnn, route_recurrences
from .snapshot import Snapshot, Undo
from .stand_ins import alias_of, copy_of, disguised
from .unwrapping import DATA_PARALLEL
from .usage import Usage
from .writes import SET_DATA, exposes, memory_of, works_in_place, written_by

_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Call(Protocol):
    """A model, and the way to get its outputs for a batch."""

    @property
    def model(self) -> nn.Module:
        """The user's module."""

    def __call__(self, batch: Batch) -> Tensor: ...


class _FirstWrite(BaseException):  # which a model's own `except Exception` lets through
    """The model is about to change this tensor, whose memory is the user's."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Sandbox:
    """The model in eval mode, with detached aliases for weights and copies for buffers.

    Every pass starts from the user's attributes and buffers. A weight that the model writes to is
    copied first, and keeps what was written: an earlier pass's graph may still need it.

    Weights are known by their position in `model.parameters()`: `originals` are the user's, and
    `constants` our aliases. Making a sandbox changes the model, so get one from `sandboxed`, which
    changes it back.
    """

    def __init__(self, call: Call, loan: Loan, until_closed: ExitStack) -> None:
        self.call = call
        self.model = call.model
        self.loan = loan
        self.modules = loan.inventory.modules
        self.originals = loan.inventory.parameters
        self._positions = loan.inventory.positions
        self._slots = loan.inventory.slots
        self.devices = list(dict.fromkeys([weight.device for weight in self.originals]))
        self.device = self.devices[0]
        if any(device.type == "meta" for device in self.devices):
            refuse_offloaded(self.model)

        opaque_modules = filter(_writes_unseen, self.modules)
        at_risk = {id(w) for module in opaque_modules for w in module.parameters(recurse=False)}
        self.constants = [alias_of(w, copy=id(w) in at_risk) for w in self.originals]
        self._installed = list(self.constants)
        self._install(dict(enumerate(self.constants)))
        named_buffers = loan.inventory.named_buffers
        self.buffers = {id(buffer): copy_of(buffer) for _, buffer in named_buffers}
        for module in self.modules:
            table = own_buffers(module)
            for name, buffer in table.items():
                table[name] = self.buffers.get(id(buffer), buffer)
            if isinstance(module, DATA_PARALLEL):
                vars(module)["forward"] = module.module
        if any(module.training for module in self.modules):
            self.model.eval()
        self._on_host = self.devices == [CPU]
        self._scripts = [] if self._on_host else keep_recurrent_layers_off_cudnn(self.modules)

        self.written_weights: set[int] = set()  # by position
        self.restarts = 0  # of a pass that could not go on as things were
        self.differentiated = False  # whether the last pass ran a backward pass of its own
        self._written_state: list[Tensor] = []  # buffers and attributes, copied for each pass
        self._stand_ins = dict(self.buffers)  # by id, for all but weights
        self._traces: list[Undo] = []  # each undoes a change by the last pass
        self._usages: list[Usage] = []
        self._until_closed = until_closed
        self._older_flag_off = False

    def present_weight(self, position: int) -> Tensor:
        """The tensor that a pass would use now: the constant, or what `weights` swapped in."""
        return self._installed[position]

    @contextmanager
    def weights(self, replacements: Mapping[int, Tensor]) -> Iterator[None]:
        """Swap tensors in by position. Hold it over the backward pass: checkpoints run again.

        They must be our own, as they are given the class and attributes of those they replace.
        """
        for position, weight in replacements.items():
            disguised(weight, self.originals[position])
        try:
            self._install(replacements)
            yield
        finally:
            self._install({position: self.constants[position] for position in replacements})

    def watch(self, tensors: Mapping[str, Tensor]) -> Usage:
        """Follow what passes do with these parameters and buffers. Ask before the first pass."""
        aliases = dict(zip(map(id, self.originals), self.constants, strict=True))
        self._usages.append(Usage(tensors, aliases | self.buffers, self.loan.inventory))
        return self._usages[-1]

    def run(
        self,
        batch: Batch,
        handler: Handler | None = None,
        see_input: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Run one forward pass, and return its outputs (examples, ...).

        `handler` is called in place of every torch function, and `see_input` with each tensor that
        the model is about to get. A pass starts again when it first writes to a user's tensor.
        """
        while True:
            if self._traces:  # a tensor that one pass left on a module would cut the next's graph
                while self._traces:
                    undo = self._traces.pop()
                    undo()
                self._install(dict(enumerate(self._installed)))
            before = self._snapshot()
            try:
                if self._written_state:
                    copies = {id(state): copy_of(state) for state in self._written_state}
                    buffers = {key: copies.get(id(b), b) for key, b in self.buffers.items()}
                    self._stand_ins = copies | buffers
                    before.swap(copies)
                return self._pass(batch, handler, see_input)
            except _FirstWrite as write:
                self._copy_on_write(write.tensor)
            except RuntimeError as error:
                if self._older_flag_off or not is_mixed_tf32_flags(error):
                    raise
                self._older_flag_off = True
                self.restarts += 1
                self._until_closed.enter_context(holding(older_cudnn_flag_off))
            finally:
                self._traces = before.traces()

    def run_again(self, batch: Batch) -> Tensor | None:
        """Run a pass that sees what the last one left on the model; None if that left nothing."""
        if not self._traces:
            return None
        before = self._snapshot()
        try:
            return self._pass(batch, handler=None, see_input=None)
        except _FirstWrite as write:
            tensor = write.tensor
        finally:
            self._traces += before.traces()
        self._copy_on_write(tensor)
        self.run(batch)
        return self.run_again(batch)

    def run_plainly(self, batch: Batch) -> Tensor:
        """Run a pass as the user would: with no handler, on weights that no pass has written to."""
        fresh = {at: alias_of(self.originals[at], copy=True) for at in self.written_weights}
        with self.weights(fresh):
            return self.run(batch)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.loan.inventory.snapshot.holdings)

    def _pass(
        self, batch: Batch, handler: Handler | None, see_input: Callable[[Tensor], None] | None
    ) -> Tensor:
        batch = batch.map(Tensor.clone)  # a model may write to its input
        if see_input is not None:
            for tensor in batch.tensors:
                see_input(tensor)
        self.differentiated = False
        call = partial(self.call, batch)
        if not self._on_host:
            call = partial(call_without_cudnn, self._scripts, call)
            handler = partial(route_recurrences, handler)
        try:
            with generators_restored(self.devices):
                outputs = intercepting(partial(self._route, handler), call)
            for usage in self._usages:
                usage.see_end_of_pass()
            return outputs.to(self.device) if len(self.devices) > 1 else outputs
        except RuntimeError as error:
            _explain_dtype(batch, self.originals, error)
            raise

    def _route(
        self, handler: Handler | None, func: TorchFunction, args: Args, kwargs: Kwargs
    ) -> object:
        """Run one torch function of a pass on our tensors, unless it would write to the user's."""
        args = self._substitute(args)
        if asks_for_node(func) and any(args[0] is weight for weight in self._installed):
            return None  # a module takes only a leaf as a parameter, as the user's weights are
        if kwargs:
            kwargs = {key: self._substitute(value) for key, value in kwargs.items()}
        for usage in self._usages:
            usage.see_call(func, args, kwargs)
        if func in _BACKWARD_PASSES:
            self.differentiated = True
            _refuse_detached_gradient(kwargs)

        written = written_by(func, args, kwargs)
        if written and exposes(func) and len(self._unwritten.get(memory_of(args[0]), ())) > 1:
            args = (args[0].clone(), *args[1:])  # views of one tensor get no lasting copy
            written = []
        for tensor in written:
            if memory_of(tensor) in self._unwritten:
                raise _FirstWrite(tensor)
        constant = self._written_weight(written[0]) if written and args else None
        if constant is not None and works_in_place(func, kwargs) and written[0] is args[0]:
            func(args[0].data, *args[1:], **kwargs)  # unversioned, or earlier graphs would object
            return args[0]

        result = handler(func, args, kwargs) if handler else func(*args, **kwargs)
        if constant is not None and func == SET_DATA:  # the rules must see the new values too
            constant.data = args[1]
        is_norm = func is F.batch_norm or func is F.instance_norm
        if is_norm and len(result) == 1 and result.requires_grad:
            # On a CPU, torch's backward misreads one example's cotangent if its strides are odd.
            result.register_hook(lambda grad: grad.clone(memory_format=torch.contiguous_format))
        return result

    def _substitute(self, value: Any) -> Any:
        """Our view of a tensor that the model reached by a reference of its own."""
        if type(value) is tuple or type(value) is list:
            return type(value)(map(self._substitute, value))
        if id(value) in self._positions:
            value = self._installed[self._positions[id(value)]]
        return self._stand_ins.get(id(value), value)

    @cached_property
    def _unwritten(self) -> dict[int, list[Tensor]]:
        """By their memory: the model's tensors that no pass has been seen to change."""
        replaced = self._positions.keys() | self.buffers.keys()
        attributes = self.loan.inventory.snapshot.holdings.tensors
        attributes = [tensor for tensor in attributes if id(tensor) not in replaced]
        by_memory: dict[int, list[Tensor]] = {}
        for tensor in (*self.constants, *self.buffers.values(), *attributes):
            by_memory.setdefault(memory_of(tensor), []).append(tensor)
        by_memory.pop(0, None)
        return by_memory

    def _written_weight(self, tensor: Tensor) -> Tensor | None:
        """The already copied weight whose memory this tensor shares, if there is one."""
        copied = (self.constants[position] for position in self.written_weights)
        return next((weight for weight in copied if memory_of(weight) == memory_of(tensor)), None)

    def _copy_on_write(self, target: Tensor) -> None:
        if in_function_transform():  # whose tensors must never become another's `.data`
            raise RuntimeError("the model writes to a tensor that it has left alone so far")
        memory = memory_of(target)
        tensor, *sharers = self._unwritten.pop(memory)
        if sharers:
            raise UnsupportedModelError(
                "The model's forward writes to a tensor that shares its memory with another of "
                "the model's, so it cannot run on a copy; give each its own memory with .clone()."
            )
        self.restarts += 1
        position = next((at for at, alias in enumerate(self.constants) if alias is tensor), None)
        if position is None or tensor is self.originals[position]:  # no alias could be made of it
            self._written_state.append(tensor)
            return
        self.written_weights.add(position)
        copy = tensor.detach().clone()
        for view in tensor, self._installed[position]:
            if memory_of(view) == memory:
                view.data = copy

    def _install(self, weights: Mapping[int, Tensor]) -> None:
        for position, weight in weights.items():
            self._installed[position] = weight
            for table, name in self._slots[position]:
                table[name] = weight


@contextmanager
def sandboxed(call: Call, latest: LatestInventory | None = None) -> Iterator[Sandbox]:
    """Open a sandbox under the lock, and leave the model as it was afterwards.

    With `latest`, a model that is as it was at the last call is not walked through again.
    """
    with (
        modules_restored(call.model, latest) as loan,
        exact_autograd(loan.inventory.parameters),
        ExitStack() as stack,
    ):
        yield Sandbox(call, loan, stack)


def _explain_dtype(batch: Batch, weights: Sequence[Tensor], error: RuntimeError) -> None:
    input_dtypes = {tensor.dtype for tensor in batch.tensors if tensor.is_floating_point()}
    weight_dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
    foreign = input_dtypes - weight_dtypes
    if foreign and "type" in str(error).lower():
        listed = " and ".join(sorted(map(str, weight_dtypes)))
        raise SubnetlapError(
            f"The input is {foreign.pop()}, but the model's weights are {listed}; "
            "convert one to the other's dtype."
        ) from error


def _refuse_detached_gradient(kwargs: Kwargs) -> None:
    if torch.is_grad_enabled() and not kwargs.get("create_graph"):
        raise UnsupportedModelError(
            "The model takes a gradient in forward without create_graph=True, so whatever it "
            "makes of that, such as forces, would get no variance. Pass create_graph=True in eval "
            "mode too, and .detach() the result if it is meant as a constant."
        )


def _writes_unseen(module: nn.Module) -> bool:
    """TorchScript runs out of our sight, and some adapters merge their weights in eval()."""
    return isinstance(module, torch.jit.ScriptModule) or type(module).train is not nn.Module.train
