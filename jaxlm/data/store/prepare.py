"""Writes raw files as a `.bin/.idx` pair. It streams, goes on after an interruption, and appears whole or not at all.

The work is done in a hidden folder beside the output, with a record of how far it has safely come.
"""

import collections
import contextlib
import dataclasses
import errno
import itertools
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxlm.base.errors import DataError, RunError, is_transient, unless_transient
from jaxlm.base.heartbeat import heartbeat
from jaxlm.base.hub import commit_of
from jaxlm.base.paths import sync, write_whole
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import blaming
from jaxlm.data.formats.token_ids import TokenIds
from jaxlm.data.remote.hub import without_commit
from jaxlm.data.remote.path import RemotePath, changed_while_read, check_unchanged
from jaxlm.data.store.indexed import (
    MAX_SEQUENCE,
    NOTE,
    NOTE_FORMAT,
    SUMS,
    UNCLOSED,
    beside,
    read_manifest,
    read_shard,
    token_type,
    write_index,
)
from jaxlm.data.store.integrity import attach_checksums, digest, read_whole, write_checksums
from jaxlm.data.store.output import local_place, move_pair
from jaxlm.data.store.progress import progress_bar
from jaxlm.data.store.scratch import PROGRESS, Scratch
from jaxlm.data.tokenize.encoding import Encoded, Encoder, Part, group_parts
from jaxlm.data.tokenize.notices import notices_in

PAIR = "pair"  # the prefix of the output while it is in the scratch folder
SAVE_SECONDS = 2.0
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
IN_FLIGHT = 3  # groups being tokenized while the next is read and the last is written


@dataclass
class Progress:
    """How far the work has come. The scratch files are cut back to this when it goes on."""

    inputs: str = ""  # a hash of the settings and of the files up to `file`
    reading: int = 1  # the version of the rules, which jaxlm 0.1 did not record
    file: int = 0
    parts: int = 0  # taken from that file
    tokens: int = 0
    documents: int = 0
    closed: int = 0  # tokens in whole documents
    unclosed: int = 0  # documents that only the index ends
    learnt: int = 0
    crc32: int = 0  # of the .bin
    skipped: int = 0
    first_skipped: str | None = None
    notices: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # the count and the first place of each


class EmptyInput(DataError):
    pass


def stamp(file: Path) -> list[Any]:
    with blaming(file):
        status: Any = file.stat()
    # A store may give a finer time in a listing than when it is asked about the file.
    marks = (0, status.version) if isinstance(file, RemotePath) else (status.st_mtime_ns, status.st_ctime_ns)
    return [without_commit(str(file.resolve())), status.st_size, *marks]


def holds_chat(files: Sequence[Path], encoder: Encoder) -> bool:
    """The first good record decides."""
    for place, content in itertools.chain.from_iterable(map(encoder.reader, files)):
        if isinstance(content, TokenIds):
            return content.mask is not None
        if not isinstance(content, BadRecord):
            return not isinstance(content, str | Iterator)
        encoder.skip_record(place, content)
    return False


def records_at(prefix: Path) -> Iterator[dict[str, Any]]:
    """What earlier work on this output has recorded: its note, and how far it had come."""
    for file in (beside(prefix, NOTE), *Scratch(local_place(prefix)).shared.glob(f"**/{PROGRESS}")):
        with unless_transient(OSError, ValueError, TypeError):
            yield dict(json.loads(file.read_bytes()))


def adopt_released_work(scratch: Scratch) -> None:
    """jaxlm 0.1 kept its files in the shared folder itself."""
    for name in ("bin", "mask", "lengths", "idx", NOTE[1:], "lock", PROGRESS):
        with contextlib.suppress(FileNotFoundError):
            (scratch.shared / name).rename(scratch.folder / (f"{PAIR}.{name}" if name in ("bin", "mask") else name))


def publish(scratch: Path, prefix: Path) -> None:
    for file in scratch.glob(f"{PAIR}.*"):
        sync(file)
    (scratch / "lengths").unlink()  # fails if another process has taken the folder, before the old pair is touched
    move_pair(scratch / PAIR, prefix)


class Preparation:
    def __init__(self, files: Sequence[Path], encoder: Encoder, label: str, chat: bool | None = None) -> None:
        self.files = files
        self.encoder = encoder
        self.label = label
        self.stamps = [stamp(file) for file in files]
        self.chat = holds_chat(files, encoder) if chat is None else chat
        self.settings = encoder.settings(self.chat)
        self.dtype = token_type(encoder.tokenizer.vocab_size)
        self.done = Progress()

    def showing_progress(self, label: str) -> contextlib.AbstractContextManager[Callable[[int, int], None]]:
        return progress_bar(label, sum(size for _, size, *_ in self.stamps))

    def inputs(self, last_file: int) -> str:
        """Files after that one may change without losing the work so far, such as one that held a broken line."""
        return digest([self.settings, self.stamps[: last_file + 1]])

    def write(self, prefix: Path, is_done: Callable[[], bool]) -> None:
        """Returns when this process or another has made the pair."""
        scratch = Scratch(local_place(prefix))
        try:
            while not is_done():
                if not scratch.claim():
                    continue
                with scratch.working():
                    try:
                        self.build(scratch, prefix, is_done)
                        return
                    except (OSError, DataError):
                        if not scratch.was_taken():
                            raise
        except OSError as error:
            failure = RunError if error.errno in NO_ROOM else DataError
            raise failure(f"Cannot write {prefix}.bin: {error.strerror}. Nothing half-written is in use.") from None

    def build(self, scratch: Scratch, prefix: Path, is_done: Callable[[], bool]) -> None:
        progress = scratch.folder / PROGRESS
        adopt_released_work(scratch)
        try:
            if not is_done():  # another may have finished just before this one's claim
                self.finish(scratch.folder, self.tokenize(scratch.folder))
                if not is_done():
                    publish(scratch.folder, prefix)
        except OSError as error:
            if error.errno in NO_ROOM:  # give a full disk its room back
                progress.unlink(missing_ok=True)
            raise
        progress.unlink(missing_ok=True)

    def saved_progress(self, scratch: Path) -> Progress:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            saved = Progress(**json.loads((scratch / PROGRESS).read_bytes()))
            whole = all((scratch / name).stat().st_size >= size for name, size in self.sizes(saved).items())
            if whole and saved.inputs == self.inputs(saved.file) and (self.encoder.skip_bad_lines or not saved.skipped):
                return saved
        for name in (PROGRESS, f"{PAIR}.bin", f"{PAIR}.mask", "lengths"):
            (scratch / name).unlink(missing_ok=True)
        return Progress(reading=self.encoder.version)

    def sizes(self, done: Progress) -> dict[str, int]:
        mask = {f"{PAIR}.mask": done.tokens} if self.chat else {}
        return {f"{PAIR}.bin": done.tokens * self.dtype.itemsize, "lengths": 4 * done.documents, **mask}

    def groups(self, done: Progress) -> Iterator[tuple[int, int, int, list[Part]]]:
        """Each group after those done, with its file's number, the parts taken from that, and the bytes read in all."""
        first_file = done.file
        first_part = done.parts
        starts = [0, *itertools.accumulate(size for _, size, *_ in self.stamps)]
        for number, file in itertools.islice(enumerate(self.files), first_file, None):
            reader = self.encoder.reader(file)
            taken = first_part if number == first_file else 0
            for group in group_parts(itertools.islice(self.encoder.parts(reader), taken, None)):
                taken += len(group)
                yield number, taken, starts[number] + (reader.bytes_read or self.stamps[number][1]), group

    def tokenize(self, scratch: Path) -> Progress:
        done = self.done = self.saved_progress(scratch)
        saved_at = time.monotonic()
        label = f"{'Going on with' if done.tokens else 'Tokenizing'} {self.label}"
        with contextlib.ExitStack() as stack:
            outputs = {}
            for name, size in self.sizes(done).items():
                (scratch / name).touch()
                # Not to append: a builder that was taken for dead, and wakes, then writes the same bytes in place.
                outputs[name] = stack.enter_context((scratch / name).open("r+b"))
                outputs[name].truncate(size)
                outputs[name].seek(size)
            show = stack.enter_context(self.showing_progress(label))
            pool = stack.enter_context(ThreadPoolExecutor(IN_FLIGHT))
            work = ((*where, pool.submit(self.encoder.encode, group, self.chat)) for *where, group in self.groups(done))
            for done.file, done.parts, bytes_read, future in read_ahead(work, IN_FLIGHT):
                append(future.result(), outputs, done)
                show(bytes_read, done.tokens)
                heartbeat()  # a damaged cache is made again between two steps
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    for output in outputs.values():
                        output.flush()
                        os.fsync(output.fileno())
                    done.inputs = self.inputs(done.file)
                    write_whole(scratch / PROGRESS, json.dumps(dataclasses.asdict(done)))
                    saved_at = time.monotonic()
        try:
            self.check_input()
        except DataError as error:
            if not is_transient(error):  # the work so far may mix two versions of a file
                (scratch / PROGRESS).unlink(missing_ok=True)
            raise
        return done

    def check_input(self) -> None:
        """The output is known by the files' stamps, so it must be of the files as they were then."""
        for file, before in zip(self.files, self.stamps, strict=True):
            if stamp(file) != before:
                raise changed_while_read(file)
        check_unchanged(self.files)

    def finish(self, scratch: Path, done: Progress) -> None:
        """Adds the index, the note and the checksums. The last are made from what the disk holds, which checks that."""
        if not done.documents:
            (scratch / PROGRESS).unlink(missing_ok=True)
            skipped = f" All {done.skipped:,} records were passed over; {done.first_skipped}." if done.skipped else ""
            notices = "".join(f" {notice}" for notice in notices_in(done.notices))
            raise EmptyInput(f"{self.label} is empty: it holds no text.{skipped}{notices}")

        def lengths() -> Iterator[np.ndarray]:
            with (scratch / "lengths").open("rb") as file:
                yield from (np.frombuffer(run, "<i4") for run in iter(lambda: file.read(2**18), b""))

        pair = scratch / PAIR
        with beside(pair, ".idx").open("wb") as out:
            write_index(out, self.dtype, done.documents, lengths)
        beside(pair, NOTE).write_text(json.dumps(self.manifest(done), indent=1) + "\n")
        try:
            write_checksums(read_shard(pair), beside(pair, SUMS))
        except DataError as error:
            if is_transient(error):
                raise
            (scratch / PROGRESS).unlink(missing_ok=True)
            raise RunError(f"The work in {scratch} was damaged. Run the same command to do it again.") from None

    def manifest(self, done: Progress) -> dict[str, Any]:
        tokenizer = self.encoder.tokenizer
        return {
            "format": NOTE_FORMAT,
            "reading": self.encoder.version,
            "tokenizer": tokenizer.name,
            "tokenizer_commit": commit_of(tokenizer.name, "tokenizer"),
            "vocab_size": tokenizer.vocab_size,
            "vocab_fingerprint": tokenizer.vocab_fingerprint,
            "eod": tokenizer.eod,
            "chat": self.chat,
            "files": len(self.files),
            "documents": done.documents,
            "tokens": done.tokens,
            "learnt_tokens": done.learnt if self.chat else done.tokens,
            "crc32": done.crc32,
            "skipped": done.skipped,
            "first_skipped": done.first_skipped,
            "notices": done.notices,
            **({UNCLOSED: done.unclosed} if done.unclosed else {}),
            "inputs": self.inputs(len(self.files)),
        }


def is_sound(prefix: Path) -> bool:
    """Reads the whole pair. A sound one that lacks its checksums gets them."""
    try:
        shard = read_shard(prefix)
        if beside(prefix, SUMS).exists():
            attach_checksums(shard, beside(prefix, SUMS))
            read_whole(shard)
        elif not isinstance(prefix, RemotePath):
            write_checksums(shard, beside(prefix, SUMS))
    except DataError as error:
        if is_transient(error):
            raise
        return False
    except OSError as error:  # in a folder that cannot be written, the pair serves as it is
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
    return True


def prepare(files: Sequence[Path], encoder: Encoder, prefix: Path, label: str, overwrite: bool) -> dict[str, Any]:
    """Returns the note. Output from the same input is left as it is, unless it is damaged."""
    job = Preparation(files, encoder, label)

    def is_done() -> bool:
        if not beside(prefix, ".idx").exists():
            # Our own note beside a lone .bin is what a kill during the last renames leaves.
            if beside(prefix, ".bin").exists() and not beside(prefix, NOTE).exists() and not overwrite:
                raise DataError(
                    f"{prefix}.bin exists, and jaxlm did not make it. Give another --out, or add --overwrite."
                )
            return False
        with unless_transient(DataError):
            if read_manifest(prefix).get("inputs") == job.inputs(len(files)):
                return is_sound(prefix)
        if not overwrite:
            raise DataError(
                f"{prefix}.idx exists, and was made from other input. Give another --out, or add --overwrite."
            )
        return False

    job.write(prefix, is_done)
    return read_manifest(prefix)


def read_ahead(work: Iterator[tuple[Any, ...]], count: int) -> Iterator[tuple[Any, ...]]:
    """The same items, each drawn `count` early so that its future has time to run."""
    queue = collections.deque(itertools.islice(work, count - 1))
    for item in work:
        queue.append(item)
        yield queue.popleft()
    yield from queue


def append(encoded: Encoded, outputs: Mapping[str, IO[bytes]], done: Progress) -> None:
    ends = done.tokens + encoded.ends
    done.tokens += len(encoded.ids)
    # Only a huge text file can outgrow a sequence. It goes on as another document.
    if (ends[0] if len(ends) else done.tokens) - done.closed > MAX_SEQUENCE:
        ends = np.insert(ends, 0, done.closed + MAX_SEQUENCE)
    outputs[f"{PAIR}.bin"].write(encoded.ids.data)
    done.crc32 = zlib.crc32(encoded.ids.data, done.crc32)
    outputs["lengths"].write(np.diff(ends, prepend=done.closed).astype("<i4").tobytes())
    if encoded.mask is not None:
        outputs[f"{PAIR}.mask"].write(encoded.mask.data)
        done.learnt += int(encoded.mask.sum())
    done.documents = done.documents + len(ends)
    done.closed = int(ends[-1]) if len(ends) else done.closed
    done.unclosed += encoded.unclosed
    done.skipped += len(encoded.skipped)
    done.first_skipped = done.first_skipped or next(iter(encoded.skipped), None)
    for kind, place, times in encoded.notices:
        done.notices.setdefault(kind, [0, place])[0] += times
