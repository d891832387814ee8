"""Groups runs of the same size and data into cells, and finds what each cell reaches when tuned."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.scaling.form import Points
from autotune.scaling.runs import Floats, Runs

Rows = NDArray[np.intp]

# Rounding a run to whole batches moves its token count a little. Sizes are exact.
_SAME_TOKENS = 0.01
_SAME_PARAMS = 1e-6
# A repeat of a run that ends further than this above the best is a different or a broken run.
_REPEAT_SPREAD = 1.03


@dataclass(frozen=True)
class Cells:
    """In order of size, then tokens, whatever the order of the table."""

    points: Points
    loss: Floats
    # Each cell's rows. Failed runs are included, since they show where a setting goes too far.
    rows: tuple[Rows, ...]

    def __len__(self) -> int:
        return len(self.rows)


def settings_of(runs: Runs) -> dict[str, Floats]:
    """The training settings that the table has, and that have laws of their own."""
    batch = "batch_tokens" if runs.has("batch_tokens") else "batch_seqs"
    return {name: runs.column(name) for name in ("lr", batch, "weight_decay") if runs.has(name)}


def tuned_cells(runs: Runs, settings: dict[str, Floats]) -> Cells:
    """A cell's loss is its best where settings were swept, and the median where one run was repeated."""
    points = Points.of(runs.params, runs.tokens, runs.unique_tokens)
    groups = [np.arange(len(runs))]
    for logs, tolerance in zip(points.logs.T, (_SAME_PARAMS, _SAME_TOKENS, _SAME_TOKENS), strict=True):
        groups = [part for rows in groups for part in _split(rows, logs, tolerance)]
    failed = runs.failed
    groups = [rows for rows in groups if not failed[rows].all()]
    params, tokens, unique_tokens = (
        [np.median(values[rows]) for rows in groups] for values in (points.params, points.tokens, points.unique_tokens)
    )
    loss = [_tuned(runs.loss[rows], [values[rows] for values in settings.values()]) for rows in groups]
    lengths = sequence_lengths(runs)
    context = [lengths[rows[np.nanargmin(runs.loss[rows])]] / lengths[~failed].max() for rows in groups]
    return Cells(Points.of(params, tokens, unique_tokens, context), np.array(loss), tuple(groups))


def sequence_lengths(runs: Runs) -> Floats:
    """A run that gives none is taken to have the longest."""
    lengths = runs.column("seq_len") if runs.has("seq_len") else np.ones(len(runs))
    return np.where(lengths > 0, lengths, np.nanmax(lengths, initial=1))


def _split(rows: Rows, logs: Floats, tolerance: float) -> list[Rows]:
    ordered = rows[np.argsort(logs[rows], kind="stable")]
    starts = [0]
    for position, row in enumerate(ordered):
        if logs[row] - logs[ordered[starts[-1]]] > tolerance:
            starts.append(position)
    return np.split(ordered, starts[1:])


def _tuned(loss: Floats, settings: list[Floats]) -> float:
    like_best = loss <= np.nanmin(loss) * _REPEAT_SPREAD
    for values in settings:
        like_best &= np.isclose(values, values[np.nanargmin(loss)], atol=0, equal_nan=True)
    return float(np.median(loss[like_best]))
