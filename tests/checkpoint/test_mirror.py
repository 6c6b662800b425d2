"""The mirror, in a folder and on a real S3 server."""

import contextlib
import json
import shutil

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import jaxlm
from benchmarks.s3 import environment_for, s3_server
from jaxlm.base.errors import RunError
from jaxlm.checkpoint import mirror
from jaxlm.main import run_command
from jaxlm.training import loop
from tests.helpers import rows, stored_arrays, tiny

pytestmark = pytest.mark.usefixtures("two_devices")


def config(url, stop=None):
    saving = dict(mirror=url and str(url), every=2, keep=2, keep_optimizer=1, extra_steps=(1,))
    return tiny(model=dict(layers=1), train=dict(steps=8, stop_at=stop), checkpoint=saving, eval=dict(every=0))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(mirror, "FIRST_PAUSE", 0.05)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed on the path")
    pytest.importorskip("s3fs")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with s3_server(tmp_path / "server") as (server, port):
        for name, value in (environment_for(port) | {"AWS_MAX_ATTEMPTS": "1"}).items():
            monkeypatch.setenv(name, value)
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir("bucket")
        yield server


def resumes_on_an_empty_disk(url, folder):
    jaxlm.train(config(None), folder / "whole")
    jaxlm.train(config(url, stop=4), folder / "run")
    shutil.rmtree(folder / "run")
    jaxlm.train(config(url), folder / "run")
    np.testing.assert_equal(stored_arrays(folder / "run", 8), stored_arrays(folder / "whole", 8))
    assert [row["loss"] for row in rows(folder / "run")] == [row["loss"] for row in rows(folder / "whole")]


@pytest.mark.slow
def test_a_run_resumes_from_its_mirror_alone_which_keeps_what_the_run_keeps(tmp_path, capsys):
    resumes_on_an_empty_disk(copy := tmp_path / "a [copy]", tmp_path)
    capsys.readouterr()
    assert run_command(["verify", str(copy), "--json"]) == 0
    found = {each["path"][-1]: each["status"] for each in json.loads(capsys.readouterr().out)["checkpoints"]}
    assert found == {"1": "whole, weights only", "6": "whole, weights only", "8": "whole"}

    shutil.rmtree(tmp_path / "run/checkpoints/8/state/weights")
    assert jaxlm.train(config(copy), tmp_path / "run")["step"] == 8  # mended from the mirror
    assert run_command(["verify", str(tmp_path / "run")]) == 0
    with pytest.raises(jaxlm.ConfigError, match="holds another run"):
        jaxlm.train(config(copy), tmp_path / "whole")


def test_an_upload_that_fails_is_tried_again_and_one_that_never_works_is_an_error(tmp_path, monkeypatch):
    failures, put = [1] * 2, LocalFileSystem.put_file

    def flaky(*args, **options):
        if failures and failures.pop():
            raise OSError("The line is down")
        return put(*args, **options)

    monkeypatch.setattr(LocalFileSystem, "put_file", flaky)
    jaxlm.train(config(tmp_path / "copy", stop=4), tmp_path / "run")
    failures += [1] * 999
    with pytest.raises(RunError, match=r"The line is down.*are whole"):
        jaxlm.train(config(tmp_path / "copy"), tmp_path / "run")
    assert (tmp_path / "copy/checkpoints/4/state/optimizer").exists()
    failures.clear()
    jaxlm.train(config(tmp_path / "copy"), tmp_path / "run")
    np.testing.assert_equal(stored_arrays(tmp_path / "copy", 8), stored_arrays(tmp_path / "run", 8))


@contextlib.contextmanager
def outage(monkeypatch, ends_at_compile=False):
    def down(*args, **options):
        raise OSError("The line is down")

    with monkeypatch.context() as patch:
        for name in ("ls", "cat_file", "pipe_file", "put_file"):
            patch.setattr(LocalFileSystem, name, down)
        if ends_at_compile:
            patch.setattr(loop, "compile_step", lambda *run, plain=loop.compile_step: patch.undo() or plain(*run))
        yield


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_a_mirror_that_is_ahead_or_anothers_is_left_alone_though_it_was_down_at_the_start(tmp_path, monkeypatch):
    jaxlm.train(config(copy := tmp_path / "copy", stop=2), tmp_path / "stale")
    jaxlm.train(config(copy), tmp_path / "later")
    jaxlm.train(config(None, stop=2), tmp_path / "other")
    before = contents(copy)
    for name, message in (("stale", "is ahead, at step 8"), ("other", "holds another run")):
        with outage(monkeypatch, ends_at_compile=True), pytest.raises(RunError, match=message):
            jaxlm.train(config(copy, stop=3), tmp_path / name)
        assert contents(copy) == before
    (copy / "checkpoints/8/checkpoint.json").write_text("{")
    with pytest.raises(jaxlm.ConfigError, match="holds another run"):
        jaxlm.train(config(copy), tmp_path / "other")


def test_what_a_run_abandoned_while_its_mirror_was_down_does_not_come_back(tmp_path, monkeypatch):
    settings = config(tmp_path / "copy", stop=6)
    settings.checkpoint.update(keep=None, keep_optimizer=None)
    jaxlm.train(settings, tmp_path / "run")
    settings.resume.step = 4
    jaxlm.train(settings, tmp_path / "run")  # the later checkpoints now record one return, and the earlier none
    settings.resume.step, settings.train.stop_at = 2, 3
    with outage(monkeypatch), monkeypatch.context() as patch:
        patch.setattr(loop, "compile_step", lambda *run: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            jaxlm.train(settings, tmp_path / "run")
    settings.resume.step = None
    assert jaxlm.train(settings, tmp_path / "run")["step"] == 3
    assert sorted(path.name for path in tmp_path.glob("copy/checkpoints/*")) == ["1", "2", "3"]

    shutil.rmtree(tmp_path / "run")
    settings.checkpoint.update(keep=1, extra_steps=())
    jaxlm.train(settings, tmp_path / "run")
    assert sorted(path.name for path in tmp_path.glob("copy/checkpoints/*")) == ["1", "3"]  # 1 was saved for good


@pytest.mark.parametrize("url", ["s3://id:hush@bucket/run", "https://host/run?sig=hush"])
def test_a_key_in_the_url_is_refused_and_not_repeated(url, tmp_path):
    with pytest.raises(jaxlm.ConfigError, match="in the environment") as caught:
        jaxlm.train(config(url), tmp_path)
    assert "hush" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.long
def test_on_s3_a_run_resumes_and_a_wrong_key_or_a_dead_server_is_a_message(s3, tmp_path, monkeypatch, capsys):
    resumes_on_an_empty_disk("s3://bucket/run", tmp_path)
    messages = []

    def fails(folder, message):
        with pytest.raises(RunError, match=message) as caught:
            jaxlm.train(config("s3://bucket/run"), tmp_path / folder)
        messages.append(str(caught.value))

    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "jaxlm-test-wrong")
        fails("empty", "nothing is started")
    s3.kill()
    fails("empty", "nothing is started")
    fails("run", "are whole")
    assert run_command(["verify", str(tmp_path / "run")]) == 0
    written = [file.read_text() for file in (tmp_path / "run").rglob("*.json*")]
    assert "jaxlm-test-" not in "".join([*messages, *written, *capsys.readouterr()])
