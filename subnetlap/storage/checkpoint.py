"""A fit's state as a header and tensors, and back. docs/file-format.md describes them."""

from dataclasses import asdict, fields, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, TooLargeError
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.registry import LikelihoodLike, resolve
from ..likelihoods.saved import describe, restore
from ..model.calling import ModelCall
from ..model.fingerprint import Fingerprint
from ..model.known_inputs import KnownInputs
from ..model.output_probe import OutputProbe
from ..model.output_reader import OutputReader
from ..posterior.curvature import CurvatureSpec
from ..posterior.prior import Prior, per_weight
from ..posterior.state import FitState, Totals
from ..prediction.calibration import Calibration
from ..prediction.views import ViewCalibrations
from ..structures.per_weight import PerWeight
from ..structures.registry import STRUCTURES
from ..subnet import Subnet, of_tensors, parameter_shapes, parts_of
from ..support.devices import CPU, float64_device, is_out_of_memory, refuse_offloaded
from ..support.numbers import check_values
from ..support.saved import Saved
from ..types import FilePath
from .container import damaged, read_file, write_file
from .header import first_fault
from .saved_output import output_for, require_same_output

_SETTINGS = ("class_dim", "mc_samples", "seed", "clip")


def write(path: FilePath, state: FitState, calibration: Calibration | None) -> None:
    """In the oldest version that can hold the state, which the most releases can open."""
    spec, curvature, output = state.spec, state.curvature.saved(), state.output.saved()
    version = max(state.curvature.format_version, 2 if calibration or output else 1)
    version = max(version, spec.likelihood.format_version)
    updated, inputs = _updated(state), state.inputs.saved()
    version = max(version, 2 if updated.header or updated.tensors or inputs else 1)
    calibrated = calibration.saved() if calibration else Saved({}, {})
    weights, outputs = _weights(state, compact=version > 1), _outputs(state)
    fingerprint, output_probe = state.fingerprint, state.output_probe and state.output_probe.saved()
    header = {
        "fingerprint": {"architecture": fingerprint.architecture, "values": fingerprint.values},
        **({"tensor_digests": fingerprint.tensors} if fingerprint.tensors else {}),
        **({"witness": output_probe} if output_probe else {}),
        "subnet": state.subnet.counts,
        "structure": state.curvature.name,
        "may_switch": False,  # every file has these two, though only stored rows set them
        "segments": [],
        **weights.header,
        **curvature.header,
        **calibrated.header,
        **outputs.header,
        **updated.header,
        **({"output": output} if output else {}),
        **({"inputs": inputs} if inputs else {}),
        "likelihood": describe(spec.likelihood),
        "curvature": spec.kind,
        **{key: getattr(spec, key) for key in _SETTINGS},
        "arity": state.arity,
        "noise": state.noise,
        "temperature": state.temperature,
        "totals": asdict(state.totals),
        **({"reasons": state.reasons} if state.reasons else {}),
    }
    tensors = {**weights.tensors, **curvature.tensors, **outputs.tensors, **calibrated.tensors}
    write_file(path, version, header, {**tensors, **updated.tensors})


def read(
    path: FilePath, model: nn.Module, likelihood: LikelihoodLike | None, output: OutputReader
) -> tuple[FitState, Calibration | None]:
    parameter_shapes(model)
    refuse_offloaded(model)
    given = None if likelihood is None else resolve(likelihood)
    header, tensors = read_file(path)
    try:
        if fault := first_fault(header, tensors):
            raise damaged(path, fault)
        _check_model(_fingerprint(header), model, path)
        state, saved = _build(header, tensors, model, given), Saved(header, tensors)
        call = ModelCall(model, output=output_for(header.get("output"), output))
        state = replace(state, output=state.likelihood.labels.configure(call).output)
        require_same_output(header.get("output"), state.output, model, state.output_probe)
        if "views" in header:
            return state, cast(Calibration, ViewCalibrations.restore(saved, state))
        return state, Calibration.restore(saved, state) if "calibration" in header else None
    except (CheckpointError, TooLargeError):
        raise
    except (
        LookupError,
        ArithmeticError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
    ) as error:
        if is_out_of_memory(error):
            raise
        raise damaged(path, f"its header disagrees with its tensors ({error!r})") from error


def _weights(state: FitState, compact: bool) -> Saved:
    """The subnet and its prior. If `compact`, what holds for whole tensors is kept by tensor."""
    header: dict[str, Any] = {}
    tensors, parts = {}, parts_of(state.subnet)
    if compact and all(part.entries is None and isinstance(part.columns, slice) for part in parts):
        header["whole_tensors"] = [part.position for part in parts]
    else:
        tensors["indices"] = state.subnet.indices
    for name, values in (
        ("prior_precision", state.prior.precision),
        ("prior_mean", state.prior.mean),
    ):
        if compact and not values.is_scalar and not any(each.ndim for each in values.values):
            tensors[f"{name}_by_tensor"] = torch.stack(list(values.values))
        else:
            tensors[name] = values.tensor()
    if state.prior.patterns:
        header["prior_patterns"] = state.prior.patterns
    return Saved(header, tensors)


def _outputs(state: FitState) -> Saved:
    """The sums by output. A release that ignores them still has the whole posterior."""
    if state.residual_squares is None:
        return Saved({}, {})
    saved = state.curvature.saved_outputs()
    return Saved(saved.header, {**saved.tensors, "residual_squares": state.residual_squares})


def _updated(state: FitState) -> Saved:
    """What only an update sets. A reader that ignored it would give other numbers."""
    header = {"no_evidence": state.no_evidence} if state.no_evidence else {}
    return Saved(header, {} if state.shift is None else {"shift": state.shift})


def _prior(saved: Saved, subnet: Subnet) -> Prior:
    patterns = tuple(map(str, saved.header.get("prior_patterns", ())))
    if patterns and len(patterns) != len(parts_of(subnet)):
        raise KeyError("prior_patterns")
    precision, mean = (_prior_values(saved, f"prior_{n}", subnet) for n in ("precision", "mean"))
    return Prior(precision, mean, patterns)


def _subnet(saved: Saved, model: nn.Module) -> Subnet:
    if "indices" in saved.tensors:
        return Subnet.from_indices(model, saved.tensors["indices"])
    positions, count = saved.header["whole_tensors"], len(parameter_shapes(model))
    if positions != sorted(set(positions) & set(range(count))):
        raise KeyError("whole_tensors")
    return of_tensors(model, positions)


def _prior_values(saved: Saved, name: str, subnet: Subnet) -> PerWeight:
    if name in saved.tensors:
        return per_weight(name, saved.tensors[name], subnet)
    values = saved.shaped(f"{name}_by_tensor", len(parts_of(subnet)))
    check_values(name, values)
    return PerWeight(parts_of(subnet), values.double().unbind())


def _fingerprint(header: dict[str, Any]) -> Fingerprint:
    digests = {name: str(digest) for name, digest in header.get("tensor_digests", {}).items()}
    return Fingerprint(**header["fingerprint"], tensors=digests)


def _check_model(saved: Fingerprint, model: nn.Module, path: FilePath) -> None:
    found = Fingerprint.of(model)
    if saved.architecture != found.architecture:
        raise CheckpointError(
            f"{path} was fitted on another model: the architecture (the parameters' names or "
            "shapes) differs. Pass the model that it was fitted on."
        )
    if changed := saved.changed_in(found):
        raise CheckpointError(
            f"{path} was fitted on other weights: the architecture is the same, but the values or "
            f"dtype of the weights or buffers differ ({changed}). Load the state dict that it was "
            "fitted on."
        )


def _build(
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    model: nn.Module,
    given: FoldedLikelihood | None,
) -> FitState:
    saved = Saved(header, tensors)
    subnet, device = _subnet(saved, model), next(model.parameters()).device
    if list(subnet.counts.values()) != list(header["subnet"].values()):
        raise KeyError("subnet")
    likelihood = restore(header["likelihood"], given).at_noise_factor(header["noise"])
    curvature = STRUCTURES[header["structure"]](parts_of(subnet), float64_device(device))
    curvature.restore(saved, device)
    if (squares := tensors.get("residual_squares")) is not None:
        curvature.restore_outputs(saved, likelihood.noise.group_count(squares.shape), device)
    return FitState(
        subnet=subnet,
        theta=subnet.split(model)[0].to(CPU),
        fingerprint=_fingerprint(header),
        output_probe=OutputProbe.restored(header["witness"]) if "witness" in header else None,
        spec=CurvatureSpec(likelihood, header["curvature"], **{k: header[k] for k in _SETTINGS}),
        curvature=curvature,
        prior=_prior(saved, subnet),
        temperature=header["temperature"],
        totals=Totals(*(header["totals"][each.name] for each in fields(Totals))),
        arity=header.get("arity", 0),
        reasons=tuple(map(str, header.get("reasons", ()))),
        residual_squares=squares,
        shift=saved.shaped("shift", len(subnet)) if "shift" in tensors else None,
        no_evidence=header.get("no_evidence", ""),
        inputs=KnownInputs.restored(header.get("inputs", {})),
    )
