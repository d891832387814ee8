"""Cuts a corpus into blocks and deals them to train, validation and test.

The deal depends on the text alone, so it is the same for every seed and tokenizer.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from autotune.core.errors import InputError
from autotune.core.textfile import read_chunks
from autotune.data.sources import Corpus

BLOCK_BYTES = 4096
_BLOCKS_PER_HELD_OUT = 100
_MOST_HELD_OUT_BLOCKS = 256
_SMALLEST_CORPUS = 2048


class Block(NamedTuple):
    text: bytes
    split: str
    starts_document: bool


def require_splittable(corpus: Corpus) -> None:
    if corpus.size < _SMALLEST_CORPUS:
        raise InputError(
            f"The data holds {corpus.size} bytes of text, too few to split into train, validation and test. "
            f"Give at least {_SMALLEST_CORPUS}."
        )


def split_blocks(corpus: Corpus) -> Iterator[Block]:
    """A block is held out if it starts in one of a set of evenly spaced, block-sized windows."""
    size = max(8, min(BLOCK_BYTES, corpus.size // 10))
    windows = min(_MOST_HELD_OUT_BLOCKS, max(1, round(corpus.size / (_BLOCKS_PER_HELD_OUT * size))))
    stride = corpus.size // windows
    position = 0
    for file in corpus.files:
        for index, text in enumerate(_cut(file, size)):
            offset = position % stride
            if 0 <= offset - stride // 3 < size:
                split = "validation"
            elif 0 <= offset - 2 * stride // 3 < size:
                split = "test"
            else:
                split = "train"
            yield Block(text, split, index == 0)
            position += len(text)


def _cut(file: Path, size: int) -> Iterator[bytes]:
    rest = b""
    for chunk in read_chunks(file):
        text, start = rest + chunk.encode(), 0
        while len(text) - start > size:
            end = _boundary(text, start + size * 3 // 4, start + size)
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


def _boundary(text: bytes, earliest: int, latest: int) -> int:
    """After a line, else before a word, else between characters: where a tokenizer would cut too."""
    if (newline := text.rfind(b"\n", earliest, latest)) >= 0:
        return newline + 1
    if (space := text.rfind(b" ", earliest, latest)) >= 0:
        return space
    while text[latest] & 0xC0 == 0x80:
        latest -= 1
    return latest
