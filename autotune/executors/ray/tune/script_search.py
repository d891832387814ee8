"""A script's calls on Ray Tune. The searcher asks for them, and the scheduler passes on their readings."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autotune.core.messages import Messages
from autotune.core.patching import environment
from autotune.executors.ray import ray_private
from autotune.executors.ray.multinode import agent
from autotune.executors.ray.tune.callbacks import SafeCallbacks
from autotune.executors.ray.tune.script_trial import DriverFiles, ScriptTrial, TuneCall
from autotune.executors.ray.tune.settings import OwnGroups, quiet_tune
from autotune.executors.scripts.calls import CallSource, Program, Update
from autotune.io.files import quick_checksum
from autotune.io.temporary import temporary_folder
from autotune.journal.file import JOURNAL
from autotune.script.output import name_of

_ANSWER_SECONDS, _TIDYING_SECONDS = 3.0, 1.5


class _CallSearcher(Searcher):
    def __init__(self, source: CallSource, program: Program, files: Any) -> None:
        super().__init__(metric=name_of(program.goal.metric), mode="max" if program.goal.maximizes else "min")
        self._source, self._program, self._files = source, program, files
        self.running: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if len(self.running) >= self._source.slots or not (call := self._source.next_call()):
            return Searcher.FINISHED if self._source.is_over else None
        self.running[trial_id] = call.name
        return {"trial": call.name, **call.settings, "_job": TuneCall(self._program, call, self._files)}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if name := self.running.pop(trial_id, None):
            self._source.lose(name, "the process or node that ran it died; see logs/driver.log")


class _CallScheduler(FIFOScheduler):
    """It never stops a trial through Tune, which would give the script no time to save."""

    def __init__(self, source: CallSource, running: dict[str, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._source, self._running = source, running
        self._actors: dict[str, Any] = {}
        self.fetched: set[Path] = set()

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        self._actors[trial.trial_id] = ray_private.actor_of(trial)
        self._pass_on(trial.trial_id, result)
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self._pass_on(trial.trial_id, result)

    def _pass_on(self, trial_id: str, result: dict[str, Any]) -> None:
        if not (name := self._running.get(trial_id)) or "outcome" not in result:
            return
        self.fetched.update(result["_fetched"])
        self._source.report(name, result["outcome"])
        if result["done"]:
            del self._running[trial_id]
            self._actors.pop(trial_id, None)
        elif (grace := self._source.grace(name)) is not None:
            self._actors[trial_id].stop_call.remote(grace)

    def wind_up(self) -> None:
        """After Ctrl-C, when Tune's own loop has ended."""
        self._source.interrupt()
        with suppress(RayError):
            while not self._source.is_over and (left := self._actors.keys() & self._running.keys()):
                for trial_id in left:
                    self._pass_on(trial_id, ray.get(self._actors[trial_id].step.remote(), timeout=_ANSWER_SECONDS))


class _Deadline(tune.Stopper):
    """Tune would wait for ever for a trial that has no node, or whose node is frozen."""

    def __init__(self, source: CallSource) -> None:
        self._source = source

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._source.is_over

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Tune saves its stopper with the experiment, which is never restored."""
        return tune.stopper.NoopStopper, ()


class _CurveCallbacks(SafeCallbacks):
    """Shows a result for each reading of the metric, as a function's `tune.report` would."""

    def __init__(self, callbacks: Sequence[Any], messages: Messages, metric: str) -> None:
        super().__init__(callbacks, messages)
        self._metric, self._latest = metric, dict[str, dict[str, float]]()

    def on_trial_result(self, **info: Any) -> None:  # type: ignore[override]
        result = info["result"]
        update: Update = result["outcome"]
        latest = self._latest.setdefault(info["trial"].trial_id, {"training_iteration": 0})
        latest |= {name: value for name, _, value in update.readings if name != self._metric}
        for value in (value for name, _, value in update.readings if name == self._metric):
            latest |= {name_of(self._metric): value, "training_iteration": latest["training_iteration"] + 1}
            self.dispatch("on_trial_result", **info | {"result": result | latest})
        result |= latest  # which becomes the trial's last result


def run_on_tune(
    source: CallSource,
    program: Program,
    callbacks: Sequence[object],
    messages: Messages,
    files: Sequence[Path] | None,
    run_folder: Path,
) -> None:
    """`files` are those that the script needs on other nodes. With None, it keeps to the driver's node."""
    with temporary_folder("autotune-") as scratch:
        (marker := run_folder / f".{secrets.token_hex(4)}.reserve").touch()
        searcher = _CallSearcher(source, program, None if files is None else ray.put(_described(files, marker)))
        scheduler = _CallScheduler(source, searcher.running)
        bundle = {"CPU": program.cpus * (not program.gpus), "GPU": program.gpus}
        pending = {"TUNE_MAX_PENDING_TRIALS_PG": str(source.slots)}
        with quiet_tune(source.slots, scratch) as options, environment(pending):
            try:
                tune.run(
                    ScriptTrial,
                    search_alg=searcher,
                    scheduler=scheduler,
                    stop=_Deadline(source),
                    resources_per_trial=OwnGroups.of(bundle, is_beside_driver=files is None),
                    callbacks=[_CurveCallbacks(callbacks, messages, program.goal.metric)] if callbacks else None,
                    **options,
                )
            except KeyboardInterrupt:
                scheduler.wind_up()
                raise
            finally:
                if files is not None:
                    _tidy_nodes([*scheduler.fetched, run_folder], unless=run_folder / JOURNAL)
                marker.unlink()


def _described(files: Sequence[Path], marker: Path) -> DriverFiles:
    here = next(each for each in ray.nodes() if each["NodeID"] == ray.get_runtime_context().get_node_id())
    executables = frozenset(each for each in files if os.access(each, os.X_OK))
    return DriverFiles(here, marker, {each: quick_checksum(each) for each in files}, executables)


def _tidy_nodes(paths: Sequence[Path], unless: Path) -> None:
    """Or the next run would find an old copy of a script that has been edited since."""
    discard: Any = ray.remote(num_cpus=0)(agent.discard)
    places = (NodeAffinitySchedulingStrategy(each["NodeID"], soft=False) for each in ray.nodes() if each["Alive"])
    calls = [discard.options(scheduling_strategy=each).remote(paths, unless) for each in places]
    ray.wait(calls, num_returns=len(calls), timeout=_TIDYING_SECONDS)
