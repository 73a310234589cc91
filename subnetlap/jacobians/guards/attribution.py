"""The attribution guard: row b of each layer's cotangent belongs to example b."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...support.devices import send
from ..engines.layerwise import Recording
from ..engines.recorder import TappedOutput
from .agreement import random_direction
from .faults import Faults, failures_as_faults, faults_for

_Norms = Mapping[TappedOutput, Tensor]


class AttributionGuard:
    """Checks recorded passes, and remembers which graphs have passed for inputs of which form."""

    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def check_if_new(self, recording: Recording) -> Faults:
        """Check a chunk unless its like has passed. A graph that may move examples always is."""
        if len(recording.batch) == 1 or not recording.uses:
            return {}
        if recording.graph.may_move_examples:
            return self.check(recording)
        if len(recording.batch) > 4 and _key(recording) not in self._passed:
            # If they pass, two examples stand for all that have their graph.
            self.check(replace(recording, batch=recording.batch[:2], differentiable=False))
        return {} if _key(recording) in self._passed else self.check(recording)

    def check(self, recording: Recording, norms: _Norms | None = None) -> Faults:
        """The tensors that fail. `norms` are the cotangents' for `random_direction`, if known."""
        if len(recording.batch) == 1:
            return {}
        faults: Faults = {}
        with failures_as_faults(recording.parts, faults):
            misplaced, conclusive = _scale_each_example(recording, norms)
            faults |= misplaced
            if conclusive and not faults and not recording.uncovered:
                self._passed.add(_key(recording))
        return faults


def _key(recording: Recording) -> Hashable:
    return recording.batch.form, recording.graph.signature


def _scale_each_example(recording: Recording, norms: _Norms | None) -> tuple[Faults, bool]:
    """Scaling one example's direction must scale that row of every cotangent alike.

    The scales are powers of two, which rounding leaves exact. The flag says whether that showed
    anything, which it does not for a layer whose cotangents are zero.
    """
    outputs = recording.outputs
    examples = len(recording.batch)
    most = 2 if outputs.dtype == torch.float16 else 12
    exponents = np.random.default_rng(examples).permutation(examples) * 7 % (2 * most + 1) - most
    scales = send(torch.from_numpy(2.0**exponents).to(outputs.dtype), outputs.device)
    direction = random_direction(outputs)
    norms = norms or recording.cotangent_norms(direction)
    scaled = recording.cotangent_norms(direction.scaled(scales))
    tolerance = 1e-3 if torch.finfo(outputs.dtype).bits > 16 else 0.1
    flags = []
    for tapped, norm in norms.items():
        wanted = norm.to(scales.device).nan_to_num(0, 0, 0)
        gap = (scaled[tapped].to(scales.device) / scales).nan_to_num(0, 0, 0) - wanted
        wrong = (gap.abs() > tolerance * (wanted + wanted.max() / 100)).any()
        flags.append(torch.stack([wrong, (wanted > 0).sum() >= 2]))
    verdicts = torch.stack(flags).tolist() if flags else []  # one wait for the device
    failed = [tapped for tapped, (wrong, _) in zip(norms, verdicts, strict=True) if wrong]
    parts = [use.part for tapped in failed for use in tapped.uses]
    faults = faults_for(parts, "axis 0 of its layer's output is not the example")
    return faults, all(conclusive for _, conclusive in verdicts)
