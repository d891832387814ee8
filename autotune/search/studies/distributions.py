"""Optuna's distributions for the settings of a run's trials."""

from collections.abc import Mapping, Sequence

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from autotune.space.domains import Domain, Range
from autotune.space.values import Settings, Value


def distribution_of(domain: Range | tuple[Value, ...]) -> BaseDistribution:
    """Optuna has no range that is both logarithmic and in steps, so that one loses its steps."""
    if isinstance(domain, tuple) or domain.values:
        return CategoricalDistribution(domain if isinstance(domain, tuple) else domain.values)
    step = None if domain.log else domain.step
    high = domain.nearest(domain.high) if step else domain.high
    if domain.whole:
        return IntDistribution(round(domain.low), round(high), domain.log, round(step or 1))
    return FloatDistribution(domain.low, high, domain.log, step)


def distributions_for(tried: Sequence[Settings], domains: Mapping[str, Domain]) -> dict[str, BaseDistribution]:
    """For each setting that varies: the space's bounds if it has some that hold, or else the span of what was tried."""
    found = {}
    for name in dict.fromkeys(name for settings in tried for name in settings):
        values, domain = list(dict.fromkeys(each[name] for each in tried if name in each)), domains.get(name)
        if isinstance(domain, Range | tuple) and all(_holds(domain, each) for each in values):
            found[name] = distribution_of(domain)
        elif len(values) > 1 and any(isinstance(each, bool | str) for each in values):
            found[name] = CategoricalDistribution(values)
        elif len(values) > 1:
            low, high = min(map(float, values)), max(map(float, values))
            is_whole = all(isinstance(each, int) for each in values)
            found[name] = distribution_of(Range(low, high, log=low > 0, whole=is_whole))
    return found


def _holds(domain: Range | tuple[Value, ...], value: Value) -> bool:
    if isinstance(domain, tuple):
        return value in domain
    is_number = not isinstance(value, str)
    return (
        is_number
        and (value == domain.nearest(float(value)) or not (domain.step or domain.values or domain.whole))
        and domain.low <= float(value) <= domain.high
    )
