from autotune.recipe.job import Outcome
from autotune.search.controller import Controller
from autotune.search.ladder import Ladder
from autotune.search.study import open_study
from tests.support import corpus_of, h100s, make_ledger, make_planner


def test_idle_devices_get_trials_that_end_before_the_last_running_one(tmp_path):
    planner = make_planner(corpus_of(1e11), devices=h100s(8), timed=True)
    ladder = Ladder(planner, 10000, lambda spent: 86400 - spent)
    policy = open_study(ladder, None, 0)
    controller = Controller(policy, ladder, planner, make_ledger(tmp_path, 86400, "seconds"), 10000)
    first = [controller.next_trial() for _ in range(6)]
    last = max(first, key=lambda trial: trial.due)
    for trial in first:
        if trial is not last:
            controller.report(trial.name, Outcome("finished", steps=trial.job.recipe.steps, scores={"subset": 1.0}))

    ask = policy.ask
    policy.ask = lambda spent, left, is_free=False: ask(spent, left, is_free) if is_free else None
    fillers = list(iter(controller.next_trial, None))
    assert fillers
    assert max(trial.due for trial in fillers) < last.due + 60
    assert sum(trial.job.recipe.layout.ranks for trial in [last, *fillers]) <= 8
