"""A saved posterior for a model that has gained or lost parameters which the fit never read.

A posterior knows weights by their places in `model.parameters()`, and those places have moved.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from ..model.adapters import as_unwrapped
from ..model.changes import folded
from ..model.fingerprint import Fingerprint, architecture_of
from ..support.devices import CPU
from ..support.saved import Saved
from .container import Json

_UNSEEN = "new"  # in place of a digest, for a tensor that came after the fit

_Shapes = Mapping[str, Sequence[int]]


def renamed(fitted: Fingerprint, now: Fingerprint) -> Fingerprint:
    """The fit's fingerprint under the present names, as a new adapter renames what it wraps."""
    if architecture_of(fitted.shapes) != fitted.architecture:  # an older file has no shapes
        return fitted
    arrivals = {as_unwrapped(name): name for name in now.tensors if name not in fitted.tensors}

    def present(name: str) -> str:
        return name if name in now.tensors else arrivals.get(as_unwrapped(name), name)

    shapes = {present(name): shape for name, shape in fitted.shapes.items()}
    return replace(
        fitted,
        architecture=architecture_of(shapes),
        tensors={present(name): digest for name, digest in fitted.tensors.items()},
        shapes=shapes,
        idle=frozenset(map(present, fitted.idle)),
    )


def renumbered(
    saved: Saved, fitted: Fingerprint, now: Fingerprint
) -> tuple[Saved, Fingerprint] | None:
    """The entries and the fingerprint for the parameters as they are `now`.

    None if the model lacks or has reshaped one that the fit needs, or has them in another order.
    """
    shapes = fitted.shapes or {key: now.shapes[key] for key in fitted.tensors if key in now.shapes}
    if architecture_of(shapes) != fitted.architecture:
        return None
    kept = {name for name in shapes if now.shapes.get(name) == shapes[name]}
    places = {name: place for place, name in enumerate(now.shapes)}
    moves = {old: places[name] for old, name in enumerate(shapes) if name in kept}
    may_go = fitted.idle.union(folded(fitted, now))
    if list(moves.values()) != sorted(moves.values()) or shapes.keys() - may_go - kept:
        return None
    tensors = dict(saved.tensors)
    try:
        header = _moved_header(saved.header, moves)
        if "indices" in tensors:
            tensors["indices"] = _moved_indices(tensors["indices"], shapes, now.shapes, moves)
    except KeyError:  # the posterior is over a tensor that is gone
        return None
    return Saved(header, tensors), _for_parameters_of(now, fitted)


def _moved_header(header: Mapping[str, Json], moves: Mapping[int, int]) -> dict[str, Json]:
    """A header, or a view's, with every entry moved that holds a weight's position."""
    moved = dict(header)
    if "whole_tensors" in header:
        moved["whole_tensors"] = [moves[position] for position in header["whole_tensors"]]
    if "activations" in header:
        layers = header["activations"]["layers"]
        layers = [layer | {"position": moves[layer["position"]]} for layer in layers]
        moved["activations"] = header["activations"] | {"layers": layers}
    if "forward_only" in header:
        entry = _moved_header(header["forward_only"], moves)
        if "layers" in entry:
            entry["layers"] = [moves[position] for position in entry["layers"]]
        if entry.get("last") is not None:
            entry["last"] = moves[entry["last"]]
        moved["forward_only"] = entry
    if "views" in header:
        moved["views"] = [_moved_header(view, moves) for view in header["views"]]
    return moved


def _moved_indices(indices: Tensor, old: _Shapes, new: _Shapes, moves: Mapping[int, int]) -> Tensor:
    """Flat indices (S,) into the `old` parameters, as indices into the `new` ones."""
    old_starts = _starts(old)
    new_starts = _starts(new)
    owners = torch.bucketize(indices, torch.tensor(old_starts, device=CPU), right=True) - 1
    positions, inverse = owners.unique(return_inverse=True)
    shifts = [new_starts[moves[at]] - old_starts[at] for at in positions.tolist()]
    return indices + torch.tensor(shifts, device=CPU)[inverse]


def _starts(shapes: _Shapes) -> list[int]:
    return [0, *accumulate(map(math.prod, shapes.values()))]


def _for_parameters_of(now: Fingerprint, fitted: Fingerprint) -> Fingerprint:
    """The fit's digests in the layout of `now`. New tensors are idle, and match no values."""
    new = [name for name in fitted.differing(now) if name not in fitted.tensors]
    digests = {name: digest for name, digest in fitted.tensors.items() if name in now.tensors}
    digests |= dict.fromkeys(new, _UNSEEN)
    digests |= {name: now.tensors[name] for name in folded(fitted, now) if name in now.tensors}
    idle = fitted.idle.union(new).intersection(digests)
    return replace(now, values=fitted.values, tensors=digests, idle=idle)
