"""Fits the cost model's constants for GPUs to published runs, and prints them. A minute.

python -m reports.layouts.constants --data ../shared/data
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from autotune.cost.constants import Constants
from reports.layouts import tables
from reports.layouts.tables import Row

GUESS = Constants(0.9, 1.0, 0.8, 256.0, 4.0, 3e-3, 2e-4, 0.8)
"""From first principles. The fit stays near it where the tables say nothing."""
SHARES = ("products", "attention", "overlap")
_PRIOR_WEIGHT, _OUTLIER = 0.02, 0.08
_MOST_GPUS = 64  # beyond this, repeats of one ultrascale run differ several times over


def fitted_tables(folder: Path) -> dict[str, list[Row]]:
    steady = [row for row in tables.ultrascale(folder) if row.tokens_per_second and row.hardware.count <= _MOST_GPUS]
    return {
        "ultrascale": steady,
        "llm_foundry": list(tables.llm_foundry(folder)),
        "megatron": list(tables.megatron(folder)),
    }


def fit(groups: Sequence[Sequence[Row]]) -> Constants:
    """Every table weighs the same, and a run that is far off weighs little."""
    weights = np.concatenate([np.full(len(rows), len(rows) ** -0.5) for rows in groups])
    every = [row for rows in groups for row in rows]

    def residuals(shift: np.ndarray) -> np.ndarray:
        constants = Constants(*(np.exp(shift) * GUESS).tolist())
        errors = np.log([row.predicted_speed(constants) / row.tokens_per_second for row in every])
        robust = np.sign(errors) * np.sqrt(np.log1p((errors / _OUTLIER) ** 2))
        return np.concatenate([weights * robust, _PRIOR_WEIGHT**0.5 * shift])

    most = [-np.log(value) if name in SHARES else np.inf for name, value in GUESS._asdict().items()]
    found = least_squares(
        residuals, np.zeros(len(GUESS)), bounds=(-np.inf, most), diff_step=None, ftol=1e-3, x_scale=1.0
    )
    return Constants(*(float(f"{value:.2g}") for value in np.exp(found.x) * GUESS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    print(fit(list(fitted_tables(parser.parse_args().data / "layouts").values())))


if __name__ == "__main__":
    main()
