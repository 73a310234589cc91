"""The order of each frame's columns, to which later frames are matched by name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..data.batches import TARGETS, Batch
from ..data.frames import PandasValue, column_names, is_table
from ..errors import SubnetlapError, warn

Orders = dict[str, tuple[str, ...]]  # by the name of an input, or by `targets_name`


@dataclass(frozen=True, eq=False)
class Columns:
    """The `orders` that one call keeps to. A frame for an input that has none yet sets it.

    `latest` has the orders that earlier calls set and no posterior kept, to notice a change.
    """

    orders: Orders
    latest: Orders = field(default_factory=dict)

    def applied(self, batch: Batch, input_names: Sequence[str]) -> Batch:
        """The batch with its frames' columns in order. `input_names` has one for each leaf."""
        for index, columns in batch.hints.columns.items():
            name = input_names[index] if index > TARGETS else targets_name(TARGETS - index)
            wanted = self._wanted(name, columns)
            if wanted != columns:
                batch = _reordered(batch, index, _order(columns, wanted, name))
        return batch

    def of_frame(self, value: PandasValue, name: str) -> PandasValue:
        """The frame of this name with its columns in order; any other value as it is."""
        columns = column_names(value)
        wanted = self._wanted(name, columns) if columns else columns
        return value if wanted == columns else value.iloc[:, _order(columns, wanted, name)]

    def with_batch_axis(self, data: PandasValue) -> PandasValue:
        """A frame's row, such as `frame.iloc[0]`, as a frame; any other data as it is."""
        if not is_table(data) or data.ndim != 1:
            return data
        labels = sorted(map(str, data.index))
        orders = (order for order in self.orders.values() if not _are_numbers(order))
        return data.to_frame().T if any(sorted(order) == labels for order in orders) else data

    def _wanted(self, name: str, columns: tuple[str, ...]) -> tuple[str, ...]:
        wanted = self.orders.get(name)
        if wanted is not None and set(wanted) == set(columns):
            return wanted
        if wanted is None or _only_count(wanted):
            self._warn_of_another_order(name, columns)
            self.orders[name] = self.latest[name] = columns
            return columns
        if _only_count(columns):  # as after a scaler, so it says nothing against the names
            return columns
        if _are_numbers(wanted + columns) and len(wanted) == len(columns):  # a window may move on
            warn(
                f"The frame for {name} has the columns {list(columns)}, where earlier ones had "
                f"{list(wanted)}. They are taken by position; pass .to_numpy() if that is meant."
            )
            return columns
        return wanted

    def _warn_of_another_order(self, name: str, columns: tuple[str, ...]) -> None:
        earlier = self.latest.get(name, columns)
        if earlier != columns and set(earlier) == set(columns):
            warn(
                f"The frame for {name} has its columns in another order than an earlier call's. "
                "They are taken by position, as the fit saw no names; fit on a frame to have them "
                "matched by name."
            )


def targets_name(part: int) -> str:
    """What one of a batch's arrays of targets is called in `Orders`, in files and in errors."""
    return f"part {part} of the targets" if part else "the targets"


def by_target_columns(
    values: PandasValue, orders: Mapping[str, tuple[str, ...]], part: int = 0
) -> PandasValue:
    """A Series with a value for each column of the targets, in their order; else `values`."""
    wanted = orders.get(targets_name(part))
    if not wanted or not is_table(values) or values.shape != (len(wanted),):
        return values
    labels = tuple(map(str, values.index))
    if set(labels) != set(wanted) and (_only_count(labels) or _only_count(wanted)):
        return values
    if sorted(labels) != sorted(wanted):
        raise SubnetlapError(
            f"noise_std has the index {list(labels)}, but the targets have the columns "
            f"{list(wanted)}. Give it those names, or pass .to_numpy() to go by position."
        )
    return values if labels == wanted else values.iloc[[labels.index(name) for name in wanted]]


def _only_count(columns: Sequence[str]) -> bool:
    """Whether they are 0, 1, 2, ..., as pandas calls columns that have no names."""
    return all(column == str(place) for place, column in enumerate(columns))


def _are_numbers(columns: Sequence[str]) -> bool:
    return all(column.removeprefix("-").isdigit() for column in columns)


def _order(columns: Sequence[str], wanted: Sequence[str], name: str) -> list[int]:
    missing = [column for column in wanted if column not in columns]
    extra = [column for column in columns if column not in wanted]
    if not missing and not extra and len(set(columns)) == len(columns) == len(wanted):
        return [columns.index(column) for column in wanted]
    faults = [
        f"{verb} {names}" for verb, names in [("lacks", missing), ("also has", extra)] if names
    ]
    raise SubnetlapError(
        f"The frame for {name} must have the columns of the first one, but "
        f"{' and '.join(faults) or 'repeats some'}. Select those, or pass .to_numpy() to have "
        "the columns taken by position."
    )


def _reordered(batch: Batch, index: int, order: list[int]) -> Batch:
    if index > TARGETS:
        return batch.with_leaves({index: batch.leaves[index][:, order]})
    assert batch.targets is not None
    start = sum(math.prod(shape) for shape, _ in batch.target_parts[: TARGETS - index])
    columns = list(range(batch.targets.shape[1]))
    columns[start : start + len(order)] = [start + column for column in order]
    return replace(batch, targets=batch.targets[:, columns])
