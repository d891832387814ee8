"""Collecting a tensor from every rank."""

from torch import Tensor, distributed


def gathered(own: Tensor) -> Tensor:
    """Every rank's, along a new first dimension."""
    everyones = own.new_empty(distributed.get_world_size(), *own.shape)
    distributed.all_gather(list(everyones), own.contiguous())
    return everyones
