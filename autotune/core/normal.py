"""Facts of the normal distribution that forecasts and searches share."""

from statistics import NormalDist

_STANDARD = NormalDist()
Z90 = _STANDARD.inv_cdf(0.95)
"""A 90% interval reaches this many standard deviations each way."""


def excess_over(gap: float) -> float:
    """The mean of max(0, Z - gap) for a standard normal Z, which is the expected improvement."""
    return _STANDARD.pdf(gap) - gap * _STANDARD.cdf(-gap)
