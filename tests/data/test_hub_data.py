"""Data sets on a hub give the files that `datasets` takes, from one commit."""

import json
import traceback
from pathlib import Path

import numpy as np
import pytest
import yaml
from huggingface_hub import constants

import jaxlm
from jaxlm.base.errors import DataError, is_transient
from jaxlm.base.hub_repository import repository
from jaxlm.config.load import parse_config
from jaxlm.data.format_1.reading import RELEASED
from jaxlm.data.formats.files import find_files
from jaxlm.data.remote.path import data_path
from jaxlm.data.remote.store import store_of
from jaxlm.data.sampling.sources import open_sources
from jaxlm.main import run_command
from tests.data.mock_hub import DataSet, Hub
from tests.data.stores import open_batches, prepare, some_batches
from tests.helpers import sentences, text_config, write_jsonl

URL = "hf://datasets/org/web"
TOKEN = "hf_" + "Hunter2" * 5
FILES = """en/train-0.jsonl en/train-1.jsonl en/dev.jsonl en/.hidden.jsonl en/dataset_info.json en/make.py
    de/a/0.jsonl de/a/deep/1.jsonl de/b/0.jsonl fr/train.jsonl fr/test.jsonl
    data/train_sft-00000-of-00001.jsonl data/train_gen-00000-of-00001.jsonl data/test_sft-00000-of-00001.jsonl"""
CONFIGS = [
    dict(config_name="en", data_files=[dict(split="train", path="en/train-*"), dict(split="dev", path="en/dev.jsonl")]),
    dict(config_name="de", data_dir="de", data_files=[dict(split="train", path=["b/*", "a/**", "none/*"])]),
    dict(config_name="fr", data_dir="fr"),
    dict(config_name="every", data_files="en/*"),
    dict(config_name="some", data_files=["*/*/0.jsonl", "fr/test.jsonl"]),
    dict(config_name="chat"),
]


def write_card(folder, configs):
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(dict(configs=configs))}---\n# Web\n")


def start_afresh():
    """As another command would."""
    repository.cache_clear()
    store_of.cache_clear()


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(FILES.split()):
        (tmp_path / "web" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(tmp_path / "web" / name, sentences(60, seed=number))
    (tmp_path / "web/en/dataset_info.json").write_text("{}")
    write_card(tmp_path / "web", CONFIGS)
    return tmp_path / "web"


@pytest.fixture
def hub(serve_as_hub, folder):
    server = serve_as_hub(Hub)
    server.socket.listen(256)
    server.web = DataSet()
    server.commit = server.web.push(folder)
    server.data_sets = {"org/web": server.web}
    server.listed = set()
    server.served = []
    start_afresh()
    yield server
    start_afresh()


def found(ending, held_out=False):
    return " ".join("/".join(file.parts[4:]) for file in find_files(URL + ending, held_out))


@pytest.mark.long
@pytest.mark.parametrize("has_card", [True, False])
def test_each_subset_and_split_has_the_files_that_datasets_takes(hub, folder, tmp_path, has_card):
    datasets = pytest.importorskip("datasets")
    if not has_card:
        (folder / "README.md").unlink()
        hub.web.push(folder)
    for subset in [config["config_name"] for config in CONFIGS] if has_card else ["default"]:
        theirs = datasets.load_dataset_builder(str(folder), subset, cache_dir=str(tmp_path)).config.data_files
        assert theirs
        for split, files in theirs.items():
            expected = sorted(str(Path(file).relative_to(folder)) for file in files)
            assert sorted(found(f"?subset={subset}&split={split}").split()) == expected


def test_a_subset_lists_only_its_own_folders_and_gives_the_split_for_the_purpose(hub):
    assert found("?subset=en") == found("?split=train&subset=en") == "en/train-0.jsonl en/train-1.jsonl"
    assert found("?subset=en", held_out=True) == found("?subset=en&split=dev") == "en/dev.jsonl"
    assert hub.listed == {"", "en"}
    assert (found("?subset=fr"), found("?subset=fr", held_out=True)) == ("fr/train.jsonl", "fr/test.jsonl")
    assert found("/de/a?subset=de") == found("/de/a") == "de/a/0.jsonl de/a/deep/1.jsonl"
    assert found("/de/?/0.jsonl?subset=de") == found("/de/?/0.jsonl") == "de/a/0.jsonl de/b/0.jsonl"


@pytest.mark.parametrize("configs", [CONFIGS[:1], [CONFIGS[1], CONFIGS[0] | dict(default=True)]])
def test_the_default_subset_or_the_only_one_needs_no_name(hub, folder, configs):
    write_card(folder, configs)
    hub.web.push(folder)
    assert found("") == found("/") == "en/train-0.jsonl en/train-1.jsonl"


def test_what_is_wrong_is_named_with_the_choices(hub, folder):
    write_card(folder, [dict(config_name="default", data_files="../*")])
    hub.web.push(folder, "broken")
    write_card(folder, [dict(config_name="default", data_files=["en/dev.jsonl", "gone.jsonl"])])
    hub.web.push(folder, "refs/pr/1")
    messages = {
        URL: r"6 subsets and no one default: en, de, fr, every, some, chat. Choose one, as in \S+web\?subset=en",
        f"{URL}?subset=enn": "no subset 'enn'. Did you mean en. It has en, de, fr",
        f"{URL}?subset=en&split=test": "no split 'test'. It has train, dev",
        f"{URL}?subset=fr&split=dev": "no split 'dev'. It has test, train",
        f"{URL}?subset=chat": "test_sft, train_gen, train_sft. Choose one by adding &split=train_gen",
        f"{URL}/de?subset=en": "its subset and split have none in de",
        f"{URL}/enn": "No file matches .* Did you mean en",
        f"{URL}/no/such/*.jsonl": "No file matches",
        f"{URL}@mian": "no revision mian. Did you mean main. It has main, broken",
        f"{URL}@broken": "README.md of .* cannot be read .*leaves the data set",
        f"{URL}@refs/pr/1": "lists gone.jsonl, which is not there",
        f"{URL}b": "The hub has no data set org/webb",
        "hf://datasets/org/*": "The hub has no data set",
        "hf://datasets/wikitext": "Write hf://datasets/ORG/NAME",
    }
    for url, message in messages.items():
        with pytest.raises(DataError, match=message) as refused:
            find_files(url)
        assert not is_transient(refused.value)
    with pytest.raises(jaxlm.ConfigError, match=r"may end in \?subset=NAME&split=NAME"):
        find_files(f"{URL}?config=en")


@pytest.mark.parametrize(("is_private", "message"), [(False, "GatedRepoError.*accept its terms"), (True, "private")])
def test_a_gated_or_private_set_opens_to_its_token_which_reaches_no_message(
    hub, folder, monkeypatch, caplog, is_private, message
):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    hub.web.token = TOKEN
    hub.web.is_private = is_private
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}old")
    with pytest.raises(DataError, match=f"{message}.*HF_TOKEN") as refused:
        open_batches(f"{URL}?subset=de")
    assert "Hunter2" not in "".join(traceback.format_exception(refused.value)) + caplog.text
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    np.testing.assert_array_equal(some_batches(f"{URL}?subset=de"), some_batches(folder / "de"))


def test_a_command_keeps_its_commit_and_a_later_one_fetches_only_what_changed(hub, folder, tmp_path):
    assert prepare(f"{URL}?subset=de", tmp_path / "out", "--shard=0/1") == 0
    write_jsonl(folder / "de/b/1.jsonl", sentences(9))
    later = hub.web.push(folder)
    assert str(find_files(f"{URL}/de/b")[-1]) == f"{URL}@{hub.commit}/de/b/0.jsonl"
    start_afresh()
    assert str(data_path(f"{URL}/de?split=train")) == f"{URL}@{later}/de"
    assert found(f"@{hub.commit}/de/b") == "de/b/0.jsonl"
    hub.served.clear()
    assert prepare(f"{URL}?subset=de", tmp_path / "out", "--shard=0/1") == 0
    assert "de/b/1.jsonl" in dict(hub.served) and "de/b/0.jsonl" not in dict(hub.served)


def test_a_run_of_the_release_is_evaluated_on_the_held_out_split(hub):
    config = parse_config(text_config("synthetic", eval=f"{URL}?subset=en"))
    sources = open_sources(config, reading=RELEASED)
    assert len(sources.held_out()["eval"]) > 0
    assert sources.files_record()[0]["files"] == [f"{URL}@{hub.commit}/en/dev.jsonl"]


def test_offline_mode_is_named_and_asks_nothing(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="OfflineModeIsEnabled") as refused:
        find_files(URL)
    assert not is_transient(refused.value) and not hub.listed


@pytest.mark.long
def test_workers_prepare_a_subset_from_the_commit_that_their_command_found(hub, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    expected = some_batches(folder / "de")
    assert data_path(URL).is_dir()
    write_jsonl(folder / "de/b/0.jsonl", sentences(9))
    hub.web.push(folder)
    assert prepare(f"{URL}?subset=de", tmp_path / "out", "--shard=0/1", "--workers=2") == 0
    np.testing.assert_array_equal(some_batches(tmp_path / "out"), expected)


def test_shards_on_the_hub_are_read_by_small_ranges(hub, folder):
    assert prepare(write_jsonl(folder / "long.jsonl", sentences(2000)), folder / "tokens", "--shard=0/1") == 0
    hub.web.push(folder)
    batches = open_batches(f"{URL}/tokens")
    hub.served.clear()
    np.testing.assert_equal(batches.batch(3), open_batches(folder / "tokens").batch(3))
    of_tokens = [size for name, size in hub.served if name.endswith(".bin")]
    assert max(of_tokens) <= 2 * 4096 < min(file.stat().st_size for file in folder.glob("tokens.shards/*.bin"))


@pytest.mark.long
def test_a_run_records_its_commit_and_resumes_and_is_inspected_there(hub, folder, tmp_path, two_devices, capsys):
    def train(steps):
        config = text_config(f"{URL}?subset=en", dict(steps=steps), eval=f"{URL}?subset=en")
        config.schedule.kind = "constant"
        config.eval.every = 2
        jaxlm.train(config, tmp_path / "run")
        return json.loads((tmp_path / "run/run.json").read_text())

    first = train(2)
    assert first["commits"] == {f"{URL}@main": hub.commit}
    assert first["files"][1]["files"] == [f"{URL}@{hub.commit}/en/dev.jsonl"]
    write_jsonl(folder / "en/train-0.jsonl", sentences(70, seed=99))
    hub.web.push(folder)
    start_afresh()
    assert train(4)["files"] == first["files"]
    start_afresh()
    assert run_command(["inspect", f"--workdir={tmp_path}/run", "--step=3"]) == 0
    start_afresh()
    assert run_command(["eval", f"--model={tmp_path}/run", f"--data={URL}?subset=fr"]) == 0
    assert f"{URL}?subset=fr: loss" in capsys.readouterr().out
