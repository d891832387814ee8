"""Matrix operations, counted exactly from a recipe."""

from autotune.data.tokens import TokenStore
from autotune.recipe.job import Job, Scoring
from autotune.recipe.model import Recipe


def step_flops(recipe: Recipe) -> float:
    """Forward, backward and optimizer, over all ranks."""
    architecture = recipe.architecture
    return 3.0 * architecture.forward_flops * recipe.batch_tokens + recipe.stack.step_flops(architecture, recipe.layout)


def scored_tokens(recipe: Recipe, store: TokenStore, scorings: dict[str, Scoring]) -> int:
    texts = (store.held_out(each.split, each.most_tokens) for each in scorings.values())
    return sum(text.padded_tokens(recipe.seq_len) for text in texts)


def scoring_flops(recipe: Recipe, store: TokenStore, scorings: dict[str, Scoring]) -> float:
    return float(recipe.architecture.forward_flops * scored_tokens(recipe, store, scorings))


def job_flops(job: Job, store: TokenStore) -> float:
    """The most a job can use."""
    return job.recipe.steps * step_flops(job.recipe) + scoring_flops(job.recipe, store, job.scorings)
