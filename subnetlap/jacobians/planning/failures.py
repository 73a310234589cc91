"""What running a chunk can show that its plan did not foresee. `Planner.allow_for` acts on each."""

from collections.abc import Hashable
from dataclasses import dataclass

from ..guards.faults import Faults


@dataclass(frozen=True)
class EngineFailed:
    """The chunk took a path that the engine's trial did not."""

    engine: str
    faults: Faults


class ShortcutsFailed:
    """The model's `.view` did not survive the memory order that the CPU's shortcuts give."""


@dataclass(frozen=True)
class ModelBranches:
    """Python code decides by the whole batch, so inputs of this form must go one at a time."""

    form: Hashable


@dataclass(frozen=True)
class OutOfMemory:
    """A chunk of this size did not fit."""

    examples: int
    directions: int


Failure = EngineFailed | ShortcutsFailed | ModelBranches | OutOfMemory
