"""Tokenises a corpus once, into the cache."""

import hashlib
import itertools
import json
import random
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from autotune.data.cache import cache_folder
from autotune.data.sources import Corpus
from autotune.data.splits import Block, require_splittable, split_blocks
from autotune.data.tokens import HeldOut, TokenStore
from autotune.data.vocabulary import BYTES, Vocabulary, bpe_size, byte_vocabulary, learn_vocabulary, load_vocabulary

_CACHE_FORMAT = 1
_BLOCKS_AT_ONCE = 256
_SAMPLE_BYTES_PER_ENTRY = 1000


def prepare(corpus: Corpus, tokenizer: str, on_progress: Callable[[float], None] = lambda _: None) -> TokenStore:
    require_splittable(corpus)
    size = bpe_size(tokenizer)
    given = None if size else byte_vocabulary() if tokenizer == BYTES else load_vocabulary(tokenizer)
    identity = f"{given.end_id} {given.tokenizer.to_str()}" if given else tokenizer
    key = hashlib.sha256(f"{_CACHE_FORMAT} {identity}".encode()).hexdigest()[:12]
    folder = cache_folder("tokens") / f"{corpus.fingerprint}-{key}"
    with FileLock(f"{folder}.lock"):
        if not TokenStore.is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _write(corpus, given or _learn(corpus, size or 0), folder, on_progress)
    return TokenStore(folder)


def encode_blocks(blocks: Iterable[Block], vocabulary: Vocabulary) -> Iterator[tuple[Block, NDArray[np.integer]]]:
    stream = iter(blocks)
    while batch := list(itertools.islice(stream, _BLOCKS_AT_ONCE)):
        yield from zip(batch, vocabulary.encode([block.text for block in batch]), strict=True)


def _learn(corpus: Corpus, size: int) -> Vocabulary:
    every = max(1, corpus.size // (size * _SAMPLE_BYTES_PER_ENTRY))
    training = (block.text for block in split_blocks(corpus) if block.split == "train")
    return learn_vocabulary(list(itertools.islice(training, 0, None, every)), size)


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
    meta = {
        "dtype": dtype.name,
        "vocab_size": vocab_size,
        "end_id": vocabulary.end_id,
        "lossless": all(vocabulary.decode(ids.tolist()).encode() == text for text, ids in held["validation"][:32]),
        "tokens": {"train": (folder / "train.bin").stat().st_size // dtype.itemsize},
        "blocks": {},
    }
    for split, blocks in held.items():
        # Shuffled once and for all, so that any leading part is a fair sample.
        random.Random(0).shuffle(blocks)
        text = HeldOut.join([(len(text), ids) for text, ids in blocks], vocabulary.end_id)
        text.tokens.astype(dtype).tofile(folder / f"{split}.bin")
        meta["tokens"][split] = len(text.tokens)  # type: ignore[index]
        meta["blocks"][split] = [(len(ids) + 1, len(text)) for text, ids in blocks]  # type: ignore[index]
    vocabulary.save(folder)
    (folder / "meta.json").write_text(json.dumps(meta))  # last: its presence marks the folder as whole
