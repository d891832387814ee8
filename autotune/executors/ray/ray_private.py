"""Every use of a Ray name that is not part of its public interface, each with its reason."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import node, ray_constants, state
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from autotune.core.patching import patched


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray reads its environment switch once, at import, which the caller may have done already.

    With clusters allowed it finds its own address by opening a socket towards a public DNS server.
    """
    with patched(ray_constants, ENABLE_RAY_CLUSTER=False):
        yield


@contextmanager
def own_token() -> Iterator[None]:
    """Ray keeps the first token it reads, so a later session in this process would present the wrong one."""
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def no_side_services() -> Iterator[None]:
    """Start a head without three helpers that `ray.init` has no switch for.

    The API server asks cloud metadata addresses where it runs, even with usage statistics and the
    dashboard off. The autoscaler and the log monitor have no work here, and each costs a second to load.
    """

    def skip(*_: object, **__: object) -> None:
        pass

    with patched(node.Node, start_api_server=skip, start_monitor=skip, start_log_monitor=skip):
        yield


@contextmanager
def tune_forgets(but_last: int) -> Iterator[None]:
    """Tune keeps every trial that has ended, and writes them all out every few seconds. The journal is our record."""
    from ray.tune.execution.tune_controller import TuneController

    def nothing_to_save(tune: TuneController) -> dict[str, str]:
        tune._trials_to_cache.clear()
        for trial in tune._trials[:-but_last]:
            if trial.is_finished():
                tune._trials.remove(trial)
                tune._stopped_trials.discard(trial)
                tune._failed_trials.discard(trial)
        return {}

    with patched(TuneController, _get_trial_checkpoints=nothing_to_save):
        yield


@contextmanager
def tune_keeps_actors(count: int) -> Iterator[None]:
    """An actor takes seconds to start. Even with `reuse_actors`, Tune ends all but one of those that are idle.

    It also gives an idle one to a trial whose own is still starting, and ends that. With short trials, for ever.
    """
    from ray.tune.execution import tune_controller
    from ray.tune.utils.object_cache import _ObjectCache

    def roomy_cache(**options: Any) -> Any:
        cache: Any = _ObjectCache(**options)
        cache._max_num_objects = defaultdict(lambda: count)
        return cache

    reuse = tune_controller.TuneController._maybe_reuse_cached_actor

    def reuse_if_without(tune: Any, trial: Any) -> bool:
        return trial not in tune._trial_to_actor and reuse(tune, trial)

    with (
        patched(tune_controller, _ObjectCache=roomy_cache),
        patched(tune_controller.TuneController, _maybe_reuse_cached_actor=reuse_if_without),
    ):
        yield


def actor_of(trial: Any) -> Any:
    """A scheduler can only stop a trial outright, and a script must first be given time to save."""
    return trial.temporary_state.ray_actor


def free_resources() -> dict[str, dict[str, float]]:
    """By node. The public function gives only the cluster's sum."""
    return dict(state.available_resources_per_node())


def reserve(bundle: dict[str, float], near: str | None) -> Any:
    """On that node if it has room. The public ways either insist on a node, or want all bundles at once."""
    return ray.util.placement_group([bundle], "STRICT_PACK", _soft_target_node_id=near)
