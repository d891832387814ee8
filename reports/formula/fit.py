"""The constants of the formula's large end, by least squares on the logarithms of the tuned values."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from autotune.techniques.catalogue import CATALOGUE
from reports.formula.tuned import MARIN, STEP_LAW, Cell, curve, sweeps

Constants = dict[str, float]


def small_rate(cell: Cell) -> float:
    """What the rule for small models would say."""
    return CATALOGUE[cell.optimizer]().formula_lr(cell.params, cell.tokens, cell.batch_tokens)


def fit(cells: Sequence[Cell]) -> Constants:
    def of(optimizer: str, table: str = MARIN) -> list[Cell]:
        return [cell for cell in cells if (cell.optimizer, cell.table) == (optimizer, table)]

    def gain(some: Iterable[Cell]) -> float:
        return geometric_mean(cell.lr / small_rate(cell) for cell in some)

    muon = of("muon")
    at_one, power = _power_law([(cell.params, cell.lr / small_rate(cell)) for cell in muon])
    # The two tables disagree on AdamW, so each counts half. Lion and SOAP keep the ratio to it that Marin found.
    to_both = math.sqrt(gain(of("adamw", STEP_LAW)) / gain(of("adamw")))
    shares = [
        (cell.tokens / cell.params / 20, (1 / (cell.lr * cell.weight_decay) - 300) / cell.steps)
        for cell in cells
        if cell.weight_decay
    ]
    share, share_power = _power_law(shares)
    return {
        "muon: size at which the rate starts to fall": at_one ** (-1 / power),
        "muon: power of the size": power,
        **{f"{name}: gain": to_both * gain(of(name)) for name in ("adamw", "lion", "soap")},
        "decay: share of the run at 20 tokens a parameter": share,
        "decay: power of the tokens a parameter": share_power,
        "momentum: one less it, at 10,000 steps": geometric_mean(
            (1 - cell.momentum) * (cell.steps / 1e4) ** 0.5 for cell in muon if cell.momentum and cell.steps < 25e3
        ),
    }


def predict(constants: Constants, cell: Cell) -> dict[str, float]:
    """For a large model, at the cell's own batch."""
    knee, power, *_, share, share_power, forgotten = constants.values()
    gain = (cell.params / knee) ** power if cell.optimizer == "muon" else constants[f"{cell.optimizer}: gain"]
    lr, memory = gain * small_rate(cell), share * (cell.tokens / cell.params / 20) ** share_power * cell.steps + 300
    momentum = 1 - max(0.02, forgotten * (cell.steps / 1e4) ** -0.5)
    return {"lr": lr, "weight_decay": 1 / (lr * memory), "momentum": momentum}


def curvature(folder: Path, column: str) -> float:
    """The rise in ln(loss) at a factor of e from Muon's best value: the median over the cells that varied it."""
    bends = []
    for points in (curve(rows, column) for (optimizer, *_), rows in sweeps(folder).items() if optimizer == "muon"):
        values, losses = np.array(points).T
        if len(points) > 2:
            bends.append(np.polyfit(np.log(values), losses, 2)[0])
        elif len(points) == 2:  # the lesser is taken for the bottom
            bends.append(np.ptp(losses) / np.ptp(np.log(values)) ** 2)
    return float(median(bends))


def _power_law(points: Sequence[tuple[float, float]]) -> tuple[float, float]:
    power, level = np.polyfit(*np.log(points).T, 1)
    return math.exp(level), float(power)
