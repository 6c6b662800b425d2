"""Opens a file as text, however it was compressed and encoded."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from jaxlm.base.errors import DataError

RECORD_LIMIT = 2**27  # characters in one JSON record or one line of text; the longest books have a twentieth of it
MAX_EXPANSION = 200  # text compresses about 4 times, and logs up to 50
CHUNK = 2**18


class TextFile:
    """Line ends are left as they are. A byte that is not UTF-8 becomes a lone surrogate, for `is_valid` to find."""

    def __init__(self, file: Path, raw: Any) -> None:
        self.file = file
        self.raw = raw
        self.characters = 0
        # With no name, xopen goes by the content, which a download may have unpacked. It lacks pzstd's first frame.
        raw.raw.name = ""
        opened: Any = xopen(raw, "rb", threads=0, format="zst" if raw.peek(4).startswith(b"P*M\x18") else None)
        self.compressed = opened is not raw
        binary = io.BufferedReader(opened, CHUNK)
        with self.blaming_archive():
            start = binary.peek(CHUNK)
        self.encoding = json.detect_encoding(start)
        self.start = start.decode(self.encoding, "replace")  # to tell the kind of file; `read` gives it again
        self.is_short = len(start) < CHUNK  # so `start` is all of it
        errors = "surrogateescape" if self.encoding.startswith("utf-8") else "strict"
        self.text = io.TextIOWrapper(binary, self.encoding, errors, newline="")
        if self.start.startswith("version https://git-lfs"):
            raise DataError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if self.start.count("\0", 0, 4096) > 80 or re.match("%PDF-|(.*[\0-\4]){2}", self.start[:16], re.DOTALL):
            raise not_text(file)

    @contextlib.contextmanager
    def blaming_archive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each decompressor has errors of its own
            if not self.compressed or isinstance(error, UnicodeError) or getattr(error, "errno", None):
                raise
            raise DataError(f"{self.file} is a truncated or damaged archive ({error}). Copy it again.") from None

    def read(self, size: int = CHUNK, one_line: bool = False) -> str:
        with blaming(self.file), self.blaming_archive():
            text = self.text.readline(size) if one_line else self.text.read(size)
        self.characters += len(text)
        if self.compressed and self.characters > max(RECORD_LIMIT, MAX_EXPANSION * self.raw.tell()):
            growth = f"more than {MAX_EXPANSION} times its size, past the limit of {RECORD_LIMIT:,} characters"
            raise DataError(f"{self.file} expands to {growth} for such a file. If it is data, decompress it first.")
        return text

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Runs of whole lines, each with the number of its first."""
        line = 1
        for block in iter(self.read, ""):
            rest = self.read(RECORD_LIMIT, one_line=True)
            if len(rest) == RECORD_LIMIT:
                raise too_long(f"{self.file}, line {line + count_lines(block)}")
            block += rest
            yield line, block
            line += count_lines(block)


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def is_valid(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False


def not_text(file: Path) -> DataError:
    fix = "Unpack a tar or a zip archive, extract a PDF's text, and convert UTF-16 with no byte-order mark to UTF-8"
    kinds = "text, JSON, JSONL, CSV, Parquet, Arrow named .arrow, and token ids named .bin or .npy"
    return DataError(f"{file} is binary, not text. jaxlm reads {kinds}. {fix}.")


def too_long(place: str) -> DataError:
    return DataError(f"{place} passes the limit of {RECORD_LIMIT:,} characters for a record or a line. Split it.")


@contextlib.contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Reports whatever goes wrong in reading as that file's fault."""
    try:
        yield
    except UnicodeError as error:
        raise DataError(f"{file} is cut short or is not the encoding that it starts as ({error}).") from None
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror or error}.") from None
