"""The autotune command with another tuner for its search.

python -m reports.search.rivals.command tpe|cfo SHARE OPTIONS...
"""

import sys
from functools import partial
from unittest import mock

from autotune.cli.main import main
from autotune.executors.ray.executor import RayExecutor


def with_tuner(name: str, share: float) -> None:
    def prepare_for_trials(_: RayExecutor) -> None:
        """As autotune's own search does, it loads while the workers start."""
        from reports.search.rivals.tuners import search

        if name == "cfo":
            import flaml.tune  # noqa: F401
        mock.patch("autotune.run.stages.search.small_trials.search", partial(search, name, share)).start()

    without_forks = mock.patch("autotune.run.stages.choose._Tuner._may_fork", False)
    with mock.patch.object(RayExecutor, "prepare_for_trials", prepare_for_trials), without_forks:
        main()


if __name__ == "__main__":
    with_tuner(sys.argv.pop(1), float(sys.argv.pop(1)))
