import numpy as np
import pytest

from autotune.core.errors import InputError
from autotune.scaling.cells import settings_of, tuned_cells
from autotune.scaling.repeats import effective_tokens


def test_fresh_tokens_count_in_full_and_repeats_saturate():
    worth = effective_tokens([0, 5e8, 1e9, 4e9, 1e15], [1e9, 1e9, np.inf, 1e9, 1e9])
    assert worth == pytest.approx([0, 5e8, 1e9, 3.7257e9, 16.39e9], rel=1e-4)


def test_failed_runs_are_kept_and_marked(runs_of):
    runs = runs_of("N,D,loss", [("1M", "1B", 3), ("2M", "1B", ""), ("4M", "", "nan"), ("8M", "1B", 2)])
    assert runs.failed.tolist() == [False, True, False]
    assert runs.lines == (2, 3, 5)


def test_missing_columns_are_derived_from_others(runs_of):
    runs = runs_of("params,FLOPs,epochs,batch size,seq_len,loss", [("1M", 6e15, 4, 32, 1024, 3)])
    assert (runs.tokens[0], runs.unique_tokens[0], runs.column("batch_tokens")[0]) == (1e9, 2.5e8, 32768)


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("N,D,loss", (1.3, "20B", 3), "line 2, column 'N': '1.3' is too small"),
        ("N,D,loss", ("1B", "", 3), "line 2, column 'D': '' gives no count"),
        ("N,D,loss", ("1B", "20B", -1), "line 2, column 'loss': '-1' is not a positive loss"),
        ("N,D,accuracy", ("1B", "20B", 0.7), "no loss column"),
    ],
)
def test_impossible_runs_are_refused(runs_of, header, row, message):
    with pytest.raises(InputError, match=message):
        runs_of(header, [row])


def test_a_cell_takes_its_best_setting_and_the_median_of_its_seeds(runs_of):
    swept = [("1M", 1e9, 1e-3, 3.01), ("1M", 1.001e9, 2e-3, 3.0), ("1M", 1e9, 4e-3, 9), ("1M", 1e9, 8e-3, "")]
    seeds = [("2M", 1e9, 1e-3, loss) for loss in (2.80, 2.82, 2.83, 7.0)]
    runs = runs_of("N,D,lr,loss", [*seeds, *swept, ("4M", 1e9, 1e-3, "")])
    assert tuned_cells(runs, settings_of(runs)).loss.tolist() == [3.0, 2.82]
