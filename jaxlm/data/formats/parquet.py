"""Streams the rows of a Parquet file, reading only the columns that can hold its text."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from jaxlm.base.errors import DataError, is_transient
from jaxlm.data.formats import decoding

MAGIC = b"PAR1"
BATCH_BYTES = 2**22


@contextlib.contextmanager
def blaming_table(file: Path, kind: str) -> Iterator[None]:
    """Reports what goes wrong in pyarrow as that file's fault."""
    try:
        from pyarrow import ArrowException
    except ImportError:
        raise DataError(f'{file} needs the parquet extra. In a checkout: pip install ".[parquet]"') from None
    try:
        yield
    except (ArrowException, OSError, UnicodeError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        if is_transient(error):
            raise DataError(f"{file} cannot be read: {reason}.") from None
        raise DataError(f"{file} is truncated or damaged {kind} ({reason}). Download or copy it again.") from None


def parquet_records(file: Path, raw: IO[bytes], wanted: Callable[..., list[str]]) -> Iterator[dict[str, Any]]:
    with blaming_table(file, "Parquet"):
        from pyarrow import parquet

        table = parquet.ParquetFile(raw, buffer_size=BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)
        columns = wanted(table.schema_arrow.names)
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            chunks = [group.column(i) for i in range(group.num_columns)]
            chunks = [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in columns]
            size = sum(c.total_uncompressed_size for c in chunks)
            stored = sum(c.total_compressed_size for c in chunks)
            bomb = size > max(decoding.RECORD_LIMIT, decoding.MAX_EXPANSION * stored)
            if bomb or size > decoding.RECORD_LIMIT * max(group.num_rows, 1):
                growth = f"the {group.num_rows:,} rows of group {number} expand from {stored:,} to {size:,} bytes"
                raise DataError(f"{file}: {growth}, past the limit of {decoding.RECORD_LIMIT:,} for such data.")
            rows = min(max(BATCH_BYTES * group.num_rows // max(size, 1), 1), 1024)
            for batch in table.iter_batches(rows, [number], columns):
                yield from batch.to_pylist()
