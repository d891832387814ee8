"""Runs one job on one rank: train, score, save."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import distributed

from autotune.cost.flops import Workload, scored_tokens, scoring_flops
from autotune.data.tokens import IGNORED, HeldOut, TokenStore
from autotune.nn.scoring import total_bits
from autotune.recipe.job import Job, Outcome
from autotune.recipe.model import Recipe
from autotune.tasks.saved import save_model
from autotune.trainer.engine import Engine, open_engine, whole_weights
from autotune.trainer.group import local_device
from autotune.trainer.loop import train_steps
from autotune.trainer.pace import Pace
from autotune.trainer.watch import Watch

_SLOW_DISK_BYTES_PER_SECOND = 50e6


def run_job(job: Job, started: float | None = None) -> Outcome:
    """Every rank of a process group calls this. `started` is when the job's time began to count."""
    started = time.monotonic() if started is None else started
    recipe, store, leads = job.recipe, TokenStore(job.tokens), distributed.get_rank() == 0
    with open_engine(recipe, local_device(recipe.layout.device)) as engine:
        watch = Watch(job.curve_to if leads else None)
        batches = device_batches(recipe, store, engine.device, distributed.get_rank())
        for step in train_steps(engine, batches, recipe.stack.lr_factor, _pace(job, store, started)):
            watch.see(step)
            if watch.divergence:
                break
        outcome = Outcome(
            "diverged" if watch.divergence else "finished",
            error=watch.divergence,
            steps=watch.steps,
            flops=watch.steps * Workload.of(recipe).step_flops,
            step_seconds=watch.step_seconds,
            first_losses=tuple(watch.first_losses),
        )
        if outcome.status == "finished":
            outcome = _finish(job, store, engine, outcome)
    return replace(outcome, seconds=time.monotonic() - started)


def device_batches(
    recipe: Recipe, store: TokenStore, device: torch.device, rank: int
) -> Iterator[tuple[torch.Tensor, ...]]:
    for batch in store.batches(recipe.seq_len, recipe.layout.micro_batch, recipe.seed, rank, recipe.layout.dp):
        yield tuple(torch.from_numpy(part).to(device, non_blocking=True) for part in batch)


def _pace(job: Job, store: TokenStore, started: float) -> Pace:
    recipe = job.recipe
    if job.seconds is None:
        return Pace(recipe.steps)
    saving = 4 * recipe.model.params / _SLOW_DISK_BYTES_PER_SECOND if job.save_to else 0.0
    scoring_steps = scored_tokens(recipe.seq_len, store, job.scorings) / recipe.batch_tokens
    return Pace(recipe.steps, started + job.seconds - saving, scoring_steps)


def _finish(job: Job, store: TokenStore, engine: Engine, trained: Outcome) -> Outcome:
    # Saving comes first: if time runs out, a model without a score is worth more than the reverse.
    began = time.monotonic()
    if job.save_to:
        weights = whole_weights(engine)
        if distributed.get_rank() == 0:
            save_model(weights, job.recipe.architecture, job.tokens, job.save_to)
    saved = time.monotonic()
    engine.eval()
    scores = {name: _bits_per_byte(engine, job.recipe, scoring.text(store)) for name, scoring in job.scorings.items()}
    flops = scoring_flops(job, store)
    if not all(map(math.isfinite, scores.values())):
        trained, scores = replace(trained, status="diverged", error="the held-out loss is not finite"), {}
    return replace(
        trained,
        scores=scores,
        flops=(trained.flops or 0.0) + flops,
        scoring_flops=flops,
        saving_seconds=saved - began,
        scoring_seconds=time.monotonic() - saved,
    )


def _bits_per_byte(engine: Engine, recipe: Recipe, text: HeldOut) -> float:
    rank, ranks, rows = distributed.get_rank(), recipe.layout.dp, recipe.layout.micro_batch
    inputs, targets = text.windows(recipe.seq_len)
    passes = math.ceil(math.ceil(len(inputs) / ranks) / rows)
    bits = total_bits(engine, inputs[rank::ranks], targets[rank::ranks], rows, engine.device)
    if recipe.layout.zero == 3 and math.ceil(len(inputs[rank::ranks]) / rows) < passes:
        # ZeRO-3 gathers weights in every forward pass, so all ranks must make as many.
        total_bits(engine, inputs[:1, :1], 0 * targets[:1, :1] + IGNORED, 1, engine.device)
    total = torch.tensor(bits, dtype=torch.float64, device=engine.device)
    distributed.all_reduce(total)
    return total.item() / text.size
