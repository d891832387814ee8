"""One light process on each node of a cluster: it says what the node has, and reads and writes files there."""

import os
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.hardware.devices import Devices, find_devices
from autotune.hardware.host import Room, versions
from autotune.io.files import quick_checksum
from autotune.io.transfer import CHUNK_BYTES, Chunk, Disk

FILES_AT_ONCE = 2000


@dataclass(frozen=True)
class NodeInfo:
    host: str
    devices: Devices
    room: Room
    versions: dict[str, str]


def batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Groups the chunks of small files, so that each call through Ray carries a useful amount."""
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk.content)
        if size >= CHUNK_BYTES or len(batch) == FILES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def read_batch(names: Sequence[str], offset: int) -> list[Chunk]:
    return next(batches(Disk().read_chunks(names, offset)))


def node_info() -> NodeInfo:
    return NodeInfo(socket.gethostname(), find_devices(), Room.here(), versions())


def compare(checksums: dict[Path, tuple[int, int] | None]) -> tuple[list[Path], list[Path]]:
    """Returns the files that are missing, and those that differ. One with no checksum is allowed to differ."""
    lacking = [file for file in checksums if not os.path.lexists(file)]
    return lacking, [
        file for file in checksums.keys() - set(lacking) if checksums[file] and quick_checksum(file) != checksums[file]
    ]


def discard(paths: Sequence[Path], unless: Path) -> None:
    for path in () if unless.exists() else paths:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


def prepare_data(payload: Path, tokens: float) -> None:
    from autotune.executors.payload import unpack

    unpack(payload).stop_at(tokens)


class Agent:
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)
