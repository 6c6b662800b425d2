"""TensorFlow's record files, and the `Example` messages in them, without TensorFlow.

A record is its length (u64), a checksum of that (u32), the bytes, and a checksum of those (u32).
"""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import google_crc32c
import numpy as np
from google.protobuf import message, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from jaxlm.base.errors import DataError
from jaxlm.data.formats.decoding import blaming
from jaxlm.data.store.derived import derived_arrays
from jaxlm.data.store.prepare import stamp


def checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def is_tfrecord(file: Path) -> bool:
    with blaming(file), file.open("rb") as raw:
        return checksum(raw.read(8)) == raw.read(4) or any(word in file.name.lower() for word in (".tfrec", ".tf_rec"))


@functools.cache
def example_type() -> Any:
    """The part of TensorFlow's schema that holds numbers. On the wire a map is a list of entries."""
    messages: dict[str, list[dict[str, Any]]] = {
        "Floats": [dict(name="value", number=1, type="TYPE_FLOAT", label="LABEL_REPEATED")],
        "Ints": [dict(name="value", number=1, type="TYPE_INT64", label="LABEL_REPEATED")],
        "Feature": [dict(name="floats", number=2, type_name="Floats"), dict(name="ints", number=3, type_name="Ints")],
        "Entry": [dict(name="key", number=1, type="TYPE_STRING"), dict(name="value", number=2, type_name="Feature")],
        "Features": [dict(name="entries", number=1, type_name="Entry", label="LABEL_REPEATED")],
        "Example": [dict(name="features", number=1, type_name="Features")],
    }
    types = [dict(name=name, field=fields) for name, fields in messages.items()]
    return message_factory.GetMessages([FileDescriptorProto(name="example", message_type=types)])["Example"]


class RecordFile:
    def __init__(self, file: Path) -> None:
        self.file = file

    def scan(self) -> tuple[np.ndarray, int]:
        """Checks the whole file. Returns each record's offset, and a checksum of all the records."""
        offsets = list[int]()
        whole = 0
        with blaming(self.file), self.file.open("rb") as raw:
            while raw.peek(1):
                offsets.append(raw.tell())
                whole = google_crc32c.extend(whole, self.next_record(raw, len(offsets) - 1))
        return np.array(offsets, np.int64), whole

    def fault(self, number: int, problem: str) -> DataError:
        return DataError(f"{self.file}, record {number + 1:,} {problem}")

    def next_record(self, raw: IO[bytes], number: int) -> bytes:
        def take(count: int) -> bytes:
            data = raw.read(min(count + 4, 2**30))
            if len(data) < count + 4:
                raise self.fault(number, "is cut short. Copy or write the file again.")
            if data[count:] != checksum(data[:count]):
                raise self.fault(number, "fails its CRC. Decompress the file if it is compressed, or copy it again.")
            return data[:count]

        return take(int.from_bytes(take(8), "little"))

    def record(self, number: int, offset: int) -> dict[str, np.ndarray]:
        with blaming(self.file), self.file.open("rb") as raw:
            raw.seek(offset)
            data = self.next_record(raw, number)
        try:
            entries = example_type().FromString(data).features.entries
        except message.DecodeError:
            raise self.fault(number, "is not a tf.train.Example. Give BERT's pre-training files.") from None
        return {entry.key: np.array(entry.value.ints.value or entry.value.floats.value) for entry in entries}


class RecordIndex:
    """Where the records of some files are. The files are checked whole, the first time that they are seen."""

    def __init__(self, paths: Sequence[Path]) -> None:
        files = [RecordFile(path) for path in paths]
        arrays = derived_arrays(["records", *map(stamp, paths)], lambda: scan_all(files))
        counts = arrays["counts"][:]
        self.files = list(itertools.compress(files, counts))  # those that are not empty
        self.checksums = arrays["checksums"][:][counts > 0].tolist()
        self.firsts = [0, *itertools.accumulate(counts[counts > 0].tolist())]
        self.offsets = arrays["offsets"]


def scan_all(files: Sequence[RecordFile]) -> dict[str, np.ndarray]:
    offsets, checksums = zip(*(file.scan() for file in files), strict=True)
    return {
        "offsets": np.concatenate(offsets),
        "counts": np.array([len(each) for each in offsets]),
        "checksums": np.array(checksums),
    }
