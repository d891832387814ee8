"""Pictures of a script's trials."""

import math

from autotune.journal.calls import FAILED, CallHistory
from autotune.report.axis import Axis, duration
from autotune.report.chart import Chart, Figure
from autotune.report.data import ReportData
from autotune.report.script_wording import describe_call
from autotune.script.goal import Requirement

_MOST_CURVES, _MOST_POINTS, _MOST_DOTS = 150, 60, 500
_FAR = 6.0


def script_figures(run: ReportData, history: CallHistory) -> list[Figure]:
    if not any(each.score is not None for each in history.calls):
        return [Figure("Learning curves", "No trial has given a reading yet.")]
    limits = (_trade_off(run, history, each) for each in history.goal.requirements)
    return [_curves(run, history), _progress(run, history), *limits]


def _score_axis(run: ReportData, history: CallHistory, values: list[float]) -> Axis:
    """A run that went far astray is drawn at the edge, or it would flatten the rest."""
    ranked = sorted(values, key=lambda each: -history.goal.sign * each)
    reach = _FAR * abs(ranked[len(ranked) // 2] - ranked[0]) or math.inf
    return Axis(run.metric.words, [each for each in ranked if abs(each - ranked[0]) <= reach])


def _curves(run: ReportData, history: CallHistory) -> Figure:
    best, length = run.state.best_call, history.goal.length
    curves = {trial: points for trial in history.trials if (points := history.curve(trial))}
    shown = sorted(curves, key=lambda trial: (bool(best and trial == best.trial), curves[trial][-1][0]))[-_MOST_CURVES:]
    xs, ys = zip(*(point for trial in shown for point in curves[trial]), strict=True)
    chart = Chart(Axis(length.name or "share of a whole run", [0, *xs]), _score_axis(run, history, list(ys)))
    for trial in shown:
        points, last = curves[trial], history.trials[trial][-1]
        kind = "final" if best and trial == best.trial else "failed" if last.status in FAILED else "trial"
        kind = "muted" if kind == "trial" and points[-1][0] < length.full else kind
        chart.line([*points[:: math.ceil(len(points) / _MOST_POINTS)], points[-1]], kind)
        chart.dot(*points[-1], kind, describe_call(last, run.state), radius=2.5)
    legend = {"final": "the result", "trial": "trained to the end", "muted": "not taken further", "failed": "failed"}
    return Figure("Learning curves", "Measured. A call's readings are drawn evenly over its length.", chart, legend)


def _progress(run: ReportData, history: CallHistory) -> Figure:
    calls = sorted(history.finished, key=lambda each: each.began + each.seconds)
    if not (points := [(each.began + each.seconds, each.score or 0.0) for each in calls]):
        return Figure("Best score over time", "No trial has finished.")
    x_axis = Axis("time of the run", [0, *(x for x, _ in points)], show=duration)
    chart, stairs = Chart(x_axis, _score_axis(run, history, [y for _, y in points])), list[tuple[float, float]]()
    for call, (x, y) in zip(calls, points, strict=True):
        if history.goal.allows(call.others) and (not stairs or run.metric.beats(y, stairs[-1][1])):
            stairs += [(x, stairs[-1][1]), (x, y)] if stairs else [(x, y)]
    chart.line(stairs, "final")
    for call, point in list(zip(calls, points, strict=True))[-_MOST_DOTS:]:
        chart.dot(*point, "final" if call is run.state.best_call else "trial", describe_call(call, run.state))
    return Figure("Best score over time", "Measured.", chart, {"trial": "a finished call", "final": "the best so far"})


def _trade_off(run: ReportData, history: CallHistory, limit: Requirement) -> Figure:
    title = f"{run.metric.words.capitalize()} against {limit.name}"
    known = [each for each in history.finished if math.isfinite(each.others.get(limit.name, math.nan))]
    if not (
        calls := [
            *{each.trial: each for each in known}.values(),
            *(each for each in known if each is run.state.best_call),
        ]
    ):
        return Figure(title, f"No trial has given {limit.name} yet.")
    points = [(each.others[limit.name], each.score or 0.0) for each in calls]
    xs = [limit.limit, *(x for x, _ in points)]
    x_axis = Axis(limit.name, xs, log=0 < 10 * min(xs) < max(xs))
    chart, front = Chart(x_axis, _score_axis(run, history, [y for _, y in points])), list[tuple[float, float]]()
    for x, y in sorted(points, key=lambda point: limit.excess(point[0])):
        if not front or run.metric.beats(y, front[-1][1]):
            front += [(x, front[-1][1]), (x, y)] if front else [(x, y)]
    chart.line(front, "muted")
    chart.upright(limit.limit)
    for call, point in list(zip(calls, points, strict=True))[-_MOST_DOTS:]:
        kind = "final" if call is run.state.best_call else "trial" if history.goal.allows(call.others) else "failed"
        chart.dot(*point, kind, describe_call(call, run.state))
    legend = {"final": "the result", "trial": "within the limits", "failed": "beyond one", "muted": "Pareto front"}
    return Figure(title, f"Measured, at the length that each trial reached. The dashed line is {limit}.", chart, legend)
