"""A script's run in plain words."""

from collections.abc import Iterator

from autotune.core.units import first_few, format_duration
from autotune.journal.calls import CallRecord
from autotune.journal.state import RunState
from autotune.report.data import ReportData
from autotune.report.wording import Row, counted

_MOST_SETTINGS = 12
_ENDINGS = {"stopped": "stopped as hopeless", "out_of_time": "stopped by the deadline"}


def settings_of(call: CallRecord) -> str:
    return first_few([f"{name} {value}" for name, value in call.settings.items()], _MOST_SETTINGS)


def outcome_of(call: CallRecord, state: RunState) -> str:
    assert state.calls
    metric, limits = state.metric, state.calls.goal.requirements
    said = [] if call.score is None else [f"{metric.show(call.score)} {metric.words}"]
    said += [f"{each.name} {call.others[each.name]:g}" for each in limits if each.name in call.others]
    said += [] if call.status == "finished" else [_ENDINGS.get(call.status, call.status)]
    return ", ".join(said) + (f": {call.error.splitlines()[-1]}" if call.error else "")


def describe_call(call: CallRecord, state: RunState) -> str:
    assert state.calls
    length = state.calls.goal.length
    about = ", ".join(filter(None, [settings_of(call), length.name and length.describe(call.length)]))
    return f"{call.name}: {about}: {outcome_of(call, state)} ({format_duration(call.seconds)})"


def choices(run: ReportData) -> list[Row]:
    state, best = run.state, run.state.best_call
    if not (best and state.calls and state.script_recipe and (script := state.script_recipe.script)):
        return []
    rows = [("Trial", best.name), *((name, str(value)) for name, value in best.settings.items())]
    rows += [(script.length, f"{best.length:g}")] if script.length else []
    rows += [(str(each), f"{best.others[each.name]:g}") for each in state.calls.goal.requirements]
    lines = script.lines(best.settings, state.script_recipe.seed, "OUT")
    return rows + [("Command" if not at else "Then", line) for at, line in enumerate(lines)]


def reasons(run: ReportData) -> Iterator[str]:
    history = run.state.calls
    assert history
    whole = sum(each.length == history.goal.length.full for each in history.finished)
    stopped = sum(each.status == "stopped" for each in history.calls)
    yield (
        f"The search ran {counted(len(history.trials), 'trial')} in {counted(len(history.calls), 'call')}. "
        f"It trained {whole or 'none'} to the end, and stopped {stopped or 'none'} as hopeless."
    )
    if history.resumes is not None:
        yield (
            "A longer call went on from its trial's folder." if history.resumes else "Each call trained from the start."
        )
    if (best := run.state.best_call) and (first := history.trials[0][-1]).score is not None and best.trial:
        where = f" with {history.goal.length.describe(first.length)}" if history.goal.length.name else ""
        yield f"The first trial scored {run.metric.show(first.score)}{where}."
    if len(history.trials) > 1:
        yield "The result is the best of many readings on the same data, so expect a little less on new data."
    yield run.state.stop_reason or ""
