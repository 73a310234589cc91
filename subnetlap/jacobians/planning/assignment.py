"""Giving each tensor an engine, by correctness first and cost second."""

from collections.abc import Callable, Sequence

from ...errors import UnsupportedModelError
from ...subnet import TensorPart
from ..guards.faults import Faults

_FORWARD_COST = 3  # of one weight in forward mode, in backward passes

REASONS = {
    "layerwise": "a rule covers every use",
    "functional": "torch.func can trace the model",
    "loop": "plain autograd works",
}

# From an engine and some parts, to those of them for which it would be wrong.
FaultFinder = Callable[[str, Sequence[TensorPart]], Faults]
PartsByEngine = dict[str, list[TensorPart]]


def assign_engines(
    parts: Sequence[TensorPart], asked_for: str, directions: int, find_faults: FaultFinder
) -> tuple[PartsByEngine, dict[str, str]]:
    """Offer the parts to the engines, quickest first. Each takes those that it is right for.

    Returns the parts of each engine that has any, and the reasons by the tensor's name.
    """
    # Forward mode is offered as soon as the weights that are left are few enough.
    order = ["forward", "layerwise", "forward", "functional", "loop"]
    taken: PartsByEngine = {}
    notes: dict[str, list[str]] = {part.name: [] for part in parts}
    for engine in order if asked_for == "auto" else [asked_for]:
        if not parts or engine in taken:
            continue
        weights = sum(part.count for part in parts)
        if asked_for != "auto":
            reason = "asked for"
        elif engine != "forward":
            reason = REASONS[engine]
        elif weights * _FORWARD_COST < directions:
            reason = f"{weights} weights cost less than {directions} backward passes"
        else:
            continue
        faults = find_faults(engine, parts)
        for part in parts:
            fault = faults.get(part.position)
            notes[part.name].append(f"not {engine}: {fault}" if fault else reason)
        taken[engine] = [part for part in parts if part.position not in faults]
        parts = [part for part in parts if part.position in faults]
    if parts:
        raise wrong_engine(asked_for, parts[0], notes[parts[0].name][-1])
    reasons = {name: "; ".join(note) for name, note in notes.items()}
    return {engine: members for engine, members in taken.items() if members}, reasons


def wrong_engine(engine: str, part: TensorPart, why: str) -> UnsupportedModelError:
    """The error for an engine that the user asked for, and that would give wrong rows."""
    message = f'engine="{engine}" would be wrong for {part.name} ({why}); use engine="auto".'
    return UnsupportedModelError(message)
