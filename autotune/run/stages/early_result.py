"""Ends a resumed run that needs no workers: one that has finished, or one with no time left to start any."""

from contextlib import suppress
from pathlib import Path

from autotune.core.errors import InputError
from autotune.core.messages import Messages
from autotune.core.units import format_duration
from autotune.executors.local import LocalExecutor
from autotune.hardware.devices import Devices
from autotune.run.context import RunContext
from autotune.run.directory import RunDirectory
from autotune.run.result import Result, UnresumableError
from autotune.run.stages.train.endings import best_saved_model, trained_model
from autotune.space.reading import read_space
from autotune.tasks.registry import OWN_LOOP

_USUAL_START_SECONDS, _TO_TRAIN_AND_CLOSE_SECONDS = 10.0, 7.0
_LONGEST_UPLOAD = 600.0


def ended_result(directory: RunDirectory, needs_model: bool = True) -> Result | None:
    """The result of a run that has ended for good. If it failed, that is raised again."""
    if not (earlier := directory.earlier) or not (folder := directory.folder):
        return None
    result = _last_result(folder, earlier.state.status)
    if not result or (needs_model and result.status == "finished" and not (folder / "model").is_dir()):
        return None
    if sync := directory.storage_sync(with_data=False):
        sync.start(1.0, Messages())
        sync.catch_up(_LONGEST_UPLOAD)
        sync.close(10.0)
    if result.status != "failed":
        return result
    error = UnresumableError(result.error)
    error.result = result  # type: ignore[attr-defined]
    raise error


def early_result(directory: RunDirectory) -> Result | None:
    """Returns None if the run has work to do."""
    if not (earlier := directory.earlier) or not (folder := directory.folder):
        return None
    state, has_model = earlier.state, (folder / "model").is_dir()
    read_space(directory.config.space)  # this registers the user's own techniques, which the recipe may name
    if result := ended_result(directory):
        return result

    left = directory.seconds_left()
    start = (state.quickest_start or _USUAL_START_SECONDS) + _TO_TRAIN_AND_CLOSE_SECONDS
    is_late = left < start
    if not state.committed:
        if is_late:
            raise InputError(f"The run has {format_duration(max(0.0, left))} left, and no recipe yet. Begin a new one.")
        return None
    final = state.final if has_model else None
    # To score a saved model, its training is done again from the last checkpoint, which must not make it worse.
    is_kept = has_model and state.committed.recipe.task != OWN_LOOP and earlier.budget.total.is_time
    if not (final or is_late or (is_kept and left < start + state.seconds["training"])):
        return None
    with RunContext(directory, LocalExecutor(), Devices(1), earlier.budget) as context:
        if final:
            context.trained = trained_model(context, final.steps, final.scores)
        elif not directory.config.no_train:
            context.trained = best_saved_model(context)
    return context.result


def _last_result(folder: Path, status: str | None) -> Result | None:
    """Returns None unless the run has ended for good."""
    with suppress(OSError, ValueError, KeyError):
        if status and (result := Result.load(folder)).status == status and not result.resumable:
            return result
    return None
