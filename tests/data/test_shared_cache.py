"""Real processes share one cache, on a file system whose locks fail."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from jaxlm.data.store import prepare, scratch
from jaxlm.data.tokenize import encoding
from jaxlm.main import run_command
from tests.helpers import environment, prepared, sentences, stream, write_jsonl

TEXTS = sentences(2000, seed=7)
SCRIPT = """
import errno, fcntl, os, signal, sys, time
def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = fcntl.lockf = no_locks
from jaxlm.data.formats.files import find_files
from jaxlm.data.store import cache, prepare, scratch
from jaxlm.data.tokenize import encoding, tokenizer
encoding.GROUP_CHARACTERS = 5000
prepare.SAVE_SECONDS = 0
scratch.HEARTBEAT_SECONDS = 0.05
append = prepare.append
def counted(encoded, outputs, done):
    if done.tokens == 0:
        print("began", flush=True)
    append(encoded, outputs, done)
    after_group(done)
prepare.append = counted
after_group = lambda done: time.sleep(0.01)
{change}
print("ready", flush=True)
sys.stdin.readline()
shard = cache.open_cached("a", find_files(sys.argv[1]), encoding.Encoder(tokenizer.ByteTokenizer()))
print(shard.tokens[:].sum())
"""
ON_ANOTHER_HOST = "scratch.pid_space = lambda: f'host{os.getpid()}'\n"
HALF_WAY = """
def after_group(done):
    global after_group
    if done.tokens > 20_000:
        after_group = id
        {}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts processes that all ask for the cache at one moment."""
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    processes = []

    def start(change, count=1):
        command = [sys.executable, "-c", SCRIPT.format(change=change), file]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment())
        processes.extend(subprocess.Popen(command, **pipes) for _ in range(count))
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * count
        for process in processes:
            print(file=process.stdin, flush=True)
        return processes

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def tokenized(monkeypatch):
    """The tokens of each group that this process writes."""
    counts = []
    append = prepare.append
    monkeypatch.setattr(prepare, "append", lambda group, *rest: (counts.append(len(group.ids)), append(group, *rest)))
    return counts


def said_by(processes):
    words = sorted(word for process in processes for word in process.stdout.read().split())
    assert [process.wait() for process in processes] == [0] * len(processes)
    return words


def leftovers(tmp_path):
    return list((tmp_path / "cache/tokens").glob(".*"))


def test_hosts_that_want_the_cache_at_once_tokenize_once(start, tmp_path):
    assert said_by(start(ON_ANOTHER_HOST, 4)) == [str(stream(TEXTS).sum())] * 4 + ["began"]
    assert not leftovers(tmp_path)


@pytest.mark.slow
def test_hosts_that_cannot_see_each_others_work_all_get_the_right_tokens(start, tmp_path):
    said = said_by(start(ON_ANOTHER_HOST + "scratch.Scratch.other_builders = lambda self: []", 4))
    assert said[:4] == [str(stream(TEXTS).sum())] * 4
    assert said.count("began") > 1
    assert not leftovers(tmp_path)


def test_the_work_of_a_killed_builder_on_this_host_is_taken_up_at_once(start, tmp_path, tokenized):
    (builder,) = start(HALF_WAY.format("os.kill(os.getpid(), signal.SIGKILL)"))
    assert builder.wait() == -signal.SIGKILL
    began = time.monotonic()
    np.testing.assert_array_equal(prepared(tmp_path / "a.jsonl").tokens[:], stream(TEXTS))
    assert time.monotonic() - began < scratch.DEAD_AFTER / 2
    assert 0 < sum(tokenized) < len(stream(TEXTS))
    assert not leftovers(tmp_path)


def test_a_frozen_builder_on_another_host_is_replaced_and_does_no_harm_when_it_wakes(
    start, tmp_path, tokenized, monkeypatch
):
    monkeypatch.setattr(scratch, "DEAD_AFTER", 0.3)
    (builder,) = start(ON_ANOTHER_HOST + HALF_WAY.format("os.kill(os.getpid(), signal.SIGSTOP)"))
    os.waitpid(builder.pid, os.WUNTRACED)
    shard = prepared(tmp_path / "a.jsonl")
    builder.send_signal(signal.SIGCONT)
    assert said_by([builder]) == [str(stream(TEXTS).sum()), "began"]
    np.testing.assert_array_equal(shard.tokens[:], stream(TEXTS))
    assert 0 < sum(tokenized) < len(stream(TEXTS))
    assert not leftovers(tmp_path)


@pytest.mark.slow
def test_a_slow_builder_is_waited_for(start, tmp_path, tokenized, monkeypatch):
    monkeypatch.setattr(scratch, "DEAD_AFTER", 1.5)
    (builder,) = start(ON_ANOTHER_HOST + HALF_WAY.format("time.sleep(3)"))
    assert builder.stdout.readline() == "began\n"
    np.testing.assert_array_equal(prepared(tmp_path / "a.jsonl").tokens[:], stream(TEXTS))
    assert not tokenized


@pytest.fixture
def half_prepared(tmp_path, monkeypatch):
    """The command that was interrupted, and the folder that it left."""
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    command = ["prepare", str(file), "--tokenizer=bytes", f"--out={tmp_path / 'out'}"]
    append = prepare.append

    def interrupted(encoded, outputs, done):
        if done.tokens > 20_000:
            raise KeyboardInterrupt
        append(encoded, outputs, done)

    with monkeypatch.context() as patch:
        patch.setattr(encoding, "GROUP_CHARACTERS", 5000)
        patch.setattr(prepare, "SAVE_SECONDS", 0)
        patch.setattr(prepare, "append", interrupted)
        assert run_command(command) == 1
    (folder,) = (tmp_path / ".out.partial").iterdir()
    return command, folder


def test_work_that_the_released_version_left_goes_on(half_prepared, tmp_path, tokenized):
    command, folder = half_prepared
    for file in folder.iterdir():
        file.rename(folder.parent / file.name.removeprefix("pair."))
    shutil.rmtree(folder)
    (folder.parent / "heartbeat").unlink(missing_ok=True)
    (folder.parent / "lock").touch()
    assert run_command(command) == 0
    np.testing.assert_array_equal(np.fromfile(tmp_path / "out.bin", "<u2"), stream(TEXTS))
    assert 0 < sum(tokenized) < len(stream(TEXTS))
    assert not folder.parent.exists()


@pytest.mark.parametrize("name", ["pair.bin", "lengths"])
def test_half_done_work_that_was_damaged_is_never_put_in_place(half_prepared, tmp_path, name):
    command, folder = half_prepared
    with (folder / name).open("r+b") as file:
        file.write(bytes(8))
    assert run_command(command) == 1
    assert not (tmp_path / "out.idx").exists()
    assert run_command(command) == 0
    np.testing.assert_array_equal(np.fromfile(tmp_path / "out.bin", "<u2"), stream(TEXTS))
