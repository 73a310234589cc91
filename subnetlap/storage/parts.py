"""A posterior as a header and tensors, and back, one part at a time.

Each part's writer says which format version it needs. Its reader stands below it, unless the
entries are plain fields, which `read_parts` takes itself. Structures, likelihoods and calibrations
write and read their own entries, so a new one needs no change here. A reader raises a KeyError for
entries that do not fit each other.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..activations.statistics import ActivationStatistics
from ..data.seen import SeenExamples
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.saved import describe, restore
from ..model.calling import ModelCall
from ..model.known_inputs import KnownInputs
from ..model.output_reader import OutputReader
from ..posterior.curvature import CurvatureSpec
from ..posterior.prior import Prior, per_weight
from ..posterior.state import FitState, Totals
from ..prediction.calibration import Calibration
from ..prediction.views import AnyCalibration, ViewCalibrations
from ..structures.base import Structure
from ..structures.noise_groups import by_noise_group
from ..structures.per_weight import PerWeight
from ..structures.registry import STRUCTURES
from ..subnet import Subnet, of_tensors, parameter_shapes, parts_of, tensor_count
from ..support.devices import CPU, float64_device
from ..support.numbers import check_values
from ..support.saved import Saved
from .saved_model import SavedModel, model_entries
from .saved_output import read_output

_SETTINGS = ("class_dim", "mc_samples", "seed", "clip")  # fields of `CurvatureSpec`


class Part(NamedTuple):
    """Entries of a file, and the oldest format version whose readers get their numbers right."""

    version: int
    header: Mapping[str, object] = {}
    tensors: Mapping[str, Tensor] = {}


def write_parts(state: FitState, calibration: AnyCalibration | None) -> Part:
    """Join all of a posterior's parts, in the oldest version that can hold them."""
    rest = [
        _write_curvature(state),
        _write_calibration(calibration),
        _write_shares(state),
        _write_activations(state),
        Part(1, tensors=state.seen.saved()),  # only checks on data read them
        _write_update(state),
        _write_call(state),
        _write_settings(state),
    ]
    # The compact forms need version 2, and are not worth it alone.
    compact = any(part.version > 1 for part in rest)
    parts = [
        Part(1, _unless_empty(**model_entries(state))),
        _write_subnet(state, compact),
        _write_prior(state, compact),
        *rest,
    ]
    return Part(
        max(part.version for part in parts),
        {key: value for part in parts for key, value in part.header.items()},
        {name: tensor for part in parts for name, tensor in part.tensors.items()},
    )


def read_parts(
    saved: Saved,
    source: str,
    model: nn.Module,
    likelihood: FoldedLikelihood | None,
    output: OutputReader,
) -> tuple[FitState, AnyCalibration | None]:
    """Undo `write_parts`. `likelihood` and `output` are those passed to `load`."""
    device = next(model.parameters()).device
    fitted_model = SavedModel.of(saved, model, source)
    saved, fingerprint = fitted_model.for_present_model(saved)
    subnet = _read_subnet(saved, model)
    shift = saved.shaped("shift", len(subnet)) if "shift" in saved.tensors else None
    state = FitState(
        subnet=subnet,
        theta=subnet.split(model)[0].to(CPU),
        fingerprint=fingerprint,
        output_probe=fitted_model.probe,
        spec=_read_spec(saved, likelihood),
        curvature=_read_curvature(saved, subnet, device),
        prior=_read_prior(saved, subnet),
        temperature=saved.header["temperature"],
        arity=saved.header.get("arity", 0),
        totals=Totals(*(saved.header["totals"][field.name] for field in fields(Totals))),
        reasons=tuple(saved.header.get("reasons", ())),
        is_default=saved.header.get("is_default", False),
        may_skip_root=saved.header.get("may_skip_root", False),
        seen=SeenExamples.restored(saved.tensors),
        activations=ActivationStatistics.restore(saved, tensor_count(subnet)),
        shift=shift,
        no_evidence=saved.header.get("no_evidence", ""),
        inputs=KnownInputs.restored(saved.header.get("inputs", {})),
    )
    state = _read_shares(saved, state, device)
    state = replace(state, output=read_output(saved.header.get("output"), output, state, model))
    fitted_model.require_same_function(ModelCall(model, output=state.output))
    return state, _read_calibration(saved, state)


def _unless_empty(**entries: object) -> dict[str, object]:
    return {key: value for key, value in entries.items() if value}


# The subnet and its prior. In compact form, what holds for whole tensors is kept by tensor.


def _write_subnet(state: FitState, compact: bool) -> Part:
    header: dict[str, object] = {"subnet": state.subnet.counts, "structure": state.curvature.name}
    # Every file has these two next, though only a curvature of stored rows sets them.
    header |= {"may_switch": False, "segments": []}
    parts = parts_of(state.subnet)
    if compact and all(part.entries is None and isinstance(part.columns, slice) for part in parts):
        return Part(2, header | {"whole_tensors": [part.position for part in parts]})
    return Part(1, header, {"indices": state.subnet.indices})


def _read_subnet(saved: Saved, model: nn.Module) -> Subnet:
    if "indices" in saved.tensors:
        subnet = Subnet.from_indices(model, saved.tensors["indices"])
    else:
        positions = saved.header["whole_tensors"]
        if positions != sorted(set(positions) & set(range(len(parameter_shapes(model))))):
            raise KeyError("whole_tensors")
        subnet = of_tensors(model, positions)
    if list(subnet.counts.values()) != list(saved.header["subnet"].values()):
        raise KeyError("subnet")
    return subnet


def _write_prior(state: FitState, compact: bool) -> Part:
    prior = state.prior
    tensors = {}
    for name, values in {"prior_precision": prior.precision, "prior_mean": prior.mean}.items():
        if compact and not values.is_scalar and not any(value.ndim for value in values.values):
            tensors[f"{name}_by_tensor"] = torch.stack(list(values.values))
        else:
            tensors[name] = values.tensor()
    return Part(2 if compact else 1, _unless_empty(prior_patterns=prior.patterns), tensors)


def _read_prior(saved: Saved, subnet: Subnet) -> Prior:
    parts = parts_of(subnet)

    def read(name: str) -> PerWeight:
        if name in saved.tensors:
            return per_weight(name, saved.tensors[name], subnet)
        values = saved.shaped(f"{name}_by_tensor", len(parts))
        check_values(name, values)
        return PerWeight(parts, values.double().unbind())

    patterns = tuple(saved.header.get("prior_patterns", ()))
    if patterns and len(patterns) != len(parts):
        raise KeyError("prior_patterns")
    return Prior(read("prior_precision"), read("prior_mean"), patterns)


# The curvature, and each noise group's share of it. A reader may ignore the shares.


def _write_curvature(state: FitState) -> Part:
    saved = state.curvature.saved()
    return Part(state.curvature.format_version, saved.header, saved.tensors)


def _read_curvature(saved: Saved, subnet: Subnet, device: torch.device) -> Structure:
    curvature = STRUCTURES[saved.header["structure"]](parts_of(subnet), float64_device(device))
    curvature.restore(saved, device)
    return curvature


def _write_shares(state: FitState) -> Part:
    sums = state.residual_squares
    if sums is None:
        return Part(1)
    saved = by_noise_group(state.curvature).saved_shares()
    if state.likelihood.noise.group_shape:  # heads have always kept their counts
        return Part(1, saved.header, {**saved.tensors, "residual_squares": sums})
    squares, counts = sums.unbind(dim=-1)
    tensors = {**saved.tensors, "residual_squares": squares.contiguous()}
    if torch.equal(counts, _even_counts(squares, state)):
        return Part(1, saved.header, tensors)
    return Part(3, saved.header, {**tensors, "residual_counts": counts.contiguous()})


def _read_shares(saved: Saved, state: FitState, device: torch.device) -> FitState:
    sums = saved.tensors.get("residual_squares")
    if sums is None:
        return state
    if not state.likelihood.noise.group_shape:
        counts = _even_counts(sums, state)
        if "residual_counts" in saved.tensors:
            counts = saved.shaped("residual_counts", *sums.shape)
        sums = torch.stack([sums, counts], dim=-1)
    by_noise_group(state.curvature).restore_shares(saved, sums[..., 0].numel(), device)
    return replace(state, residual_squares=sums)


def _even_counts(squares: Tensor, state: FitState) -> Tensor:
    """How many residuals each output has, if no target was missing."""
    return torch.full_like(squares, state.totals.outputs / max(1, squares.numel()))


# The data's activations. Only a calibration reads them, so an older reader may ignore them.


def _write_activations(state: FitState) -> Part:
    if state.activations is None:
        return Part(1)
    saved = state.activations.saved()
    return Part(1, saved.header, saved.tensors)


# The calibration. An older reader would predict without it, or without some of it.


def _write_calibration(calibration: AnyCalibration | None) -> Part:
    if calibration is None:
        return Part(1)
    saved = calibration.saved()
    return Part(3, saved.header, saved.tensors)


def _read_calibration(saved: Saved, state: FitState) -> AnyCalibration | None:
    if "views" in saved.header:
        return ViewCalibrations.restore(saved, state)
    # Any trace of one counts, so that a file which has lost the rest is refused.
    is_calibrated = "calibration" in saved.header or "held_back" in saved.header
    return Calibration.restore(saved, state) if is_calibrated else None


# What only an update sets


def _write_update(state: FitState) -> Part:
    header = _unless_empty(no_evidence=state.no_evidence)
    tensors = {} if state.shift is None else {"shift": state.shift}
    return Part(2 if header or tensors else 1, header, tensors)


# How the model is called, and which of its outputs is read


def _write_call(state: FitState) -> Part:
    header = _unless_empty(output=state.output.saved(), inputs=state.inputs.saved())
    return Part(2 if header else 1, header)


# The fit's settings, and what it saw and chose


def _write_settings(state: FitState) -> Part:
    spec = state.spec
    header: dict[str, object] = {"likelihood": describe(spec.likelihood), "curvature": spec.kind}
    header |= {key: vars(spec)[key] for key in _SETTINGS}
    header |= {"arity": state.arity, "noise": state.noise, "temperature": state.temperature}
    history = _unless_empty(
        totals=asdict(state.totals),
        reasons=state.reasons,
        is_default=state.is_default,
        may_skip_root=state.may_skip_root,
    )
    return Part(spec.likelihood.format_version, header | history)


def _read_spec(saved: Saved, likelihood: FoldedLikelihood | None) -> CurvatureSpec:
    header = saved.header
    likelihood = restore(header["likelihood"], likelihood).at_noise_factor(header["noise"])
    return CurvatureSpec(likelihood, header["curvature"], **{key: header[key] for key in _SETTINGS})
