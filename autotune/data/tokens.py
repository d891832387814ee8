"""Prepared tokens, memory-mapped: training batches and held-out text."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
"""The target that torch's cross-entropy passes over."""

Pair = tuple[NDArray[np.int64], NDArray[np.int64]]


@dataclass(frozen=True)
class HeldOut:
    """Pieces of text, each led by an end token so that its first byte is predicted too."""

    tokens: NDArray[np.integer]
    starts: NDArray[np.int64]
    size: int
    """In bytes."""

    @classmethod
    def join(cls, pieces: Sequence[tuple[int, NDArray[np.integer]]], end_id: int) -> "HeldOut":
        """From each piece's size in bytes and its tokens."""
        led = [np.concatenate([np.array([end_id], np.uint32), ids]) for _, ids in pieces]
        starts = np.cumsum([0, *map(len, led[:-1])])
        return cls(np.concatenate(led), starts, sum(size for size, _ in pieces))

    def padded_tokens(self, seq_len: int) -> int:
        """How many positions scoring runs through the model."""
        return math.ceil((len(self.tokens) - 1) / seq_len) * seq_len

    def windows(self, seq_len: int) -> Pair:
        """Inputs and targets in which every token of the text is a target exactly once."""
        count = len(self.tokens) - 1
        inputs = np.zeros(self.padded_tokens(seq_len), np.int64)
        targets = np.full(len(inputs), IGNORED, np.int64)
        inputs[:count], targets[:count] = self.tokens[:-1], self.tokens[1:]
        targets[self.starts[1:] - 1] = IGNORED
        return inputs.reshape(-1, seq_len), targets.reshape(-1, seq_len)


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._meta = json.loads((folder / "meta.json").read_text())
        self.vocab_size: int = self._meta["vocab_size"]
        self.train_tokens: int = self._meta["tokens"]["train"]
        self.lossless: bool = self._meta["lossless"]

    @staticmethod
    def is_whole(folder: Path) -> bool:
        try:
            meta = json.loads((folder / "meta.json").read_text())
            width = np.dtype(meta["dtype"]).itemsize
            sizes = {split: (folder / f"{split}.bin").stat().st_size // width for split in meta["tokens"]}
        except (OSError, ValueError):
            return False
        return sizes == meta["tokens"] and (folder / "tokenizer.json").exists()

    def _map(self, split: str) -> NDArray[np.integer]:
        return np.asarray(np.memmap(self.folder / f"{split}.bin", self._meta["dtype"], mode="r"))

    @cached_property
    def train(self) -> NDArray[np.integer]:
        return self._map("train")

    def held_out(self, split: str, most_tokens: int | None = None) -> HeldOut:
        """A split; or as many of its leading blocks as fit in `most_tokens`, and at least one."""
        lengths, sizes = np.array(self._meta["blocks"][split]).T
        ends = np.cumsum(lengths)
        count = len(ends) if most_tokens is None else max(1, int(np.searchsorted(ends, most_tokens, "right")))
        return HeldOut(self._map(split)[: ends[count - 1]], (ends - lengths)[:count], int(sizes[:count].sum()))

    def batches(self, seq_len: int, rows: int, seed: int, rank: int = 0, ranks: int = 1) -> Iterator[Pair]:
        """This rank's rows of an endless stream that depends on the seed and sequence length alone.

        Each epoch visits every window once. The order is computed, so it needs no memory.
        """
        count = max(1, (len(self.train) - 1) // seq_len - 1)
        slack = min(seq_len, len(self.train) - count * seq_len)
        first = rank * rows
        while True:
            starts = []
            for draw in range(first, first + rows):
                epoch, index = divmod(draw, count)
                jump, origin, shift = _epoch_order(seed, epoch, count, slack)
                starts.append((origin + index * jump) % count * seq_len + shift)
            tokens = self.train[np.array(starts)[:, None] + np.arange(seq_len + 1)].astype(np.int64)
            yield tokens[:, :-1], tokens[:, 1:]
            first += rows * ranks


@lru_cache(maxsize=8)
def _epoch_order(seed: int, epoch: int, count: int, slack: int) -> tuple[int, int, int]:
    """A jump that visits all windows, where to begin, and how far this epoch's windows are shifted."""
    random = np.random.default_rng([seed, epoch])
    # Near the golden ratio, any few successive windows lie far apart, so a batch mixes documents.
    jump = max(1, round(count * (math.sqrt(5) - 1) / 2) + int(random.integers(1 + count // 1000)))
    while math.gcd(jump, count) != 1:
        jump += 1
    return jump, int(random.integers(count)), int(random.integers(slack))
