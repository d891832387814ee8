from itertools import product

import numpy as np
import pytest

from autotune.core.errors import InputError
from autotune.scaling.form import Points
from autotune.scaling.laws import fit_laws
from autotune.scaling.runs import read_runs

CELLS = list(product((1e8, 2e8, 4e8), (2e9, 6e9, 2e10)))
TARGET = Points.of(1e9, 5e10)


def best_rate(params, tokens):
    return 2e-3 * (params / 2e8) ** -0.6 * (tokens / 6e9) ** 0.25


def test_a_sweep_gives_the_tuned_loss_and_the_best_rate(runs_of, true_loss):
    random, rows = np.random.default_rng(0), []
    for (params, tokens), rate in product(CELLS, 2.0 ** np.arange(-13, -4, 0.5)):
        offset = np.log(rate / best_rate(params, tokens))
        loss = true_loss(params, tokens) * (1 + 0.005 * offset**2 + random.normal(0, 3e-4))
        rows.append((params, tokens, rate, loss if offset < 1.2 else random.choice(["nan", "7.5"])))
    laws = fit_laws(runs_of("params,tokens,learning rate,loss", rows))
    assert laws.forecast(TARGET)[0].value == pytest.approx(true_loss(1e9, 5e10), rel=0.01)
    assert laws.settings["lr"].exponents == pytest.approx((-0.6, 0.25), abs=0.07)
    rate = laws.settings["lr"].forecast(TARGET)[0]
    assert rate.value == pytest.approx(best_rate(1e9, 5e10), rel=0.12)
    assert rate.low < best_rate(1e9, 5e10) < rate.high


def test_no_weight_decay_brackets_the_best_from_below(runs_of, true_loss):
    penalties = {0: 1.02, 0.1: 1.0, 0.4: 1.02}
    rows = [(*cell, decay, true_loss(*cell) * penalties[decay]) for cell, decay in product(CELLS, penalties)]
    law = fit_laws(runs_of("params,tokens,wd,loss", rows)).settings["weight_decay"]
    assert law.forecast(TARGET)[0].value == pytest.approx(0.1, rel=0.02)


def test_a_best_value_at_the_edge_of_the_sweep_gives_no_law(runs_of, true_loss):
    rows = [(*cell, rate, true_loss(*cell) - rate) for cell, rate in product(CELLS, (0.001, 0.002, 0.004))]
    laws = fit_laws(runs_of("params,tokens,lr,loss", rows))
    assert not laws.settings
    assert "No law for lr" in laws.notes[0]


def test_the_critical_batch_is_where_tokens_double(runs_of, true_loss):
    rows = [
        (params, tokens, batch, true_loss(params, tokens / (1 + batch / (20 * tokens**0.5))))
        for (params, tokens), batch in product(CELLS, 2 ** np.arange(15, 24))
    ]
    law = fit_laws(runs_of("params,tokens,batch_tokens,loss", rows)).settings["critical_batch_tokens"]
    assert law.forecast(TARGET)[0].value == pytest.approx(20 * 5e10**0.5, rel=0.2)


@pytest.mark.parametrize("column", ["dataset", "recipe"])
def test_mixed_series_are_named_and_widen_the_interval(runs_of, true_loss, column):
    levels = {"web": 1.0, "books": 1.1}
    rows = [(name, *cell, true_loss(*cell) * levels[name]) for name, cell in product(levels, CELLS)]
    laws = fit_laws(runs_of(f"{column},params,tokens,loss", rows))
    assert f"--where {column}=web" in laws.notes[0]
    assert laws.forecast(TARGET)[0].high > true_loss(1e9, 5e10) * 1.1


def test_labels_that_change_nothing_raise_no_note(runs_of, true_loss):
    rows = [(host, f"m{cell[0]}", *cell, true_loss(*cell)) for host, cell in product("ab", CELLS)]
    assert fit_laws(runs_of("host,model,params,tokens,loss", rows)).notes == ()


def test_a_wild_run_is_named_by_line(runs_of, true_loss):
    rows = [(*cell, 8 if index == 4 else true_loss(*cell)) for index, cell in enumerate(CELLS)]
    assert fit_laws(runs_of("params,tokens,loss", rows)).notes == (
        "Far from the law, and given little weight: line 6.",
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([(1e8, 1e9 * 2**step) for step in range(8)], "one size.*Add runs at 50M parameters x 128B tokens"),
        (CELLS[::4] * 3, "the table has 3. Add runs at .* tokens and .* tokens"),
        ([(1e8 * 2**step, 3.2e10 / 2**step) for step in range(6)], "effect of compute is unknown. Add runs"),
    ],
)
def test_degenerate_tables_say_which_runs_to_add(runs_of, true_loss, cells, message):
    with pytest.raises(InputError, match=message):
        fit_laws(runs_of("params,tokens,loss", [(*cell, true_loss(*cell)) for cell in cells]))


@pytest.mark.parametrize(
    ("column", "message"),
    [([""] * 9, "No run has a loss"), ([3] * 9, "does not fall"), (range(1, 10), "does not fall")],
)
def test_a_column_that_is_no_loss_is_refused(runs_of, column, message):
    with pytest.raises(InputError, match=message):
        fit_laws(runs_of("N,D,loss", [(*cell, loss) for cell, loss in zip(CELLS, column, strict=True)]))


def test_a_table_whose_larger_runs_have_longer_contexts_does_not_credit_that_gain_to_scale(tmp_path):
    def loss(params, tokens, length):
        return (1.7 + 400 / params**0.34 + 410 / tokens**0.28) * np.exp(0.1 * ((length / 1024) ** -0.5 - 1))

    cells = [(params, ratio * params) for params in (2e7, 5e7, 1e8, 2e8) for ratio in (5, 10, 20, 40, 80)]
    rows = [(*cell, 128 if cell[1] < 5e8 else 256 if cell[1] < 3e9 else 1024) for cell in cells]
    lines = [",".join(map(str, (*row, loss(*row)))) for row in rows]
    (table := tmp_path / "runs.csv").write_text("\n".join(["params,tokens,seq_len,loss", *lines]))
    laws = fit_laws(read_runs(table))
    assert laws.loss.formula.context_gain == pytest.approx(0.1, rel=0.1)
    assert laws.forecast(Points.of(2e9, 4e10))[0].value == pytest.approx(loss(2e9, 4e10, 1024), rel=0.02)
    assert "for the longest, 1024" in " ".join(laws.notes)
