"""A job keeps the time that its scoring really takes. The clock is a pretend one, which only the task moves."""

import time
from functools import partial

import pytest
import torch

import autotune
from autotune.core.layout import Layout
from autotune.recipe.job import FINAL_SCORINGS, CheckpointConfig, Job
from autotune.recipe.scoring_time import ScoringTime
from autotune.tasks.base import Scoring, TaskConfig
from autotune.tasks.custom.adapter import CustomTask
from autotune.tasks.user_task import read_task
from autotune.techniques.stack import formula_settings
from autotune.trainer.progress import Progress
from tests.support import make_builder, make_recipe, run_here

SECONDS, HELD_OUT = 100.0, 4000


class Timed(autotune.Task):
    """A step takes half a second. The scoring of so many examples takes what the two functions say."""

    def __init__(self, forward, metric):
        self.now, self.forward_seconds, self.metric_seconds = 0.0, forward, metric

    def data(self):
        x = torch.linspace(-1, 1, 3 * HELD_OUT)[:, None]
        return {name: (x[at::3], x[at::3]) for at, name in enumerate(("train", "validation", "test"))}

    def model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch):
        self.now += 0.5
        return (model(batch[0]) - batch[1]).square().mean()

    def predict(self, model, batch):
        self.now += self.forward_seconds * len(batch[0])
        return model(batch[0]), batch[1]

    def score(self, outputs, targets):
        self.now += self.metric_seconds(len(targets))
        return (outputs - targets).square().mean()


def refuses_few(examples):
    if examples < 50:
        raise ValueError("Only one class is present.")
    return 0.002 * examples


@pytest.fixture
def run_timed(tmp_path, monkeypatch):
    def run(forward, metric, **changes):
        own = Timed(forward, metric)
        task = CustomTask.open(TaskConfig(user_task=read_task(own)))
        recipe = make_recipe().model_copy(update={"task": task.name, "model": task.sizes[0]})
        layout, techniques = Layout(micro_batch=64), formula_settings(task.traits)
        recipe = recipe.replace(seq_len=1, batch_tokens=64, steps=10**6, layout=layout, techniques=techniques, lr=0.01)
        monkeypatch.setattr(time, "monotonic", lambda: own.now)
        monkeypatch.setattr("autotune.trainer.job.Progress", partial(Progress, clock=time.monotonic))
        job = {"seconds": SECONDS, "scorings": FINAL_SCORINGS, "save_to": tmp_path / "model"} | changes
        return run_here(Job(recipe.replace(steps=job.pop("steps", 10**6)), **job), task), task

    return run


@pytest.mark.parametrize(
    ("forward", "metric"),
    [
        (0.0, lambda _: 0.0),
        (0.002, lambda _: 0.0),
        (0.0, lambda examples: 0.002 * examples),
        (0.0, lambda _: 2.0),
        (0.0, lambda examples: 8 * (examples / HELD_OUT) ** 2),
        (0.0, refuses_few),
    ],
    ids=["free", "slow forward pass", "slow metric", "fixed cost", "pairwise", "refuses few examples"],
)
def test_training_stops_just_in_time_to_score_both_splits(run_timed, forward, metric):
    outcome, _ = run_timed(forward, metric)
    assert (outcome.status, set(outcome.scores), outcome.sampled) == ("finished", {"validation", "test"}, {})
    assert 0.94 * SECONDS < outcome.seconds <= SECONDS


def test_splits_that_would_take_longer_than_the_job_are_sampled(run_timed):
    outcome, _ = run_timed(0.0, lambda examples: 0.02 * examples)
    assert set(outcome.scores) == set(outcome.sampled) == {"validation", "test"}
    assert outcome.seconds <= SECONDS and outcome.stepping_seconds > 0.4 * SECONDS


def test_a_model_whose_rows_are_slow_scores_only_a_few_and_ends_in_time(run_timed):
    outcome, _ = run_timed(0.5, lambda _: 0.0, seconds=80.0)
    assert set(outcome.scores) == set(outcome.sampled) == {"validation", "test"}
    assert outcome.seconds <= 80


def test_scoring_the_untouched_model_also_times_the_scoring(run_timed):
    outcome, _ = run_timed(0.002, lambda _: 0.0, scorings_before={"untouched": Scoring("validation")})
    assert outcome.scoring_time == ScoringTime(pytest.approx(0.002), 0.0)
    assert not outcome.sampled and outcome.seconds <= SECONDS


def test_slow_samples_on_the_way_do_not_take_the_time_for_training(run_timed, tmp_path):
    sample = Scoring("validation", HELD_OUT)
    checkpointing = CheckpointConfig(tmp_path / "checkpoints", sample=sample)
    outcome, _ = run_timed(0.0, lambda n: 0.002 * n, interim_scorings={0.25: sample}, checkpointing=checkpointing)
    assert outcome.stepping_seconds > 0.72 * SECONDS


def test_a_probes_timing_of_the_metric_reaches_the_plan(run_timed):
    outcome, task = run_timed(0.0, lambda n: 0.002 * n, steps=4, scorings={}, save_to=None, times_scoring=True)
    builder = make_builder(task, timed=True)
    workload = builder.workload(task.sizes[0], 1e4, {}, builder.system)
    builder.speed.observe_scoring(workload, outcome.scoring_time)
    assert builder.meter.scoring_cost(workload, 2 * HELD_OUT) == pytest.approx(16)
    assert builder.scoring_slowdown(task.sizes[0], 1e4) > 10
