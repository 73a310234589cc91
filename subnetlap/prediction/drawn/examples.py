"""A bounded sample of labelled examples, kept to go through the model several times."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...data.batches import Batch
from ...decisions.held_back import held_back
from ...jacobians.differentiator import Session
from ...posterior.state import FitState
from ...support.devices import CPU
from ...support.randomness import generator

_MOST_EXAMPLES = 3000
_SHARE_OF_MEMORY = 16
_FACTS = np.dtype([("key", float), ("targets", int), ("is_held_back", bool)])


@dataclass(frozen=True, eq=False)
class Examples:
    """Those with the lowest random keys, which no split into batches changes."""

    groups: list[tuple[Batch, np.ndarray]]  # each with its examples' `_FACTS`

    @classmethod
    def read(cls, state: FitState, session: Session, groups: Iterable[Batch]) -> "Examples":
        """Of those that have any target."""
        kept, seen, rng, most = cls([]), 0, generator(0), _MOST_EXAMPLES
        for group in groups:
            spec, layout = state.spec.for_outputs(session.output_shape(group), group.targets)
            counted = spec.likelihood.labels.counted(
                spec.likelihood.labels.fold(group, layout), layout
            )
            facts = np.empty(len(group), _FACTS)
            facts["key"], facts["targets"] = rng.random(len(group)), counted.sum(1).to(CPU).numpy()
            facts["is_held_back"], seen = held_back(seen, len(group)).numpy(), seen + len(group)
            if rows := np.flatnonzero(facts["targets"]).tolist():
                kept.groups.append((group[rows].on_host(), facts[rows]))
            affordable = session.owner.memory_limit // _SHARE_OF_MEMORY // group.example_bytes
            most = min(most, max(64, affordable))
            if len(kept) > 1.5 * most:
                kept = kept._lowest(most)
        return kept._lowest(most)

    def __len__(self) -> int:
        return sum(len(facts) for _, facts in self.groups)

    @property
    def batches(self) -> list[Batch]:
        return [batch for batch, _ in self.groups]

    @property
    def targets(self) -> int:
        return int(self._facts["targets"].sum())

    def split(self) -> tuple["Examples", "Examples"]:
        """Those to tune on, and those that nothing but the guarantees may see."""
        back = self._facts["is_held_back"]
        return self._where(~back), self._where(back)

    def with_targets(self, count: int, fewest_examples: int) -> "Examples":
        """As few as hold so many targets."""
        totals = np.sort(self._facts, order="key")["targets"].cumsum()
        return self._lowest(max(fewest_examples, 1 + int(np.searchsorted(totals, count))))

    @property
    def _facts(self) -> np.ndarray:
        return np.concatenate([np.empty(0, _FACTS), *(facts for _, facts in self.groups)])

    def _lowest(self, count: int) -> "Examples":
        keys = self._facts["key"]
        return self if count >= len(keys) else self._where(keys < np.sort(keys)[count])

    def _where(self, chosen: np.ndarray) -> "Examples":
        groups, start = [], 0
        for batch, facts in self.groups:
            if rows := np.flatnonzero(chosen[start : (start := start + len(facts))]).tolist():
                groups.append((batch[rows], facts[rows]))
        return Examples(groups)
