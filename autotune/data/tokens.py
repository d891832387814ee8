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
    """Text to score, in which every token is a target exactly once."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    size: float
    """In bytes."""

    @classmethod
    def join(cls, pieces: Sequence[NDArray[np.integer]], size: int, end_id: int) -> "HeldOut":
        """An end token leads each piece, so that its first token is predicted too, and is not scored."""
        tokens = np.concatenate([part for ids in pieces for part in ([end_id], ids)]).astype(np.int64)
        targets = tokens[1:].copy()
        targets[np.cumsum([len(ids) + 1 for ids in pieces[:-1]], dtype=np.int64) - 1] = IGNORED
        return cls(tokens[:-1], targets, size)

    def __len__(self) -> int:
        return len(self.inputs)

    def sample(self, most_tokens: int, span: int) -> "HeldOut":
        """Evenly spaced spans, at least one, whose score estimates the whole text's."""
        available = len(self) // span
        if most_tokens >= len(self) or available <= 1:
            return self
        count = max(1, most_tokens // span)
        chosen = ((np.arange(count) + 0.5) * available / count).astype(np.int64)
        positions = (chosen[:, None] * span + np.arange(span)).ravel()
        share = (self.targets[positions] != IGNORED).sum() / (self.targets != IGNORED).sum()
        return HeldOut(self.inputs[positions], self.targets[positions], float(share * self.size))

    def padded_tokens(self, seq_len: int) -> int:
        """How many positions scoring runs through the model."""
        return math.ceil(len(self) / seq_len) * seq_len

    def windows(self, seq_len: int) -> Pair:
        padding = (0, self.padded_tokens(seq_len) - len(self))
        inputs, targets = np.pad(self.inputs, padding), np.pad(self.targets, padding, constant_values=IGNORED)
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

    @cached_property
    def held_out(self) -> dict[str, HeldOut]:
        texts = {}
        for split, about in self._meta["held_out"].items():
            pieces = np.split(self._map(split), np.cumsum(about["block_tokens"][:-1], dtype=np.int64))
            texts[split] = HeldOut.join(pieces, about["bytes"], self._meta["end_id"])
        return texts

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
                shift, *keys = _epoch_keys(seed, epoch)
                starts.append(_shuffled(index, count, keys) * seq_len + shift % slack)
            tokens = self.train[np.array(starts)[:, None] + np.arange(seq_len + 1)].astype(np.int64)
            yield tokens[:, :-1], tokens[:, 1:]
            first += rows * ranks


@lru_cache(maxsize=8)
def _epoch_keys(seed: int, epoch: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng([seed, epoch]).integers(2**62, size=5).tolist())


def _shuffled(index: int, count: int, keys: list[int]) -> int:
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
