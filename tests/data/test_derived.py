"""What takes a pass over a corpus is computed once, and read by slices from then on."""

import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxlm.data.store import arrays, cache, derived
from jaxlm.data.store.derived import derived_arrays
from jaxlm.data.store.indexed import read_shard
from tests.data.test_encoder_data import batches_of
from tests.encoders import data_for
from tests.helpers import prepared, sentences, stream, text_config, training_batches, write_jsonl, write_pair

SQUARES = np.arange(5000) ** 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/derived"


class Squares:
    def __init__(self, seconds=0):
        self.calls = 0
        self.seconds = seconds

    def __call__(self):
        self.calls += 1
        time.sleep(self.seconds)
        return {"odd": np.arange(3, dtype=np.int8), "none": np.zeros(0), "squares": SQUARES}


def test_of_those_who_start_together_one_computes():
    compute = Squares(0.3)
    barrier = threading.Barrier(4)

    def start(_):
        barrier.wait()
        return derived_arrays(["key"], compute)["squares"][:]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(start, range(4))), [SQUARES] * 4)
    assert compute.calls == 1


def flip(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGES = {
    "header": lambda content: flip(content, 5),
    "entry": lambda content: flip(content, 30_000),
    "checksum": lambda content: flip(content, len(content) - 2),
    "cut": lambda content: content[:8204],  # as long as a whole file of two blocks
    "empty": lambda content: b"",
    "zeros": lambda content: bytes(len(content)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_made_again_once_whether_it_is_open_or_not(folder, damage):
    compute = Squares()
    opened = derived_arrays(["key"], compute)
    (file,) = folder.iterdir()
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    for found in (derived_arrays(["key"], compute), opened, derived_arrays(["key"], compute)):
        np.testing.assert_array_equal(found["squares"][:], SQUARES)
        assert found["squares"].searchsorted(1000**2) == 1000
        assert (found["odd"][:].tolist(), len(found["none"][:])) == ([0, 1, 2], 0)
    assert compute.calls == 2


def test_a_cache_that_cannot_be_written_only_costs_time(folder, monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    compute = Squares()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room)
        np.testing.assert_array_equal(derived_arrays(["key"], compute)["squares"][:], SQUARES)
    folder.rmdir()  # so nothing was left in it
    folder.touch()
    np.testing.assert_array_equal(derived_arrays(["key"], compute)["squares"][:], SQUARES)
    assert compute.calls == 2


def chats(tmp_path):
    records = [dict(prompt="q" * (i % 50), completion=text) for i, text in enumerate(sentences(60))]
    return training_batches(text_config(write_jsonl(tmp_path / "a.jsonl", records), seq_len=64))


def replayed(tmp_path):
    return training_batches(text_config(write_jsonl(tmp_path / "a.jsonl", sentences(60)), order="megatron"))


def passages(objective):
    def batches(tmp_path):
        return batches_of(objective, **data_for(objective, tmp_path))

    return batches


@pytest.mark.parametrize("start", [chats, replayed, passages("masked_lm"), passages("retrieval")])
def test_a_later_start_reads_no_whole_index_and_gives_the_same_batches(start, tmp_path, folder, monkeypatch):
    def first_batches():
        batches = start(tmp_path)
        return [batches.usage(), *(batches.batch(step) for step in range(3))]

    in_memory = first_batches()
    assert not folder.exists()
    monkeypatch.setattr(derived, "KEPT_FROM", 0)
    np.testing.assert_equal(first_batches(), in_memory)
    monkeypatch.delattr("jaxlm.objectives.retrieval.cloze.document_edges")
    monkeypatch.delattr("jaxlm.data.store.corpus.Corpus.sequences")
    monkeypatch.delattr("jaxlm.objectives.encoder.passages.document_edges")
    np.testing.assert_equal(first_batches(), in_memory)


def test_the_same_tokens_with_another_index_or_other_settings_get_arrays_of_their_own(tmp_path, monkeypatch):
    def first_batch(name, cut, seed):
        tokens = list(range(200))
        prefix = write_pair(tmp_path / name, [tokens[:cut], tokens[cut:150], tokens[150:]])
        return training_batches(text_config(prefix, dict(seed=seed), order="neox")).batch(0)["inputs"].tolist()

    cases = [("a", 20, 0), ("b", 90, 0), ("b", 90, 1)]
    in_memory = [first_batch(*case) for case in cases]
    monkeypatch.setattr(derived, "KEPT_FROM", 0)
    assert [first_batch(*case) for case in cases] == in_memory
    assert in_memory[0] != in_memory[1] != in_memory[2]


def test_many_small_files_are_hashed_once_and_again_when_one_changes(tmp_path, monkeypatch):
    texts = sentences(300)
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / f"texts/{number:03}.txt").write_text(text)
    fresh = prepared(tmp_path / "texts")
    monkeypatch.setattr(cache, "has_settled", lambda changed: True)
    assert prepared(tmp_path / "texts").prefix == fresh.prefix
    with monkeypatch.context() as patch:
        patch.delattr(cache, "content_hash")
        assert prepared(tmp_path / "texts").prefix == fresh.prefix
    (tmp_path / "texts/299.txt").write_text(texts[-1].upper())
    np.testing.assert_array_equal(prepared(tmp_path / "texts").tokens[:], stream([*texts[:-1], texts[-1].upper()]))


@pytest.mark.parametrize("stored", [[], [0], range(0, 3000, 2)])
def test_an_index_whose_documents_are_left_open_is_read_by_slices(tmp_path, stored):
    write_pair(tmp_path / "a", [[1]] * 3000, boundaries=stored)
    boundaries = read_shard(tmp_path / "a").boundaries
    expected = np.array([*(stored if len(stored) > 1 else range(3000)), 3000])
    assert isinstance(boundaries, arrays.StoredArray)
    for entries in (slice(None), slice(-1, None), slice(5, 9), slice(-3, -1), slice(9000, None)):
        np.testing.assert_array_equal(boundaries[entries], expected[entries])
    assert [boundaries.searchsorted(x) for x in (0, 777, 3000)] == expected.searchsorted([0, 777, 3000]).tolist()
