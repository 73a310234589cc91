"""pandas' frames and series as arrays. Whoever passes one has imported pandas, so we never do."""

import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from ..errors import SubnetlapError

PandasValue: TypeAlias = Any  # a DataFrame, a Series or an Index, or a value that may be one

# As `pandas.api.types.infer_dtype` names them.
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_DATES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period")
_DESCRIPTIONS = {"string": "text"} | dict.fromkeys(_DATES, "dates or times")


def is_table(value: object) -> bool:
    """Whether it is a DataFrame or a Series."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def column_names(value: PandasValue) -> tuple[str, ...]:
    """The names of a frame's columns. Empty if it is no frame."""
    return tuple(map(str, value.columns)) if is_table(value) and value.ndim == 2 else ()


def table_values(table: PandasValue, what: str) -> np.ndarray:
    """The table as an array whose dtype holds every column. A missing value is NaN.

    `what` names the table in errors.
    """
    frame = table.to_frame() if table.ndim == 1 else table
    if not frame.shape[1]:
        raise SubnetlapError(f"There are no columns in {what}.")
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes):
        values = frame.to_numpy(np.result_type(*set(frame.dtypes)))
    else:
        places = range(frame.shape[1])
        columns = [_numbers(frame.iloc[:, at], _column_name(table, at, what)) for at in places]
        values = np.stack(columns, axis=1)
    return values if table.ndim == 2 else values[:, 0]


def first_missing(value: PandasValue, what: str) -> dict[int, str]:
    """The row of a table's first missing value, if any, and its place in the user's terms."""
    if not is_table(value):
        return {}
    is_missing = value.isna().to_numpy()
    if not is_missing.any():
        return {}
    row, column = divmod(int(is_missing.argmax()), is_missing.size // len(value))
    return {row: f"{_column_name(value, column, what)}, at the index {value.index[row]}"}


def require_aligned(values: Iterable[PandasValue], number: int) -> None:
    """Refuse tables among `values` whose indices pair rows otherwise than by position."""
    indices = [value.index for value in values if is_table(value)]
    for other in indices[1:]:
        first = indices[0]
        if len(first) != len(other) or first.equals(other):
            continue
        # An index that only counts the rows, as after scaling, says nothing against other labels.
        if (counts_rows(first) or counts_rows(other)) and set(first) != set(other):
            continue
        row = next((i for i, (a, b) in enumerate(zip(first, other, strict=True)) if a != b), 0)
        raise SubnetlapError(
            f"The tables of batch {number} are not aligned: row {row} has the index "
            f"{first[row]} in one and {other[row]} in another. To pair rows by index, pass "
            "y.loc[x.index]; to pair them by position, y.to_numpy()."
        )


def counts_rows(index: PandasValue, start: int = 0) -> bool:
    """Whether a table's index only numbers its rows, from `start` on."""
    return np.array_equal(index, np.arange(start, start + len(index)))


def _column_name(table: PandasValue, column: int, what: str) -> str:
    label = table.columns[column] if table.ndim == 2 else table.name
    return what if label is None else f"the column {label!r} of {what}"


def _numbers(column: PandasValue, name: str) -> np.ndarray:
    values = column.cat.categories if hasattr(column, "cat") else column
    kind = sys.modules["pandas"].api.types.infer_dtype(values)
    if kind not in _NUMBERS:
        held = _DESCRIPTIONS.get(kind, f"{kind} values")
        raise SubnetlapError(
            f"Only numbers can be used, but {name} holds {held}. Drop it, or encode it as for "
            "training the model, such as by pd.get_dummies, .map({...}) or a tokeniser."
        )
    if kind in ("integer", "boolean") and not column.isna().any():
        return column.to_numpy(np.int64 if kind == "integer" else bool)
    return column.astype(object).where(column.notna(), np.nan).to_numpy(np.float64)
