"""Markdown tables, and the statistics in their cells."""

import math
import statistics
from collections.abc import Iterable, Sequence


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Format a table in Markdown."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell) for cell in line) + " |" for line in lines)


def standard_error(values: Sequence[float]) -> float:
    """Return the standard error of the mean, or zero for a single value."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def mean_and_error(values: Sequence[float], digits: int = 3) -> str:
    """Format the mean ± its standard error."""
    return f"{statistics.fmean(values):.{digits}f} ± {standard_error(values):.{digits}f}"
