"""Revisions and offline use, against a small hub on the loopback."""

import hashlib
import http.server
import json
import shutil
import urllib.parse
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

import jaxlm
from jaxlm.base.errors import exit_status
from jaxlm.base.hub import find_file
from jaxlm.base.hub_repository import repository
from jaxlm.base.log import warn_once
from jaxlm.config.load import parse_config
from jaxlm.config.sources import training_sources
from jaxlm.data.sampling.sources import open_sources
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.main import run_command
from jaxlm.pretrained.open import open_model
from tests.helpers import rows, tiny, word_tokenizer

OLD = "a" * 40
NEW = "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, name = map(urllib.parse.unquote, self.path.split("/", 5)[4:])
        commit = self.server.refs.get(revision, revision)
        self.content = self.server.commits.get(commit, {}).get(name, b"")
        headers = {"Content-Length": len(self.content)}
        if self.content:
            headers |= {"X-Repo-Commit": commit, "ETag": hashlib.sha1(self.content).hexdigest()}
        elif not self.server.is_mirror:
            error = "EntryNotFound" if commit in self.server.commits else "RevisionNotFound"
            headers |= {"X-Repo-Commit": commit, "X-Error-Code": error}
        self.send_response(200 if self.content else 404)
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(serve_as_hub, tmp_path, monkeypatch):
    def commit(words):
        (tmp_path / words[0]).mkdir()
        tokenizer = Path(word_tokenizer(tmp_path / words[0], words), "tokenizer.json").read_bytes()
        return {"tokenizer.json": tokenizer, "config.json": words[0].encode(), "model.safetensors": words[0].encode()}

    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    warn_once.cache_clear()
    server = serve_as_hub(Hub)
    server.commits = {OLD: commit(["old", "new"]), NEW: commit(["new", "old"])}
    server.refs = {"main": OLD, "step2": NEW, "refs/pr/3": NEW}
    server.is_mirror = False
    return server


def start_another_process():
    repository.cache_clear()


def go_down(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize(
    ("revision", "text"), [("", "old"), ("@step2", "new"), ("@refs/pr/3", "new"), (f"@{NEW}", "new")]
)
def test_a_name_may_end_in_a_revision(hub, revision, text):
    assert find_file(f"org/m{revision}", "model.safetensors", "model").read_text() == text


def test_a_revision_that_is_not_there_is_named(hub):
    with pytest.raises(jaxlm.DataError, match="no revision step9") as raised:
        load_tokenizer("org/m@step9")
    assert exit_status(raised.value) == 2


@pytest.mark.parametrize("is_another_process", [False, True])
def test_weights_come_from_the_commit_of_the_config_after_the_branch_has_moved(hub, is_another_process):
    find_file("org/m", "config.json", "model")
    hub.refs["main"] = NEW
    if is_another_process:
        start_another_process()
    else:
        hf_hub_download("org/m", "model.safetensors")  # as another program would, which moves the cache's branch
    assert find_file("org/m", "model.safetensors", "model").read_text() == "old"


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_file_that_was_never_there_is_not_missed_offline(hub, caplog, is_mirror):
    hub.is_mirror = is_mirror
    assert find_file("org/m", "tokenizer_config.json") is None
    go_down(hub)
    start_another_process()
    assert find_file("org/m", "tokenizer_config.json") is None
    assert "out of reach" not in caplog.text


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_tokenizer_that_another_program_cached_loads_offline_with_a_warning(hub, caplog, monkeypatch, is_chosen):
    hf_hub_download("org/m", "tokenizer.json")
    go_down(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_chosen)
    assert load_tokenizer("org/m").encode(["old new"])[0].tolist() == [1, 2]
    assert "no tokenizer_config.json of org/m" in caplog.text


def test_a_hub_that_fails_between_two_files_is_tried_again(hub):
    find_file("org/m", "tokenizer.json")
    go_down(hub)
    with pytest.raises(jaxlm.DataError, match=r"tokenizer_config\.json") as raised:
        find_file("org/m", "tokenizer_config.json")
    assert exit_status(raised.value) == 1


def test_weights_that_the_cache_lacks_are_not_taken_to_be_absent(hub):
    hf_hub_download("org/m", "config.json")
    go_down(hub)
    with pytest.raises(jaxlm.DataError, match="cannot be reached"):
        find_file("org/m", "model.safetensors", "model")


def test_prepared_data_names_its_tokenizer_by_commit(hub, tmp_path):
    (tmp_path / "text.txt").write_text("old new new")
    assert run_command(["prepare", str(tmp_path / "text.txt"), "--tokenizer=org/m", f"--out={tmp_path}/out"]) == 0
    hub.refs["main"] = NEW
    shutil.rmtree(constants.HF_HUB_CACHE)
    start_another_process()
    sources = open_sources(parse_config(tiny(data=dict(train=str(tmp_path / "out")))))
    sources.corpus(training_sources(sources.config)[0])
    assert sources.any_tokenizer().encode(["old new"])[0].tolist() == [1, 2]


@pytest.mark.slow
def test_a_run_records_its_commit_and_resumes_with_it_on_an_empty_cache(hub, tmp_path):
    (tmp_path / "text.txt").write_text("old new new " * 200)
    config = tiny(data=dict(train=str(tmp_path / "text.txt"), tokenizer="org/m"), train=dict(steps=2, stop_at=1))
    config.eval.every = 0
    jaxlm.train(config, tmp_path / "run")
    hub.refs["main"] = NEW
    shutil.rmtree(constants.HF_HUB_CACHE)
    start_another_process()
    config.train.stop_at = None
    jaxlm.train(config, tmp_path / "run")  # other tokens would be refused
    assert rows(tmp_path / "run")[-1]["step"] == 2
    assert json.loads((tmp_path / "run/run.json").read_text())["commits"] == {"org/m": OLD}
    shutil.rmtree(tmp_path / "run/tokenizer")  # as for a checkpoint that was copied elsewhere
    start_another_process()
    assert open_model(str(tmp_path / "run")).data.tokenizer == f"org/m@{OLD}"
