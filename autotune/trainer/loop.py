"""The training loop. It names no task and no technique."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import distributed

from autotune.trainer.engine import Engine
from autotune.trainer.pace import Pace


class Order(IntEnum):
    GO_ON, CHECKPOINT, PAUSE = 0, 1, 2


@dataclass(frozen=True)
class Step:
    number: int
    loss: float
    spent: float
    lr_factor: float
    taken_at: float
    """The fraction spent at its middle; `spent` is that of the next."""
    updates: int
    order: Order


def train_steps(
    engine: Engine,
    batches: Iterator[tuple[Any, ...]],
    lr_factor: Callable[[float], float],
    pace: Pace,
    decide: Callable[[int, float], Order] = lambda *_: Order.GO_ON,
) -> Iterator[Step]:
    """Yields after each optimizer step, until the allowance is spent. All ranks see rank 0's clock and orders."""
    groups = engine.deepspeed.optimizer.param_groups
    peaks = [group["lr"] for group in groups]
    number, spent, batches = pace.earlier, pace.start(), engine.followers.fed(batches)
    while spent < 1:
        engine.stopwatch.begin_step()
        factor = engine.followers.training.lr_factor = lr_factor(spent)
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak * factor
        taken_at, updates = spent, engine.followers.begin_step(number, spent)
        loss = sum(engine.step(batches) for _ in range(updates)) / updates
        number, spent = number + 1, pace.advance()
        mean, spent, order = _agree(loss, spent, decide(number, spent), engine.device)
        engine.stopwatch.lap("waiting")
        engine.followers.after_update(spent)
        engine.stopwatch.lap("update")
        yield Step(number, mean, spent, factor, taken_at, updates, order)
    engine.followers.finish()


def _agree(loss: float, spent: float, order: Order, device: torch.device) -> tuple[float, float, Order]:
    """The mean loss, and rank 0's view of the rest."""
    ranks = distributed.get_world_size()
    if ranks == 1:
        return loss, spent, order
    leaders = (0.0, 0.0) if distributed.get_rank() else (spent, float(order))
    shared = torch.tensor([loss / ranks, *leaders], dtype=torch.float64, device=device)
    distributed.all_reduce(shared)
    loss, spent, number = shared.tolist()
    return loss, spent, Order(round(number))
