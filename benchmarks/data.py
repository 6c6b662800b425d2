"""The targets of the data path: batches, seeking and `jaxlm prepare`.

    python benchmarks/data.py [batches] [seek] [prepare] [--tokenizer=NAME]

`batches` compares with Megatron Core, which `.venv-oracle` has after `make test-oracle`.

Targets: batches at 20M tokens/s, and no slower than Megatron Core's; a seek within 10 s and 1 GiB; `prepare` at 0.8 of
the bare tokenizer's speed, in memory that does not grow with the input.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.data.formats.builtin import builtin_file
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.sources import Sources
from jaxlm.data.store.indexed import NOTE, SUMS, beside, read_shard, write_index
from jaxlm.data.store.integrity import write_checksums
from jaxlm.data.store.prepare import prepare
from jaxlm.data.tokenize.encoding import Encoder
from jaxlm.data.tokenize.tokenizer import HubTokenizer

LENGTH, BATCH, ROUNDS = 4096, 32, 7


def megatron_dataset(prefix: str, length: int, samples: int, seed: int, split: str) -> Any:
    """Megatron Core's training split, set up to do the least work that it can."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=length,
        blend=([prefix], None),
        split=split,
        tokenizer=types.SimpleNamespace(eod=0, vocab_size=2**16, unique_identifiers={"class": "ids"}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]


def write_pair(prefix: Path, lengths: np.ndarray, sparse: bool) -> None:
    with prefix.with_suffix(".idx").open("wb") as index, prefix.with_suffix(".bin").open("wb") as data:
        write_index(index, np.dtype("<u2"), len(lengths), lambda: iter([lengths]))
        if sparse:
            data.truncate(2 * int(lengths.sum()))
        else:
            np.random.default_rng(0).integers(50_000, size=lengths.sum(), dtype="<u2").tofile(data)


def add_checksums(prefix: Path) -> None:
    """As `jaxlm prepare` would, so that each read is checked."""
    shard = read_shard(prefix)
    note = dict(format=1, tokenizer="ids", vocab_size=50_000, vocab_fingerprint="ids", eod=0, chat=False)
    note.update(documents=shard.documents, tokens=len(shard.tokens), crc32=zlib.crc32(shard.tokens[:].data))
    beside(prefix, NOTE).write_text(json.dumps(note))
    write_checksums(read_shard(prefix), beside(prefix, SUMS))


def alternate(**sides: Callable[[int], object]) -> dict[str, float]:
    """Median seconds, after one round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(ROUNDS + 1):
        for name, side in sides.items():
            began = time.perf_counter()
            side(turn)
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def batches(folder: Path, _: str) -> dict[str, float]:
    import torch

    steps = 60
    write_pair(folder / "a", np.random.default_rng(0).integers(100, 1900, size=200_000), sparse=False)
    add_checksums(folder / "a")
    ours = TrainingBatches(Sources(parse_config(jaxlm.load_config("d1536_L16", {"data.train": folder / "a"}))))
    theirs = megatron_dataset(str(folder / "a"), LENGTH, (ROUNDS + 1) * steps * BATCH, seed=0, split="999,1,0")
    loader = iter(torch.utils.data.DataLoader(theirs, BATCH))
    seconds = alternate(
        jaxlm=lambda turn: [ours.batch(turn * steps + step)["inputs"].shape for step in range(steps)],
        megatron=lambda _: [next(loader)["tokens"].shape for _ in range(steps)],
    )
    speeds = {f"{name}_tokens_per_second": steps * BATCH * LENGTH / value for name, value in seconds.items()}
    return {**speeds, "ratio": seconds["megatron"] / seconds["jaxlm"]}


def in_a_new_process(code: str, *args: object) -> tuple[float, float]:
    """Seconds and peak GiB, imports included."""
    peak = "; print([line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line][0])"
    began = time.perf_counter()
    said = subprocess.check_output([sys.executable, "-c", f"import sys; {code}{peak}", *map(str, args)], text=True)
    return time.perf_counter() - began, int(said.split()[-1]) / 2**20


def seek(folder: Path, _: str) -> dict[str, float]:
    """10^12 tokens in 100 shards with 10^8 documents. The `.bin` files are sparse, so that they fit on any disk."""
    write_pair(folder / "0", np.full(10**6, 10**4), sparse=True)
    for shard in range(1, 100):
        (folder / f"{shard}.idx").symlink_to(folder / "0.idx")
        with (folder / f"{shard}.bin").open("wb") as data:  # a link would be left out as a repeat
            data.truncate((folder / "0.bin").stat().st_size)
    code = (
        "import jaxlm; changes = {'data.train': sys.argv[1], 'train.tokens': 10**12, 'data.isolate_documents': True};"
        "jaxlm.get_batch(jaxlm.load_config('d1536_L16', changes), int(sys.argv[2]))"
    )
    results = {name: in_a_new_process(code, folder, step) for name, step in (("first", 0), ("last", 7_629_394))}
    return {
        f"{name}_{unit}": x for name, pair in results.items() for unit, x in zip(("seconds", "gib"), pair, strict=True)
    }


def preparing(folder: Path, name: str) -> dict[str, float]:
    """On Python's library in records of 4,000 characters. The bare tokenizer gets them in memory, in batches."""
    library = "".join(json.loads(line)["text"] for line in builtin_file(None).read_text().splitlines())
    texts = [library[start : start + 4000] for start in range(0, len(library), 4000)] * 4
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    for copies in (1, 10):
        (folder / f"{copies}.jsonl").write_text(lines * copies)
    tokenizer, groups = HubTokenizer(name, None), [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    encode = getattr(tokenizer.inner, "encode_batch_fast", tokenizer.inner.encode_batch)
    seconds = alternate(
        bare=lambda _: sum(len(encoding.ids) for group in groups for encoding in encode(group)),
        bare_without_ids=lambda _: sum(len(encode(group)) for group in groups),
        prepare=lambda turn: prepare([folder / "1.jsonl"], Encoder(tokenizer), folder / f"out{turn}", "it", False),
    )
    code = "from jaxlm.main import run_command; assert run_command(sys.argv[1:]) == 0"
    peaks = [
        in_a_new_process(code, "prepare", folder / f"{n}.jsonl", "--tokenizer", name, "--out", folder / f"m{n}")[1]
        for n in (1, 10)
    ]
    speeds = {f"{side}_mb_per_second": len(lines) / 1e6 / value for side, value in seconds.items()}
    ratios = {
        side.replace("bare", "ratio"): seconds[side] / seconds["prepare"] for side in ("bare", "bare_without_ids")
    }
    return {**speeds, **ratios, "gib": peaks[0], "gib_at_ten_times": peaks[1]}


PARTS = {"batches": batches, "seek": seek, "prepare": preparing}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({part: PARTS[part](Path(scratch), args.tokenizer)}), flush=True)
