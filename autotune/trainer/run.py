"""Runs one job on one rank: train, score, save."""

import gc
import importlib
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import distributed

from autotune.core.errors import RunError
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
_STEPS_TO_LEARN_SOMETHING = 8


def run_job(job: Job, started: float | None = None) -> Outcome:
    """Every rank of a process group calls this. `started` is when the job's time began to count."""
    started = time.monotonic() if started is None else started
    recipe, store, leads = job.recipe, TokenStore(job.tokens), distributed.get_rank() == 0
    with open_engine(recipe, local_device(recipe.layout.device)) as engine:
        watch = Watch(job.curve_to if leads else None)
        batches = device_batches(recipe, store, engine.device, distributed.get_rank())
        setup_seconds = time.monotonic() - started
        for step in train_steps(engine, batches, recipe.stack.lr_factor, _pace(job, store, started)):
            watch.see(step)
            if watch.divergence:
                break
        outcome = Outcome(
            "diverged" if watch.divergence else "finished",
            error=watch.divergence,
            steps=watch.steps,
            flops=watch.steps * Workload.of(recipe).step_flops,
            setup_seconds=setup_seconds,
            step_seconds=watch.step_seconds,
            first_losses=tuple(watch.first_losses),
        )
        if outcome.status == "finished":
            outcome = _finish(job, store, engine, outcome)
    return replace(outcome, seconds=time.monotonic() - started)


def warm_up(kind: str) -> None:
    """Load what torch would otherwise load in the middle of the first job, spoiling its timing."""
    importlib.import_module("torch._dynamo")
    with suppress(RunError):  # a device that cannot be used is the first job's to report
        ones = torch.ones(8, 8, device=local_device(kind))
        (ones @ ones).sum().item()
    gc.freeze()  # the libraries' million objects would make every collection slow


def device_batches(
    recipe: Recipe, store: TokenStore, device: torch.device, rank: int
) -> Iterator[tuple[torch.Tensor, ...]]:
    for batch in store.batches(recipe.seq_len, recipe.layout.micro_batch, recipe.seed, rank, recipe.layout.dp):
        yield tuple(torch.from_numpy(part).to(device, non_blocking=True) for part in batch)


def _pace(job: Job, store: TokenStore, started: float) -> Pace:
    recipe = job.recipe
    if job.seconds is None:
        return Pace(recipe.steps)
    saving = 4 * recipe.architecture.weights / _SLOW_DISK_BYTES_PER_SECOND if job.save_to else 0.0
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
    texts = {name: scoring.text(store) for name, scoring in job.scorings.items()}
    scores = {name: _bits_per_byte(engine, job.recipe, text) for name, text in texts.items()}
    flops = scoring_flops(job, store)
    if any(_learnt_nothing(job, trained, score, texts[name]) for name, score in scores.items()):
        trained, scores = replace(trained, status="diverged", error="it ended no better than guessing"), {}
    return replace(
        trained,
        scores=scores,
        flops=(trained.flops or 0.0) + flops,
        scored_tokens=scored_tokens(job.recipe.seq_len, store, job.scorings),
        scoring_flops=flops,
        saving_seconds=saved - began,
        scoring_seconds=time.monotonic() - saved,
    )


def _learnt_nothing(job: Job, trained: Outcome, score: float, text: HeldOut) -> bool:
    """A rate that is far too high can also leave a model dead, guessing evenly with a finite loss."""
    guessing = math.log2(job.recipe.model.vocab_size) * (text.targets != IGNORED).sum() / text.size
    return not math.isfinite(score) or (trained.steps >= _STEPS_TO_LEARN_SOMETHING and score > 0.999 * guessing)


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
