"""A bounded sample of a stream's rows, which no split of the stream into pieces changes.

Each row has a key, and the sample is the rows with the lowest keys that fit the bounds. With random
keys, that is a uniform sample.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .devices import send
from .randomness import generator

# So many times a bound may be held, so that the sample is not thinned for each piece.
_ROW_SLACK = 1.5
_BYTE_SLACK = 1.25


class Rows(Protocol):
    """Anything that has a length, and gives a copy of the rows in a list."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: list[int], /) -> Self: ...


RowsT = TypeVar("RowsT", bound=Rows)


class Sizing(Enum):
    """How many bytes a row counts for."""

    WIDEST = auto()  # those of the widest row yet, as when rows are padded to be joined
    EXACT = auto()


@dataclass(frozen=True, eq=False)
class Piece(Generic[RowsT]):
    """Rows of one size, each with its key."""

    rows: RowsT
    keys: np.ndarray
    row_bytes: int

    def where(self, kept: np.ndarray) -> "Piece[RowsT]":
        """A copy of the rows at which the booleans `kept` are true."""
        return Piece(self.rows[np.flatnonzero(kept).tolist()], self.keys[kept], self.row_bytes)


class BoundedSample(Generic[RowsT]):
    """Keeps the rows with the lowest keys, up to `most_rows` and `most_bytes`.

    The bytes never press the sample below `fewest_rows`. Rows with equal keys count as one, and
    stay or go together. `merge` may tidy the pieces each time before they are thinned.
    """

    def __init__(
        self,
        most_rows: int,
        most_bytes: float = math.inf,
        *,
        fewest_rows: int = 64,
        sizing: Sizing = Sizing.WIDEST,
        merge: Callable[[list[Piece[RowsT]]], list[Piece[RowsT]]] = list,
    ) -> None:
        self.most_rows = most_rows
        self.most_bytes = most_bytes
        self.seen = 0  # rows that were offered
        self._fewest_rows = fewest_rows
        self._sizing = sizing
        self._merge = merge
        self._pieces: list[Piece[RowsT]] = []
        self._held_rows = 0
        self._held_bytes = 0
        self._lowest_dropped: np.number | None = None
        self._rng = generator(0)

    def offer(
        self,
        rows: RowsT,
        row_bytes: int,
        *,
        keys: np.ndarray | None = None,
        eligible: np.ndarray | None = None,
    ) -> None:
        """Take a copy of those rows that may belong to the sample.

        `keys` are by default the next numbers of one fixed random stream. Rows at which the
        booleans `eligible` are false use up their keys, but are never kept.
        """
        if keys is None:
            keys = self._rng.random(len(rows))
        self.seen += len(rows)
        if self._sizing is Sizing.WIDEST:
            affordable = max(self._fewest_rows, self.most_bytes / max(1, row_bytes))
            self.most_rows = int(min(self.most_rows, affordable))
        kept = np.ones(len(rows), dtype=bool) if eligible is None else eligible
        if self._lowest_dropped is not None:
            kept = kept & (keys < self._lowest_dropped)
        if kept.any():
            self._hold(Piece(rows, keys, row_bytes).where(kept))
        is_large = self._held_bytes > _BYTE_SLACK * self.most_bytes and self._sizing is Sizing.EXACT
        if is_large or self._held_rows > _ROW_SLACK * self.most_rows:
            self._thin()

    def pieces(self) -> list[Piece[RowsT]]:
        """The sample so far, in the stream's order unless `merge` changes that. None is empty."""
        self._thin()
        return self._pieces

    def _hold(self, piece: Piece[RowsT]) -> None:
        self._pieces.append(piece)
        self._held_rows += len(piece.keys)
        self._held_bytes += len(piece.keys) * piece.row_bytes

    def _thin(self) -> None:
        if not self._pieces:
            return
        pieces = self._merge(self._pieces)
        all_keys = np.concatenate([piece.keys for piece in pieces])
        keys = np.unique(all_keys)
        count = self.most_rows
        if self._sizing is Sizing.EXACT:
            sizes = np.concatenate([np.full(len(p.keys), p.row_bytes) for p in pieces])
            totals = np.bincount(np.searchsorted(keys, all_keys), sizes).cumsum()
            count = min(count, max(self._fewest_rows, int((totals <= self.most_bytes).sum())))
        if count < len(keys):
            self._lowest_dropped = keys[count]
            masks = [(piece, piece.keys < keys[count]) for piece in pieces]
            pieces = [piece.where(kept) for piece, kept in masks if kept.any()]
        self._pieces = []
        self._held_rows = self._held_bytes = 0
        for piece in pieces:
            self._hold(piece)


@dataclass(frozen=True, eq=False)
class Table:
    """Named tensors, each with the same rows on axis 0."""

    columns: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: list[int]) -> "Table":
        index = torch.from_numpy(np.fromiter(rows, np.int64, len(rows)))
        columns = self.columns.items()
        return Table({name: c.index_select(0, send(index, c.device)) for name, c in columns})

    @property
    def row_bytes(self) -> int:
        """The size of one row; 0 if there is none."""
        return sum(column[:1].nbytes for column in self.columns.values())

    @classmethod
    def joined(cls, tables: Sequence["Table"], fills: Mapping[str, float]) -> "Table":
        """One table after another. A column named in `fills` is padded on its last axis."""
        columns = {}
        for name in tables[0].columns:
            parts = [table.columns[name] for table in tables]
            if name in fills and len({part.shape[-1] for part in parts}) > 1:
                width = max(part.shape[-1] for part in parts)
                parts = [pad(p, (0, width - p.shape[-1]), value=fills[name]) for p in parts]
            columns[name] = torch.cat(parts)
        return cls(columns)


class TableSample(BoundedSample[Table]):
    """A bounded sample of named tensors, which comes out as one table.

    The rows of a column named in `fills` may differ in length, and are padded with that value.
    """

    def __init__(
        self, most_rows: int, most_bytes: float = math.inf, fills: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(most_rows, most_bytes)
        self._fills = fills or {}
        # Tables without rows, which give the result its shapes whichever rows are kept.
        self._blanks: dict[tuple[torch.Size, ...], Table] = {}

    def add(self, columns: Mapping[str, Tensor], *, keys: np.ndarray | None = None) -> None:
        """Offer the rows of `columns`, which have the same names each time."""
        table = Table(columns)
        shapes = tuple(column.shape[1:] for column in columns.values())
        if shapes not in self._blanks:
            self._blanks[shapes] = table[[]]
        self.offer(table, table.row_bytes, keys=keys)

    def sample(self, *, by_key: bool = False) -> dict[str, Tensor]:
        """The columns, in the stream's order or else the keys'. Empty if nothing was added."""
        if not self._blanks:
            return {}
        pieces = self.pieces()
        table = Table.joined([*self._blanks.values(), *(p.rows for p in pieces)], self._fills)
        if by_key and pieces:
            table = table[np.concatenate([piece.keys for piece in pieces]).argsort().tolist()]
        return dict(table.columns)
