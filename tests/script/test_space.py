import math

import numpy as np
import optuna
import pytest

import autotune
from autotune.search.curves.cube import UnitCube
from autotune.space.domains import Range
from autotune.space.script_space import read_script_space

SWEEP = """
program: train.py
method: bayes
metric: {name: val/acc, goal: maximize}
early_terminate: {type: hyperband, min_iter: 3}
parameters:
  learning-rate: {distribution: log_uniform_values, min: 1e-5, max: 1e-1}
  decay: {distribution: log_uniform, min: -9.0, max: -2}
  dropout: {min: 0.01, max: 0.5}
  layers: {min: 1, max: 40}
  batch_size: {distribution: q_log_uniform_values, q: 8, min: 30, max: 256}
  shift: {distribution: normal, mu: 1, sigma: 2}
  optimizer:
    parameters:
      name: {values: [adam, sgd], probabilities: [0.5, 0.5]}
  widths: {values: [[1, 2], null]}
  epochs: {value: 5}
"""


def read(tmp_path, text, pins=()):
    (path := tmp_path / "space.yaml").write_text(text)
    return read_script_space(path, pins)


def test_a_wandb_sweep_is_read_as_it_is(tmp_path):
    space = read(tmp_path, SWEEP)
    assert space.domains == {
        "learning-rate": Range(1e-5, 0.1, log=True),
        "decay": Range(math.exp(-9), math.exp(-2), log=True),
        "dropout": Range(0.01, 0.5),
        "layers": Range(1, 40, step=1, whole=True),
        "batch_size": Range(32, 256, log=True, step=8, whole=True),
        "shift": Range(-5.0, 7.0),
        "optimizer.name": ("adam", "sgd"),
        "widths": ("[1, 2]", "None"),
        "epochs": 5,
    }
    assert (space.sweep.metric, space.sweep.maximizes) == ("val/acc", True)
    assert space.sweep.command(["dropout"]) == ["python", "train.py", "--dropout={dropout}"]


def test_text_stays_text_and_a_sweep_may_have_constraints(tmp_path):
    space = read(tmp_path, 'parameters: {a: {values: ["3.10", "007", 3e-4]}, b: {min: 0, max: 9}}\nconstraints: b > 7')
    assert (space.domains["a"], space.realise({"b": 7})) == (("3.10", "007", 3e-4), None)


def test_every_name_is_the_scripts_own_wherever_it_stands(tmp_path):
    text = "optimizer: [Adam, lbfgs]\nmodel: {LR: {low: 1e-4, high: 1}}\nparameters:\n  size: [1, 2]\n  method: a\n"
    expected = {"optimizer": ("Adam", "lbfgs"), "model.LR": Range(1e-4, 1, log=True), "size": 2, "method": "a"}
    assert read(tmp_path, text, ["size=2"]).domains == expected
    given = {"gamma": optuna.distributions.IntDistribution(1, 3)}
    assert read_script_space(given).domains == read_script_space(autotune.Space(parameters=given)).domains


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: {min: 1, max: 2}", "line 1.*min"),
        ("out: [a, b]", "cannot be named"),
        ("lr: [1, 2]\nconstraints: [lrr > 1]", "Did you mean 'lr'"),
        ("parameters:\n  lr: {distribution: beta, min: 0, max: 1}", "line 2.*distribution"),
        ("method: grid\nparameters:\n  lr: {min: 0}", "needs a number as its max"),
    ],
)
def test_a_bad_space_is_refused(text, message, tmp_path):
    with pytest.raises(autotune.InputError, match=message):
        read(tmp_path, text)


def test_the_cube_gives_only_what_the_space_allows(tmp_path):
    text = "kind: [a, b]\nwidth: {low: 1, high: 3}\nbeta: {low: 0.01, high: 1}\n"
    cube = UnitCube(read(tmp_path, text + "conditions: {beta: kind == 'b'}\nconstraints: [beta < 0.5]"))
    drawn = [each for each in map(cube.settings, np.random.default_rng(0).random((600, 3))) if each]
    assert all(("beta" in each) == (each["kind"] == "b") and each.get("beta", 0) < 0.5 for each in drawn)
    assert np.bincount([each["width"] for each in drawn])[1:] / len(drawn) == pytest.approx([1 / 3] * 3, abs=0.06)
    assert all(cube.settings(np.nan_to_num(cube.point(each))) == each for each in drawn)
