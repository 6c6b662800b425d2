"""TensorFlow's record files, and the `Example` messages in them, without TensorFlow.

A record is its length (u64), a checksum of that (u32), the bytes, and a checksum of those (u32).
"""

import functools
from pathlib import Path
from typing import IO, Any

import google_crc32c
import numpy as np
from google.protobuf import message, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from jaxlm.base.errors import DataError
from jaxlm.base.paths import cache_folder, recall, remember
from jaxlm.data.formats.decoding import blaming
from jaxlm.data.store.integrity import digest
from jaxlm.data.store.prepare import stamp

INDEX_FORMAT = 2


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
    """Making one checks the whole file, the first time that it is seen."""

    def __init__(self, file: Path) -> None:
        self.file = file
        memo = cache_folder() / "records" / digest([INDEX_FORMAT, stamp(file)])
        saved = recall(memo)
        if saved is None:
            saved = self.scan_offsets().tobytes()
            remember(memo, saved)
        self.index = np.frombuffer(saved, np.int64)
        self.identity = int(self.index[-1])

    def __len__(self) -> int:
        return len(self.index) - 1

    def scan_offsets(self) -> np.ndarray:
        """Each record's offset, and then a checksum of them all."""
        offsets = list[int]()
        whole = 0
        with blaming(self.file), self.file.open("rb") as raw:
            while raw.peek(1):
                offsets.append(raw.tell())
                whole = google_crc32c.extend(whole, self.next_record(raw, len(offsets) - 1))
        return np.array([*offsets, whole], np.int64)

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

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        with blaming(self.file), self.file.open("rb") as raw:
            raw.seek(self.index[number])
            data = self.next_record(raw, number)
        try:
            entries = example_type().FromString(data).features.entries
        except message.DecodeError:
            raise self.fault(number, "is not a tf.train.Example. Give BERT's pre-training files.") from None
        return {entry.key: np.array(entry.value.ints.value or entry.value.floats.value) for entry in entries}
