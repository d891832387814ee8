"""Several runs side by side."""

from collections.abc import Sequence

from autotune.report import script_wording, wording
from autotune.report.axis import Axis, duration
from autotune.report.chart import Chart, Figure
from autotune.report.data import ReportData
from autotune.report.run_figures import curve_of, loss_axis
from autotune.report.search_figures import frontier_of

_COLOURS = 6


def _column(run: ReportData) -> dict[str, str]:
    show, gain = run.metric.show, wording.gain_over(run, run.findings.formula if run.findings else None)
    column = {"Status": run.status, "Metric": run.metric.words}
    column |= {
        name.title(): show(run.result_scores[name]) for name in ("validation", "test") if name in run.result_scores
    }
    column |= {"Forecast": "{} ({} to {})".format(*map(show, run.forecast))} if run.forecast else {}
    column |= {"Estimated gain": "{:+.2g} ({:+.2g} to {:+.2g})".format(*gain)} if gain else {}
    choices = (script_wording if run.state.calls else wording).choices(run)
    return column | {"Trials": str(run.state.finished_trials)} | dict(choices + wording.spending(run))


def table(runs: Sequence[ReportData]) -> dict[str, list[str]]:
    columns = [_column(each) for each in runs]
    labels = dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column)
    return {label: [column.get(label, "") for column in columns] for label in labels}


def caveat(runs: Sequence[ReportData]) -> str | None:
    if len({each.metric.name for each in runs}) > 1:
        return "These runs have different metrics, so their scores do not compare."
    if len({each.state.data.fingerprint for each in runs if each.state.data}) > 1:
        return "These runs differ in their data or how it was tokenised. Scores compare only on the same held-out data."
    return None


def figures(runs: Sequence[ReportData]) -> list[Figure]:
    kinds = [f"run-{at % _COLOURS}" for at in range(len(runs))]
    legend = {f"{kind} n{at}": each.name for at, (kind, each) in enumerate(zip(kinds, runs, strict=True))}
    curves, stairs, found = [curve_of(each) for each in runs], [frontier_of(each)[1] for each in runs], []
    if any(curves):
        chart = Chart(Axis(runs[0].unit, [x for each in curves for x, _ in each], margin=0.0), loss_axis(curves))
        for kind, curve in zip(kinds, curves, strict=True):
            chart.line(curve[len(curve) // 25 :], kind)
        found.append(Figure("Loss curves", "Training losses compare only with the same tokenizer.", chart, legend))
    if any(stairs) and len({each.metric.name for each in runs}) == 1:
        xs, ys = zip(*(point for each in stairs for point in each), strict=True)
        chart = Chart(Axis("time of the run", xs, log=True, show=duration), Axis(runs[0].metric.words, ys))
        for kind, run, points in zip(kinds, runs, stairs, strict=True):
            chart.line(points, kind)
            for x, y in points[-1:]:
                chart.dot(x, y, kind, f"{run.name}: {run.metric.show(y)}")
        found.append(Figure("Frontiers", "The best score that each run had for a given time.", chart, legend))
    return found
