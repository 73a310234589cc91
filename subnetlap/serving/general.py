"""The module for any posterior: `predict`'s own code, on the module's copy of the model."""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..data.seen import SeenExamples
from ..data.values import UserValue
from ..errors import SubnetlapError
from ..fitted import Fitted
from ..likelihoods.links.base import Fields
from ..likelihoods.saved import given_on_loading
from ..model.calling import ModelCall
from ..model.fingerprint import Fingerprint, architecture_of_model
from ..model.interceptor import Args, Kwargs
from ..model.isolation import modules_restored
from ..model.roles import InputRoles
from ..model.signature import signature_of
from ..posterior.state import FitState
from ..prediction.predictor import Wanted
from ..prediction.result import Prediction
from ..prediction.views import AnyCalibration
from ..storage import checkpoint
from ..support.devices import CPU
from ..support.lock import locked
from ..support.modes import own_modes
from ..support.torch_internals import compiler_is_loaded, tree_flatten
from .base import READ_FIELDS, ServedModule
from .checks import first_tensor, replaced_layers_error, require_examples
from .copying import require_no_use_of


class GeneralModule(ServedModule):
    """Calls `predict`. Its state dict and its pickle hold the posterior as a saved file's bytes."""

    exportable = False
    fitted: Fitted  # on the module's copy of the model
    _device: torch.device

    def __init__(self, model: nn.Module, fitted: Fitted) -> None:
        super().__init__(model)
        state = fitted.state
        self.reason = ""  # why it is not plain tensor code
        self.output = state.output
        self._given_likelihood = given_on_loading(state.likelihood)
        self._kind = type(fitted)
        self._engine = fitted.differentiator.findings.engine
        self._memory_limit = fitted.differentiator.memory_limit
        self._unchecked: list[weakref.ref[Tensor]] = []
        self._loaded: Tensor | None = None
        self._adopt(state, fitted.calibration)
        self.register_load_state_dict_post_hook(GeneralModule._open_loaded)

    def check_on_first_call(self, originals: Iterable[Tensor]) -> None:
        """See then that the copy does not reach these tensors, as no example could show it."""
        self._unchecked = list(map(weakref.ref, originals))

    def forward(self, *args: object, **kwargs: object) -> UserValue:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise SubnetlapError(
                f"This module cannot be exported or traced, as {self.reason}. Fit a last layer, or "
                "calibrate and call to_module(backward=False)."
            )
        if compiler_is_loaded():  # it may have given up on this frame, and still take later ones
            return torch.compiler.disable(self._predict)(args, kwargs)
        return self._predict(args, kwargs)

    def extra_repr(self) -> str:
        return f"through predict, as {self.reason}"

    def converted(self) -> None:
        with locked(), torch.inference_mode(False):
            before = self._device
            self._adopt(self.fitted.state, self.fitted.calibration)
            if self._device != before:
                self.fitted = self.fitted.to(self._device)

    def get_extra_state(self) -> Tensor:
        state = replace(self.fitted.state, fingerprint=self._fingerprint, output_probe=None)
        state = replace(state, seen=SeenExamples())  # a module never calibrates
        contents = checkpoint.to_bytes(state, self.fitted.calibration)
        return torch.frombuffer(bytearray(contents), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._loaded = state  # it is opened after the model's weights, which are loaded later

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with locked():  # a call in another thread swaps the model's tensors
            return super().state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, object]:
        loaded = self.get_extra_state()
        return {**super().__getstate__(), "fitted": None, "_unchecked": [], "_loaded": loaded}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._open_loaded()

    def as_batch(self, args: Args, kwargs: Kwargs) -> Batch:
        """Read the arguments of one call as `predict` would, onto the model's device."""
        return next(self.fitted.inputs(self._as_data(args, kwargs), "Serve")).to(self._device)

    def _as_data(self, args: Args, kwargs: Kwargs) -> UserValue:
        """One call's inputs, in a form that `predict` cannot take for anything else."""
        if not kwargs:
            return args[0] if len(args) == 1 and isinstance(args[0], Tensor) else iter([(args,)])
        names = signature_of(self.model).positional if args else ()
        if len(names) < len(args):
            raise SubnetlapError(
                "The model's forward does not name its arguments, so pass them all by position, "
                "or all by keyword."
            )
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def _predict(self, args: Args, kwargs: Kwargs) -> UserValue:
        if self._loaded is not None:
            raise SubnetlapError("Loading a state dict failed half-way; load a whole one.")
        require_examples(first_tensor((*args, *kwargs.values())))
        with locked():
            if architecture_of_model(self.model) != self._fingerprint.architecture:
                raise replaced_layers_error()
        if self._unchecked:
            alive = [tensor for tensor in (ref() for ref in self._unchecked) if tensor is not None]
            with own_modes(), modules_restored(self.model):
                require_no_use_of(alive, self.model, self.output, args, kwargs)
            self._unchecked = []
        leaves = tree_flatten((args, kwargs))[0] if torch.is_grad_enabled() else []
        differentiable = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)
        prediction = self.fitted.predict(self._as_data(args, kwargs), Wanted(), differentiable)
        form = self.output.form
        if form is None or self.output.head is not None:
            return self.answer(_fields_of(prediction))
        heads = [_fields_of(prediction[key]) for key in form.keys]
        return form.build([self.answer(fields, index) for index, fields in enumerate(heads)])

    def _adopt(self, state: FitState, calibration: AnyCalibration | None) -> None:
        call = ModelCall(self.model, roles=InputRoles(state.inputs), output=state.output)
        differentiator = state.differentiator(call, self._engine, self._memory_limit)
        self.fitted = self._kind(
            state, differentiator, progress=False, calibration=calibration, checks_model=False
        )
        self._fingerprint = Fingerprint.of(self.model)
        self._device = next(self.model.parameters()).device

    def _open_loaded(self, *_: object) -> None:
        if self._loaded is None:
            return
        contents = self._loaded.to(CPU).numpy().tobytes()
        with locked(), torch.inference_mode(False):
            opened = checkpoint.from_bytes(
                contents, self.model, self._given_likelihood, self.output
            )
            self._adopt(*opened)
        self._loaded = None


def _fields_of(prediction: Prediction) -> Fields:
    return {name: getattr(prediction, name) for name in READ_FIELDS if hasattr(prediction, name)}
