from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.core.budget import Budget, parse_allowance, parse_budget
from autotune.core.errors import InputError


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("24h", 86400, "seconds"),
        ("1h30m", 5400, "seconds"),
        ("90 min", 5400, "seconds"),
        (" 2D ", 172800, "seconds"),
        ("1.5 hours", 5400, "seconds"),
        ("1h 30m 5s", 5405, "seconds"),
        (timedelta(minutes=2), 120, "seconds"),
        ("1e21flops", 1e21, "flops"),
        ("30 PFLOP", 3e16, "flops"),
        ("2eflops", 2e18, "flops"),
        ("500gpu-h", 500, "gpu_hours"),
    ],
)
def test_budgets_as_people_write_them(text, amount, unit):
    assert parse_budget(text) == Budget(amount, unit)


@pytest.mark.parametrize(
    ("text", "mend"),
    [("24", "24h"), (24, "24h"), ("0s", "positive"), ("-5m", "Cannot read"), ("1h30", "Cannot read"),
     ("", "Cannot read"), ("1e999s", "finite"), ("1,5h", "Cannot read")],
)  # fmt: skip
def test_unclear_budgets_are_refused(text, mend):
    with pytest.raises(InputError, match=mend):
        parse_budget(text)


@given(st.floats(1e-3, 1e30), st.sampled_from(["seconds", "flops", "gpu_hours"]))
def test_a_written_budget_reads_back_exactly(amount, unit):
    assert parse_budget(str(Budget(amount, unit))) == Budget(amount, unit)


def test_money_becomes_time_only_where_there_is_a_price():
    assert parse_budget("$200").on(8, usd_per_hour=20) == Budget(36000, "seconds")
    with pytest.raises(InputError, match="price"):
        parse_budget("200usd").on(8)


def test_a_search_budget_is_a_share_or_in_the_same_unit():
    hour = parse_budget("1h")
    assert parse_allowance("25%", hour) == parse_allowance("15m", hour) == Budget(900, "seconds")
    with pytest.raises(InputError, match="one unit"):
        parse_allowance("1e15flops", hour)


def test_gpu_hours_are_shared_among_the_gpus():
    assert parse_budget("16gpu-h").on(8) == Budget(7200, "seconds")
    with pytest.raises(InputError, match="needs GPUs"):
        parse_budget("16gpu-h").on(0)
