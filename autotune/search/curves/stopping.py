"""Tells from a call's curve that it is not worth finishing."""

import math
from statistics import median

from autotune.journal.calls import CallHistory, CallRecord

_FEWEST_PEERS, _FEWEST_READINGS = 2, 2
_EARLIEST, _LATEST = 0.1, 0.8


def is_hopeless(history: CallHistory, call: CallRecord) -> bool:
    """Whether it is behind most calls of its length, and further behind the best than any of those has caught up."""
    if call.count < _FEWEST_READINGS:  # the first may be of an untrained model
        return False
    sign, span = history.goal.sign, (call.length, history.trained(call))
    peers = [each for each in history.finished if (each.length, history.trained(each)) == span and not each.is_retry]
    if len(peers) < _FEWEST_PEERS or call.is_retry or not (leaders := history.ranked(peers)):
        return False
    if not _EARLIEST <= call.count / median(each.count for each in peers) <= _LATEST:
        return False

    def level(each: CallRecord) -> float:
        """Its best so far, as one reading may be unlucky."""
        values = (sign * value for number, _, value in each.readings if number <= call.count and math.isfinite(value))
        return max(values, default=-math.inf)

    # The stopped count too, or the median would rise with every call that passed it.
    stopped = (each for each in history.calls if each.status == "stopped" and each.count >= call.count)
    others = [level(each) for each in stopped if (each.length, history.trained(each)) == span]
    ours, theirs = level(call), [level(each) for each in peers]
    most_gained = max(sign * (each.score or 0.0) - before for each, before in zip(peers, theirs, strict=True))
    return ours < median(theirs + others) and ours + most_gained < sign * (leaders[0].score or 0.0)
