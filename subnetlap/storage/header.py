"""The values that a file's header and sums may hold. A checksum only shows that they are unchanged.

A new key needs no entry in `_HEADER`, but one line there has its value checked on loading. Whether
the values fit each other and the model is checked as the parts are read.
"""

import math
import re
from collections.abc import Callable, Container, Mapping

import torch
from torch import Tensor

from ..adaptation.report import ASSUMED
from ..likelihoods.registry import LIKELIHOODS
from ..posterior.curvature import CURVATURES
from ..structures.kron.factors import FACTORS
from ..structures.registry import STRUCTURES
from .container import Json

# The value's exact type, a test of it, a dict with a rule for each key, or [a rule for all items].
Rule = type | Callable[[Json], bool] | dict[str, "Rule"] | list["Rule"]

_DEEPEST = 64
_MOST_HEADS = 2**16
_MOST_CLASSES = 2**24  # float32 tells no more apart
# How the names of the tensors that hold sums over the data begin.
_SUMS = "curvature", "rows.", "layers.", "outputs.", "residual_", "shift", "novelty."


def _number(value: Json) -> bool:
    if type(value) is int:
        return abs(value) < 1e308
    return type(value) is float and math.isfinite(value)


def _count(value: Json) -> bool:
    return type(value) is int and value >= 0


def _size(value: Json) -> bool:
    return type(value) is int and 0 < value < 2**63


def _positive(value: Json) -> bool:
    return _number(value) and value > 0


def _not_negative(value: Json) -> bool:
    return _number(value) and value >= 0


def _share(value: Json) -> bool:
    return _number(value) and 0 <= value <= 1


def _key(value: Json) -> bool:
    return type(value) in (str, int)


def _noises(value: Json) -> bool:
    if type(value) is list:
        return bool(value) and all(map(_noises, value))
    return _positive(value)


def _factor(value: Json) -> bool:
    if not _obeys(value, {"kind": _one_of(FACTORS), "order": _size, "columns": _size}):
        return False
    fewest = {"whole": value["order"], "diagonal": 1, "sketched": 2}[value["kind"]]
    most = 1 if value["kind"] == "diagonal" else value["order"]
    return bool(fewest <= value["columns"] <= most)


def _one_of(names: Container[str], *more: str) -> Rule:
    return lambda value: type(value) is str and (value in names or value in more)


def _or_null(rule: Rule) -> Rule:
    return lambda value: value is None or _obeys(value, rule)


def _by_name(rule: Rule) -> Rule:
    return lambda value: type(value) is dict and _obeys(list(value.values()), [rule])


_ONE_OUTPUT: dict[str, Rule] = {"key": _key, "function": str, "digest": str}
_ADJUSTMENT: dict[str, Rule] = {
    "scale": _positive,
    "onset": _number,
    "strength": _not_negative,
    "full_share": _not_negative,
}
_WEIGHTS = _or_null([_not_negative])
_LIKELIHOOD: dict[str, Rule] = {
    "name": _one_of(LIKELIHOODS, "custom"),
    "type": str,
    "options": {
        "weight": _WEIGHTS,
        "pos_weight": _WEIGHTS,
        "ignore_index": _or_null(_number),
        "pattern": _noises,
        "typical": _positive,
    },
}
_ACTIVATIONS: dict[str, Rule] = {
    "layers": [{"position": _count, "width": _size, "is_pooled": bool}],
    "summary_width": _size,
    "embedding_width": _size,
}
_HELD_BACK: dict[str, Rule] = {
    "axis": _or_null(int),
    "shape": _or_null([_count]),
    "classes": _or_null(lambda value: _size(value) and value <= _MOST_CLASSES),
    "tables": [str],
    "is_adapted": bool,
}
_HEADER: dict[str, Rule] = {
    "fingerprint": {"architecture": str, "values": str},
    "tensor_digests": _by_name(str),
    "parameter_shapes": _by_name([_count]),
    "idle_tensors": [str],
    "witness": {"shape": [_count], "outputs": [_number], "tolerance": _positive},
    "subnet": _by_name(_size),
    "whole_tensors": [_count],
    "structure": _one_of(STRUCTURES),
    "may_switch": bool,
    "segments": [[_size]],
    "layers": [
        {
            "tensors": [_count],
            "form": _or_null({"inputs_first": bool, "groups": _size}),
            "left": _factor,
            "right": _factor,
            "tied": bool,
        }
    ],
    "likelihood": {
        **_LIKELIHOOD,
        "name": _one_of(LIKELIHOODS, "custom", "heads"),
        "heads": [_LIKELIHOOD],
        "keys": [_key],
        "length": _or_null(lambda value: _size(value) and value <= _MOST_HEADS),
        "axes": [_or_null(_size)],
    },
    "output": {**_ONE_OUTPUT, "answer_tokens": [_count], "names": [str], "parts": [_ONE_OUTPUT]},
    "inputs": {
        "shared": _by_name(_count),
        "columns": _by_name([str]),
        "whole": bool,
    },
    "curvature": _one_of(CURVATURES),
    "class_dim": _or_null(int),
    "mc_samples": _size,
    "seed": _count,
    "clip": _or_null(_positive),
    "arity": _count,
    "noise": _positive,
    "temperature": _positive,
    "totals": {
        "examples": _size,
        "outputs": _count,
        "log_likelihood": lambda value: _number(value) or value == -math.inf,
        "squares": _not_negative,
        "output_squares": _not_negative,
        "direction_squares": _not_negative,
        "drawn": _count,
    },
    "reasons": [str],
    "is_default": bool,
    "may_skip_root": bool,
    "activations": _ACTIVATIONS,
    "no_evidence": str,
    "prior_patterns": [str],
    "segment_outputs": [[_count]],
    "calibration": {
        **_ADJUSTMENT,
        "ridges": [_positive],
        "rival_scale": _positive,
        "reads_variance": bool,
    },
    "forward_only": {
        "layers": [_count],
        "last": _or_null(_count),
        "ridge": _positive,
        "noise": _positive,
        **_ADJUSTMENT,
        "novelty_scores": [str],
        "activations": _ACTIVATIONS,
        "held_back": _HELD_BACK,
    },
    "novelty_scores": [str],
    "held_back": _HELD_BACK,
    "adapted_from": [_ADJUSTMENT],
    "shift_report": {
        "p_value": _share,
        "accuracy": _share,
        "accuracy_error": _share,
        "calibration_accuracy": _share,
        "examples": _size,
        "assumed": _one_of(ASSUMED),
        "action": str,
    },
}
_HEADER["views"] = [dict(_HEADER)]


def first_fault(header: Json, tensors: Mapping[str, Tensor]) -> str | None:
    """Describe a value that no fit writes, if there is one. Absent and unknown keys pass."""
    if _is_deeper(header, _DEEPEST):
        return "its header is nested more deeply than any fit's"
    place = _first_breach(header, _HEADER, "header")
    if place:
        return f"its {place} has a value that no fit writes"
    for name, tensor in tensors.items():
        name_in_view = re.sub(r"^views\.\d+\.", "", name)
        if name_in_view.startswith(_SUMS) and not _is_a_sum(name_in_view, tensor):
            return f"its tensor {name} has a dtype or values that no fit writes"
    if header.get("structure") == "diag" and (tensors["curvature"] < 0).any():
        return "its header disagrees with its tensors, as a diagonal curvature is never negative"
    return None


def _obeys(value: Json, rule: Rule) -> bool:
    return _first_breach(value, rule, "value") is None


def _first_breach(value: Json, rule: Rule, place: str) -> str | None:
    """The path, such as `header.layers[0].tied`, of the first entry that breaks its rule."""
    if isinstance(rule, dict) and type(value) is dict:
        entries = [(value[key], rule[key], f"{place}.{key}") for key in rule if key in value]
    elif isinstance(rule, list) and type(value) is list:
        entries = [(item, rule[0], f"{place}[{index}]") for index, item in enumerate(value)]
    elif isinstance(rule, type):
        return None if type(value) is rule else place
    else:
        return None if callable(rule) and rule(value) else place
    breaches = [_first_breach(*entry) for entry in entries]
    return next(filter(None, breaches), None)


def _is_deeper(value: Json, levels: int) -> bool:
    if type(value) is dict:
        value = list(value.values())
    return type(value) is list and any(not levels or _is_deeper(item, levels - 1) for item in value)


def _is_a_sum(name: str, tensor: Tensor) -> bool:
    if name.endswith("classes"):
        return not tensor.is_floating_point()
    dtypes = (torch.float32, torch.float64) if name.startswith("rows.") else (torch.float64,)
    if tensor.dtype not in dtypes:
        return False
    may_be_negative = not name.endswith(("positions", "squares", "residual_counts"))
    low, high = map(float, torch.aminmax(tensor)) if tensor.numel() else (0, 0)
    return math.isfinite(low) and math.isfinite(high) and (low >= 0 or may_be_negative)
