"""The loss law of `autotune fit` and of small trials: L = E + ((A / N)^(a/k) + (B / D)^(b/k))^k.

With k = 1 this is Chinchilla's law. Published tables prefer k near a half: a larger model gains more from more data.
D counts effective tokens. A short context raises the loss by a factor, and so does a large model on a small corpus.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from autotune.scaling.repeats import effective_tokens
from autotune.scaling.runs import Floats, Mask

_CONTEXT_POWER = 0.5
"""What a longer context can still gain falls as this power of its length."""


# Every coefficient is a logarithm or a logit, so any real value is valid and a normal prior suits it.
class Shape(NamedTuple):
    """How the loss changes around one run, the anchor. Each field has a row for each hypothesis."""

    floor: Floats
    """The share of the loss that no scale removes."""
    balance: Floats
    """The size term's share of the rest."""
    exponent: Floats
    """The geometric mean of a and b."""
    skew: Floats
    """a / b."""
    coupling: Floats
    """k."""
    context: Floats
    """The fall in ln(loss) that an endless context would give."""

    def rise(self, size: Floats, data: Floats, context: Floats) -> Floats:
        """Returns ln(loss) for these logarithms of size, tokens and context. All four are relative to the anchor's."""
        k = np.exp(self.coupling)
        reducible = k * np.logaddexp(
            _log_share(self.balance) - np.exp(self.exponent + self.skew / 2) / k * size,
            _log_share(-self.balance) - np.exp(self.exponent - self.skew / 2) / k * data,
        )
        unseen = np.exp(self.context) * np.expm1(-_CONTEXT_POWER * context)
        return np.asarray(np.logaddexp(_log_share(self.floor), _log_share(-self.floor) + reducible) + unseen)


COEFFICIENTS = (
    "level",  # the loss at the anchor, over the table's own typical loss
    *Shape._fields,
    "repeat_limit",
    "overfit",  # the penalty at ten repeats and one parameter per unique token
    "overfit_repeats",  # its power in repeats
    "overfit_size",  # its power in parameters per unique token
)
# Overfitting adds at most this many times the loss: guessing at random costs about three times a fair model's.
_MOST_OVERFIT = 2.0


@dataclass(frozen=True)
class Points:
    """Runs, done or planned. `unique_tokens` never exceeds `tokens`."""

    params: Floats
    tokens: Floats
    unique_tokens: Floats
    context: Floats
    """The sequence length, as a share of the table's longest."""

    @classmethod
    def of(
        cls, params: ArrayLike, tokens: ArrayLike, unique_tokens: ArrayLike = np.inf, context: ArrayLike = 1.0
    ) -> "Points":
        given = (np.array(each, dtype=float, ndmin=1) for each in (params, tokens, unique_tokens, context))
        size, total, unique, share = np.broadcast_arrays(*given)
        return cls(size, total, np.minimum(total, unique), share)

    def __len__(self) -> int:
        return len(self.params)

    def __getitem__(self, index: Mask | list[int]) -> "Points":
        return Points(*(column[index] for column in vars(self).values()))

    @property
    def flops(self) -> Floats:
        return 6 * self.params * self.tokens

    @property
    def epochs(self) -> Floats:
        return self.tokens / self.unique_tokens

    @property
    def logs(self) -> Floats:
        """A row per run: where it lies, for measuring how near two runs are."""
        return np.log(np.column_stack([self.params, self.tokens, self.epochs]))


@dataclass(frozen=True)
class Anchor:
    """The point that the coefficients are relative to."""

    params: float
    tokens: float
    loss: float


def log_loss(coefficients: Floats, anchor: Anchor, points: Points) -> Floats:
    """A row of log losses for each row of coefficients."""
    columns = _bounded(coefficients).T[:, :, None]
    level, *shape, limit, overfit, by_repeats, by_size = columns
    size = np.log(points.params / anchor.params)
    data = np.log(effective_tokens(points.tokens, points.unique_tokens, np.exp(limit)) / anchor.tokens)
    repeats = points.epochs - 1
    penalty = (
        overfit
        + np.exp(by_repeats) * np.log(np.where(repeats > 0, repeats, 1.0) / 10)
        + np.exp(by_size) * np.log(points.params / points.unique_tokens)
    )
    penalty = -np.logaddexp(-penalty, -np.log(_MOST_OVERFIT))
    fresh = level + Shape(*shape).rise(size, data, np.log(points.context))
    return np.asarray(np.log(anchor.loss) + fresh + np.where(repeats > 0, np.logaddexp(0, penalty), 0))


@dataclass(frozen=True)
class Formula:
    """The law's constants as they would be written in a paper."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    k: float
    repeat_limit: float
    context_gain: float

    @classmethod
    def of(cls, coefficients: Floats, anchor: Anchor) -> "Formula":
        level, floor, balance, exponent, skew, coupling, context, limit, *_ = _bounded(coefficients)[0]
        alpha, beta, k = np.exp([exponent + skew / 2, exponent - skew / 2, coupling])
        loss = np.log(anchor.loss) + level
        rest = loss + _log_share(-floor)
        constants = (
            np.exp(loss + _log_share(floor)),
            anchor.params * np.exp((rest + k * _log_share(balance)) / alpha),
            anchor.tokens * np.exp((rest + k * _log_share(-balance)) / beta),
        )
        return cls(*map(float, (*constants, alpha, beta, k, np.exp(limit), np.exp(context))))

    def __str__(self) -> str:
        return (
            f"{self.E:.4g} + (({self.A:.3g} / N)^{self.alpha / self.k:.3f} "
            f"+ ({self.B:.3g} / D)^{self.beta / self.k:.3f})^{self.k:.3f}"
        )


def _log_share(logit: Floats) -> Floats:
    return np.asarray(-np.logaddexp(0, -logit))


def _bounded(coefficients: Floats) -> Floats:
    # An optimiser's wilder steps must not overflow.
    return np.clip(np.atleast_2d(coefficients), -30, 30)
