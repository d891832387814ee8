"""Learns the loss law's prior from the published tables: one to ship, and one without each table.

Run as `python -m reports.scaling.priors --data DIR`. It takes a few minutes.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import numpy as np

import autotune.scaling
from autotune.core.normal import Z90
from autotune.scaling.cells import Cells
from autotune.scaling.form import COEFFICIENTS
from autotune.scaling.loss_law import fit_loss_law, spread_out
from autotune.scaling.posterior import fit_posterior
from autotune.scaling.prior import VAGUE, Prior
from autotune.scaling.runs import Floats
from reports.scaling import tables

HELD_OUT_FILE = Path(__file__).with_name("held_out_priors.json")
_SHIPPED_FILE = Path(autotune.scaling.__file__).with_name("prior.json")
_ANCHOR = (1e9, 2e10)
_SHARED = ("floor", "balance", "exponent", "skew", "coupling")
REPEAT_COEFFICIENTS = COEFFICIENTS[COEFFICIENTS.index("repeat_limit") :]
_TILTS = (0.0, 2.0, 4.0)
_DRIFTS = (0.0, 0.002, 0.004, 0.008)
_ROUNDS = 6


def learn(corpus: list[list[Cells]], tilt: float) -> Prior:
    """Empirical Bayes: fit every table, move the prior to the mean and spread of the fits, and repeat."""
    prior = replace(VAGUE, anchor=_ANCHOR, tilt=tilt)
    for _ in range(_ROUNDS):
        # A table of several series counts once.
        fits = np.array([np.mean([_moments(cells, prior) for cells in table], axis=0) for table in corpus])
        means, variances = fits.swapaxes(0, 1)
        spreads = np.sqrt(means.var(axis=0, ddof=1) + variances.mean(axis=0))
        learned = dict(zip(COEFFICIENTS, zip(means.mean(axis=0), spreads, strict=True), strict=True))
        prior = _believing(prior, {name: learned[name] for name in _SHARED})
    repeating = [cells for table in corpus for cells in table if cells.points.epochs.max() > 1]
    if not repeating:
        return prior
    # One table gives a centre but no spread, so half of the vague spread is kept.
    centres = np.mean([_moments(cells, prior)[0] for cells in repeating], axis=0)
    centre = dict(zip(COEFFICIENTS, centres, strict=True))
    return _believing(prior, {name: (centre[name], VAGUE.beliefs[name][1] / 2) for name in REPEAT_COEFFICIENTS})


def _believing(prior: Prior, beliefs: dict[str, tuple[float, float]]) -> Prior:
    merged = {**prior.beliefs, **beliefs}
    return replace(prior, beliefs={name: (round(a, 3), round(b, 3)) for name, (a, b) in merged.items()})


def _moments(cells: Cells, prior: Prior) -> tuple[Floats, Floats]:
    kept = spread_out(cells.points)
    fit = fit_posterior(cells.points[kept], cells.loss[kept], prior)
    return fit.coefficients, np.diag(fit.covariance) * fit.curve.spread**2


def interval_scores(split: tables.Split, prior: Prior) -> Floats:
    """For each drift, the 90% interval's width plus twenty times any miss: a proper score, best when low."""
    law = fit_loss_law(split.known.points, split.known.loss, prior)
    means, deviations = np.array([replace(law, drift=drift).log_forecast(split.targets) for drift in _DRIFTS]).swapaxes(
        0, 1
    )
    misses = np.maximum(np.abs(np.log(split.outcomes) - means) - Z90 * deviations, 0)
    return np.asarray(np.mean(2 * Z90 * deviations + 20 * misses, axis=1))


def choose(
    names: frozenset[str],
    splits: dict[str, list[tables.Split]],
    learn_from: Callable[[frozenset[str], float], Prior],
) -> Prior:
    """The prior from `names` alone, with the tilt and drift that best forecast each from the others."""
    scores = np.array(
        [
            [
                np.mean(
                    [interval_scores(split, learn_from(names - {name}, tilt)) for split in splits[name]],
                    axis=0,
                )
                for tilt in _TILTS
            ]
            for name in sorted(names)
        ]
    ).mean(axis=0)
    tilt, drift = np.unravel_index(np.argmin(scores), scores.shape)
    return replace(learn_from(names, _TILTS[tilt]), drift=_DRIFTS[drift])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    loaded = tables.load(parser.parse_args().data)
    cells = {name: [tables.cells_of(runs) for runs in series.values()] for name, series in loaded.items()}
    splits = {name: list(tables.splits(name, series)) for name, series in loaded.items()}

    @cache
    def learn_from(names: frozenset[str], tilt: float) -> Prior:
        return learn([cells[name] for name in sorted(names)], tilt)

    every = frozenset(loaded)
    shipped = choose(every, splits, learn_from)
    _SHIPPED_FILE.write_text(json.dumps(asdict(shipped)) + "\n", encoding="utf-8")
    held_out = [f'"{name}": {json.dumps(asdict(choose(every - {name}, splits, learn_from)))}' for name in loaded]
    HELD_OUT_FILE.write_text("{\n" + ",\n".join(held_out) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
