"""CPU seconds from the config to the first batch, with an empty cache and at the next start.

    python benchmarks/start.py [--documents=N] [--files=N]

Target: a later start does no work that grows with the number of documents.
"""

import argparse
import json
import os
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import grain  # noqa: F401  # its import is no part of the work
import numpy as np

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.sources import open_sources
from jaxlm.data.store.indexed import NOTE, SUMS, beside, read_shard, write_index
from jaxlm.data.store.integrity import write_checksums
from jaxlm.data.tokenize.tokenizer import load_tokenizer


def write_shard(prefix: Path, documents: int, chat: bool) -> None:
    """As `jaxlm prepare` would, of random letters."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, 120, documents)
    tokens = rng.integers(97, 123, lengths.sum(), dtype="<u2")
    tokens.tofile(beside(prefix, ".bin"))
    with beside(prefix, ".idx").open("wb") as index:
        write_index(index, tokens.dtype, documents, lambda: iter([lengths]))
    if chat:
        np.ones(len(tokens), np.uint8).tofile(beside(prefix, ".mask"))
    tokenizer = load_tokenizer("bytes")
    note = dict(format=1, tokenizer="bytes", vocab_size=tokenizer.vocab_size, eod=tokenizer.eod, chat=chat)
    note.update(vocab_fingerprint=tokenizer.vocab_fingerprint, documents=documents, crc32=zlib.crc32(tokens.data))
    beside(prefix, NOTE).write_text(json.dumps(note | dict(tokens=len(tokens), learnt_tokens=len(tokens))))
    write_checksums(read_shard(prefix), beside(prefix, SUMS))


def start(name: str, settings: dict[str, Any]) -> tuple[float, int]:
    """The seconds, and a checksum of the batch."""
    config = parse_config(jaxlm.load_config(name, {"data.tokenizer": "bytes", "data.split": "99,1", **settings}))
    began = time.process_time()
    batch = TrainingBatches(open_sources(complete_config(config))).batch(0)
    return time.process_time() - began, zlib.crc32(b"".join(values.tobytes() for values in batch.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=1_000_000)
    parser.add_argument("--files", type=int, default=5_000, help="raw ones, of 64 KiB each")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["JAXLM_CACHE"] = str(folder / "cache")
        (folder / "raw").mkdir()
        for number in range(args.files):
            (folder / f"raw/{number}.txt").write_text(f"{number:>15}\n" * 4096)
        write_shard(folder / "chat", args.documents, chat=True)
        write_shard(folder / "text", args.documents, chat=False)
        time.sleep(2)  # a file that has just been written is hashed at each start
        text = {"data.train": str(folder / "text")}
        cases = {
            "conversations": ("quickstart", {"data.train": str(folder / "chat")}),
            "data.order=megatron": ("quickstart", text | {"data.order": "megatron"}),
            "masked_lm": ("small_bert", text),
            "raw files": ("quickstart", {"data.train": str(folder / "raw")}),
        }
        for label, case in cases.items():
            first, checksum = start(*case)
            second, again = start(*case)
            assert again == checksum
            print(f"{label}: first {first:.2f} s, then {second:.2f} s; the batch's CRC-32 is {checksum:08x}")


if __name__ == "__main__":
    main()
