"""Data behind URLs gives the batches of a local copy."""

import gzip
import pickle
import threading
import uuid

import fsspec
import numpy as np
import pyarrow.parquet
import pytest

import jaxlm
from jaxlm.base.errors import ConfigError, DataError, is_transient
from jaxlm.data.remote import retries
from jaxlm.data.remote.path import data_path
from jaxlm.data.store.opening import open_shards
from tests.data.stores import open_batches, prepare, raw_corpus, some_batches, web_server
from tests.helpers import sentences, tiny, word_tokenizer

pytestmark = pytest.mark.oldest_jax  # pathlib's insides differ on that Python


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(retries, "QUIET_SECONDS", 0.0)
    raw = raw_corpus(tmp_path / "raw", files=3, records=400)
    (raw / "more").mkdir()
    (raw / "more/a.txt.gz").write_bytes(gzip.compress(" ".join(sentences(50)).encode()))
    (raw / "test.jsonl").write_text('{"text": "held out"}\n')
    pyarrow.parquet.write_table(pyarrow.table({"text": sentences(30)}), raw / "more/b.parquet")
    assert prepare(raw, tmp_path / "pair") == prepare(raw, tmp_path / "many", "--shard=0/1") == 0
    with web_server(tmp_path) as server:
        yield server


def test_a_url_is_a_path():
    path = data_path("S3://bucket/a/b.jsonl.gz")
    assert str(path.with_suffix("").parent / "c") == "s3://bucket/a/c"
    assert str(path.relative_to(path.parents[1])) == "a/b.jsonl.gz"
    assert pickle.loads(pickle.dumps(path)) == path == data_path("s3://bucket/a/") / "b.jsonl.gz"
    assert str(sorted({path, path.with_name("a")})[0]) == "s3://bucket/a/a"
    assert data_path("file:///a/b") == data_path("/a/b")


@pytest.mark.parametrize("place", ["memory", "web", "web without ranges"])
def test_files_folders_globs_pairs_and_shards_give_the_local_batches(site, tmp_path, place):
    root = f"memory://{uuid.uuid4().hex}" if place == "memory" else site.url
    site.has_ranges = place == "web"
    if place == "memory":
        fsspec.filesystem("memory").put(f"{tmp_path}/", root, recursive=True)
    for name in ("raw", "raw/part 1.jsonl", "raw/**/*.parquet", "pair", "many", "many.shards/*.idx"):
        np.testing.assert_array_equal(some_batches(f"{root}/{name}"), some_batches(tmp_path / name), name)


@pytest.mark.parametrize("flags", [[], ["--shard=0/1"]])
def test_prepare_reads_from_one_store_and_writes_to_another(site, tmp_path, flags):
    out = f"memory://{uuid.uuid4().hex}/corpus"
    for _ in range(2):
        assert prepare(f"{site.url}/raw", out, *flags) == 0
    np.testing.assert_array_equal(some_batches(out), some_batches(tmp_path / "pair"))


def test_a_host_reads_only_its_own_rows_and_no_index(site, tmp_path):
    batches = open_batches(f"{site.url}/many")
    site.served.clear()
    read = list(batches.prefetched(0, 20, lambda batch: batch["inputs"], rows=[2, 3]))
    local = open_batches(tmp_path / "pair")
    np.testing.assert_array_equal(read, [local.batch(step)["inputs"][2:4] for step in range(20)])
    of_tokens = [size for suffix, size in site.served if suffix == ".bin"]
    assert 40 <= len(of_tokens) <= 41 and max(of_tokens) <= 2 * 4096
    assert ".idx" not in dict(site.served)


def test_a_read_waits_for_a_server_that_is_away_and_says_why(site, tmp_path, caplog):
    batches = open_batches(f"{site.url}/many")
    site.status = 503
    threading.Timer(0.5, setattr, (site, "status", None)).start()
    np.testing.assert_array_equal(batches.batch(3)["inputs"], open_batches(tmp_path / "pair").batch(3)["inputs"])
    assert caplog.text.count("is out of reach (ClientResponseError: 503") == 1
    assert caplog.text.count("is within reach again") == 1


def test_the_wait_ends_in_a_fault_that_may_pass_when_the_run_must_go_or_patience_is_up(site, monkeypatch):
    batches = open_batches(f"{site.url}/many")
    site.status = 503
    with retries.waiting_unless(lambda: True), pytest.raises(DataError, match="out of reach") as stopped:
        batches.batch(0)
    monkeypatch.setattr(retries, "PATIENCE", 0.1)
    with pytest.raises(DataError, match="out of reach") as waited:
        open_batches(f"{site.url}/many")
    assert is_transient(stopped.value) and is_transient(waited.value)


def test_denied_missing_and_damaged_data_are_each_named(site, tmp_path, capsys):
    with pytest.raises(DataError, match=f"No file matches {site.url}/raww. Did you mean raw?"):
        open_batches(f"{site.url}/raww")
    batches = open_batches(f"{site.url}/pair")
    (tmp_path / "pair.bin").write_bytes((tmp_path / "pair.bin").read_bytes()[::-1])
    with pytest.raises(DataError, match=f"{site.url}/pair.bin is damaged"):
        batches.batch(0)
    assert prepare(tmp_path / "raw", f"{site.url}/out") == 2
    assert "can only be read" in capsys.readouterr().err
    site.status = 403
    with pytest.raises(DataError, match=f"Access to {site.url}/many is denied") as denied:
        open_batches(f"{site.url}/many")
    assert not is_transient(denied.value)


@pytest.mark.parametrize(
    "url", ["s3://id:hunter2@bucket/a", "http://hunter2@127.0.0.1/a", "https://127.0.0.1/a?X-Amz-Signature=hunter2"]
)
def test_a_url_with_a_credential_is_refused_and_not_repeated(url, tmp_path, capsys):
    mixture = (dict(name="a", path=url), dict(name="b", path=url))
    with pytest.raises(ConfigError, match=r"data.mixture.0.path must be a plain URL") as refused:
        jaxlm.train(tiny(data=dict(train="builtin", mixture=mixture)), tmp_path / "run")
    assert prepare(url, tmp_path / "out") == 2
    written = "".join(file.read_text() for file in tmp_path.rglob("*") if file.is_file())
    assert "hunter2" not in f"{refused.value} {capsys.readouterr()} {written}"


def test_the_sources_of_a_mixture_are_opened_side_by_side_and_must_share_a_tokenizer(site, tmp_path, monkeypatch):
    assert prepare(tmp_path / "raw", tmp_path / "words", f"--tokenizer={word_tokenizer(tmp_path, ['The'])}") == 0
    both_have_begun = threading.Barrier(2, timeout=20)

    def open_with_the_other(*arguments, **options):
        both_have_begun.wait()
        return open_shards(*arguments, **options)

    monkeypatch.setattr("jaxlm.data.sampling.sources.open_shards", open_with_the_other)
    mixture = tuple(dict(name=name, path=f"{site.url}/{name}") for name in ("many", "words"))
    with pytest.raises(DataError, match="was made by another tokenizer"):
        open_batches("builtin", mixture=mixture, tokenizer=None)


def test_a_shuffle_by_blocks_takes_each_sequence_once_an_epoch_and_each_block_by_one_request(site, tmp_path):
    local = open_batches(tmp_path / "pair", shuffle_block=7)
    count = len(local.samples["train"])
    epochs = np.array([local.streams["train"].indices[number] for number in range(2 * count)]).reshape(2, count)
    assert count % 7 and (np.sort(epochs) == np.arange(count)).all() and (epochs[0] != epochs[1]).mean() > 0.9
    blocks = epochs[:, : count // 7 * 7].reshape(-1, 7)
    assert (blocks % 7 == np.arange(7)).all() and (np.diff(blocks) == 1).all()

    remote = open_batches(f"{site.url}/pair", shuffle_block=7)
    site.served.clear()
    for step, batch in enumerate(remote.prefetched(0, 14, lambda batch: batch)):
        np.testing.assert_equal(batch, local.batch(step))
    assert sum(suffix == ".bin" for suffix, _ in site.served) == 14 * len(batch["inputs"]) / 7
    np.testing.assert_equal(remote.sample(("train", count - 1)), local.sample(("train", count - 1)))
    with pytest.raises(ConfigError, match=r"data\.shuffle_block.* does nothing without data\.shuffle"):
        open_batches(tmp_path / "pair", shuffle_block=7, shuffle=False)
