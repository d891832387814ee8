"""Reads text the same whichever editor or system saved it, gzipped or not."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from autotune.core.errors import InputError

_CHUNK = 1 << 20
_GZIP_MARK = b"\x1f\x8b\x08"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1a\x1b"))


class NotTextError(InputError):
    """The file is binary."""


def format_suffix(path: Path) -> str:
    """`.csv` for `a.CSV` and for `a.csv.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            if file.peek(len(_GZIP_MARK)).startswith(_GZIP_MARK):
                with gzip.open(file) as unpacked:
                    yield cast(BinaryIO, unpacked)
            else:
                yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or pack it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path and its access.") from None


def detect_encoding(path: Path) -> str:
    """A byte-order mark's encoding, else UTF-8, else Windows-1252."""
    with open_bytes(path) as file:
        head = file.read(_CHUNK)
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        if b"\0" in head or len(head) - len(head.translate(None, _CONTROLS)) > len(head) / 50:
            raise NotTextError(f"{path} is binary, not text. Save or unpack it as UTF-8 text.")
        # The first bytes outside ASCII decide. Damage after them is reported, not reinterpreted.
        while head and head.isascii():
            head = file.read(_CHUNK)
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head, final=len(head) < _CHUNK)
    invalid = text.count("\ufffd") - head.count("\ufffd".encode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return "cp1252" if invalid > valid else "utf-8"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file as text, every line ending as a line feed."""
    encoding = detect_encoding(path)
    try:
        with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding) as file:
            yield file
    except UnicodeError:
        with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, "replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise InputError(
            f"{path}, line {line}: these bytes are not valid {encoding} text. Save the file as UTF-8."
        ) from None


def read_chunks(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def read_text(path: Path) -> str:
    return "".join(read_chunks(path))
