"""Runs the search of scripts on a table of learning curves, in which time is length."""

import math
from dataclasses import dataclass

import numpy as np

from autotune.core.errors import InputError
from autotune.journal.calls import CallHistory, CallRecord
from autotune.replay.curve_table import CurveTable
from autotune.script.goal import Goal, Length
from autotune.search.curves.cube import UnitCube
from autotune.search.curves.policy import CallPolicy, CurvePolicy
from autotune.space.script_space import ScriptSpace
from autotune.space.values import Settings, Value


@dataclass(frozen=True)
class CurveReplay:
    reached: float
    """The best value that was paid for."""
    chosen: dict[str, Value]
    spent: float
    trials: int
    best: float
    """The best value in the table."""
    regret: float
    """The gap to that, as a share of the gap of the median run's last value."""


class CurveMarket:
    """Answers a proposal with the nearest settings that have not been bought, and charges for each unit of length."""

    def __init__(self, table: CurveTable, maximizes: bool, allowance: float) -> None:
        self.table, self.left, self._allowance = table, allowance, allowance
        self.space, self._sign = ScriptSpace(table.domains), 1 if maximizes else -1
        self._cube = UnitCube(self.space)
        self._features = self._cube.features(np.array([*map(self._cube.point, table.settings)]))
        self._paid: dict[int, int] = {}
        self._best = (-math.inf, 0)

    def nearest(self, settings: Settings) -> int | None:
        """Returns None once all are bought."""
        distances = ((self._features - self._cube.features(self._cube.point(settings)[None])) ** 2).sum(axis=1)
        distances[list(self._paid)] = math.inf
        if (row := int(distances.argmin())) in self._paid:
            return None
        self._paid[row] = 0
        return row

    def buy(self, row: int, at_most: float = math.inf) -> tuple[float, float] | None:
        """The curve's next point, unless there is none up to this length, or too little is left."""
        curve, count = self.table.curves[row], self._paid[row]
        if count == len(curve) or (count and curve[count][0] > at_most):
            return None
        if (cost := curve[count][0] - (curve[count - 1][0] if count else 0)) > self.left + 1e-9:
            return None
        self.left -= cost
        self._paid[row] += 1
        if math.isfinite(value := curve[count][1]):
            self._best = max(self._best, (self._sign * value, row))
        return curve[count]

    def result(self) -> CurveReplay:
        sign, (reached, row) = self._sign, self._best
        if reached == -math.inf:
            raise InputError("The budget bought no point that has a number. Raise --budget.")
        finite = [[sign * value for _, value in each if math.isfinite(value)] for each in self.table.curves]
        best, usual = max(max(each) for each in finite if each), float(np.median([each[-1] for each in finite if each]))
        regret = (best - reached) / (best - usual) if best > usual else 0.0
        spent, trials = self._allowance - self.left, sum(map(bool, self._paid.values()))
        return CurveReplay(sign * reached, self.table.settings[row], spent, trials, sign * best, regret)


def replay_curves(table: CurveTable, maximizes: bool, allowance: float, seed: int) -> CurveReplay:
    market = CurveMarket(table, maximizes, allowance)
    history = CallHistory(
        Goal("score", maximizes, Length("length", table.full, min(each[0][0] for each in table.curves)))
    )
    policy = CurvePolicy(history, market.space, seed)
    rows: dict[int, int] = {}
    while market.left > 0 and (proposal := policy.ask(market.left)):
        if (row := rows[proposal.trial] if proposal.trial in rows else market.nearest(proposal.settings)) is None:
            break
        rows[proposal.trial] = row
        call = CallRecord(proposal.trial, table.settings[row], proposal.length, history.reached(proposal.trial))
        history.begin(call)
        _train(call, row, market, policy)
        history.learn()
        history.resumes = True
    return market.result()


def _train(call: CallRecord, row: int, market: CurveMarket, policy: CallPolicy) -> None:
    """The call's length becomes the one that the table has."""
    asked, before, reached = call.length, market.left, None
    while call.status == "running" and (point := market.buy(row, asked if reached else math.inf)):
        reached, call.seconds = point[0], before - market.left
        call.add(call.seconds, point[1])
        if call.score is None:
            call.status = "diverged"
        elif policy.is_hopeless(call):
            call.status = "stopped"
    if call.status == "running":
        call.status, call.length = ("finished", reached) if reached else ("stopped", asked)
