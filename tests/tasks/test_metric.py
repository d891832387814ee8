import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.tasks.metric import ACCURACY, BITS_PER_BYTE, own_metric

scores = st.integers(-10_000, 10_000).map(lambda thousandths: thousandths / 1000)


@given(st.sampled_from([ACCURACY, own_metric("reward", True), own_metric("nll", False, untrained=3.0)]), scores, scores)
def test_any_score_is_a_positive_loss_that_ranks_rightly_and_maps_back(metric, one, other):
    assert metric.loss(one) > 0
    assert (metric.loss(one) < metric.loss(other)) == metric.beats(one, other)
    assert metric.score(metric.loss(one)) == pytest.approx(one, abs=1e-9)


def test_bits_per_byte_is_its_own_loss():
    assert BITS_PER_BYTE.loss(1.75) == 1.75
