"""Whole runs of a script or a function, as child processes of this one."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import optuna
import psutil
import pytest
from optuna.trial import TrialState

import autotune
from autotune.api.status import status
from autotune.journal.file import read_state
from tests.support import autotune as command_line

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]

TOY = [sys.executable, str(Path(__file__).with_name("toy.py")), "--lr", "{lr}", "--out", "{out}"]
SHORTENED = [*TOY, "--epochs", "{epochs}"]
RATES = [0.1, 1e-4, 0.01, 1e-3]


def tune(out, *more, command=SHORTENED, **options):
    usual = {"budget": "10m", "space": {"lr": RATES}, "maximize": "accuracy", "quiet": True}
    usual |= {"length": "epochs=9"} if "{epochs}" in command else {}
    return autotune.tune(command=[*command, *more], out=out / "run", **usual | options)


def saved(result):
    return json.loads((result.folder / "model/model.json").read_text())


def is_alive(pid_file):
    pid = int(pid_file.read_text())
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, in_process):
    space = {"lr": [*RATES, 2.0, 10.0], "word": "<b>a b; $(touch x)"}
    return tune(tmp_path_factory.mktemp("tuned"), "--word", "{word}", space=space)


def test_the_result_is_the_best_model_and_failures_cost_only_their_trial(tuned):
    assert (tuned.status, tuned.metric, tuned.validation) == ("finished", "accuracy", pytest.approx(0.91833))
    assert saved(tuned) == tuned.best_params | {"epoch": 9} == {"lr": 0.01, "word": "<b>a b; $(touch x)", "epoch": 9}
    assert (tuned.trials, tuned.failed_trials) == (4, 2)
    assert json.loads((tuned.folder / "result.json").read_text())["best_params"] == tuned.best_params
    assert status(tuned.folder)["best"]["score"] == tuned.validation


def test_a_promising_trial_goes_on_from_its_folder(tuned):
    starts = [json.loads(line)["from"] for line in (tuned.folder / "model/calls").read_text().splitlines()]
    assert [*starts, 9] == [0, *tuned.recipe.script.lengths]
    first_trial = (tuned.folder / "trials/trial-0/calls").read_text().splitlines()
    assert [json.loads(line)["from"] for line in first_trial[:2]] == [0, 1]


def test_train_and_the_printed_commands_make_the_model_again(tuned, tmp_path):
    again = autotune.train(tuned.folder, out=tmp_path / "again", quiet=True)
    assert (again.validation, saved(again), again.commands) == (tuned.validation, saved(tuned), tuned.commands)
    (tmp_path / "OUT").mkdir()
    subprocess.run(" && ".join(tuned.commands), shell=True, cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "OUT/model.json").read_text()) == saved(tuned)
    longer = autotune.train(tuned.recipe, set=["epochs=0.012k", "lr=0.1"], out=tmp_path / "longer", quiet=True)
    assert (saved(longer)["epoch"], saved(longer)["lr"]) == (12, 0.1)


def test_a_command_from_someone_elses_recipe_or_run_needs_trust(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(autotune.InputError, match=r"toy\.py.*--trust"):
        autotune.train(tuned.folder, out=tmp_path / "again")
    with pytest.raises(autotune.InputError, match=r"toy\.py.*--trust"):
        autotune.resume(tuned.folder)
    assert autotune.train(tuned.folder, trust=True, out=tmp_path / "again", quiet=True).status == "finished"


def test_the_study_and_the_table_have_the_users_own_values(tuned):
    study, table = tuned.study, tuned.trials_dataframe()
    assert (study.direction.name, study.best_value, study.best_params) == ("MAXIMIZE", tuned.validation, {"lr": 0.01})
    assert list(study.best_trial.intermediate_values) == list(range(1, 10))
    assert study.best_trial.distributions["lr"].choices == (*RATES, 2.0, 10.0)
    assert sum(each.state == TrialState.FAIL for each in study.trials) == 2
    assert table.set_index("lr").loc[0.01, ["score", "epochs"]].tolist() == [tuned.validation, 9]
    assert "OverflowError" in table.set_index("lr").error[10.0]


def test_the_report_has_the_curves_and_keeps_the_users_text_as_text(tuned, tmp_path):
    page = autotune.write_report(tuned.folder, tuned.folder, out=tmp_path / "page.html").read_text()
    assert all(each in page for each in ("Learning curves</h3>", "&lt;b&gt;a b", "scores 0.9183 accuracy"))
    assert "<b>a b" not in page


@pytest.mark.parametrize("mode", ["restart", "refuse"])
def test_a_script_that_cannot_resume_starts_again_in_an_empty_folder(mode, tmp_path):
    result = tune(tmp_path, "--mode", mode)
    assert (saved(result)["epoch"], result.recipe.script.lengths, result.failed_trials) == (9, (9,), 0)
    assert read_state(result.folder).calls.resumes is False


def test_a_model_that_more_training_makes_worse_is_not_lost(tmp_path):
    result = tune(tmp_path, "--mode", "overfit", space={"lr": [0.01, 0.1]})
    assert read_state(result.folder).calls.reached(0) > 1
    assert (result.validation, saved(result)["epoch"], result.recipe.script.lengths) == (0.95, 1, (1,))
    assert result.study.best_value == 0.95


def test_whole_runs_are_stopped_on_their_curves_with_time_to_save(tmp_path):
    space = {"lr": [0.01, 0.02, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-11]}
    result = tune(tmp_path, "--epochs", "30", command=TOY, space=space)
    stopped = [each for each in read_state(result.folder).calls.calls if each.status == "stopped"]
    assert stopped
    assert json.loads((result.folder / "trials" / stopped[0].name / "model.json").read_text())["was_stopped"]
    assert result.study.trials[stopped[0].trial].state == TrialState.PRUNED
    assert saved(result)["lr"] == 0.01


def test_the_best_trial_within_a_limit_wins(tmp_path):
    result = tune(tmp_path, require="latency_ms < 5")
    assert result.best_params == result.study.best_params == {"lr": 1e-3}
    assert "Accuracy against latency_ms" in (result.folder / "report.html").read_text()
    with pytest.raises(autotune.RunError, match=r"No trial met latency_ms < 0\.01.*latency_ms 0\.1\."):
        tune(tmp_path / "strict", require="latency_ms < 0.01")


def test_the_deadline_stops_a_script_under_a_shell_and_leaves_no_child(tmp_path):
    endless = shlex.join([*TOY, "--epochs", "1000000", "--child", "SIG_IGN"]) + "; true"
    began = time.monotonic()
    result = tune(tmp_path, command=["sh", "-c", endless], budget="20s", space={"lr": 0.01})
    assert time.monotonic() - began < 20
    assert (result.status, saved(result)["was_stopped"]) == ("finished", True)
    assert not is_alive(result.folder / "model/child")
    assert any("No trial finished in time" in each for each in result.notes)


def test_a_metric_that_is_never_printed_ends_the_run_at_once(tmp_path):
    with pytest.raises(autotune.InputError, match=r"(?s)no reading of 'val_acc'.*\n    epoch 1: .*accuracy=") as caught:
        tune(tmp_path, maximize="val_acc", cpus=1)
    assert len(read_state(caught.value.result.folder).calls.calls) == 1


def test_a_script_that_always_crashes_shows_why(tmp_path):
    with pytest.raises(autotune.RunError, match=r"(?s)first trials all failed.*unrecognized arguments: --typo"):
        tune(tmp_path, "--typo", space={"lr": {"low": 1e-4, "high": 1.0}})


def test_a_script_that_cannot_save_ends_the_run_early_and_is_no_result(tmp_path):
    command = [sys.executable, "-c", "print('accuracy={lr}'); open('{out}', 'w')"]
    with pytest.raises(autotune.RunError, match=r"(?s)IsADirectoryError.*is a folder") as caught:
        tune(tmp_path, command=command, space={"lr": {"low": 0.1, "high": 1.0}})
    assert (caught.value.result.validation, caught.value.result.failed_trials < 10) == (None, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maximize": None}, "which of the script's readings"),
        ({"minimize": "loss"}, "only one of"),
        ({"data": "corpus"}, "no use for --data"),
        ({"budget": "1e12flops"}, "budget in time"),
        ({"gpus_per_trial": 1000}, "Ask for fewer"),
        ({"gpus_per_trial": 1.5}, "whole GPUs"),
        ({"space": {"lr": RATES, "epochs": [1, 2]}}, "both the --length"),
        ({"space": {"lr": RATES, "gamma": [1, 2]}}, "never uses gamma"),
        ({"command": ["no-such-program", "{lr}"]}, "Cannot find the program"),
        ({"command": ["python train.py {lr}"]}, "a word of its own"),
        ({"command": ["sh", "-c", "x {lr}"], "space": {"lr": [1, 2], "conditions": {"lr": "lr > 1"}}}, "of its own"),
        ({"sampler": optuna.samplers.TPESampler}, "an instance"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(options, message, tmp_path):
    with pytest.raises(autotune.InputError, match=message):
        tune(tmp_path, **options)
    assert not (tmp_path / "run").exists()


def test_optunas_own_sampler_and_pruner_decide(tmp_path):
    sampler, pruner = optuna.samplers.GridSampler({"lr": RATES}), optuna.pruners.ThresholdPruner(lower=0.6)
    result = tune(tmp_path, "--pace", "0.2", sampler=sampler, pruner=pruner)
    states = {each.params["lr"]: each.state.name for each in result.study.trials}
    assert states == {0.1: "COMPLETE", 0.01: "COMPLETE", 1e-3: "COMPLETE", 1e-4: "PRUNED"}
    assert result.best_params == {"lr": 0.01}


def test_a_wandb_sweep_runs_with_the_command_that_it_had(tmp_path):
    shutil.copy(TOY[1], tmp_path / "train.py")
    sweep = "program: train.py\nmetric: {name: accuracy, goal: maximize}\nparameters:\n  lr: {values: [0.1, 0.01]}\n"
    (tmp_path / "sweep.yaml").write_text(sweep)
    options = ("--budget", "5m", "--space", "sweep.yaml", "--json")
    refused = command_line(*options, cwd=tmp_path)
    assert (refused.returncode, "python train.py '--lr={lr}'" in refused.stderr) == (2, True)
    done = command_line(*options, "--", sys.executable, "train.py", "--out", "{out}", cwd=tmp_path)
    assert json.loads(done.stdout)["best_params"] == {"lr": 0.01}


def test_a_function_reports_resumes_and_imports_once(tmp_path):
    def fit(settings, scale, allowance):
        import os

        checkpoint = allowance.folder / "epoch"
        done = int(checkpoint.read_text()) if checkpoint.exists() else 0
        assert scale.final == (settings["epochs"] == allowance.length == 9)
        if settings["lr"] == 1e-4:
            raise ValueError("Too slow.")
        for epoch in range(done + 1, allowance.length + 1):
            time.sleep(0.02)
            checkpoint.write_text(str(epoch))
            print("loss: 99")
            allowance.report(loss := abs(settings["lr"] - 0.01) + 1 / epoch, pid=os.getpid())
        return {"validation": loss, "test": 0.5}

    options = {"trainable": fit, "quiet": True}
    result = autotune.tune(budget="5m", space={"lr": RATES}, length={"epochs": 9}, out=tmp_path / "a", **options)
    assert (result.best_params, result.validation, result.test) == ({"lr": 0.01}, 1 / 9, 0.5)
    history = read_state(result.folder).calls
    assert (history.resumes, result.failed_trials, (result.model_folder / "epoch").read_text()) == (True, 1, "9")
    assert len({each.others["pid"] for each in history.finished}) <= 3 < len(history.finished)
    assert autotune.train(result.folder, out=tmp_path / "b", **options).validation == result.validation


def test_importance_names_the_parameter_that_matters(tmp_path):
    def fit(settings, scale, allowance):
        return abs(settings["x"] - 3) + 0.001 * settings["y"]

    space = {"x": [*range(8)], "y": [*range(4)]}
    result = autotune.tune(budget="5m", trainable=fit, space=space, minimize="gap", out=tmp_path, quiet=True)
    assert result.best_params == {"x": 3, "y": 0}
    assert result.importance()["x"] > 0.7
    assert "What mattered</h3>" in (tmp_path / "report.html").read_text()
