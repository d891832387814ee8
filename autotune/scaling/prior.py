"""What is believed about a loss law before a table is seen."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import resources
from math import log
from typing import Any

# How far runs lie from the law, as logarithms of shares of the loss.
SCATTERS = (
    "misfit",  # smooth in size, tokens and epochs: the form is only nearly right
    "shape",  # shared by runs of one size: its shape or tuning is better or worse than the trend
    "noise",  # each run's own
)
_SMALLEST_PUBLISHED = 1e7
CONTEXT_GAIN = log(0.04), 1.0
"""No published table varies the context. Prose gains a few per cent from a longer one, and source code far more."""


@dataclass(frozen=True)
class Prior:
    # The mean and standard deviation of every coefficient and scatter.
    beliefs: Mapping[str, tuple[float, float]]
    # The distance, in logarithms of size and tokens, over which the misfit changes.
    reach: float = 3.0
    # The misfit grows with this power of the loss: badly undertrained or overfitted runs obey no neat law.
    tilt: float = 0.0
    # The error in log loss that each factor of e in compute beyond the largest run adds.
    drift: float = 0.0
    # The parameters and tokens that the coefficients refer to; None for the middle of the table.
    anchor: tuple[float, float] | None = None

    def for_sizes_up_to(self, params: float) -> "Prior":
        """Less sure, the further a table's models are below any that were published."""
        factor = 1 + max(0.0, log(_SMALLEST_PUBLISHED / params)) / 2
        wider = {
            name: (mean, max(spread, min(spread * factor, VAGUE.beliefs[name][1])))
            for name, (mean, spread) in self.beliefs.items()
        }
        return replace(self, beliefs=wider)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Prior":
        beliefs = {name: (mean, spread) for name, (mean, spread) in saved["beliefs"].items()}
        return cls({**VAGUE.beliefs, **beliefs}, saved["reach"], saved["tilt"], saved["drift"], tuple(saved["anchor"]))


# Round numbers that rule out little. This is the fallback for a table unlike the published ones.
VAGUE = Prior(
    {
        "level": (0.0, 2.0),
        "floor": (0.0, 1.5),
        "balance": (0.0, 2.0),
        "exponent": (log(0.3), 0.7),
        "skew": (0.0, 0.5),
        "coupling": (0.0, 0.7),
        "context": CONTEXT_GAIN,
        "repeat_limit": (log(10), 1.5),
        "overfit": (log(0.01), 3.0),
        "overfit_repeats": (0.0, 0.5),
        "overfit_size": (0.0, 0.5),
        "misfit": (log(0.01), 1.0),
        "shape": (log(0.003), 1.0),
        "noise": (log(0.003), 1.0),
    }
)


def published_prior() -> Prior:
    """What published language-model tables have in common. `reports/scaling` writes the file."""
    saved = resources.files(__package__).joinpath("prior.json").read_text(encoding="utf-8")
    return Prior.from_json(json.loads(saved))
