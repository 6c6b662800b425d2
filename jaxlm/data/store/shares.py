"""One share of `jaxlm prepare --shard`. The shares need no coordinator, since each works out the same plan.

A shard's name holds its number and a digest of its input and settings. So one that is there is right, whoever made it.
Each share ends by looking for all the shards, and one that finds them writes the manifest.
"""

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.base.errors import DataError, some, unless_transient
from jaxlm.base.threads import map_on_threads
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.names import MANIFEST
from jaxlm.data.remote.store import CONNECTIONS, forget_listings
from jaxlm.data.store import manifest as shards
from jaxlm.data.store.indexed import NOTE, UNCLOSED
from jaxlm.data.store.integrity import digest
from jaxlm.data.store.output import put
from jaxlm.data.store.prepare import EmptyInput, Preparation, Progress, is_sound
from jaxlm.data.store.progress import progress_bar
from jaxlm.data.store.workers import each_finished
from jaxlm.data.tokenize.encoding import Encoder

ONE_FOR_EACH_FILE = 1000  # up to this many files. Beyond that, small ones share a shard.
JOINED_BYTES = 2**26
FILES_TRIED, RECORDS_TRIED = 8, 1000  # before any work
SHARD_FILE = re.compile(r"(\d{6,}-[0-9a-f]{12})\.")


class Share(NamedTuple):
    number: int
    of: int


class Job(NamedTuple):
    prefix: Path
    files: list[Path]
    stamps: list[list[Any]]  # of the files, when the plan was made
    size: int  # of the files, in bytes
    chat: bool
    inputs: str  # the digest of the settings and the files, as the plan has it


class ShardPreparation(Preparation):
    def __init__(self, job: Job, encoder: Encoder) -> None:
        super().__init__(job.files, encoder, str(job.files[0]), job.chat)
        self.job = job
        self.stamps = job.stamps  # which the shard's name stands for. Its turn may come hours later

    def manifest(self, done: Progress) -> dict[str, Any]:
        return super().manifest(done) | {"inputs": self.job.inputs}

    @contextlib.contextmanager
    def showing_progress(self, label: str) -> Iterator[Callable[[int, int], None]]:
        """The share shows that of all its shards."""
        yield lambda bytes_read, tokens: None


def put_record(file: Path, record: dict[str, Any]) -> None:
    put(file, json.dumps({"format": shards.FORMAT} | record, indent=0).encode())


def note_of(prefix: Path) -> dict[str, Any] | None:
    """None unless the shard is there, made from its own input, with files of the right sizes."""
    empty, index, note = (prefix.with_name(prefix.name + suffix) for suffix in (shards.EMPTY, ".idx", NOTE))
    file = note if index.exists() else empty
    with unless_transient(DataError):
        record = shards.read_record(file, (*shards.SHARED_KEYS, *shards.SHARD_KEYS[1:])) if file.exists() else None
        # The name ends with the start of that digest, so another corpus's shard cannot stand in.
        if record is None or not str(record.get("inputs")).startswith(prefix.name.partition("-")[2]):
            return None
        record["name"] = prefix.name
        if record["documents"]:
            shards.files_of(prefix.parent, record)
        return record
    return None


def make_shard(encoder: Encoder, job: Job) -> int:
    """Returns its tokens."""
    preparation = ShardPreparation(job, encoder)
    try:
        preparation.write(job.prefix, is_done=lambda: False)
    except EmptyInput:
        put_record(job.prefix.with_name(job.prefix.name + shards.EMPTY), preparation.manifest(preparation.done))
    return preparation.done.tokens


def spread(files: Sequence[Path]) -> Sequence[Path]:
    """A few from all over, since opening one in a store may fetch a whole row group."""
    return files[:: -len(files) // FILES_TRIED or 1][::-1]


def check_first_records(jobs: Sequence[Job], encoder: Encoder) -> None:
    """Finds a file with other fields, or of the other kind, before the shards that come ahead of it are made."""
    for file in spread([file for job in jobs for file in job.files]):
        for place, content in itertools.islice(encoder.reader(file), 1):
            if isinstance(content, BadRecord):
                encoder.skip_record(place, content)
            elif content != "":  # which is left out, whatever the kind
                encoder.check_kind(place, content, jobs[0].chat)


def require_a_good_record(files: Sequence[Path], encoder: Encoder) -> None:
    """With a wrong field and `skip_bad_lines`, every share would read all the input to no end."""
    first_bad = None
    for file in spread(files):
        for place, content in itertools.islice(encoder.reader(file), RECORDS_TRIED):
            if not isinstance(content, BadRecord):
                return
            first_bad = first_bad or f"{place} {content}"
    if first_bad:
        raise DataError(f"All the first records of the input are bad, so none is skipped: {first_bad}.")


def grouped(sizes: dict[str, int]) -> list[list[str]]:
    """In order, and whatever the number of shares."""
    enough = min(JOINED_BYTES, sum(sizes.values()) / ONE_FOR_EACH_FILE) if len(sizes) > ONE_FOR_EACH_FILE else 0
    groups = list[list[str]]()
    held = enough
    for name, size in sizes.items():
        if held >= enough:
            groups.append([])
            held = 0
        groups[-1].append(name)
        held += size
    return groups


class ShardedPreparation:
    def __init__(self, files: Sequence[Path], encoder: Encoder, folder: Path, overwrite: bool) -> None:
        self.folder = folder
        self.overwrite = overwrite
        if encoder.skip_bad_lines:
            require_a_good_record(files, encoder)
        whole = Preparation(files, encoder, "")
        self.chat = whole.chat
        self.settings = digest(whole.settings)
        self.tokenizer = encoder.tokenizer.name
        self.files = {each[0]: file for each, file in zip(whole.stamps, files, strict=True)}
        self.stamps = {each[0]: each for each in whole.stamps}
        self.earlier = self.read_plan()
        self.plan = self.make_plan([] if overwrite else self.finished_groups())

    def read_plan(self) -> dict[str, Any] | None:
        with unless_transient(*[DataError] * self.overwrite):
            return shards.read_record(self.folder / shards.PLAN, ["settings", "tokenizer", "shards"])
        return None

    def listed_names(self) -> list[str] | None:
        with unless_transient(*[DataError] * self.overwrite):
            manifest = shards.read_shard_list(self.folder)
            return manifest and [entry["name"] for entry in manifest["shards"]]  # type: ignore[return-value]
        return None

    def inputs_of(self, group: list[str]) -> str:
        return digest([self.settings, [self.stamps.get(file) for file in group]])

    def name_of(self, number: int, group: list[str]) -> str:
        return f"{number:06}-{self.inputs_of(group)[:12]}"

    def finished_groups(self) -> list[list[str]]:
        """The input of the shards in the manifest. A run may have read them, so they keep their places."""
        ways_out = "Give another --out, or add --overwrite."
        if self.earlier and self.earlier["settings"] != self.settings:
            raise DataError(
                f"{self.folder} was begun with another tokenizer ({self.earlier['tokenizer']}) or with other flags. "
                f"All its shares need the same. {ways_out}"
            )
        groups = []
        for number, name in enumerate(self.listed_names() or ()):
            group = (self.earlier or {}).get("shards", {}).get(name, [])
            if self.name_of(number, group) != name:
                files = some(group, 2) or f"what {shards.PLAN} listed"
                raise DataError(f"{self.folder} was made from other input: {files} is changed or left out. {ways_out}")
            groups.append(group)
        if left_out := self.made_but_left_out():
            raise DataError(
                f"{self.folder} was begun with other input: {some(left_out, 2)} is left out now. "
                f"Give all its shares the whole input. {ways_out}"
            )
        return groups

    def made_but_left_out(self) -> list[str]:
        """Input of finished shards that this share was not given. It would finish a smaller corpus, and remove them."""
        earlier = self.earlier["shards"] if self.earlier else {}
        unmade = set(shards.unmade(self.folder, earlier)) if earlier else set()
        made = (group for number, group in enumerate(earlier.values()) if number not in unmade)
        return [file for group in made for file in group if file not in self.stamps]

    def make_plan(self, kept: list[list[str]]) -> dict[str, list[str]]:
        known = {file for group in kept for file in group}
        groups = kept + grouped({file: each[1] for file, each in self.stamps.items() if file not in known})
        return {self.name_of(number, group): group for number, group in enumerate(groups)}

    def begin(self, share: Share) -> None:
        listed = self.listed_names()
        if self.overwrite and listed != list(self.plan):
            (self.folder / MANIFEST).unlink(missing_ok=True)
        if not self.earlier or self.earlier["shards"] != self.plan:
            plan = {"settings": self.settings, "tokenizer": self.tokenizer, "shards": self.plan}
            put_record(self.folder / shards.PLAN, plan)
        if listed != list(self.plan):
            put_record(self.folder / shards.UNFINISHED, {"shares": share.of})

    def notes(self, names: Sequence[str]) -> list[dict[str, Any] | None]:
        forget_listings()
        shards.names_in(self.folder)
        return map_on_threads(note_of, [self.folder / name for name in names], CONNECTIONS // 4)

    def jobs(self, share: Share) -> list[Job]:
        """For the share's shards that are missing. With `overwrite`, also for those that a whole read finds damaged."""
        names = list(self.plan)[share.number :: share.of]
        jobs = []
        for name, note in zip(names, self.notes(names), strict=True):
            if note is None or (self.overwrite and note["documents"] and not is_sound(self.folder / name)):
                group = self.plan[name]
                files = [self.files[file] for file in group]
                stamps = [self.stamps[file] for file in group]
                size = sum(each[1] for each in stamps)
                jobs.append(Job(self.folder / name, files, stamps, size, self.chat, self.inputs_of(group)))
        return jobs

    def finish(self) -> dict[str, Any] | None:
        """The manifest, if all the shards are there."""
        forget_listings()
        latest = self.read_plan()
        if not latest or latest["shards"] != self.plan:
            raise DataError(
                f"Another jaxlm prepare has begun on {self.folder} with other input or flags. Give all shares the "
                "same, and run this one again. It keeps what it has made."
            )
        if shards.unmade(self.folder, self.plan):
            return None
        notes = self.notes(list(self.plan))
        whole = [note for note in notes if note]
        if len(whole) < len(notes):
            cut = some(name for name, note in zip(self.plan, notes, strict=True) if not note)
            raise DataError(f"{self.folder} has shards that are not whole: {cut}. Run their shares again.")
        manifest = {key: whole[0][key] for key in shards.SHARED_KEYS}
        keys = (*shards.SHARD_KEYS, UNCLOSED)
        manifest["shards"] = [{key: note[key] for key in keys if key in note} for note in whole]
        if self.listed_names() != list(self.plan) or self.overwrite:
            put_record(self.folder / MANIFEST, manifest)
        self.clear_up()
        return manifest

    def clear_up(self) -> None:
        """Removes the shards of an earlier plan, and the work that was begun on them."""
        for name in shards.names_in(self.folder):
            of_shard = SHARD_FILE.match(name.removeprefix("."))
            is_stale = of_shard and of_shard[1] not in self.plan
            if is_stale and name.endswith(".partial"):
                shutil.rmtree(self.folder / name, ignore_errors=True)
            elif is_stale or name == shards.UNFINISHED:
                (self.folder / name).unlink(missing_ok=True)


def prepare_share(
    files: Sequence[Path],
    make_encoder: Callable[[], Encoder],
    folder: Path,
    share: Share,
    workers: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | None:
    """Returns the manifest, or None while other shares have work left. Each worker calls `make_encoder`."""
    encoder = make_encoder()
    preparation = ShardedPreparation(files, encoder, folder, overwrite)
    preparation.begin(share)
    jobs = preparation.jobs(share)
    check_first_records(jobs, encoder)
    jobs.sort(key=lambda job: -job.size)  # so that no large one is left for the end
    bytes_read = tokens = 0
    with progress_bar(f"Tokenizing {shards.count_shards(len(jobs))}", max(sum(job.size for job in jobs), 1)) as show:
        for job, made in each_finished(make_shard, make_encoder, jobs, workers):
            bytes_read += job.size
            tokens += made
            show(bytes_read, tokens)
    return preparation.finish()
