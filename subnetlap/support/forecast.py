"""The one warning that a call will take over a minute, from the pace of its first steps.

A public call runs inside `forecasting`. Each loop that can be long says where it is, through
`paced` or `pacing`. Loops nest: over heads, groups, chunks, and one example's backward passes. A
loop with no pace of its own yet takes that of the loop inside it, so a second's work is enough to
go by, even where one example takes minutes.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

import torch

from ..errors import warn
from .memory import refusing_exhaustion

T = TypeVar("T")

# All in seconds.
_LONG = 60
_STEADY = 1  # of steps after a loop's first, from which their pace is trusted
_BEYOND_SET_UP = 15  # a first step that took longer shows the pace too, and not just its set-up
_PATIENCE = 15  # with data of unknown length

_FELT_WORK = 10**10  # multiply-adds, below which one operation is not worth a forecast
_PROBE_ORDER = 768


@dataclass(eq=False)
class Loop:
    """A loop's progress through its `total` units, which is infinite if they are not known."""

    total: float
    unit: str  # plural; a loop with none is left out of the warning
    _forecast: "_Forecast | None"
    _done: float = 0
    _step: float = 0  # the units that are under way
    _began: float | None = None  # that step
    _timed: tuple[float, float] = (0, 0)  # the units and seconds that give the pace
    _steps: int = 0  # that have ended

    def at(self, done: float, step: float = 0) -> None:
        """Say that `done` units are complete, and that the next `step` units begin."""
        if self._forecast is None or self._forecast.has_warned:
            return
        now = self._forecast.now()
        if self._began is not None and done > self._done:
            units, seconds = self._timed if self._steps > 1 else (0, 0)
            self._timed = units + done - self._done, seconds + now - self._began
            self._steps += 1
        self._done = done
        self._step = step
        self._began = now
        self._forecast.check()

    def pace(self, inner_seconds: float) -> float:
        """The seconds for each unit, or 0 if nothing shows them yet.

        `inner_seconds` is what the loop inside this one will take in all, or 0.
        """
        units, seconds = self._timed
        if seconds >= (_STEADY if self._steps > 1 else _BEYOND_SET_UP):
            return seconds / units
        return inner_seconds / self._step if self._step and self._steps <= 1 else 0

    @property
    def units(self) -> float:
        """The total, or as many as are known to come."""
        return max(self._done + self._step, self.total if self.total < math.inf else 0)

    def seconds_left(self, pace: float, now: float) -> float:
        """The time that the known units will still take at this pace."""
        return pace * (self.units - self._done) - (now - (self._began or now))


@dataclass(eq=False)
class _Forecast:
    """The time that one public call has taken, and its open loops from the outermost in."""

    call: str
    cheaper: Callable[[], str]
    start: float
    loops: list[Loop] = field(default_factory=list)
    set_up: float = 0  # the seconds of work that is done once, and so sets no loop's pace
    has_warned: bool = False

    def now(self) -> float:
        return monotonic() - self.set_up

    def check(self) -> None:
        elapsed = monotonic() - self.start
        now = self.now()
        left = inner_seconds = 0.0
        counts: list[str] = []
        open_ended = ""
        for loop in reversed(self.loops):
            pace = loop.pace(inner_seconds)
            inner_seconds = pace * loop.units
            left = max(left, loop.seconds_left(pace, now))
            if pace and loop.unit and loop.total == math.inf:
                open_ended = f"about {_in_words(1000 * pace)} for every 1,000 {loop.unit}"
            elif pace and loop.unit and loop.units > 1:
                counts.insert(0, f"{loop.units:,.0f} {loop.unit}")
        if open_ended and (elapsed > _PATIENCE or elapsed + left > _LONG):
            self.warn(f"{open_ended}, and the data does not say how many there are")
        elif elapsed + left > _LONG and left > _STEADY:
            reason = f", for {' times '.join(counts)}" if counts else ""
            self.warn(f"about {_in_words(elapsed + left)}{reason}")

    def warn(self, cost: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warn(f"{self.call} will take {cost}. {self.cheaper()}")


_CURRENT: ContextVar[_Forecast | None] = ContextVar("forecast", default=None)


@contextmanager
def forecasting(call: str, cheaper: Callable[[], str]) -> Iterator[None]:
    """Warn once if a public call will take over a minute, and refuse it if memory runs out.

    `cheaper` gives the warning's sentence of advice.
    """
    token = _CURRENT.set(_Forecast(call, cheaper, monotonic()))
    try:
        with refusing_exhaustion(call):
            yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def pacing(total: float, unit: str = "") -> Iterator[Loop]:
    """Open a loop over `total` units, which reports its steps to the `Loop`."""
    forecast = _CURRENT.get()
    loop = Loop(total, unit, forecast)
    loops = [] if forecast is None else forecast.loops
    loops.append(loop)
    try:
        yield loop
    finally:
        loops.remove(loop)


def paced(items: Collection[T], unit: str = "") -> Iterator[T]:
    """Go through a sequence of steps that each take about as long."""
    with pacing(len(items), unit) as loop:
        for done, item in enumerate(items):
            loop.at(done, 1)
            yield item


@contextmanager
def setting_up() -> Iterator[None]:
    """Mark work that later steps will not repeat, such as a guard's, so that it sets no pace."""
    forecast = _CURRENT.get()
    if forecast is None:
        yield
        return
    before = forecast.now()
    yield
    forecast.set_up = monotonic() - before


def expect_operation(what: str, multiply_adds: float, device: torch.device) -> None:
    """Forecast one operation in float64, such as a factorisation, by a small product's speed."""
    forecast = _CURRENT.get()
    if forecast is None or forecast.has_warned or multiply_adds < _FELT_WORK:
        return
    seconds = monotonic() - forecast.start + multiply_adds * _seconds_per_multiply_add(device)
    if seconds > _LONG:
        forecast.warn(f"about {_in_words(seconds)} or more, for {what}")


def _seconds_per_multiply_add(device: torch.device) -> float:
    order = _PROBE_ORDER if device.type == "cpu" else 4 * _PROBE_ORDER
    matrix = torch.ones(order, order, dtype=torch.float64, device=device)
    quickest = math.inf
    for _ in range(2):  # the first may start threads, or load a library
        began = monotonic()
        float((matrix @ matrix)[0, 0])
        quickest = min(quickest, monotonic() - began)
    return quickest / order**3


def _in_words(seconds: float) -> str:
    for name, length in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.0f} {name}"
    return f"{seconds:.2g} seconds"
