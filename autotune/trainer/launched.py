"""Trains a recipe in processes that `torchrun` or `deepspeed` started. Needs neither Ray nor Optuna."""

import os
from pathlib import Path

from torch import distributed

from autotune.core.budget import parse_budget
from autotune.core.errors import InputError, RunError
from autotune.core.ledger import process_start
from autotune.cost.flops import affordable_steps
from autotune.data.prepare import prepare
from autotune.data.sources import survey
from autotune.recipe.job import FINAL_SCORINGS, Job, Outcome
from autotune.recipe.model import Recipe
from autotune.trainer.group import process_group
from autotune.trainer.run import run_job

# For the launcher's own start and end, which this process cannot see.
_LAUNCHER_SECONDS = 6.0


def train_launched(recipe_path: Path, out: Path) -> Outcome | None:
    """Runs the recipe as it stands. Rank 0 gets the outcome."""
    recipe = Recipe.load(recipe_path)
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if ranks != recipe.layout.dp:
        raise InputError(f"The recipe has {recipe.layout.dp} rank(s), but {ranks} started. Launch as many as it has.")
    if out.exists():
        raise InputError(f"{out} already exists, and a run never overwrites anything. Name a new folder.")
    corpus = survey(recipe.data.sources)
    store = prepare(corpus, recipe.data.tokenizer)
    recipe = recipe.replace(data=recipe.data.model_copy(update={"fingerprint": corpus.fingerprint}))
    budget = parse_budget(recipe.budget).on(ranks if recipe.layout.device == "cuda" else 0)
    if not budget.is_time:
        recipe = recipe.replace(steps=min(recipe.steps, affordable_steps(recipe, store, budget.amount)))
    seconds = budget.amount - _LAUNCHER_SECONDS if budget.is_time else None
    with process_group(recipe.layout.device, rank, ranks):
        distributed.barrier()  # every rank has seen that the folder is new
        if rank == 0:
            recipe.save(out / "recipe.yaml")
        outcome = run_job(Job(recipe, store.folder, seconds, FINAL_SCORINGS, out / "model"), process_start())
    if outcome.status != "finished":
        raise RunError(f"The run {outcome.status}: {outcome.error}.")
    return outcome if rank == 0 else None
