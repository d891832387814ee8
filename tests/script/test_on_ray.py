"""Scripts on Ray Tune: on this machine, through faults, and on a cluster whose nodes share no disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from ray import tune

import autotune
from autotune.journal.file import read_state
from tests.harness.cluster import can_separate_disks, open_cluster
from tests.harness.driver import Driver
from tests.script.test_runs import SHORTENED, TOY, is_alive
from tests.support import autotune_command

pytestmark = pytest.mark.slow

RANKS = """
import os, sys, time, torch, torch.distributed as group
group.init_process_group("gloo")
group.all_reduce(total := torch.ones(1))
time.sleep(2)
print(f"score={total.item() * float(sys.argv[1])}")
"""


def test_tunes_callbacks_get_every_point_and_trials_run_side_by_side(tmp_path):
    class Curves(tune.Callback):
        def __init__(self):
            self.points = []

        def on_trial_result(self, iteration, trials, trial, result, **_):
            self.points.append((trial.config["lr"], result["accuracy"]))

    options = {"maximize": "accuracy", "length": "epochs=9", "cpus": 2, "callbacks": [curves := Curves()]}
    command, space = [*SHORTENED, "--pace", "0.2"], {"lr": [0.1, 0.01]}
    result = autotune.tune(budget="5m", command=command, space=space, out=tmp_path, quiet=True, **options)
    history = read_state(tmp_path).calls
    assert [value for lr, value in curves.points if lr == 0.01] == [value for _, value in history.curve(1)]
    assert (result.best_params, len(history.curve(1))) == ({"lr": 0.01}, 9)
    assert [each.kind for each in read_state(tmp_path).events if each.kind.startswith("call")][:2] == ["call", "call"]
    assert json.loads((tmp_path / "model/calls").read_text().splitlines()[0])["cwd"] == str(Path.cwd())


def test_a_run_goes_on_after_sigterm_a_lost_worker_and_a_killed_driver(tmp_path):
    (brake := tmp_path / "brake").touch()
    (tmp_path / "space.yaml").write_text("lr: [0.01, 0.1]")
    options = ["--budget", "10m", "--space", tmp_path / "space.yaml", "--maximize", "accuracy", "--cpus", 1]
    driver = Driver(options, tmp_path / "run", os.environ, tmp_path / "log")
    trial = tmp_path / "run/trials/trial-0"

    def wait_for_epoch(epoch):
        driver.until(lambda: f'"epoch": {epoch},' in "".join(each.read_text() for each in trial.glob("model.json")))
        time.sleep(1)  # for its reading to reach the driver
        return shutil.copy(trial / "child", tmp_path / "child")

    def wait_until_gone(child):
        give_up = time.monotonic() + 60
        while is_alive(child) and time.monotonic() < give_up:
            time.sleep(0.1)
        assert not is_alive(child)

    script = [*TOY, "--brake", brake, "--child", "SIG_DFL"]
    driver.start(script=script)
    child = wait_for_epoch(1)
    assert driver.stop(signal.SIGTERM) == 143
    assert (json.loads((trial / "model.json").read_text())["was_stopped"], is_alive(child)) == (True, False)

    driver.start(script=script)
    child = wait_for_epoch(2)
    psutil.Process(int(child.read_text())).parent().parent().kill()
    wait_until_gone(child)
    child = wait_for_epoch(3)
    driver.stop(signal.SIGKILL)
    wait_until_gone(child)

    brake.unlink()
    result = autotune.resume(tmp_path / "run", quiet=True)
    assert (result.best_params, result.faults) == ({"lr": 0.01}, 2)
    assert [json.loads(line)["from"] for line in (result.model_folder / "calls").read_text().splitlines()] == [
        0,
        1,
        2,
        3,
    ]
    assert autotune.resume(tmp_path / "run", quiet=True).validation == result.validation


@pytest.mark.full
def test_two_torchruns_do_not_meet(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    launcher = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    options = {"space": {"x": [1, 3]}, "maximize": "score", "cpus": 2, "quiet": True}
    result = autotune.tune(budget="5m", command=[*launcher, script, "{x}"], out=tmp_path / "run", **options)
    assert (result.validation, result.trials, result.failed_trials) == (6.0, 2, 0)


@pytest.mark.skipif(not can_separate_disks(), reason="nodes with their own disks need root and unshare")
def test_on_a_cluster_files_follow_the_trials_and_each_has_its_own_gpus():
    with open_cluster() as cluster:
        cluster.add(cpus=1, gpus=4)
        (project := cluster.disk / "project").mkdir()
        shutil.copy(TOY[1], project / "toy.py")
        (project / "train.py").write_text("import toy")
        (project / "space.yaml").write_text("lr: [0.1, 0.01]")
        options = ["--budget", "5m", "--space", "space.yaml", "--maximize", "accuracy", "--length", "epochs=9"]
        options += ["--address", cluster.address, "--gpus-per-trial", 2, "--out", "run", "--json"]
        command = autotune_command(*options, "--", sys.executable, "train.py", *SHORTENED[2:], "--pace", "0.3")
        done = subprocess.run(command, env=cluster.environment, cwd=project, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["best_params"] == {"lr": 0.01}
        calls = [json.loads(line) for each in project.glob("run/trials/*/calls") for line in each.open()]
        assert {each["gpus"] for each in calls} == {"0,1", "2,3"}
        assert any(each["from"] for each in calls)
        assert json.loads((project / "run/model/model.json").read_text())["epoch"] == 9
        assert "epoch 1:" in (project / "run/logs/trial-1.log").read_text()
        assert cluster.leftovers() == []
