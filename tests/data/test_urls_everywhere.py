"""Wherever a data path goes, a URL gives what the local files give."""

import json
import socket
import threading
import time
import traceback

import fsspec
import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.feather
import pytest

from jaxlm.base.errors import ConfigError, DataError, is_transient
from jaxlm.config.load import parse_config
from jaxlm.config.sources import training_sources
from jaxlm.data.remote import retries, store
from jaxlm.data.remote.path import data_path
from jaxlm.data.sampling.ahead import is_remote
from jaxlm.data.sampling.growth import Generation
from jaxlm.data.sampling.held_out import held_out_batches
from jaxlm.data.sampling.sources import open_sources
from jaxlm.main import run_command
from jaxlm.objectives.retrieval.passage_files import read_passages
from jaxlm.plan import summary
from tests.data.mock_gcs import Bucket
from tests.data.stores import Server, open_batches, prepare, raw_corpus, some_batches, web_server
from tests.encoders import bert_record, data_for, encoder, write_tfrecord
from tests.helpers import long_but_for, sentences, text_config, tiny, training_batches, write_jsonl


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def bucket(monkeypatch):
    """The anonymous token keeps gcsfs from looking for credentials, and the plain class from Google's other API."""
    with Server(("127.0.0.1", 0), Bucket) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        for protocol in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, protocol, dict(token="anon"))
        pytest.importorskip("gcsfs")
        server.objects = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        store.store_of.cache_clear()
        yield server
        store.store_of.cache_clear()
        server.shutdown()


def seen_by(config):
    """Some batches of training, and all of evaluation."""
    config.eval.every = 1
    batches = training_batches(config)
    held_out = held_out_batches(open_sources(batches.config))
    assert held_out
    return [batches.batch(step) for step in (0, 3)], {name: list(each) for name, each in held_out.items()}


@pytest.mark.long
def test_gcs_is_prepared_from_and_into_and_trained_from_and_a_denial_is_named(bucket, tmp_path):
    raw = raw_corpus(tmp_path / "raw")
    bucket.objects = {f"raw/{file.name}": file.read_bytes() for file in raw.iterdir()} | {"raw/": b""}
    assert prepare("gs://bucket/raw", "gs://bucket/out/shards", "--shard=0/1") == 0
    assert prepare("gs://bucket/raw/*.jsonl", "gs://bucket/out/pair") == 0
    for name in ("raw", "out/shards", "out/pair"):
        np.testing.assert_array_equal(some_batches(f"gs://bucket/{name}"), some_batches(raw))
    with pytest.raises(DataError, match="gs://buckett/raw is in no bucket"):
        open_batches("gs://buckett/raw")
    bucket.status = 403
    with pytest.raises(DataError, match=r"is denied.*GOOGLE_APPLICATION_CREDENTIALS") as denied:
        open_batches("gs://bucket/raw")
    assert not is_transient(denied.value)


@pytest.mark.long
def test_mixtures_stages_and_evaluation_read_every_format_from_urls(site, tmp_path):
    ids = np.random.default_rng(0).integers(2, 256, 3000)
    (tmp_path / "nano").mkdir()
    ids.astype(np.uint16).tofile(tmp_path / "nano/train.bin")
    ids[::-1].astype(np.uint16).tofile(tmp_path / "nano/val.bin")
    np.save(tmp_path / "olmo.npy", ids[100:].astype(np.uint32))
    pyarrow.csv.write_csv(pyarrow.table({"text": sentences(40, 1)}), tmp_path / "a.csv")
    pyarrow.feather.write_feather(pyarrow.table({"text": sentences(40, 2)}), tmp_path / "a.arrow")
    write_jsonl(tmp_path / "ids.jsonl", [dict(input_ids=row.tolist()) for row in ids.reshape(30, -1)])

    def config_at(root):
        names = ("nano", "olmo.npy", "a.csv", "a.arrow")
        data = dict(
            train="builtin",
            tokenizer="bytes",
            mixture=tuple(dict(name=f"s{i}", path=f"{root}/{name}") for i, name in enumerate(names)),
            eval_sets=(dict(name="nano", path=f"{root}/nano"),),
        )
        last = dict(name="last", steps=2, data=dict(train=f"{root}/ids.jsonl", eval=f"{root}/a.csv"))
        return tiny(data=data, stages=(dict(name="first", steps=2), last), train=dict(steps=4))

    np.testing.assert_equal(seen_by(config_at(site.url)), seen_by(config_at(tmp_path)))


def test_the_card_of_a_remote_folder_decides_its_splits(site, tmp_path):
    raw = raw_corpus(tmp_path / "raw", files=2)
    files = [dict(split="train", path="part 1.jsonl"), dict(split="test", path="*0.jsonl")]
    (raw / "README.md").write_text(f"---\nconfigs: [{json.dumps(dict(config_name='a', data_files=files))}]\n---\n")
    np.testing.assert_array_equal(some_batches(f"{site.url}/raw"), some_batches(raw / "part 1.jsonl"))


@pytest.mark.parametrize(
    "kind", long_but_for(["tfrecords", "image_classification", "masked_lm", "retrieval", "span_qa"], 0, 1)
)
def test_an_encoder_gets_its_local_examples_and_reads_remote_ones_side_by_side(site, tmp_path, kind):
    objective = "masked_lm" if kind == "tfrecords" else kind
    data = data_for(objective, tmp_path)
    if kind == "tfrecords":
        data["train"] = str(write_tfrecord(tmp_path / "a.tfrecord", map(bert_record, range(12))))
    if kind in ("masked_lm", "retrieval"):
        assert prepare(data["train"], tmp_path / "titles", "--text_field=title") == 0
        assert prepare(data["train"], tmp_path / "texts") == 0
        data["train"] = f"{tmp_path}/texts"
    if kind == "retrieval":
        data["cloze"] = dict(titles=f"{tmp_path}/titles")
    remote = encoder(objective, data=json.loads(json.dumps(data).replace(str(tmp_path), site.url)))
    np.testing.assert_equal(seen_by(remote), seen_by(encoder(objective, data=data)))
    batches = training_batches(remote)
    assert batches.identities == training_batches(encoder(objective, data=data)).identities
    assert is_remote(batches.samples["train"]) == (kind != "span_qa")  # which is held in memory


def test_passages_to_index_are_read_from_a_url(site, tmp_path):
    (tmp_path / "a.tsv").write_text("id\ttext\ttitle\n7\tSome text\tA title\n")
    assert list(read_passages(data_path(f"{site.url}/a.tsv"))) == [dict(id="7", title="A title", text="Some text")]


def test_remote_shards_that_a_source_has_gained_are_read_side_by_side(site, tmp_path):
    assert prepare(raw_corpus(tmp_path / "raw"), tmp_path / "pair") == 0
    sources = open_sources(parse_config(text_config(f"{site.url}/pair")))
    source = training_sources(sources.config)[0]
    sources.divide(source, [Generation(sources.corpus(source), since, str(since)) for since in (0, 5)])
    grown = sources.training(source)
    assert len(grown.parts) == 2 and is_remote(grown)


def test_a_plan_fetches_little_and_waits_for_no_server(site, tmp_path, monkeypatch):
    def reason(config):
        return summary.source_usage(parse_config(config))[0]["unknown_because"]

    monkeypatch.setattr(summary, "TOKENIZED_FOR_A_PLAN", 1000)
    file = write_jsonl(tmp_path / "a.jsonl", ["word " * 1000] * 2000)
    assert "not tokenized yet" in reason(text_config(f"{site.url}/a.jsonl"))
    assert "too large" in reason(encoder("span_qa", data=dict(train=f"{site.url}/a.jsonl", tokenizer="bytes")))
    assert sum(size for _, size in site.served) < file.stat().st_size / 4
    site.status = 503
    assert "out of reach for 0 s" in reason(text_config(f"{site.url}/a.jsonl"))
    monkeypatch.setattr(store, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "out of reach" in reason(text_config(f"http://127.0.0.1:{silent.getsockname()[1]}/a.jsonl"))


def test_a_wrong_address_gets_few_tries_even_if_another_server_has_answered(site, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "PATIENCE", 30.0)
    assert data_path(f"{site.url}/{raw_corpus(tmp_path / 'raw').name}").is_dir()
    began = time.monotonic()
    with web_server(tmp_path) as other, pytest.raises(DataError, match="out of reach"):
        other.status = 503
        data_path(f"{other.url}/raw").stat()
    assert time.monotonic() - began < retries.PATIENCE


def test_a_file_that_is_replaced_while_it_is_read_is_not_cached_as_the_old_one(tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/a.txt"
    files = fsspec.filesystem("memory")
    files.pipe_file(url, b"old text " * 99)
    read_range = store.Store.read_range

    def read_and_replace(*args):
        files.pipe_file(url, b"new text " * 99)
        return read_range(*args)

    monkeypatch.setattr(store.Store, "read_range", read_and_replace)
    with pytest.raises(DataError, match=r"a.txt changed while it was read"):
        open_batches(url)


@pytest.mark.parametrize(
    "url",
    ["s3://id:1/hunter2@bucket/a", "http://id:hunter2/x@127.0.0.1/a", "hf://datasets/a/b?split=train?token=hunter2"],
)
def test_a_mistake_that_is_found_earlier_does_not_quote_a_credential(url, capsys):
    for data in (dict(mixture=url), dict(mixture=(url,)), dict(train=[url]), dict(eval=url)):
        with pytest.raises(ConfigError) as refused:
            parse_config(tiny(data=data))
        assert "hunter2" not in "".join(traceback.format_exception(refused.value))
    assert run_command(["plan", "--config=tiny", f"--train={url}"]) == 2
    assert "unrecognized arguments: --train=" in (said := capsys.readouterr().err) and "hunter2" not in said
