"""The files that users copy or run, outside the package."""

import os
import subprocess
import sys

import pytest

import autotune
from autotune.cli.main import build_app
from autotune.core.budget import parse_budget
from autotune.recipe.job import FINAL_SCORINGS, Job
from autotune.space.dimensions import Dimensions
from autotune.space.reading import read_space
from autotune.tasks.catalogue import kind_of
from autotune.tasks.rules import Rules
from autotune.techniques.catalogue import SETTING_NAMES
from tests.support import ROOT, make_planner, make_recipe, run_here

FOR_TEXT = sorted(file for file in ROOT.glob("search_spaces/*.*") if file.stem != "vision")


@pytest.mark.parametrize("file", FOR_TEXT, ids=lambda file: file.name)
def test_a_ready_space_gives_a_recipe_that_learns(file, store):
    planner = make_planner(store, space=file)
    recipe = planner.recipe(planner.sizes[1], 1e4, {}, planner.on_ranks(1))
    pinned = {name: value for name, value in planner.space.pins.items() if name in SETTING_NAMES}
    assert recipe.techniques.items() >= pinned.items()
    losses = run_here(Job(recipe), store).first_losses
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(("name", "task"), [("fine_tuning", "finetune"), ("vision", "image"), ("llama", "lm")])
def test_a_tasks_ready_space_loses_nothing_on_that_task(name, task):
    space = read_space(ROOT / f"search_spaces/{name}.yaml")
    assert Dimensions(space, kind_of(task, None).traits, Rules(), 1 if task == "image" else None).dropped == {}


def test_the_launcher_script_trains_a_recipe_without_ray(store, corpus_folder, tmp_path):
    recipe = make_recipe(data={"sources": [str(corpus_folder)], "tokenizer": "bytes"})
    recipe.save(tmp_path / "recipe.yaml")
    command = [sys.executable, ROOT / "trainer/train.py", "recipe.yaml", "--out", "run"]
    environment = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = run_here(Job(recipe, scorings=FINAL_SCORINGS), store).scores["test"]
    assert autotune.evaluate(tmp_path / "run").value == pytest.approx(expected, rel=1e-5)


def test_the_gpu_check_runs_to_its_end_without_ray(tmp_path):
    code = "import sys; sys.modules['ray'] = None; from reports.gpu.check import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "--rehearse", "--out", tmp_path / "out.md"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = (tmp_path / "out.md").read_text()
    assert "rehearsal" in report and "8B" in report and "crashed" not in report, done.stderr


def test_the_slurm_template_makes_a_valid_command_that_ends_inside_its_time_limit(tmp_path):
    (tmp_path / "autotune").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "autotune").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    script = ROOT / "cluster/one_node.sbatch"
    printed = subprocess.check_output(["bash", script, "my corpus"], env=environment, text=True)
    options = build_app().parse_args(printed.splitlines())[1].arguments
    assert (options["data"], options["gpus"]) == (["my corpus"], 8)
    assert "--time=24:00:00" in script.read_text()
    assert parse_budget(options["budget"]).amount < 86400
