"""Tokenises a corpus once, into the cache."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from autotune.core.errors import InputError
from autotune.data.cache import cache_folder
from autotune.data.patience import ENDLESS, Patience
from autotune.data.sources import Corpus
from autotune.data.splits import Block, require_splittable, split_blocks
from autotune.data.tokens import TokenStore
from autotune.data.vocabulary import (
    BYTES,
    Vocabulary,
    bpe_size,
    byte_vocabulary,
    learn_vocabulary,
    load_vocabulary,
)

_CACHE_FORMAT = 2
_BLOCKS_AT_ONCE = 256
_SAMPLE_BYTES_PER_ENTRY = 1000
_LEARNING_BYTES_PER_SECOND = 3e6


def prepare(corpus: Corpus, tokenizer: str, patience: Patience = ENDLESS) -> TokenStore:
    require_splittable(corpus)
    size = bpe_size(tokenizer)
    given = None if size else byte_vocabulary() if tokenizer == BYTES else load_vocabulary(tokenizer)
    identity = f"{given.end_id} {given.tokenizer.to_str()}" if given else tokenizer
    key = hashlib.sha256(f"{_CACHE_FORMAT} {identity}".encode()).hexdigest()[:12]
    folder = cache_folder("tokens") / f"{corpus.fingerprint}-{key}"
    try:
        with FileLock(f"{folder}.lock", timeout=patience.seconds or -1):
            if not TokenStore.is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                vocabulary = given or _learn(corpus, size or 0, patience)
                _write(corpus, vocabulary, folder, patience.follow("Tokenising this data"))
    except Timeout:
        raise InputError("Another run is still tokenising this data. Try again when it has finished.") from None
    return TokenStore(folder)


def encode_blocks(blocks: Iterable[Block], vocabulary: Vocabulary) -> Iterator[tuple[Block, NDArray[np.integer]]]:
    stream = iter(blocks)
    while batch := list(itertools.islice(stream, _BLOCKS_AT_ONCE)):
        yield from zip(batch, vocabulary.encode([block.text for block in batch]), strict=True)


def _learn(corpus: Corpus, size: int, patience: Patience) -> Vocabulary:
    every = max(1, corpus.size // (size * _SAMPLE_BYTES_PER_ENTRY))
    # The library cannot be interrupted, so this stage is judged in advance.
    patience.expect(f"Learning a vocabulary of {size}", corpus.size / every / _LEARNING_BYTES_PER_SECOND)
    on_progress, sample, done = patience.follow("Sampling this data"), [], 0
    for index, block in enumerate(block for block in split_blocks(corpus) if block.split == "train"):
        done += len(block.text)
        if index % every == 0:
            sample.append(block.text)
            on_progress(done / corpus.size)
    return learn_vocabulary(sample, size)


def _write(corpus: Corpus, vocabulary: Vocabulary, folder: Path, on_progress: Callable[[float], None]) -> None:
    vocab_size = vocabulary.size
    dtype = np.dtype(np.uint16 if vocab_size <= 2**16 else np.uint32)
    end = np.array([vocabulary.end_id], dtype).tobytes()
    held: dict[str, list[tuple[bytes, NDArray[np.integer]]]] = {"validation": [], "test": []}
    done, new_document = 0, False
    with (folder / "train.bin").open("wb") as train:
        for block, ids in encode_blocks(split_blocks(corpus), vocabulary):
            new_document = new_document or block.starts_document
            if block.split == "train":
                train.write((end if new_document else b"") + ids.astype(dtype).tobytes())
                new_document = False
            else:
                held[block.split].append((block.text, ids))
            done += len(block.text)
            on_progress(done / corpus.size)
    for split, blocks in held.items():
        np.concatenate([ids for _, ids in blocks]).astype(dtype).tofile(folder / f"{split}.bin")
    meta = {
        "dtype": dtype.name,
        "vocab_size": vocab_size,
        "end_id": vocabulary.end_id,
        "lossless": all(vocabulary.decode(ids.tolist()).encode() == text for text, ids in held["validation"][:32]),
        "tokens": {split: (folder / f"{split}.bin").stat().st_size // dtype.itemsize for split in ("train", *held)},
        "held_out": {
            split: {
                "bytes": sum(len(text) for text, _ in blocks),
                "block_tokens": [len(ids) for _, ids in blocks],
            }
            for split, blocks in held.items()
        },
    }
    vocabulary.save(folder)
    (folder / "meta.json").write_text(json.dumps(meta))  # last: its presence marks the folder as whole
