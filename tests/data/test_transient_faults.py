"""A fault of storage, the hub or the network exits with 1, so that a scheduler tries again. Bad input exits with 2."""

import errno
import http.server
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import jaxlm
from jaxlm.base.errors import TRY_AGAIN, exit_status
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.main import run_command
from tests.helpers import prepared, stored_arrays, text_config, tiny, write_jsonl


def prepare(source, tmp_path, tokenizer="bytes"):
    return run_command(["prepare", str(source), f"--tokenizer={tokenizer}", f"--out={tmp_path / 'out'}"])


def failing(number):
    def fail(path, *_, **__):
        raise OSError(number, os.strerror(number), path)

    return fail


class Hub(http.server.BaseHTTPRequestHandler):
    """A repository's name says how it answers."""

    def do_HEAD(self):
        answer = self.path.split("/")[2]
        if answer == "hangs-up":
            return
        self.send_response(200 if answer == "cut" else int(answer))
        for name, value in {"ETag": '"e"', "X-Repo-Commit": "c" * 40, "Content-Length": "1000"}.items():
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(serve_as_hub):
    return serve_as_hub(Hub)


@pytest.mark.parametrize(
    ("answer", "status"), [(500, 1), (503, 1), (429, 1), ("hangs-up", 1), ("cut", 1), (401, 2), (403, 2), (404, 2)]
)
def test_the_status_follows_the_hubs_answer(hub, corpus, tmp_path, capsys, answer, status):
    assert prepare(corpus, tmp_path, f"org/{answer}") == status
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"org/{answer}" in message
    assert message.endswith(TRY_AGAIN) == (status == 1)


def test_a_hub_that_is_down_may_come_back_but_offline_mode_is_the_users_choice(hub, corpus, tmp_path, monkeypatch):
    hub.shutdown()
    hub.server_close()
    assert prepare(corpus, tmp_path, "org/name") == 1
    with pytest.raises(jaxlm.DataError, match="cannot be reached"):
        jaxlm.get_batch(text_config(corpus, tokenizer="org/name"), 0)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare(corpus, tmp_path, "org/name") == 2


@pytest.mark.parametrize(
    ("number", "status"), [(errno.EIO, 1), (errno.ESTALE, 1), (errno.ETIMEDOUT, 1), (errno.EACCES, 2)]
)
@pytest.mark.parametrize("call", ["open", "stat"])  # nothing catches an error of the first stat
def test_the_status_follows_the_storages_error(corpus, tmp_path, monkeypatch, capsys, call, number, status):
    works = getattr(Path, call)
    with monkeypatch.context() as patch:
        patch.setattr(Path, call, lambda p, *a, **k: (failing(number) if str(p) == corpus else works)(p, *a, **k))
        assert prepare(corpus, tmp_path) == status
    (message,) = capsys.readouterr().err.splitlines()
    assert corpus in message
    assert os.strerror(number) in message


@pytest.mark.parametrize("spec", ["", "*/*.jsonl", "**/*.jsonl"])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(tmp_path, monkeypatch, capsys, spec):
    for name in "ab":
        (tmp_path / "in" / name).mkdir(parents=True)
        write_jsonl(tmp_path / "in" / name / "part.jsonl", [name])
    works = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: (failing(errno.EIO) if Path(path).name == "b" else works)(path))
        assert prepare(tmp_path / "in" / spec, tmp_path) == 1
    assert "cannot be listed" in capsys.readouterr().err


def test_a_cache_that_cannot_be_read_just_now_is_kept(corpus, monkeypatch):
    data = Path(f"{prepared(corpus).prefix}.idx")
    before = data.stat().st_ino
    monkeypatch.setattr(os, "pread", failing(errno.EIO))
    with pytest.raises(jaxlm.DataError, match="Input/output error") as raised:
        prepared(corpus)
    assert (exit_status(raised.value), data.stat().st_ino) == (1, before)


@pytest.mark.slow
def test_a_run_ends_as_an_unbroken_one_after_a_failed_read_and_a_rotted_cache(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    config = tiny(data=dict(train=corpus, tokenizer="bytes"), train=dict(steps=6), eval=dict(every=0))
    jaxlm.train(config, tmp_path / "unbroken")
    data = Path(f"{prepared(corpus).prefix}.bin")
    batch = TrainingBatches.batch

    def before_batch(number, act):
        monkeypatch.setattr(TrainingBatches, "batch", lambda *args: (args[1] == number and act(), batch(*args))[1])

    with monkeypatch.context() as patch:
        before_batch(3, lambda: patch.setattr(os, "pread", failing(errno.EIO)))
        with pytest.raises(jaxlm.DataError, match="Input/output error") as raised:
            jaxlm.train(config, tmp_path / "broken")
    assert exit_status(raised.value) == 1
    assert (tmp_path / "broken/checkpoints/3").is_dir()

    right = data.read_bytes()
    before_batch(4, lambda: data.write_bytes(bytes(len(right))))
    jaxlm.train(config, tmp_path / "broken")
    assert data.read_bytes() == right
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 6), stored_arrays(tmp_path / "unbroken", 6))
