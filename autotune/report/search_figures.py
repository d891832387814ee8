"""Pictures of what the search measured and concluded."""

from collections.abc import Iterator, Sequence
from statistics import median

from autotune.core.units import format_count
from autotune.journal.jobs import JobRecord
from autotune.report.axis import Axis, duration
from autotune.report.chart import Chart, Figure, Point
from autotune.report.data import ReportData
from autotune.report.wording import counted, setting

_HYPERPARAMETERS = {"lr": "Learning rate", "batch_tokens": "Batch size"}
_MOST_UNTRIED = 6
_FEWEST_FOR_IMPORTANCE, _MOST_IMPORTANT = 8, 10
_NO_TRIALS = "No trial has finished, so there is nothing to draw."
_NO_FIT = "It is drawn once a search has settled on a recipe."
_ONLY_FORKS = "It is fitted to small trials, and this search ran only forks."


def scored(run: ReportData) -> list[tuple[JobRecord, float]]:
    return [(each, run.on_whole_split(each.score)) for each in run.trials if each.score is not None]


def score_axis(run: ReportData, trials: Sequence[float], others: Sequence[float]) -> Axis:
    """A trial that went far astray is drawn at the edge, or it would flatten the rest."""
    middle = median(trials or [0.0])
    reach = 6 * median(abs(each - middle) for each in trials or [0.0])
    near = [each for each in trials if not run.metric.beats(middle, each) or abs(each - middle) <= reach]
    return Axis(run.metric.words, [*(near if len(trials) > 5 else trials), *others])


def _tip(run: ReportData, trial: JobRecord, score: float | None) -> str:
    outcome = trial.status if score is None else run.metric.show(score)
    params, tokens = format_count(trial.params), format_count(trial.tokens)
    return f"{trial.name}: {outcome}; {params} parameters, {tokens} {run.unit}"


def _scale_axis(run: ReportData, values: Sequence[float]) -> Axis:
    return Axis(f"parameters \N{MULTIPLICATION SIGN} {run.unit}", values, log=True)


def _final_scale(run: ReportData) -> float | None:
    return float(run.recipe.size.params * run.tokens) if run.recipe and run.tokens else None


def scaling_fit(run: ReportData) -> Figure:
    if not (trials := [each for each in scored(run) if each[0].kind != "fork"]):
        return Figure("Scaling fit", _ONLY_FORKS if run.forks else _NO_TRIALS)
    path = [(point.params * point.tokens, point.loss) for point in (run.findings.path if run.findings else [])]
    scale, score = _final_scale(run), run.scores.get("validation")
    final = [(scale, score)] if scale and score is not None else []
    xs = [each.params * each.tokens for each, _ in trials] + [x for x, _ in (*path, *final)]
    ys = [each for _, interval in path for each in interval] + [y for _, y in final]
    chart = Chart(_scale_axis(run, xs), score_axis(run, [y for _, y in trials], ys))
    legend = {"trial": "trial"}
    if path:
        middle, low, high = ([(x, interval[at]) for x, interval in path] for at in range(3))
        chart.band(low, high, "predicted")
        chart.line(middle, "predicted")
        legend["predicted"] = "fit and 90% band"
    for trial, y in trials:
        chart.dot(trial.params * trial.tokens, y, "trial", _tip(run, trial, y))
    for x, y in final:
        chart.dot(x, y, "final", f"final run: {run.metric.show(y)}", radius=5.5)
        legend["final"] = "final run, measured"
    caption = "The line is the chosen recipe at each scale, fitted before the final run. Trials had other settings."
    return Figure("Scaling fit", caption if path else f"The trials so far. The fit: {_NO_FIT.lower()}", chart, legend)


def hyperparameters_against_scale(run: ReportData) -> Iterator[Figure]:
    for name, words in _HYPERPARAMETERS.items():
        title, trials = f"{words} against scale", [each for each in run.trials if name in each.settings]
        if not trials:
            yield Figure(title, "No trial has set it.")
            continue
        fitted = [point for point in (run.findings.path if run.findings else []) if name in point.best]
        path = [(point.params * point.tokens, point.best[name]) for point in fitted]
        scale = _final_scale(run)
        final = [(scale, float(run.recipe.settings[name]))] if scale and run.recipe else []
        points = [(float(each.params * each.tokens), float(each.settings[name])) for each in trials]
        every = [*points, *final, *((x, y) for x, interval in path for y in interval)]
        y_axis = Axis(name.replace("_tokens", f" in {run.unit}"), [y for _, y in every], log=True)
        chart, legend = Chart(_scale_axis(run, [x for x, _ in every]), y_axis), {"trial": "trial"}
        if path:
            middle, low, high = ([(x, interval[at]) for x, interval in path] for at in range(3))
            chart.band(low, high, "predicted")
            chart.line(middle, "predicted")
            legend["predicted"] = "estimated best and 90% band"
        for trial, (x, y) in zip(trials, points, strict=True):
            is_bad = trial.status in ("diverged", "crashed", "out_of_memory")
            chart.dot(x, y, "failed" if is_bad else "trial", f"{_tip(run, trial, trial.score)}; {name} {y:g}")
            legend |= {"failed": "failed"} if is_bad else {}
        for x, y in final:
            chart.dot(x, y, "final", f"final run: {name} {y:g}", radius=5.5)
            legend["final"] = "chosen"
        caption = {
            "lr": "The band is for the chosen optimizer. A trial with another has a rate of its own kind.",
            "batch_tokens": "The band is for the loss alone. A larger batch may be chosen because it runs faster.",
        }
        yield Figure(title, caption[name] if path else "What was tried, and what was chosen.", chart, legend)


def technique_effects(run: ReportData) -> Figure:
    title, options = "Effect of each technique", run.findings.options if run.findings else []
    if not options or not run.forecast:
        return Figure(title, "No technique was searched." if run.findings else _ONLY_FORKS if run.forks else _NO_FIT)
    options = sorted(options, key=lambda each: each.effect[0])
    untried = [each for each in options if not each.trials]
    shown = [each for each in options if each not in untried[_MOST_UNTRIED:]]
    effects = [[run.score_with(change) - run.forecast[0] for change in each.effect] for each in shown]
    labels = [
        f"{setting(each.name, each.value)}"
        + ("" if isinstance(each.value, bool) else f" in place of {each.chosen}")
        + f" ({counted(each.trials, 'trial')})"
        for each in shown
    ]
    better = "higher" if run.metric.higher_is_better else "lower"
    axis = Axis(f"change in {run.metric.words}; {better} is better", [0.0, *(x for each in effects for x in each)])
    chart = Chart.of_rows(axis, labels)
    chart.upright(0.0)
    for row, (option, (value, low, high)) in enumerate(zip(shown, effects, strict=True)):
        kind = "trial" if option.trials else "muted"
        chart.line([(low, row), (high, row)], kind)
        chart.dot(value, row, kind, f"{value:+.3g} ({min(low, high):+.3g} to {max(low, high):+.3g})")
    caption = "Estimated: the final score with this one change, in the same budget, with its 90% interval."
    if hidden := len(options) - len(shown):
        caption += f" {hidden} more had no trial, and promise less."
    return Figure(title, caption, chart, {"trial": "from trials", "muted": "from the prior alone"})


def frontier_of(run: ReportData) -> tuple[list[Point], list[Point]]:
    """Every run's seconds and score, and the staircase of those that nothing quicker beats."""
    points = [(each.seconds, score) for each, score in scored(run) if each.seconds]
    if "validation" in run.scores:
        seconds = sum(job.seconds or 0 for job in run.state.jobs if job.kind == "final")
        points.append((seconds, run.scores["validation"]))
    stairs: list[Point] = []
    for seconds, score in sorted(points):
        if not stairs or run.metric.beats(score, stairs[-1][1]):
            stairs += [(seconds, stairs[-1][1]), (seconds, score)] if stairs else [(seconds, score)]
    return points, stairs


def frontier(run: ReportData) -> Figure:
    trials = [(each, score) for each, score in scored(run) if each.seconds]
    if not trials:
        return Figure("Time against quality", _NO_TRIALS)
    points, stairs = frontier_of(run)
    x_axis = Axis("time of the run", [x for x, _ in points], log=True, show=duration)
    chart = Chart(x_axis, score_axis(run, [y for _, y in trials], [y for _, y in stairs]))
    chart.line(stairs, "muted")
    legend = {"trial": "trial", "muted": "frontier"}
    for (trial, score), point in zip(trials, points, strict=False):
        chart.dot(*point, "trial", _tip(run, trial, score))
    for x, y in points[len(trials) :]:
        chart.dot(x, y, "final", f"final run: {run.metric.show(y)}", radius=5.5)
        legend["final"] = "final run"
    return Figure("Time against quality", "Measured. A trial may have had only some of the devices.", chart, legend)


def importances(run: ReportData) -> Figure:
    title, shares = "What mattered", dict[str, float]()
    if run.state.finished_trials >= _FEWEST_FOR_IMPORTANCE:
        from autotune.search.studies.importance import importance  # it loads Optuna

        shares = dict(list(importance(run.state).items())[:_MOST_IMPORTANT])
    if not shares:
        return Figure(title, "There are too few trials to tell.")
    chart = Chart.of_rows(Axis("share of the importance", [0, *shares.values()], show="{:.0%}".format), list(shares))
    for row, (name, share) in enumerate(shares.items()):
        chart.bar(0, share, row, "trial", f"{name}: {share:.0%}")
    how = "by how far the best ones' values differ from the rest (PED-ANOVA). With under 30 it is rough"
    return Figure(title, f"Estimated from {run.state.finished_trials} trials, {how}.", chart)
