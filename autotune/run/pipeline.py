"""A run from start to end. `tune`, `train` and `resume` all call `run`."""

import time
from contextlib import closing

from autotune.executors.base import Executor
from autotune.run.config import RunConfig
from autotune.run.context import RunContext
from autotune.run.directory import RunDirectory
from autotune.run.inputs import read_inputs
from autotune.run.output.panel import messages_on_stderr
from autotune.run.result import Result
from autotune.run.script.inputs import is_script_run
from autotune.run.stages.choose import choose_recipe
from autotune.run.stages.commit import commit
from autotune.run.stages.devices import acquire_devices, executor_for, split_budget
from autotune.run.stages.early_result import early_result
from autotune.run.stages.preflight import check_machines
from autotune.run.stages.task import TaskLoader
from autotune.run.stages.train.final_run import train


def run(config: RunConfig, executor: Executor | None = None, started: float | None = None) -> Result:
    """A time budget counts from `started`, on the monotonic clock, or else from this call."""
    started = started or time.monotonic()
    with RunDirectory.open(config, started, messages_on_stderr(config.quiet, started)) as directory:
        if is_script_run(directory.config):
            from autotune.run.script.pipeline import run_script  # it loads Optuna

            return run_script(directory)
        if result := early_result(directory):  # a resumed run that has ended, or has no time left
            return result

        config = directory.config  # for a resumed run, the one that it saved
        inputs = read_inputs(config, directory.earlier_state)
        with closing(executor or executor_for(config, inputs)) as executor:
            devices, inputs = acquire_devices(executor, directory, inputs)
            budget = split_budget(inputs.budget, config.search_budget, directory, devices)
            loader = TaskLoader(inputs, devices, budget, directory.earlier_state)

            # Bad input has been refused by now, as far as it can be. From here on the run has a folder.
            with RunContext(directory, executor, devices, budget, inputs) as context:
                check_machines(context)
                task, data = loader.open(context)
                # A resumed run may have committed to its recipe already.
                recipe = context.recipe or commit(context, task, choose_recipe(context, inputs, task, data))
                if not config.no_train:
                    context.trained = train(context, task, recipe)
            return context.result  # leaving the context has written it to result.json
