"""Seconds per step: a sum of physical terms whose rates are corrected by every measured job."""

import numpy as np
from numpy.typing import NDArray

from autotune.core.devices import Devices
from autotune.cost.flops import Workload

# Seconds per unit of each term of `_terms`, before anything is measured.
_PRIOR_RATES = {
    "cpu": (1.5e-3, 1 / 120e9, 1 / 40e9, 1.0e-8, 3e-9, 1 / 100e9, 6e-9, 1.5e-3, 8e-9),
    "cuda": (1.5e-3, 1 / 250e12, 1 / 250e12, 1.0e-11, 6e-12, 1 / 150e12, 3e-11, 1e-4, 5e-11),
}
_PLAIN_BLOCK_PASSES = 10.0
_THREAD_SCALING = 0.75
_RATE_SPREAD = 0.6
_COMMON_SPREAD = 3.0
_MOST_WEIGHT = 8.0
_TIMING_NOISE = 0.15


def nominal_flops_per_second(devices: Devices) -> float:
    """A rough figure for decisions that come before any measurement."""
    return 150e12 * len(devices.gpus) or 35e9 * devices.cpus


def _terms(workload: Workload) -> NDArray[np.float64]:
    footprint, stack, layout = workload
    threads = layout.threads**_THREAD_SCALING if layout.device == "cpu" else 1.0
    tokens = workload.batch_tokens / layout.dp / threads
    weights = footprint.trained_weights
    return np.array(
        [
            (footprint.layers + 1) * layout.grad_accum,  # launching kernels
            (footprint.training_flops - footprint.attention_flops) * tokens,
            footprint.attention_flops * tokens,
            footprint.activations * tokens * (_PLAIN_BLOCK_PASSES + stack.passes) / 2,
            footprint.logits * tokens,
            workload.optimizer_flops / layout.dp / threads,
            weights / threads,  # the optimizer's elementwise work
            layout.dp > 1,  # the collectives' latency
            weights * (layout.dp - 1) / layout.dp,  # and their volume
        ]
    )


class SpeedModel:
    def __init__(self, kind: str) -> None:
        self._prior = np.array(_PRIOR_RATES[kind])
        self._rates = self._prior
        self._seen: list[tuple[NDArray[np.float64], float, float]] = []

    def step_seconds(self, workload: Workload) -> float:
        if workload.footprint.seconds is not None:
            return workload.footprint.seconds * workload.batch_tokens
        return float(_terms(workload) @ self._rates)

    def observe(self, workload: Workload, step_seconds: float, steps: int = 1, anchor: bool = False) -> None:
        """Refit the logarithms of the rates, which keeps them positive, by Gauss-Newton.

        An `anchor` is the final run's own workload: no number of small trials may outvote its timing.
        """
        # A machine's speed wanders, so a longer measurement counts for more, up to a point.
        weight = min(_MOST_WEIGHT, max(0.5, steps * step_seconds))
        self._seen.append((_terms(workload), step_seconds, weight))
        terms, seconds, weights = (np.array(column) for column in zip(*self._seen, strict=True))
        # A machine is mostly faster or slower all round, so the rates share most of their uncertainty.
        precision = np.linalg.inv(_RATE_SPREAD**2 * np.eye(len(self._prior)) + _COMMON_SPREAD**2)
        trust = weights / _TIMING_NOISE**2
        shift = np.zeros(len(self._prior))
        for _ in range(12):
            parts = terms * self._prior * np.exp(shift)
            shares, errors = parts / parts.sum(1, keepdims=True), np.log(seconds / parts.sum(1))
            curvature = shares.T @ (trust[:, None] * shares) + precision
            shift += 0.7 * np.linalg.solve(curvature, shares.T @ (trust * errors) - precision @ shift)
        self._rates = self._prior * np.exp(shift)
        if anchor:
            self._rates *= step_seconds / self.step_seconds(workload)
