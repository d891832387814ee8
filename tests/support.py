"""Small recipes, and ways to run them without Ray."""

import json
import subprocess
import sys
import time
from pathlib import Path

from autotune.core.budget import Budget
from autotune.core.devices import Devices
from autotune.core.journal import Journal
from autotune.core.layout import Layout
from autotune.core.ledger import Ledger
from autotune.recipe.model import Data, Recipe
from autotune.search.planner import Planner
from autotune.space.formula import Formula
from autotune.space.space import read_space
from autotune.tasks.shapes import Shape
from autotune.techniques.stack import formula_settings

ROOT = Path(__file__).parent.parent


def make_recipe(techniques=None, layout=None, **changes):
    layout = Layout(**{"micro_batch": 8, **(layout or {})})
    seq_len = changes.pop("seq_len", 16)
    fields = {
        "budget": "1e12flops",
        "data": Data(tokenizer="bytes"),
        "model": Shape(width=32, layers=2, heads=2, vocab_size=264),
        "seq_len": seq_len,
        "batch_tokens": layout.sequences * seq_len,
        "lr": 0.02,
        "weight_decay": 0.1,
        "steps": 10,
        "techniques": formula_settings() | (techniques or {}),
        "layout": layout,
    }
    return Recipe(**fields | changes)


def make_planner(store, pins=(), devices=None, timed=False):
    data = Data(tokenizer="bytes")
    return Planner(store, data, devices or Devices(2), read_space(None, pins), Formula(), timed, seed=0)


def make_ledger(folder, flops):
    return Ledger(Budget(flops, "flops"), time.monotonic(), Journal(folder / "journal.jsonl"))


def selecting(entry):
    """Settings that turn a catalogue entry on."""
    return {entry.slot: entry.name} if entry.slot else {entry.name: True}


def run_here(job):
    from autotune.trainer.group import process_group
    from autotune.trainer.run import run_job

    with process_group("cpu"):
        return run_job(job)


def autotune_command(*arguments):
    return [sys.executable, "-m", "autotune", *map(str, arguments)]


def autotune(*arguments, cwd=None):
    return subprocess.run(autotune_command(*arguments), cwd=cwd, capture_output=True, text=True)


def autotune_json(*arguments, cwd=None):
    done = autotune(*arguments, "--json", cwd=cwd)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
