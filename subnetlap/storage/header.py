"""The values that a file's header and sums may hold. A checksum only shows that they are unchanged.

Whether they fit each other and the model is checked as the state is built.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..likelihoods.registry import LIKELIHOODS
from ..posterior.curvature import CURVATURES
from ..structures.kron.factors import FACTORS
from ..structures.registry import STRUCTURES

# A test of the value, a dict with a rule for each key, or a list of the rule for all items.
Rule = Callable[[Any], bool] | dict[str, "Rule"] | list["Rule"]

_DEEPEST = 64
_MOST_HEADS = 2**16
_SUMS = "curvature", "rows.", "layers.", "outputs.", "residual_squares", "shift", "novelty."


def _number(value: Any) -> bool:
    return type(value) is float and math.isfinite(value) or _integer(value) and abs(value) < 1e308


def _integer(value: Any) -> bool:
    return type(value) is int


def _count(value: Any) -> bool:
    return _integer(value) and value >= 0


def _size(value: Any) -> bool:
    return _integer(value) and 0 < value < 2**63


def _positive(value: Any) -> bool:
    return _number(value) and value > 0


def _not_negative(value: Any) -> bool:
    return _number(value) and value >= 0


def _flag(value: Any) -> bool:
    return type(value) is bool


def _text(value: Any) -> bool:
    return type(value) is str


def _one_of(names: Any) -> Rule:
    return lambda value: _text(value) and value in names


def _or_null(rule: Rule) -> Rule:
    return lambda value: value is None or not any(_faults("", value, rule))


def _by_name(test: Callable[[Any], bool]) -> Rule:
    return lambda value: type(value) is dict and all(map(test, value.values()))


def _noises(value: Any) -> bool:
    return bool(value) and all(map(_noises, value)) if type(value) is list else _positive(value)


def _factor(value: Any) -> bool:
    rule: Rule = {"kind": _one_of(FACTORS), "order": _size, "columns": _size}
    if any(_faults("", value, rule)):
        return False
    order, columns = value["order"], value["columns"]
    fitting = {
        "whole": columns == order,
        "diagonal": columns == 1,
        "sketched": 1 < columns <= order,
    }
    return fitting[value["kind"]]


def _likelihood(value: Any) -> bool:
    return _text(value) and value in (*LIKELIHOODS, "custom")


def _key(value: Any) -> bool:
    return _text(value) or _integer(value)


_ONE_OUTPUT: dict[str, Rule] = {"key": _key, "function": _text, "digest": _text}
_WEIGHTS = _or_null([_not_negative])
_LIKELIHOOD: dict[str, Rule] = {
    "name": _likelihood,
    "type": _text,
    "options": {
        "weight": _WEIGHTS,
        "pos_weight": _WEIGHTS,
        "ignore_index": _or_null(_number),
        "pattern": _noises,
        "typical": _positive,
    },
}
_HEADER: dict[str, Rule] = {
    "fingerprint": {"architecture": _text, "values": _text},
    "tensor_digests": _by_name(_text),
    "witness": {"shape": [_count], "outputs": [_number], "tolerance": _positive},
    "subnet": _by_name(_size),
    "whole_tensors": [_count],
    "structure": _one_of(STRUCTURES),
    "may_switch": _flag,
    "segments": [[_size]],
    "layers": [
        {
            "tensors": [_count],
            "form": _or_null({"inputs_first": _flag, "groups": _size}),
            "left": _factor,
            "right": _factor,
            "tied": _flag,
        }
    ],
    "likelihood": {
        **_LIKELIHOOD,
        "name": lambda value: value == "heads" or _likelihood(value),
        "heads": [_LIKELIHOOD],
        "keys": [_key],
        "length": _or_null(lambda value: _size(value) and value <= _MOST_HEADS),
        "axes": [_or_null(_size)],
    },
    "output": {**_ONE_OUTPUT, "answer_tokens": [_count], "names": [_text], "parts": [_ONE_OUTPUT]},
    "inputs": {
        "shared": _by_name(_count),
        "columns": _by_name(lambda names: type(names) is list and all(map(_text, names))),
        "whole": _flag,
    },
    "curvature": _one_of(CURVATURES),
    "class_dim": _or_null(_integer),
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
    "reasons": [_text],
    "no_evidence": _text,
    "prior_patterns": [_text],
    "segment_outputs": [[_count]],
    "calibration": {
        "scale": _positive,
        "onset": _number,
        "strength": _not_negative,
        "ridges": [_positive],
        "rival_scale": _positive,
    },
    "forward_only": {
        "layers": [_count],
        "last": _or_null(_count),
        "ridge": _positive,
        "noise": _positive,
        "scale": _positive,
        "onset": _number,
        "strength": _not_negative,
    },
    "held_back": {"axis": _or_null(_integer), "shape": _or_null([_count]), "tables": [_text]},
}
_HEADER["views"] = [dict(_HEADER)]


def first_fault(header: Any, tensors: Mapping[str, Tensor]) -> str | None:
    """In words, a value that no fit writes. Keys that are absent or unknown are not judged."""
    if _is_deeper(header, _DEEPEST):
        return "its header is nested more deeply than any fit's"
    for name in _faults("header", header, _HEADER):
        return f"its {name} has a value that no fit writes"
    for name, tensor in tensors.items():
        own = re.sub(r"^views\.\d+\.", "", name)
        if own.startswith(_SUMS) and not _is_a_sum(own, tensor):
            return f"its tensor {name} has a dtype or values that no fit writes"
    if header.get("structure") == "diag" and (tensors["curvature"] < 0).any():
        return "its header disagrees with its tensors, as a diagonal curvature is never negative"
    return None


def _faults(name: str, value: Any, rule: Rule) -> Iterator[str]:
    if isinstance(rule, dict) and type(value) is dict:
        for key in (key for key in rule if key in value):
            yield from _faults(f"{name}.{key}", value[key], rule[key])
    elif isinstance(rule, list) and type(value) is list:
        for index, item in enumerate(value):
            yield from _faults(f"{name}[{index}]", item, rule[0])
    elif not (callable(rule) and rule(value)):
        yield name or "value"


def _is_deeper(value: Any, levels: int) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    return any(not levels or _is_deeper(item, levels - 1) for item in items)


def _is_a_sum(name: str, tensor: Tensor) -> bool:
    if name.endswith("classes"):
        return not tensor.is_floating_point()
    dtypes = (torch.float32, torch.float64) if name.startswith("rows.") else (torch.float64,)
    if tensor.dtype not in dtypes:
        return False
    is_count = name.endswith(("positions", "squares"))
    low, high = map(float, torch.aminmax(tensor)) if tensor.numel() else (0, 0)
    return math.isfinite(low) and math.isfinite(high) and (low >= 0 or not is_count)
