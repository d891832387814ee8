"""Finds the documents under the paths a user gave, and checks that they are text."""

import hashlib
import json
import os
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.core.errors import InputError
from autotune.core.files import write_atomically
from autotune.core.textfile import NotTextError, read_chunks
from autotune.data.cache import cache_folder
from autotune.data.patience import ENDLESS, Patience

DEMO = "the built-in demo corpus (the source of Python's standard library)"
_NOT_IN_DEMO = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_RECORD_SUFFIXES = {".jsonl", ".json", ".csv", ".tsv"}


@dataclass(frozen=True)
class Corpus:
    """Readable, non-empty text files. Each file is one document."""

    files: tuple[Path, ...]
    size: int
    """Bytes as UTF-8 with line feeds, however the files were saved."""
    fingerprint: str
    notes: tuple[str, ...]


def survey(sources: Sequence[str], patience: Patience = ENDLESS) -> Corpus:
    """Read every file once; unchanged files are not read again. No sources means the demo corpus."""
    paths = [Path(source).expanduser() for source in sources]
    found = [file for path in paths for file in _files(path)] if paths else _demo_files()
    files = list(dict.fromkeys(file.resolve() for file in found))
    sizes, fingerprint = _measure(files, patience.follow("Reading this data"))
    binary = [file for file, size in zip(files, sizes, strict=True) if size is None]
    named = {path.resolve() for path in paths}
    texts = tuple(file for file, size in zip(files, sizes, strict=True) if size)
    for file in binary:
        if file in named or not texts:
            raise InputError(f"{file} is binary, not text. Give --data plain text files, unpacked.")
    if not texts:
        raise InputError(f"There is no text in {', '.join(sources)}: it is empty. Give --data some text files.")
    notes = []
    if binary:
        notes.append(f"Left out {len(binary)} binary file(s), such as {binary[0]}.")
    if records := [file for file in texts if file.suffix.lower() in _RECORD_SUFFIXES]:
        notes.append(f"Read {len(records)} file(s) of records as plain text, markup included, such as {records[0]}.")
    return Corpus(texts, sum(size or 0 for size in sizes), fingerprint, tuple(notes))


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"--data {path}: no such file or folder. Check the path.")
    files, seen = [], set()
    for folder, subfolders, names in os.walk(path, followlinks=True, onerror=_refuse):
        real = os.path.realpath(folder)
        # A run folder inside the data is output, not text to learn; a folder seen before is a link loop.
        if real in seen or ("journal.jsonl" in names and "logs" in subfolders):
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return [file for file in files if file.is_file() or not file.exists()]


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path and its access.")


def _demo_files() -> list[Path]:
    files: list[Path] = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_IN_DEMO)
        files += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return files


def _measure(files: list[Path], on_progress: Callable[[float], None]) -> tuple[list[int | None], str]:
    """Each file's size as text (None if binary, 0 if blank), and a hash of all the text."""
    try:
        stats = [file.stat() for file in files]
    except OSError as error:
        _refuse(error)
    stamps = [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in zip(files, stats, strict=True)]
    record = cache_folder("surveys") / f"{hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:24]}.json"
    if record.exists():
        known = json.loads(record.read_text())
        return known["sizes"], known["fingerprint"]
    whole, on_disk, read = hashlib.sha256(), sum(stat.st_size for stat in stats), 0
    sizes: list[int | None] = []
    for file in files:
        digest, size, blank = hashlib.sha256(), 0, True
        try:
            for chunk in read_chunks(file):
                encoded = chunk.encode()
                digest.update(encoded)
                size, read, blank = size + len(encoded), read + len(encoded), blank and chunk.isspace()
                on_progress(min(1.0, read / on_disk))
        except NotTextError:
            sizes.append(None)
            continue
        sizes.append(0 if blank else size)
        if not blank:
            whole.update(digest.digest())
    fingerprint = whole.hexdigest()[:16]
    write_atomically(record, json.dumps({"sizes": sizes, "fingerprint": fingerprint}))
    return sizes, fingerprint
