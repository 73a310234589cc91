"""Which examples a posterior has seen, so that calibration can notice them among its own.

Only the lowest hashes are kept. That is the same sample however the data is cut or shared among
ranks, and for any other example with a hash as low, it says exactly whether that was seen.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import warn
from ..support.devices import CPU
from .batches import Batch
from .hashing import hash_inputs, hash_targets

MOST_HASHES = 2**14  # of each kind

# Data without targets is known by its inputs. Other data is known by its targets too, as an
# experiment may well measure the same inputs again.
_KINDS = ("labelled", "unlabelled")
_MOST_WAITING = 2**16  # hashes that stay on a device, as reading them waits for it
_SIZEABLE = 0.05  # of the calibration examples
_FALSE_ALARMS = 0.01  # a bound, which their real rate is far below


class HashSample(NamedTuple):
    """The lowest distinct hashes of some examples, in order, and how many examples had each."""

    hashes: np.ndarray = np.empty(0, np.int32)
    counts: np.ndarray = np.empty(0, np.int64)

    def merged(self, other: "HashSample") -> "HashSample":
        """The sample of the examples of both."""
        hashes, places = np.unique(np.concatenate([self.hashes, other.hashes]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, other.counts])).astype(np.int64)
        return HashSample(hashes[:MOST_HASHES], counts[:MOST_HASHES])

    def up_to(self, other: "HashSample") -> "HashSample":
        """The part of this sample of which `other` can say whether it has seen it."""
        if len(other.hashes) < MOST_HASHES:
            return self
        end = np.searchsorted(self.hashes, other.hashes[-1], side="right")
        return HashSample(self.hashes[:end], self.counts[:end])


@dataclass(frozen=True, eq=False)
class SeenExamples:
    """A bounded sample of the hashes of a posterior's examples, for each kind of data."""

    samples: Mapping[str, HashSample] = field(default_factory=dict)

    def __add__(self, other: "SeenExamples") -> "SeenExamples":
        samples = dict(self.samples)
        for kind, sample in other.samples.items():
            samples[kind] = samples.get(kind, HashSample()).merged(sample)
        return SeenExamples(samples)

    def checked(self, groups: Iterable[Batch], ignore_index: int) -> Iterator[Batch]:
        """Pass labelled calibration groups on, and then warn if many of them were seen."""
        hashers = [Hasher(kind == "labelled", ignore_index) for kind in self.samples]
        for hasher in hashers:
            groups = hasher.reading(groups)
        yield from groups
        new = sum((hasher.seen() for hasher in hashers), SeenExamples()).samples
        share = min(1.0, sum(_reused_share(new[kind], self.samples[kind]) for kind in new))
        if share >= _SIZEABLE:
            warn(
                f"About {share:.0%} of these examples are in the data of the fit, or of an update. "
                "New inputs will then seem novel, and no guarantee holds; calibrate on examples "
                "that are new to the network and the fit."
            )

    @property
    def may_have_targets(self) -> bool:
        """Whether any example came with targets, or the hashes are missing that would tell."""
        return "labelled" in self.samples or not self.samples

    def lacks_any(self, group: Batch, ignore_index: int) -> bool:
        """Whether it is certain that one of a labelled group was not seen with its targets."""
        if "labelled" not in self.samples:
            return False
        hasher = Hasher(reads_targets=True, ignore_index=ignore_index)
        (_,) = hasher.reading([group])
        known = self.samples["labelled"]
        new = hasher.seen().samples.get("labelled", HashSample()).up_to(known)
        return not np.isin(new.hashes, known.hashes).all()

    def saved(self) -> dict[str, Tensor]:
        """A file's tensors: (2, n) int32 for each kind, with the hashes and then their counts."""
        tensors = {}
        for kind, (hashes, counts) in self.samples.items():
            table = np.stack([hashes, counts.clip(max=2**31 - 1)]).astype(np.int32)
            tensors[f"seen.{kind}"] = torch.from_numpy(table)
        return tensors

    @classmethod
    def restored(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Read what `saved` gave. A KeyError says that no fit writes such a table."""
        samples = {}
        for kind in _KINDS:
            table = tensors.get(f"seen.{kind}")
            if table is None:
                continue
            hashes, counts = table.numpy()
            is_ordered = table.ndim == 2 and (hashes[:-1] < hashes[1:]).all()
            if table.dtype != torch.int32 or not is_ordered or counts.min() < 1:
                raise KeyError(f"seen.{kind}")
            samples[kind] = HashSample(hashes, counts.astype(np.int64))
        return cls(samples)


@dataclass(eq=False)
class Hasher:
    """Takes the hashes of the groups that pass through it."""

    reads_targets: bool  # whether they are part of each hash
    ignore_index: int
    _sample: HashSample = HashSample()
    _waiting: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)

    def reading(self, groups: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the groups as they are. An example whose targets are all ignored is left out."""
        waiting = 0
        for group in groups:
            self._waiting.append((hash_inputs(group), *hash_targets(group, self.ignore_index)))
            waiting += len(group)
            if waiting > _MOST_WAITING:
                self._collect()
                waiting = 0
            yield group

    def seen(self) -> SeenExamples:
        """The examples of all the groups so far."""
        self._collect()
        kind = "labelled" if self.reads_targets else "unlabelled"
        return SeenExamples({kind: self._sample} if len(self._sample.hashes) else {})

    def _collect(self) -> None:
        if not self._waiting:
            return
        inputs, targets, counted = zip(*self._waiting, strict=True)
        self._waiting = []
        hashes = torch.cat([each.to(inputs[0].device) for each in inputs]).to(CPU)
        if self.reads_targets:
            hashes = hashes + torch.cat(targets)
        halves = (hashes[torch.cat(counted)] >> 32).int().numpy()
        self._sample = self._sample.merged(HashSample(halves, np.ones(len(halves), np.int64)))


def _reused_share(new: HashSample, seen: HashSample) -> float:
    """Estimate the share of the `new` examples that were taken from those `seen`; 0 if in doubt."""
    new = new.up_to(seen)
    seen = seen.up_to(new)
    is_shared = np.isin(new.hashes, seen.hashes)
    if not is_shared.any():
        return 0.0
    if len(seen.hashes) > 1 and all(map(np.array_equal, new, seen)):  # however often rows repeat
        return 1.0
    if _chance_of_sharing(new, seen, int(is_shared.sum())) > _FALSE_ALARMS:
        return 0.0
    # Where rows repeat by nature, a new one equals a seen one as often as a seen one equals another
    # (Good and Turing's estimate). Only the excess over that was taken.
    matching = float(new.counts[is_shared].sum() / new.counts.sum())
    unique = float((seen.counts == 1).sum() / seen.counts.sum())
    return max(0.0, 1 - (1 - matching) / unique) if unique else matching


def _chance_of_sharing(new: HashSample, seen: HashSample, shared: int) -> float:
    """Bound the chance that so many hashes are in both, had all examples been dealt out at random.

    Natural repeats fall within either set too, while reused examples always lie across the two.
    """
    _, places = np.unique(np.concatenate([new.hashes, seen.hashes]), return_inverse=True)
    counts = np.bincount(places, np.concatenate([new.counts, seen.counts]))
    repeats, hashes = np.unique(counts[counts > 1], return_counts=True)
    to_new = new.counts.sum() / counts.sum()
    in_both = 1 - to_new**repeats - (1 - to_new) ** repeats
    tilts = np.geomspace(1e-3, 30, 100)  # of Chernoff's bound
    log_bounds = np.log1p(np.outer(np.expm1(tilts), in_both)) @ hashes - tilts * shared
    return float(np.exp(log_bounds.min()))
