"""How every search runs Ray Tune: with warm actors, no records of its own, and nothing left behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune

from autotune.core.patching import environment
from autotune.executors.ray.nodes import beside_driver
from autotune.executors.ray.ray_private import tune_forgets, tune_keeps_actors

TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would turn Ctrl-C into a quiet early return
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "2",  # a hung one would be waited for, for ten minutes
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
_TRIALS_REMEMBERED = 100


class OwnGroups(tune.PlacementGroupFactory):
    """After Ctrl-C Tune frees nothing, so the placement groups are remembered."""

    made: ClassVar[list[Any]] = []

    @classmethod
    def of(cls, bundle: dict[str, float], is_beside_driver: bool) -> "OwnGroups":
        return cls([bundle | beside_driver() if is_beside_driver else bundle])

    def to_placement_group(self) -> Any:
        # Several nodes may have the driver's address.
        here = [{"ray.io/node-id": ray.get_runtime_context().get_node_id()}]
        selector = here if beside_driver().keys() <= self.bundles[0].keys() else None
        self.made.append(ray.util.placement_group(self.bundles, bundle_label_selector=selector))
        return self.made[-1]


@contextmanager
def quiet_tune(actors: int, scratch: Path) -> Iterator[dict[str, Any]]:
    """Yields the options for `tune.run`."""
    try:
        with environment(TUNE_SETTINGS), tune_forgets(but_last=_TRIALS_REMEMBERED), tune_keeps_actors(actors):
            yield {
                "num_samples": -1,
                "reuse_actors": True,
                "storage_path": str(scratch),  # the journal and the study are the record
                "name": "tune",
                "trial_dirname_creator": lambda trial: str(trial.trial_id),  # not one made of all its settings
                "raise_on_failed_trial": False,
                "verbose": 0,
            }
    finally:
        while OwnGroups.made:
            ray.util.remove_placement_group(OwnGroups.made.pop())
