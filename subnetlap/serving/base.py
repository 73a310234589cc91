"""What every served module has: its own copy of the model, which stays in eval mode."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..data.values import UserValue
from ..errors import SubnetlapError
from ..likelihoods.links.base import Fields
from ..model.heads import HeadForm
from ..model.signature import parameters_of
from ..model.stand_ins import set_class
from ..support.torch_internals import Convertible

FIELDS = ("mean", "variance", "probs", "total_variance", "novelty")  # of an answer, in this order
READ_FIELDS = (*FIELDS, "target_mean")  # that an answer and its decisions are made from
_TRAITS = "parameter_traits"  # a key of the state that is copied or pickled


class ServedModule(Convertible):
    """Takes the model's own inputs, and answers with a dict, or one for each head.

    An answer has some of the `FIELDS`, and then what the `decisions` give.
    """

    exportable: bool
    has_own_link = False  # whether it serves the calibration's link for `backward=False`

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.decisions = nn.ModuleList()  # after `calibrate`, a list of rules for each head
        self._attributes = {name: vars(t) for name, t in _named_tensors(model) if vars(t)}
        self.training = False
        self.register_load_state_dict_pre_hook(_require_whole_state)
        self._take_signature()

    def __getstate__(self) -> dict[str, object]:
        state = {name: value for name, value in super().__getstate__().items() if name != "forward"}
        # A pickle loses a parameter's class, and a deep copy its attributes.
        state[_TRAITS] = [(type(weight), vars(weight)) for weight in self.model.parameters()]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        traits = vars(self).pop(_TRAITS, [])
        for weight, (kind, attributes) in zip(self.model.parameters(), traits, strict=False):
            set_class(weight, kind)
            vars(weight).update(attributes)
        self._take_signature()

    def train(self, mode: bool = True) -> Self:
        """Leave the model in eval mode, as that is what the posterior is of."""
        self.training = mode
        return self

    def answer(self, fields: Fields, head: int = 0) -> Fields:
        """Pick an answer from a prediction's fields, and add the decisions that follow."""
        answer = {name: fields[name] for name in FIELDS if name in fields}
        for rule in self.decisions[head].children() if self.decisions else ():
            answer.update(rule(fields))
        return answer

    def restore_attributes(self) -> None:
        """Give the model's tensors their attributes, which torch.export's stand-ins lack."""
        if torch.compiler.is_dynamo_compiling():  # which reads those of the real ones
            return
        for name, tensor in _named_tensors(self.model):
            for key, value in self._attributes.get(name, {}).items():
                vars(tensor).setdefault(key, value)

    def _take_signature(self) -> None:
        """Take the model's, by which torch.export names the inputs and matches `dynamic_shapes`."""

        def forward(self: ServedModule, *args: object, **kwargs: object) -> object:
            return type(self).forward(self, *args, **kwargs)

        with suppress(TypeError, ValueError):  # TorchScript has none
            parameters = parameters_of(self.model.forward)
            first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            vars(forward)["__signature__"] = inspect.Signature([first, *parameters])
            vars(self)["forward"] = MethodType(forward, self)


class HeadsModule(ServedModule):
    """For heads that are each plain tensor code. They share one copy of the model."""

    exportable = True

    def __init__(self, form: HeadForm, heads: Sequence[ServedModule]) -> None:
        super().__init__(heads[0].model)
        for head in heads:
            head.model = self.model
        self.form = form
        self.heads = nn.ModuleList(heads)

    def forward(self, *args: object, **kwargs: object) -> UserValue:
        return self.form.build([head(*args, **kwargs) for head in self.heads])


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())


def _require_whole_state(
    module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
) -> None:
    """Other weights under this posterior, or the reverse, would give numbers that mean nothing."""
    loaded = {key.removeprefix(prefix) for key in state if key.startswith(prefix)}
    needed = set(module.state_dict())
    if loaded & needed and needed - loaded:
        raise SubnetlapError(
            f"The state dict lacks {min(needed - loaded)}, and a posterior holds only with its own "
            "model's weights. Load the whole state dict of a module that to_module made in the "
            "same way."
        )
