"""Scores held-out data, shared among the ranks."""

from typing import Any

import torch
from torch import distributed

from autotune.nn.batches import to_device
from autotune.recipe.model import Recipe
from autotune.tasks.base import Scoring, Subject
from autotune.trainer.engine import Engine


@torch.no_grad()
def score(engine: Engine, subject: Subject, recipe: Recipe, scoring: Scoring) -> float:
    rank, ranks = distributed.get_rank(), recipe.layout.dp
    engine.eval()
    judged, count, batch = [], 0, None
    for batch in subject.held_out(scoring, recipe.seq_len, recipe.layout.micro_batch):
        if count % ranks == rank:
            judged.append(subject.judge(engine, to_device(batch, engine.device)))
        count += 1
    if recipe.layout.zero == 3 and 0 < count % ranks <= rank:
        # ZeRO-3 gathers weights in every forward pass, so all ranks must make as many.
        subject.judge(engine, to_device(batch, engine.device))
    engine.train()
    shares: list[Any] = [judged] * ranks
    if ranks > 1:
        distributed.all_gather_object(shares, judged)
    return subject.score([shares[index % ranks][index // ranks] for index in range(count)], scoring)


def share_buffers(model: torch.nn.Module) -> None:
    """Each rank kept its own batch-norm statistics. Rank 0's are saved, so they are the ones to score."""
    if distributed.get_world_size() > 1:
        for buffer in model.buffers():
            distributed.broadcast(buffer, 0)
