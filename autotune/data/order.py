"""The order in which training rows are drawn. It is computed, so it needs no memory and can start anywhere."""

from functools import lru_cache

import numpy as np


def drawn(draw: int, count: int, seed: int) -> int:
    """Which of `count` rows comes at this point of an endless stream. Each epoch visits every row once."""
    epoch, index = divmod(draw, count)
    return shuffled(index, count, epoch_keys(seed, epoch)[1:])


@lru_cache(maxsize=8)
def epoch_keys(seed: int, epoch: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng([seed, epoch]).integers(2**62, size=5).tolist())


def shuffled(index: int, count: int, keys: tuple[int, ...]) -> int:
    """Where a keyed permutation of range(count) sends an index.

    Each round is one-to-one on numbers of so many bits; a result past the end is sent through again.
    """
    bits = count.bit_length()
    while True:
        for key in keys:
            index = (index * (key | 1) + (key >> 20)) % (1 << bits)
            index ^= index >> (bits + 1) // 2
        if index < count:
            return index


def even_sample(count: int, most: int | None) -> list[int]:
    """Evenly spaced rows, at least one."""
    taken = count if most is None else max(1, min(count, most))
    return [int((index + 0.5) * count / taken) for index in range(taken)]
