"""Reads text the same whichever editor or system saved it."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from autotune.core.errors import InputError

_CHUNK = 1 << 20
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


def detect_encoding(path: Path) -> str:
    """A byte-order mark's encoding, else UTF-8, else Windows-1252."""
    try:
        with path.open("rb") as file:
            head = file.read(_CHUNK)
            for mark, encoding in _MARKS:
                if head.startswith(mark):
                    return encoding
            if b"\0" in head or len(head) - len(head.translate(None, _CONTROLS)) > len(head) / 50:
                raise NotTextError(f"{path} is binary, not text. Save or unpack it as UTF-8 text.")
            # The first bytes outside ASCII decide. Damage after them is reported, not reinterpreted.
            while head and head.isascii():
                head = file.read(_CHUNK)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its access.") from None
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head, final=len(head) < _CHUNK)
    invalid = text.count("\ufffd") - head.count("\ufffd".encode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return "cp1252" if invalid > valid else "utf-8"


def read_chunks(path: Path) -> Iterator[str]:
    """The file's text a piece at a time, every line ending as a line feed."""
    encoding = detect_encoding(path)
    try:
        with path.open(encoding=encoding) as file:
            while chunk := file.read(_CHUNK):
                yield chunk
    except UnicodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise InputError(
            f"{path}, line {line}: these bytes are not valid {encoding} text. Save the file as UTF-8."
        ) from None


def read_text(path: Path) -> str:
    return "".join(read_chunks(path))
