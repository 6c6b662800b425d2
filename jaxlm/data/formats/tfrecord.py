"""TensorFlow's record files, and the `Example` messages in them, without TensorFlow.

A record is its length (u64), a checksum of that (u32), the bytes, and a checksum of those (u32).
"""

import functools
import struct
from pathlib import Path
from typing import IO, Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from jaxlm.base.errors import DataError
from jaxlm.base.paths import cache_folder, recall, remember
from jaxlm.data.formats.decoding import ARCHIVES, blaming
from jaxlm.data.store.integrity import digest
from jaxlm.data.store.prepare import stamp

HEAD = struct.Struct("<QI")
TAIL = struct.Struct("<I")
INDEX_FORMAT = 2


def checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_tfrecord(file: Path) -> bool:
    with blaming(file), file.open("rb") as raw:
        start = raw.read(HEAD.size)
    has_head = len(start) == HEAD.size and HEAD.unpack(start)[1] == checksum(start[:8])
    return has_head or any(word in file.name.lower() for word in (".tfrec", ".tf_rec"))


@functools.cache
def example_type() -> Any:
    """The part of TensorFlow's schema that holds numbers. On the wire a map is a list of entries."""
    file = descriptor_pb2.FileDescriptorProto(name="example")
    kinds = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, list[tuple[str, int, Any, bool]]] = {  # each field's name, number and type, and if it repeats
        "Floats": [("value", 1, kinds.TYPE_FLOAT, True)],
        "Integers": [("value", 1, kinds.TYPE_INT64, True)],
        "Feature": [("floats", 2, "Floats", False), ("integers", 3, "Integers", False)],
        "Entry": [("key", 1, kinds.TYPE_STRING, False), ("value", 2, "Feature", False)],
        "Features": [("entries", 1, "Entry", True)],
        "Example": [("features", 1, "Features", False)],
    }
    for name, fields in messages.items():
        described = file.message_type.add(name=name)
        for field, number, kind, repeats in fields:
            typed = dict(type=kinds.TYPE_MESSAGE, type_name=kind) if isinstance(kind, str) else dict(type=kind)
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            described.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


class RecordFile:
    """Making one checks the whole file, the first time that it is seen."""

    def __init__(self, file: Path) -> None:
        self.file = file
        memo = cache_folder() / "records" / digest([INDEX_FORMAT, stamp(file)])
        saved = recall(memo)
        if saved is None:
            saved = self.scan_offsets().tobytes()
            remember(memo, saved)
        self.index = np.frombuffer(saved, np.int64)

    def __len__(self) -> int:
        return len(self.index) - 1

    @property
    def identity(self) -> int:
        return int(self.index[-1])

    def scan_offsets(self) -> np.ndarray:
        """Each record's offset, and then a checksum of them all."""
        offsets = list[int]()
        whole = 0
        with blaming(self.file), self.file.open("rb") as raw:
            if (
                raw.peek(8).startswith(tuple(ARCHIVES))
                and checksum(raw.peek(12)[:8]).to_bytes(4, "little") != raw.peek(12)[8:12]
            ):
                raise DataError(
                    f"{self.file} is compressed, so its records cannot be read in any order. Decompress it."
                )
            while raw.peek(1):
                offsets.append(raw.tell())
                whole = google_crc32c.extend(whole, self.next_record(raw, len(offsets) - 1))
        return np.array([*offsets, whole], np.int64)

    def fault(self, number: int, problem: str) -> DataError:
        return DataError(f"{self.file}, record {number + 1:,} {problem}")

    def next_record(self, raw: IO[bytes], number: int) -> bytes:
        def take(count: int) -> bytes:
            data = raw.read(min(count, 2**30))
            if len(data) < count:
                raise self.fault(number, "is cut short. Copy or write the file again.")
            return data

        def check(data: bytes) -> bytes:
            if TAIL.unpack(take(TAIL.size))[0] != checksum(data):
                raise self.fault(number, "fails its CRC, so it is damaged. Copy or write the file again.")
            return data

        return check(take(int.from_bytes(check(take(8)), "little")))

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        with blaming(self.file), self.file.open("rb") as raw:
            raw.seek(self.index[number])
            data = self.next_record(raw, number)
        try:
            entries = example_type().FromString(data).features.entries
        except message.DecodeError:
            raise self.fault(number, "is not a tf.train.Example. Give BERT's pre-training files.") from None
        return {entry.key: np.array(entry.value.integers.value or entry.value.floats.value) for entry in entries}
