"""Streams the rows of an Arrow file: the stream that Hugging Face's `datasets` saves, or Feather."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxlm.base.errors import DataError, unless_transient
from jaxlm.data.formats.parquet import BATCH_BYTES, blaming_table

FILE_MAGIC = b"ARROW1"
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def record_batches(raw: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ArrowInvalid, ipc

    if raw.read(len(FILE_MAGIC)) == FILE_MAGIC:
        table = ipc.open_file(raw)
        yield from map(table.get_batch, range(table.num_record_batches))
        return
    # The library takes a stream that was cut between two batches for a whole one.
    raw.seek(max(raw.seek(0, io.SEEK_END) - len(END_OF_STREAM), 0))
    if raw.read() != END_OF_STREAM:
        raise ArrowInvalid("it has no end marker")
    raw.seek(0)
    try:
        yield from ipc.open_stream(raw)
    except MemoryError:
        raise ArrowInvalid("a batch claims more bytes than memory holds") from None


def arrow_records(file: Path, raw: IO[bytes], wanted: Callable[..., list[str]]) -> Iterator[dict[str, Any]]:
    with blaming_table(file, "Arrow"):
        for whole in record_batches(raw):
            batch = whole.select(wanted(whole.schema.names))
            batch.validate(full=True)  # a damaged offset would crash the process
            rows = min(max(BATCH_BYTES * len(batch) // max(batch.nbytes, 1), 1), 1024)
            for start in range(0, len(batch), rows):
                yield from batch.slice(start, rows).to_pylist()


def saved_files(folder: Path) -> set[Path] | None:
    """Those that `save_to_disk` wrote last in this folder, if it did."""
    with unless_transient(OSError, ValueError, KeyError, TypeError):
        return {folder / each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]}
    return None


def stray_arrow_files(files: list[Path]) -> list[Path]:
    """What `map` and `filter` have cached beside a data set, and the shards of an earlier save."""
    arrows = {file for file in files if file.suffix.lower() == ".arrow"}
    saved = {folder: saved_files(folder) for folder in {file.parent for file in arrows}}
    for folder, listed in saved.items():
        missing = sorted((listed or set()) - arrows)
        if missing:
            raise DataError(f"{missing[0]} is missing, and {folder / 'state.json'} lists it. Copy it too.")
    return [file for file in arrows if file.name.startswith("cache-") or file not in (saved[file.parent] or arrows)]
