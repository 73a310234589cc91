"""The last weight on the way to an output, in a model that has others."""

from collections.abc import Collection

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..data.batches import Batch
from ..model.calling import ModelCall
from ..model.interceptor import Args, Kwargs, TorchFunction
from ..model.sandbox import sandboxed


def last_weights(call: ModelCall, batch: Batch, among: Collection[int]) -> list[int]:
    """The position of each head's last weight, out of those `among`.

    The list is empty if the model's whole result is the output, as the order of use then tells.
    """
    if call.output.source is None and call.output.form is None:
        return []
    calls = [call] if call.output.form is None else map(call.for_view, call.output.views())
    positions = [_last_weight(head, batch, among) for head in calls]
    return [position for position in positions if position is not None]


def _last_weight(call: ModelCall, batch: Batch, among: Collection[int]) -> int | None:
    latest = WeakIdKeyDictionary()  # for a tensor: when its last weight was used, and which
    step = 0
    with sandboxed(call) as sandbox:
        positions = {id(sandbox.constants[position]): position for position in among}

        def watch(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
            nonlocal step
            result = func(*args, **kwargs)
            step += 1
            operands = _tensors(*args, *kwargs.values())
            uses = [(step, positions[id(t)]) for t in operands if id(t) in positions]
            uses += [latest[tensor] for tensor in operands if tensor in latest]
            if uses:
                for tensor in _tensors(args[0] if func is Tensor.__setitem__ else result):
                    latest[tensor] = max(uses)
            return result

        outputs = sandbox.run(batch[:2].to(sandbox.device), watch)
    return latest[outputs][1] if outputs in latest else None


def _tensors(*values: object) -> list[Tensor]:
    """The tensors among the values, and directly inside those that are tuples or lists."""
    sequences = (value if isinstance(value, tuple | list) else [value] for value in values)
    return [item for sequence in sequences for item in sequence if isinstance(item, Tensor)]
