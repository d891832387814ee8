"""Finds a script's readings in what it prints."""

import difflib
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence

from autotune.core.errors import InputError
from autotune.core.units import NUMBER

_VALUE = rf"[-+]?(?:[1-9]\d?\d?(?:,\d\d\d)+(?:\.\d+)?\b|{NUMBER}|nan\b|inf(?:inity)?\b)"
# What may stand between a name and its value in plain text, JSON, a Python dict, or a printed tensor.
_BETWEEN = r"""["']?\s*[=:]\s*["'\[]?(?:(?:tensor|np\.float\d+)\(\[?)?"""
_FRACTION = r"(?:\s?/\s?(?P<whole>\d+)\b(?![./]\d))?"
_SPLITS = {"train": "training", "test": "test"} | dict.fromkeys(("val", "dev", "eval"), "validation")
_SPLIT = re.compile(r"\b(train|val|dev|eval|test)(?:ing|id|idation|uation)?\b", re.IGNORECASE)
_ANOTHER_READING = re.compile(
    r"\b(?:train(?:ing)?|(?:best|max|min)(?: (?:val\w*|dev|eval|test))?)\W{1,6}$", re.IGNORECASE
)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_PROGRESS_BAR = re.compile(r"it/s|s/it|[km]?s/step")
_LONGEST_LINE, _REMEMBERED, _SHOWN, _LONGEST_SHOWN = 20_000, 300, 6, 200


def is_pattern(metric: str) -> bool:
    """`acc(top1)` is a name: a pattern's group has more in it than a word."""
    return bool(re.search(r"\([^)]*[\\\[.]", metric))


def name_of(metric: str) -> str:
    if not is_pattern(metric):
        return metric
    words = re.findall(r"(?<![\\\w])[^\W\d]\w+", metric.partition("(")[0])
    return next(iter(pattern_for(metric).groupindex), "_".join(words).lower() or "score")


def pattern_for(metric: str) -> re.Pattern[str]:
    """The value is the first group. A name matches in any case, but not as part of a longer one."""
    if not is_pattern(metric):
        name = r"\W+".join(map(re.escape, metric.split()))
        return re.compile(rf"(?<![\w/-])(?<!\w\.){name}{_BETWEEN}({_VALUE}){_FRACTION}", re.IGNORECASE)
    try:
        pattern = re.compile(metric)
    except re.error as error:
        raise InputError(f"{metric!r} is not a regular expression: {error}. Mend it, or give a plain name.") from None
    if pattern.groups != 1:
        raise InputError(f"{metric!r} has {pattern.groups} groups. Keep one, around the number, and use (?:...).")
    return pattern


class OutputReader:
    """Reads the output of one call, line by line."""

    def __init__(self, names: Sequence[str]) -> None:
        self._patterns = {name: pattern_for(name) for name in names}
        self._last: dict[str, str] = {}
        self._splits: dict[str, dict[str, str]] = {name: {} for name in names}
        self._lines: deque[str] = deque(maxlen=_REMEMBERED)

    def read(self, line: str) -> Iterator[tuple[str, float]]:
        if not (line := _TERMINAL_CODES.sub("", line[:_LONGEST_LINE]).rstrip()):
            return
        self._lines.append(line)
        for name, pattern in self._patterns.items():
            end = 0
            for match in pattern.finditer(line):
                before, end = line[end : match.start()], match.end()
                # A progress bar draws its last reading again and again.
                is_redrawn = _PROGRESS_BAR.search(line) and self._last.get(name) == match[1]
                if not is_redrawn and self._is_meant(name, before, line) and (value := _value(match)) is not None:
                    self._last[name] = match[1]
                    yield name, value

    def _is_meant(self, name: str, before: str, line: str) -> bool:
        """`accuracy` does not mean `train accuracy`. A split that is named further back only shows an ambiguity."""
        if is_pattern(name):
            return True
        if _ANOTHER_READING.search(before[-40:]):
            return False
        if not _SPLIT.search(name.replace("_", " ")) and (named := _SPLIT.findall(before)):
            self._splits[name][_SPLITS[named[-1].lower()]] = line[:_LONGEST_SHOWN]
        return True

    @property
    def ambiguity(self) -> str | None:
        for name, lines in self._splits.items():
            if len(lines) > 1:
                shown = "".join(f"\n    {each}" for each in lines.values())
                return (
                    f"The script prints {name!r} for both {' and '.join(lines)}:{shown}\nSay which with more words, as "
                    f"in 'val {name}', or with a regular expression such as 'Validation.*{name}: ([\\d.]+)'."
                )
        return None

    def last_lines(self) -> list[str]:
        return [line[:_LONGEST_SHOWN] for line in self._lines][-2 * _SHOWN :]

    def nearest_lines(self, metric: str) -> list[str]:
        """One of each kind of line, those with a word like the name first."""
        wanted = name_of(metric).lower()

        def nearness(line: str) -> float:
            words = re.findall(r"[^\W\d][\w/]*", line.lower())
            alike = (difflib.SequenceMatcher(None, wanted, each).ratio() + (wanted in each) for each in words)
            return max(alike, default=0.0) + 0.3 * bool(re.search(r"\d\.\d", line))

        kinds = {re.sub(r"[\d.]+|\W", "", line): line[:_LONGEST_SHOWN] for line in self._lines}
        return sorted(kinds.values(), key=nearness, reverse=True)[:_SHOWN]


def _value(match: re.Match[str]) -> float | None:
    try:
        value = float(match[1].replace(",", "") if match.re.groups > 1 else match[1])
    except (TypeError, ValueError):
        return None
    if whole := match.re.groups > 1 and match["whole"]:
        return value / int(whole) if int(whole) else math.nan
    return value
