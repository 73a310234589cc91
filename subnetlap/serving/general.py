"""The module for any posterior: `predict`'s own code, on the module's copy of the model."""

import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..fitting.steps import differentiator_for
from ..likelihoods.registry import name_of
from ..model.calling import ModelCall
from ..model.fingerprint import Fingerprint
from ..model.isolation import modules_restored
from ..model.roles import InputRoles
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.closed_form.reading import argument_names
from ..prediction.predictor import Wanted
from ..storage import checkpoint
from ..support.devices import CPU, devices_of
from ..support.lock import locked
from ..support.modes import own_modes
from ..support.torch_internals import tree_flatten
from .base import FIELDS, ServedModule, require_no_use_of

Laplace = Any  # which lies above this package


class GeneralModule(ServedModule):
    """Its state dict and its pickle hold the posterior as the bytes of a saved file."""

    exportable = False
    laplace: Laplace
    _device: torch.device

    def __init__(self, model: nn.Module, laplace: Laplace, reason: str = "") -> None:
        super().__init__(model)
        state, old = laplace.state, laplace.differentiator
        self.reason, self.output = reason, state.output
        self.own_likelihood = None if name_of(state.likelihood) else state.likelihood
        self._settings = type(laplace), old.knowledge.engine, old.memory_limit
        self._unchecked: list[weakref.ref[Tensor]] = []
        self._loaded: Tensor | None = None
        self._adopt(state, laplace.calibration)
        self.register_load_state_dict_post_hook(_after_loading)

    def check_on_first_call(self, originals: Iterable[Tensor]) -> None:
        """That the copy does not reach these tensors, where no example could show it sooner."""
        self._unchecked = [weakref.ref(each) for each in originals]

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if torch.compiler.is_exporting():
            raise SubnetlapError(
                f"This module cannot be exported, as {self.reason}. Fit a last layer, or "
                "calibrate Kronecker layers and call to_module(backward=False)."
            )
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._predict)(args, kwargs)
        return self._predict(args, kwargs)

    def extra_repr(self) -> str:
        return f"through predict, as {self.reason}"

    def converted(self) -> None:
        with locked(), torch.inference_mode(False):
            before = self._device
            self._adopt(self.laplace.state, self.laplace.calibration)
            if self._device != before:
                self.laplace = self.laplace.to(self._device)

    def get_extra_state(self) -> Tensor:
        state = replace(self.laplace.state, fingerprint=self._fingerprint, output_probe=None)
        with tempfile.TemporaryDirectory() as folder:
            checkpoint.write(path := Path(folder) / "posterior", state, self.laplace.calibration)
            return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """It is opened once the model's weights, which come later, have been loaded."""
        self._loaded = state

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with locked():  # a call in another thread swaps the model's tensors
            return super().state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        own: dict[str, Any] = {"laplace": None, "_unchecked": [], "_loaded": self.get_extra_state()}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _after_loading(self)

    def as_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        batch = next(self.laplace.inputs(self._as_data(args, kwargs), "Serve"))
        return batch.to(devices_of(self.model)[0])

    def _as_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One call's inputs, in a form that `predict` cannot take for anything else."""
        if not kwargs:
            return args[0] if len(args) == 1 and isinstance(args[0], Tensor) else iter([(args,)])
        if len(names := argument_names(self.model) if args else ()) < len(args):
            raise SubnetlapError(
                "The model's forward does not name its arguments, so pass them all by position, "
                "or all by keyword."
            )
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def _predict(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        if self._loaded is not None:
            raise SubnetlapError("Loading a state dict failed half-way; load a whole one.")
        if self._unchecked:
            originals = {id(each()) for each in self._unchecked if each() is not None}
            with own_modes(), modules_restored(self.model):
                require_no_use_of(originals, self.model, self.output, args, kwargs)
            self._unchecked = []
        leaves = tree_flatten((args, kwargs))[0] if torch.is_grad_enabled() else []
        differentiable = any(isinstance(each, Tensor) and each.requires_grad for each in leaves)
        prediction = self.laplace.predict(self._as_data(args, kwargs), Wanted(), differentiable)
        if (form := self.output.form) is None or self.output.head is not None:
            return _fields(prediction)
        return form.build([_fields(prediction[key]) for key in form.keys])

    def _adopt(self, state: FitState, calibration: Calibration | None) -> None:
        kind, engine, memory_limit = self._settings
        call = ModelCall(self.model, roles=InputRoles(state.inputs), output=state.output)
        differentiator = differentiator_for(state, call, engine, memory_limit)
        self.laplace = kind(state, differentiator, False, calibration, checks_model=False)
        self._fingerprint, self._device = Fingerprint.of(self.model), devices_of(self.model)[0]

    def _open(self, contents: Tensor) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "posterior").write_bytes(contents.to(CPU).numpy().tobytes())
            self._adopt(*checkpoint.read(path, self.model, self.own_likelihood, self.output))


def _fields(prediction: Any) -> dict[str, Tensor]:
    return {name: getattr(prediction, name) for name in FIELDS if hasattr(prediction, name)}


def _after_loading(module: GeneralModule, *_: Any) -> None:
    if module._loaded is not None:
        with locked(), torch.inference_mode(False):
            module._open(module._loaded)
        module._loaded = None
