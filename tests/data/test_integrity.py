"""Damaged tokens are never given out: the cache is made again, and prepared data is refused."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm.data.formats.builtin import builtin_file
from jaxlm.data.store import arrays
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.store.integrity import open_prepared
from jaxlm.data.store.prepare import Preparation
from jaxlm.main import run_command
from tests.helpers import ROOT, prepared, sentences, stream, text_config, write_jsonl

SUFFIXES = (".bin", ".idx", ".mask", ".jaxlm.json", ".jaxlm.sums")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def chats(tmp_path):
    records = ({"prompt": "q", "completion": text} for text in sentences(400))
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return tmp_path / "chats.jsonl"


@pytest.fixture
def bytes_read(monkeypatch):
    sizes = []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: (sizes.append(size), pread(file, size, at))[1])
    return sizes


def overwrite(file, at, data, keep_time=True):
    status = file.stat()
    with file.open("r+b") as raw:
        raw.seek(at)
        raw.write(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if keep_time else 10**9)))


def rot(file):
    overwrite(file, file.stat().st_size * 3 // 4, bytes(64))


DAMAGE = {
    "zeros": lambda file: overwrite(file, file.stat().st_size * 3 // 4, bytes(64), keep_time=False),
    "rot": rot,
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: os.truncate(file, 0),
    "deleted": Path.unlink,
}


def contents(shard):
    return {name: array[:].tolist() for name, array in shard.arrays.items()} | {"eod": shard.manifest["eod"]}


def stored(prefix):
    return {suffix: Path(f"{prefix}{suffix}").read_bytes() for suffix in SUFFIXES}


def prepare(source, out, *flags):
    return run_command(["prepare", str(source), "--tokenizer=bytes", f"--out={out}", *flags])


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cache_with_any_file_damaged_in_any_way_is_made_again(chats, suffix, damage):
    shard = prepared(chats)
    right, files = contents(shard), stored(shard.prefix)
    DAMAGE[damage](Path(f"{shard.prefix}{suffix}"))
    assert contents(prepared(chats)) == right
    assert stored(shard.prefix) == files


@pytest.mark.parametrize("damage", ["rot", "cut"])
def test_damage_to_a_cache_that_is_open_is_mended_in_the_read(chats, damage, monkeypatch):
    shard, on_another_host = prepared(chats), prepared(chats)
    right = contents(shard)
    builds = []
    tokenize = Preparation.tokenize
    monkeypatch.setattr(Preparation, "tokenize", lambda *args: (builds.append(args), tokenize(*args))[1])
    DAMAGE[damage](Path(f"{shard.prefix}.bin"))
    assert contents(shard) == contents(on_another_host) == right
    assert len(builds) == 1


def test_a_changed_end_token_in_the_note_is_found(corpus):
    note = Path(f"{prepared(corpus).prefix}.jaxlm.json")
    overwrite(note, note.read_text().index('"eod": 256'), b'"eod": 246')
    assert prepared(corpus).manifest["eod"] == 256


def test_a_cache_is_never_made_again_from_text_that_has_changed(tmp_path):
    shard = prepared(write_jsonl(tmp_path / "a.jsonl", sentences(200)))
    write_jsonl(tmp_path / "a.jsonl", sentences(200, seed=1))
    rot(Path(f"{shard.prefix}.bin"))
    with pytest.raises(jaxlm.DataError, match="has changed since the run began"):
        shard.tokens[:]
    write_jsonl(tmp_path / "a.jsonl", sentences(200))
    np.testing.assert_array_equal(shard.tokens[:], stream(sentences(200)))


def test_a_start_reads_a_cache_whole_only_once_after_it_was_written_to(tmp_path, bytes_read):
    (tmp_path / "a.txt").write_text("a few words\n" * 100_000)
    data = Path(f"{prepared(tmp_path / 'a.txt').prefix}.bin")

    def cost():
        bytes_read.clear()
        prepared(tmp_path / "a.txt")
        return sum(bytes_read)

    assert cost() < 1000
    overwrite(data, 0, b"a", keep_time=False)  # as it was
    assert cost() > data.stat().st_size
    assert cost() < 1000


@pytest.mark.parametrize("suffix", [None, ".bin", ".idx", ".mask"])
def test_a_cache_with_no_checksums_is_checked_and_kept_if_it_is_sound(chats, suffix, monkeypatch):
    shard = prepared(chats)
    files = stored(shard.prefix)
    Path(f"{shard.prefix}.jaxlm.sums").unlink()
    if suffix:
        rot(Path(f"{shard.prefix}{suffix}"))
    else:
        monkeypatch.delattr(Preparation, "tokenize")
    assert stored(prepared(chats).prefix) == files


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("suffix", [".bin", ".idx", ".mask"])
def test_damaged_prepared_data_is_refused_by_name_until_it_is_prepared_again(chats, tmp_path, suffix, has_checksums):
    assert prepare(chats, tmp_path / "a") == 0
    files = stored(tmp_path / "a")
    if not has_checksums:
        (tmp_path / "a.jaxlm.sums").unlink()
    rot(tmp_path / f"a{suffix}")
    with pytest.raises(jaxlm.DataError, match=rf"a\{suffix} is damaged.*Copy it again"):
        contents(open_prepared(tmp_path / "a"))
    assert prepare(chats, tmp_path / "a") == 0
    assert stored(tmp_path / "a") == files


def test_released_data_is_read_whole_once_and_then_checked_at_each_read(tmp_path, cache, bytes_read):
    shutil.copytree(ROOT / "tests/promises/format_1", tmp_path / "old", ignore=shutil.ignore_patterns("run*", "index"))
    before = sorted((tmp_path / "old").iterdir())
    data = tmp_path / "old/data.bin"
    right = np.fromfile(data, "<u2")
    open_prepared(tmp_path / "old/data")
    bytes_read.clear()
    shard = open_prepared(tmp_path / "old/data")
    assert data.stat().st_size not in bytes_read
    assert sorted((tmp_path / "old").iterdir()) == before

    (checksums,) = (cache / "checksums").iterdir()
    overwrite(checksums, 36, bytes(4))
    np.testing.assert_array_equal(shard.tokens[:], right)  # the cache's fault, which is mended
    rot(data)
    with pytest.raises(jaxlm.DataError, match=r"data\.bin is damaged"):
        shard.tokens[:1]


def test_prepared_data_with_no_checksums_needs_no_cache_that_can_be_written(corpus, tmp_path, cache):
    assert prepare(corpus, tmp_path / "a") == 0
    (tmp_path / "a.jaxlm.sums").unlink()
    cache.write_text("not a folder")
    shard = open_prepared(tmp_path / "a")
    rot(tmp_path / "a.bin")
    with pytest.raises(jaxlm.DataError, match=r"a\.bin is damaged"):
        shard.tokens[:]


def test_document_ends_are_right_across_the_pages_of_an_index(tmp_path):
    texts = ["x" * (1 + i % 5) for i in range(3 * arrays.PAGE)]
    corpus = Corpus.whole("a", [prepared(write_jsonl(tmp_path / "a.jsonl", texts))])
    ends = stream(texts) == 256
    for start in np.random.default_rng(0).permutation(len(ends)):
        np.testing.assert_array_equal(corpus.document_ends(start, 7), ends[start : start + 7])


def test_a_damaged_copy_of_the_builtin_text_is_made_again():
    file = builtin_file(None)
    text = file.read_bytes()
    os.truncate(file, text.index(b"\n") + 1)
    assert builtin_file(None).read_bytes() == text


def test_batches_are_the_same_whatever_block_of_the_cache_has_rotted(corpus):
    config = text_config(corpus, isolate_documents=True)
    right = jaxlm.get_batch(config, 1)
    data = Path(f"{prepared(corpus).prefix}.bin")
    for at in range(0, data.stat().st_size, arrays.BLOCK):
        overwrite(data, at, bytes(min(arrays.BLOCK, data.stat().st_size - at)))
        np.testing.assert_equal(jaxlm.get_batch(config, 1), right)
