"""Reads a table of learning curves: a row for each reading, and a column for each parameter."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from autotune.core.errors import InputError, unknown
from autotune.io.tables.numerals import parse_cell
from autotune.io.tables.table import read_table
from autotune.space.domains import Domain, Range
from autotune.space.values import Value

_MOST_LISTED = 8


@dataclass(frozen=True)
class CurveTable:
    settings: Sequence[dict[str, Value]]
    curves: Sequence[Sequence[tuple[float, float]]]
    """For each of the settings, its lengths in order, each with the metric."""
    domains: Mapping[str, Domain]

    @property
    def full(self) -> float:
        return max(curve[-1][0] for curve in self.curves)


def read_curves(path: Path, length: str, metric: str) -> CurveTable:
    columns = _columns(path, [length, metric])
    lengths, scores = (_take_numbers(columns, name, path) for name in (length, metric))
    if not columns:
        raise InputError(f"{path} has no column but {length} and {metric}. Add one for each parameter.")
    rows = zip(
        *(["" if each != each or each is None else each for each in cells] for cells in columns.values()), strict=True
    )
    curves: dict[tuple[Any, ...], dict[float, float]] = {}
    for row, at, score in zip(rows, lengths, scores, strict=True):
        if at > 0 and (known := curves.setdefault(row, {}).setdefault(at, score)) != score and known == known:
            raise InputError(
                f"{path} has two values of {metric} for the same settings at {length} {at:g}. "
                "Keep one, or add the column that tells the runs apart."
            )
    if not any(len(each) > 1 for each in curves.values()) and len(set(lengths)) > 1:
        raise InputError(
            f"In {path} no two rows have the same settings, so there are no curves. "
            "Remove the columns that are not parameters, such as a row number, a time or another metric."
        )
    if not any(math.isfinite(score) for each in curves.values() for score in each.values()):
        raise InputError(f"{path} has no row with a number for {metric} and a {length} above zero. Add some.")
    settings = [{name: each for name, each in zip(columns, row, strict=True) if each != ""} for row in curves]
    starts = [min(each) for each in curves.values()]
    usual, count = Counter(starts).most_common(1)[0]
    if 2 * count > len(starts) and max(starts) > usual:
        raise InputError(
            f"In {path} the curve of {settings[starts.index(max(starts))]} begins at {length} {max(starts):g}, and "
            f"most at {usual:g}. If a setting is mistyped there, mend it. Otherwise remove that curve."
        )
    used = {name: [each[name] for each in settings if name in each] for name in columns}
    domains = {name: _domain(values) for name, values in used.items() if values}
    return CurveTable(settings, [sorted(each.items()) for each in curves.values()], domains)


def _columns(path: Path, expected: Sequence[str]) -> dict[str, list[Any]]:
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        try:
            found: dict[str, list[Any]] = pyarrow.parquet.read_table(path).to_pydict()
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {path}: {error}. Give a Parquet or CSV file.") from None
    else:
        table = read_table(path, expected)
        marks = enumerate(table.decimal_marks)
        found = {table.headers[at]: _typed([row[at] for row in table.rows], mark) for at, mark in marks}
    # pandas saves its index under these names.
    return {name: cells for name, cells in found.items() if name and not name.startswith("__index_level_")}


def _typed(cells: Sequence[str], mark: str | None) -> list[Any]:
    try:
        numbers = {each: parse_cell(each, mark, 1.0) for each in set(cells)}
    except ValueError:
        return list(cells)
    return [int(value) if (value := numbers[each]).is_integer() else value for each in cells]


def _take_numbers(columns: dict[str, list[Any]], name: str, path: Path) -> list[float]:
    found = name if name in columns else next((each for each in columns if each.lower() == name.lower()), None)
    if found is None:
        raise InputError(f"{path}: {unknown('column', name, columns)}")
    cells = [math.nan if each is None else each for each in columns.pop(found)]
    if not all(isinstance(each, int | float) for each in cells):
        raise InputError(f"{path}: the column {found} holds more than numbers. Remove the other cells.")
    return cells


def _domain(values: Sequence[Any]) -> Domain:
    """A range is logarithmic if that puts its middle nearer to the median."""
    distinct = tuple(dict.fromkeys(values))
    if len(distinct) == 1:
        return distinct[0]  # type: ignore[no-any-return]
    if len(distinct) <= _MOST_LISTED or not all(type(each) in (int, float) for each in distinct):
        return distinct
    low, middle, high = min(values), median(values), max(values)
    is_log = low > 0 and abs(math.log(middle / low) / math.log(high / low) - 0.5) < abs(
        (middle - low) / (high - low) - 0.5
    )
    return Range(low, high, is_log, whole=all(isinstance(each, int) for each in distinct))
