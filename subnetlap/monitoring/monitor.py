"""The monitor as a user sees it."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..decisions.guarantees import Guarantees
from ..errors import SubnetlapError, warn
from ..support.devices import CPU
from .answers import Answer
from .detector import Detector
from .history import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AT_ONCE = 128  # requests, each of which is compared with all the others
_SAME_P_VALUE = 1e-4
_NEVER = -1


@dataclass(eq=False)
class _Watch:
    """The test for the answers of one novelty, such as a head's or that of `backward=False`."""

    detector: Detector
    history: History = field(default_factory=History)
    alarm_at: int = _NEVER
    change_began: int = _NEVER

    def update(self, novelties: np.ndarray, log_threshold: float) -> None:
        first = self.history.requests
        # The random numbers go by the requests' own numbers, so batches change nothing.
        uniforms = np.random.Generator(np.random.PCG64(0).advance(first)).random(len(novelties))
        log_sums, runs = self.detector.update(novelties, uniforms)
        self.history.add(novelties, log_sums)
        crossings = np.flatnonzero(log_sums >= log_threshold)
        if self.alarm_at == _NEVER and len(crossings):
            self.alarm_at = first + int(crossings[0])
            self.change_began = self.alarm_at + 1 - max(1, int(runs[crossings[0]]))

    def entries(self) -> list[tuple[object, str]]:
        """The owner and the name of each number or array in the state."""
        parts = [
            (part, each.name) for part in (self.detector, self.history) for each in fields(part)
        ]
        return [*parts, (self, "alarm_at"), (self, "change_began")]


class Monitor:
    """Watches a stream of answers for a shift in the inputs. Make one with `Laplace.monitor`.

    Requests are numbered from 0, since the monitor was made or reset. It is not for several
    threads at once.
    """

    def __init__(
        self, candidates: Sequence[Guarantees], false_alarm_every: float, takes_mask: bool
    ) -> None:
        is_number = isinstance(false_alarm_every, numbers.Real)
        if not is_number or not 1 < false_alarm_every < math.inf:
            raise SubnetlapError(
                f"false_alarm_every must be a number above 1; got {false_alarm_every!r}."
            )
        self._threshold = float(false_alarm_every)
        self._takes_mask = takes_mask
        self._rules = [guarantees.p_value_rule() for guarantees in candidates]
        self._usual = [guarantees.example_novelties().numpy() for guarantees in candidates]
        self._warned: set[str] = set()
        self.reset()

    @property
    def requests(self) -> int:
        """How many it has seen."""
        return self._watch.history.requests

    @property
    def alarm_at(self) -> int | None:
        """The request that set the alarm off, or None."""
        return None if self._watch.alarm_at == _NEVER else self._watch.alarm_at

    @property
    def change_began(self) -> int | None:
        """After an alarm, the likeliest first request of the shift; or else None."""
        return None if self._watch.alarm_at == _NEVER else self._watch.change_began

    def update(self, answer: Any, mask: Tensor | np.ndarray | None = None) -> bool:
        """Take a batch of requests, and say whether the alarm has gone. It stays on until `reset`.

        Args:
            answer: a `Prediction`, or what a served module returned. Of several heads, the first
                is read.
            mask: the batch's attention mask, for a module that answers each token.
        """
        read = Answer.of(answer, mask)
        if len(read.novelty):
            self._check(read)
            novelties = read.by_request()
            for watch in self._watches.values():
                for start in range(0, len(novelties), _AT_ONCE):
                    watch.update(novelties[start : start + _AT_ONCE], math.log(self._threshold))
        return self.alarm_at is not None

    def reset(self) -> None:
        """Forget all requests and the alarm, and compare with the calibration data again."""
        self._watches = self._new_watches()

    def state_dict(self) -> dict[str, Tensor]:
        """All that it has seen, as tensors of a fixed size, for `torch.save` or safetensors."""
        state = {"calibration": self._fingerprint()}
        for index, watch in self._watches.items():
            for owner, name in watch.entries():
                state[f"{index}.{name}"] = torch.from_numpy(np.array(getattr(owner, name)))
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from the `state_dict` of a monitor of the same calibration."""
        watches = {i: w for i, w in self._new_watches().items() if f"{i}.counts" in state}
        fingerprint = state.get("calibration", torch.empty(0, device=CPU))
        if not watches or fingerprint.tolist() != self._fingerprint().tolist():
            raise SubnetlapError(
                "This is not the state of a monitor of this calibration. Load the posterior that "
                "it was made from, or begin with a new monitor."
            )
        for index, watch in watches.items():
            for owner, name in watch.entries():
                value = state.get(f"{index}.{name}")
                if value is None or value.shape != np.shape(getattr(owner, name)):
                    raise SubnetlapError(f"The state lacks a whole {name}; load all of it.")
                setattr(owner, name, value.to(CPU).numpy().copy() if value.ndim else value.item())
        self._watches = watches

    def plot(self) -> "Figure":
        """The requests' novelty, and the evidence of a shift, over time. Needs matplotlib."""
        marks = {"change began": self.change_began, "alarm": self.alarm_at}
        return self._watch.history.draw(self._threshold, marks)

    def __repr__(self) -> str:
        seen = f"{self.requests:,} requests"
        if self.alarm_at is None:
            return f"Monitor({seen}, no alarm)"
        began = f"for a change from about {self.change_began:,}"
        return f"Monitor({seen}, alarm at {self.alarm_at:,} {began})"

    @property
    def _watch(self) -> _Watch:
        return next(iter(self._watches.values()))

    def _new_watches(self) -> dict[int, _Watch]:
        return {index: _Watch(Detector.of(usual)) for index, usual in enumerate(self._usual)}

    def _fingerprint(self) -> Tensor:
        return torch.from_numpy(
            np.array([np.sort(usual)[len(usual) // 2] for usual in self._usual])
        )

    def _check(self, answer: Answer) -> None:
        """Drop the tests of novelties that this answer is not of, and warn of a doubtful one."""
        matching = {i: watch for i, watch in self._watches.items() if self._gave(i, answer)}
        self._watches = matching or self._watches
        if not matching:
            self._warn_once(
                "These answers' p-values are not those of the monitor's calibration, or not of the "
                "module that it saw first. Make a monitor for each, from the posterior that serves."
            )
        if answer.is_uncalibrated:
            self._warn_once(
                "These answers have no novelty_p_value, so their novelty is not the one that was "
                "calibrated, and may raise false alarms. Pass those of the monitor's posterior, "
                "with its default link. If an earlier release saved it, calibrate it again."
            )
        may_be_padded = self._takes_mask and answer.novelty.ndim > 1 and len(answer.novelty) > 1
        if may_be_padded and answer.real is None:
            self._warn_once(
                "This answer does not say which tokens are padding, so they count, which may raise "
                "false alarms. Pass update(answer, mask=attention_mask)."
            )

    def _gave(self, index: int, answer: Answer) -> bool:
        if answer.p_values is None:
            return True
        # The answer may have been rounded to half precision since its p-values were taken.
        rounding = torch.finfo(answer.novelty.dtype).eps
        ends = torch.stack([answer.novelty.double() * (1 + side * rounding) for side in (-1, 1)])
        own = self._rules[index]({"novelty": ends})["novelty_p_value"]
        given = answer.p_values.double()
        gaps = torch.maximum(own.amin(dim=0) - given, given - own.amax(dim=0))
        return not bool((gaps > _SAME_P_VALUE + torch.finfo(answer.p_values.dtype).eps).any())

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
