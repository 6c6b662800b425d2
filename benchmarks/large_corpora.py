"""The targets of large corpora. Each part prints its figures, and whether its target is met.

    python -m benchmarks.large_corpora [peer] [cores] [memory] [start] [loose] [store] [sources] [--peer_python=FILE]

peer    `prepare` at 1.5 times datatrove's speed. It needs the Python of an environment with datatrove, orjson and
        tokenizers<1, since datatrove 0.10 does not run with a later one. It takes 5 GiB.
cores   `prepare` 1.7 times as fast on two cores as on one.
memory  `prepare` with its workers, in flat memory at ten times the input.
start   15T tokens in 20,000 shards and 30 sources: the first batch, and a late one after a resume, in 30 s and 2 GiB.
loose   The same, of pairs that have no manifest.
store   1M tokens/s from an S3 server that is 50 ms away. It needs SeaweedFS's `weed` on the path.
sources The first batch of 30 sources of 10 shards each, from that server, in 30 s.

It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil

import jaxlm
from benchmarks.delay import delaying
from benchmarks.processes import free_port
from benchmarks.s3 import environment_for, s3_server
from jaxlm.base.hub import find_file
from jaxlm.config.load import parse_config
from jaxlm.data.formats.builtin import builtin_file
from jaxlm.data.formats.names import MANIFEST
from jaxlm.data.remote import ranges
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.generations import Generations
from jaxlm.data.sampling.held_out import held_out_batches
from jaxlm.data.sampling.sources import Sources
from jaxlm.data.store.indexed import NOTE, SUMS, beside, read_shard, write_index
from jaxlm.data.store.integrity import write_checksums
from jaxlm.data.store.manifest import SHARD_KEYS, SHARED_KEYS
from jaxlm.data.store.shares import put_record

ROUNDS = 3
FILES = 8
SOURCES = 30
SHARDS = 20_000
DOCUMENT = 1000  # tokens
TOKENS = 15 * 10**12
BATCH_TOKENS = 32 * 4096
DELAY = 0.05
PEER = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
raw, tokenizer, out, cores = sys.argv[1:]
steps = [JsonlReader(raw), DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)]
LocalPipelineExecutor(steps, tasks=int(cores), workers=int(cores), logging_dir=f"{out}/logs", start_method="fork").run()
"""
PEER_LIBRARY = "import tokenizers; print(tokenizers.__version__, tokenizers.__path__[0])"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of its own and of the children that it waited for
    gib: float  # the peak of the sum over the process and all its children


def cost_of(command: Sequence[object], cores: int = 2, **variables: str) -> Cost:
    """From the start of a new process to its end."""
    pin = functools.partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:cores])
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    began = time.perf_counter()
    peak = 0
    with tempfile.TemporaryFile("w+") as log:
        words = list(map(str, command))
        process = psutil.Popen(words, stdout=log, stderr=log, env=os.environ | variables, preexec_fn=pin)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.5)  # a look at the children takes CPU time from them
        seconds = time.perf_counter() - began
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read()[-3000:])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak / 2**30)


def medians(rounds: Sequence[dict[str, Cost]]) -> dict[str, Cost]:
    return {side: Cost(*map(statistics.median, zip(*(r[side] for r in rounds), strict=True))) for side in rounds[0]}


def shown(costs: dict[str, Cost]) -> dict[str, Any]:
    return {side: {unit: round(x, 2) for unit, x in cost._asdict().items()} for side, cost in costs.items()}


def write_raw(folder: Path, copies: int) -> int:
    """Each file has copies of Python's library, in records of 4,000 characters. Returns the megabytes."""
    library = "".join(json.loads(line)["text"] for line in builtin_file(None).read_text().splitlines())
    lines = "".join(json.dumps({"text": library[at : at + 4000]}) + "\n" for at in range(0, len(library), 4000))
    folder.mkdir()
    for number in range(FILES):
        (folder / f"{number}.jsonl").write_text(lines * copies)
    return FILES * copies * len(lines) // 10**6


def preparing(raw: Path, tokenizer: Path, cores: int = 2, **variables: str) -> Cost:
    out = raw.with_name("ours")
    shutil.rmtree(out.with_suffix(".shards"), ignore_errors=True)
    flags = [f"--tokenizer={tokenizer}", f"--out={out}", "--shard=0/1"]
    return cost_of([sys.executable, "-m", "jaxlm", "prepare", raw, *flags], cores, **variables)


def peer(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """jaxlm runs with its own version of tokenizers and with the peer's, which tells what is owed to that library."""
    megabytes = write_raw(folder / "raw", 1)
    version, package = subprocess.check_output([args.peer_python, "-c", PEER_LIBRARY], text=True).split(maxsplit=1)
    (folder / "library").mkdir()
    (folder / "library/tokenizers").symlink_to(package.strip())
    with_peers = os.pathsep.join([str(folder / "library"), *sys.path])

    def datatrove() -> Cost:
        shutil.rmtree(folder / "theirs", ignore_errors=True)
        return cost_of([args.peer_python, "-c", PEER, folder / "raw", args.tokenizer, folder / "theirs", 2])

    ours = functools.partial(preparing, folder / "raw", args.tokenizer)
    sides = dict(datatrove=datatrove, with_its_tokenizers=functools.partial(ours, PYTHONPATH=with_peers), jaxlm=ours)
    costs = medians([{name: side() for name, side in sides.items()} for _ in range(args.rounds)])
    tokens = [sum(file.stat().st_size for file in folder.glob(each)) // 2 for each in ("ours*/*.bin", "theirs/*.ds")]
    ratio = costs["datatrove"].seconds / costs["jaxlm"].seconds
    return shown(costs) | {
        "megabytes": megabytes,
        "tokens": tokens,
        "tokenizers": {"jaxlm": importlib.metadata.version("tokenizers"), "datatrove": version},
        "ratio": round(ratio, 2),
        "ratio_with_its_tokenizers": round(costs["datatrove"].seconds / costs["with_its_tokenizers"].seconds, 2),
        "met": ratio >= 1.5,
    }


def cores(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """Starting the workers takes about a second, so a smaller input gives a lower ratio."""
    megabytes = write_raw(folder / "raw", 20)
    run = functools.partial(preparing, folder / "raw", args.tokenizer)
    costs = medians([{"one": run(1), "two": run(2)} for _ in range(args.rounds)])
    ratio = costs["one"].seconds / costs["two"].seconds
    return shown(costs) | {"megabytes": megabytes, "ratio": round(ratio, 2), "met": ratio >= 1.7}


def memory(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    costs = {}
    for copies in (2, 20):
        megabytes = write_raw(folder / "raw", copies)
        costs[f"{megabytes} MB"] = preparing(folder / "raw", args.tokenizer)
        shutil.rmtree(folder / "raw")
    small, large = costs.values()
    return shown(costs) | {"ratio": round(large.gib / small.gib, 2), "met": large.gib <= 1.2 * small.gib}


def write_shard(prefix: Path, documents: int, is_sparse: bool) -> dict[str, Any]:
    """With its note and checksums, as `jaxlm prepare` would. Returns the note."""
    with beside(prefix, ".idx").open("wb") as index, beside(prefix, ".bin").open("wb") as data:
        write_index(index, np.dtype("<u2"), documents, lambda: iter([np.full(documents, DOCUMENT)]))
        data.truncate(2 * documents * DOCUMENT)
        if not is_sparse:
            np.random.default_rng(0).integers(257, size=documents * DOCUMENT, dtype="<u2").tofile(data)
    shard = read_shard(prefix)
    crc = functools.reduce(lambda crc, chunk: zlib.crc32(chunk, crc), shard.tokens.file.chunks(), 0)
    note = dict(format=1, reading=2, tokenizer="bytes", tokenizer_commit=None, vocab_size=257, vocab_fingerprint="")
    note.update(eod=256, chat=False, documents=documents, tokens=len(shard.tokens), learnt_tokens=len(shard.tokens))
    note.update(crc32=crc, skipped=0, first_skipped=None, notices={})
    beside(prefix, NOTE).write_text(json.dumps(note))
    write_checksums(read_shard(prefix), beside(prefix, SUMS))
    return note


def write_copies(model: Path, note: dict[str, Any], folder: Path, count: int, is_listed: bool) -> None:
    """Each has a sparse `.bin` of its own, and links to the model's other files."""
    folder.mkdir()
    names = [f"{number:06}-{number:012x}" for number in range(count)]
    for name in names:
        for suffix in (".idx", NOTE, SUMS):
            os.link(f"{model}{suffix}", f"{folder}/{name}{suffix}")
        with (folder / f"{name}.bin").open("wb") as data:
            data.truncate(2 * note["tokens"])
    if is_listed:
        shards = [{key: (note | {"name": name})[key] for key in SHARD_KEYS} for name in names]
        put_record(folder / MANIFEST, {key: note[key] for key in SHARED_KEYS} | {"shards": shards})


def one_batch(folder: str, step: str) -> None:
    """What a start does with its data. The first leaves what a checkpoint would hold of it, for the later one."""
    paths = sorted(Path(folder).glob("source*"))
    mixture = tuple(dict(name=path.name, path=str(path), weight=1 + number) for number, path in enumerate(paths))
    changes = {"data.mixture": mixture, "data.isolate_documents": True, "train.tokens": TOKENS}
    sources = Sources(parse_config(jaxlm.load_config("d1536_L16", changes)))
    saved = Path(folder, "saved.json")
    records, identities, used = json.loads(saved.read_text()) if int(step) else ({}, {}, {})
    generations = Generations(sources, records)
    generations.resume(identities, used)
    batches = TrainingBatches(sources)
    held_out_batches(sources)
    if sum(usage["tokens"] for usage in batches.usage()) < 0.99 * TOKENS or generations.obstacles:
        raise RuntimeError("The corpus is not all there.")
    batches.batch(int(step))
    saved.write_text(json.dumps([generations.record(batches.identities), batches.identities, batches.used(10**8)]))


def calling(function: Any, *arguments: object) -> list[object]:
    code = f"import sys; from benchmarks.large_corpora import {function.__name__} as f; f(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]


def start(folder: Path, _: argparse.Namespace, is_listed: bool = True) -> dict[str, Any]:
    """The files are in the system's cache, so a disk's or a file server's waits come on top."""
    model = folder / "model"
    note = write_shard(model, TOKENS // SHARDS // DOCUMENT, is_sparse=True)
    for number in range(SOURCES):
        write_copies(model, note, folder / f"source{number:02}", len(range(number, SHARDS, SOURCES)), is_listed)
    steps = {"first": 0, "resumed": TOKENS // BATCH_TOKENS - 1}
    costs = {name: cost_of(calling(one_batch, folder, step)) for name, step in steps.items()}
    return shown(costs) | {"met": all(cost.seconds <= 30 and cost.gib <= 2 for cost in costs.values())}


@contextlib.contextmanager
def distant_store(folder: Path, names: Sequence[str], shards: int, documents: int) -> Iterator[None]:
    """An S3 server with a copy of one corpus under each name. The environment leads to it through the delay."""
    import fsspec

    note = write_shard(folder / "model", documents, is_sparse=False)
    write_copies(folder / "model", note, folder / "corpus", shards, is_listed=True)
    for file in folder.glob("corpus/*.bin"):
        shutil.copy(folder / "model.bin", file)
    port = free_port()
    with s3_server(folder / "server") as (_server, server_port), delaying(port, server_port, DELAY):
        os.environ.update(environment_for(server_port))
        files = fsspec.filesystem("s3", skip_instance_cache=True)
        files.mkdir("bucket")
        for name in names:
            files.put(str(folder / "corpus"), f"bucket/{name}.shards", recursive=True)
        os.environ.update(environment_for(port))
        yield


def start_in_store(folder: Path, _: argparse.Namespace) -> dict[str, Any]:
    """Small shards, since a server would have to hold the large ones."""
    with distant_store(folder, list(map(str, range(SOURCES))), shards=10, documents=100):
        cost = cost_of(calling(batch_from_store))
    return shown({"first": cost}) | {"met": cost.seconds <= 30}


def batch_from_store() -> None:
    mixture = tuple(dict(name=f"source{number}", path=f"s3://bucket/{number}") for number in range(SOURCES))
    sources = Sources(parse_config(jaxlm.load_config("d1536_L16", {"data.mixture": mixture, "data.split": "9,1"})))
    TrainingBatches(sources).batch(0)
    held_out_batches(sources)


def reading_speed(path: str, block: int = 1, steps: int = 150, warm_up: int = 20) -> int:
    """Tokens a second."""
    changes = {"data.train": path, "data.isolate_documents": True, "data.shuffle_block": block}
    batches = TrainingBatches(Sources(parse_config(jaxlm.load_config("d1536_L16", changes))))
    times = [time.perf_counter() for _ in batches.prefetched(0, steps, lambda batch: batch)]
    # The last are left out too, since nothing is read ahead of them.
    return round((steps - 2 * warm_up) * BATCH_TOKENS / (times[-warm_up] - times[warm_up]))


def store(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """With trillions of tokens, hardly any page of checksums is needed twice. That is as if none were kept."""
    with distant_store(folder, ["corpus"], shards=16, documents=2000):
        speeds: dict[str, list[int]] = {"pages_kept": [], "no_page_kept": [], "that_in_blocks_of_4": []}
        for _ in range(args.rounds):
            speeds["pages_kept"].append(reading_speed("s3://bucket/corpus"))
            with mock.patch.object(ranges, "page", ranges.page.__wrapped__):
                speeds["no_page_kept"].append(reading_speed("s3://bucket/corpus"))
                speeds["that_in_blocks_of_4"].append(reading_speed("s3://bucket/corpus", block=4))
    kept, *not_kept = map(statistics.median, speeds.values())
    return speeds | {"met": min(kept, max(not_kept)) >= 10**6}


PARTS = {part.__name__: part for part in (peer, cores, memory, start)}
PARTS |= {"loose": functools.partial(start, is_listed=False), "store": store, "sources": start_in_store}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--peer_python")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of peer, cores and store, which give the medians")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if "peer" in args.parts and not args.peer_python:
        parser.error("peer needs --peer_python")
    if {"peer", "cores", "memory"} & set(args.parts):
        args.tokenizer = find_file("openai-community/gpt2", "tokenizer.json")
    missed = False
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            result = PARTS[part](Path(folder), args)
        print(part, json.dumps(result), flush=True)
        missed = missed or not result["met"]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
