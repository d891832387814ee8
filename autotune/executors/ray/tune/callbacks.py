"""A user's Ray Tune callbacks, shown trials as Tune's own look: plain settings, and plain numbers."""

from collections.abc import Sequence
from functools import partialmethod
from typing import Any

from ray.tune import Callback
from ray.tune.callback import CallbackList

from autotune.core.messages import Messages

_HOOKS = ("setup", *(name for name in vars(Callback) if name.startswith("on_")))


class SafeCallbacks(Callback):
    """One that fails is dropped, as a logger's outage must not cost the search."""

    def __init__(self, callbacks: Sequence[Any], messages: Messages) -> None:
        self._callbacks, self._note = list(callbacks), messages.note

    def dispatch(self, hook: str, /, **info: Any) -> None:
        trials = [*info.get("trials", ()), *([info["trial"]] if "trial" in info else [])]
        hidden = {trial: (trial.config, trial.run_metadata.last_result) for trial in trials}
        for trial, (config, result) in hidden.items():
            trial.config, trial.run_metadata.last_result = _plain(config), _plain(result)
        try:
            for callback in list(self._callbacks):
                shown = info | ({"result": _plain(info["result"])} if "result" in info else {})
                try:
                    getattr(CallbackList([callback]), hook)(**shown)
                except Exception as error:
                    self._callbacks.remove(callback)
                    self._note(f"The callback {type(callback).__name__} failed in {hook}, and is dropped: {error!r}")
        finally:
            for trial, (config, result) in hidden.items():
                trial.config, trial.run_metadata.last_result = config, result


for _name in _HOOKS:
    setattr(SafeCallbacks, _name, partialmethod(SafeCallbacks.dispatch, _name))


def _plain(record: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the objects that pass between the searcher and the trial."""
    kept = {name: each for name, each in record.items() if name not in ("_job", "_fetched", "outcome")}
    return kept | ({"config": _plain(kept["config"])} if isinstance(kept.get("config"), dict) else {})
