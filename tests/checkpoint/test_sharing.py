"""The hosts share the hashing, the fetch and the upload, and only progress counts as a heartbeat."""

import shutil
import threading
import time

import jax.numpy as jnp
import pytest

from jaxlm.base.errors import RunError
from jaxlm.checkpoint import mirror, upload
from jaxlm.checkpoint import store as store_module
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.integrity import MANIFEST, hash_file, verify_checkpoint, write_manifest
from jaxlm.checkpoint.mirror import Mirror
from jaxlm.checkpoint.recovery import Recovery
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.schema import CheckpointConfig
from tests.checkpoint.threads import on_each_peer

MEGABYTES = (3, 1, 1, 1)  # in turns, one host would get two thirds
DATA = [f"state/weights/d/{i:032x}" for i in range(len(MEGABYTES))]


def checkpoint_in(workdir):
    folder = workdir / "checkpoints/1"
    contents = {name: name[-1].encode() * 10**6 * size for name, size in zip(DATA, MEGABYTES, strict=True)}
    for name, content in (contents | {"state/optimizer/_METADATA": b"new"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    files = {name: hash_file(folder / name, lambda: None) for name in (*DATA, "state/optimizer/_METADATA")}
    write_manifest(folder, {"step": 1, "history": {"run": "one"}, "files": files})
    (workdir / "run.json").write_text("{}")
    return folder


def mirror_of(workdir, url, peers=None):
    return Mirror(str(url), CheckpointStore(workdir, CheckpointConfig(), peers), lambda: History("one"))


def noting(remote, method, before=lambda name: None):
    """The data files that it moves."""
    plain = getattr(remote, method)
    names = []

    def noted(name, *args):
        before(name)
        plain(name, *args)
        if upload.is_data_file(name):
            names.append(name.removeprefix("checkpoints/1/"))

    setattr(remote, method, noted)
    return names


def test_the_hosts_fetch_equal_shares_of_the_bytes(tmp_path):
    checkpoint_in(tmp_path / "copy")

    def fetch(peers):
        own = mirror_of(tmp_path / "run", tmp_path / "copy", peers)
        fetched = noting(own.remote, "download")
        assert Recovery(own.store, own).starting_point(None)["step"] == 1
        assert peers.heartbeats
        return sorted(fetched)

    assert on_each_peer(2, fetch) == [DATA[:1], DATA[1:]]
    verify_checkpoint(tmp_path / "run/checkpoints/1")


def test_a_mirror_that_only_the_first_host_reaches_still_works(tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "WATCH_SECONDS", 0.01)
    checkpoint_in(tmp_path / "run")

    def upload_and_fetch(peers):
        url = tmp_path / f"disk{peers.index}"
        own = mirror_of(tmp_path / "run", url, peers)
        noting(own.remote, "upload", lambda name: time.sleep(0.02))
        own.start()
        assert own.finish(lambda: False) == (False, None)
        own.close()
        own = mirror_of(tmp_path / "empty", url, peers)
        return Recovery(own.store, own).starting_point(None)["step"]

    assert on_each_peer(2, upload_and_fetch) == [1, 1]
    assert not (tmp_path / "disk1").exists()


@pytest.mark.parametrize(("helper_hangs", "shares"), [(False, [DATA[:1], DATA[1:]]), (True, [DATA, []])])
def test_the_hosts_share_the_upload_and_none_is_waited_for(tmp_path, monkeypatch, helper_hangs, shares):
    monkeypatch.setattr(upload, "WATCH_SECONDS", 0.01)
    checkpoint_in(tmp_path / "run")
    is_helping = threading.Event()
    is_over = threading.Event()

    def wait_for_the_helper(name):
        assert is_helping.wait(20)
        while not (helper_hangs or (tmp_path / "copy/checkpoints/1" / DATA[-1]).exists()):
            time.sleep(0.01)

    def begin_to_help(name):
        is_helping.set()
        if helper_hangs:
            is_over.wait()

    def send(peers):
        own = mirror_of(tmp_path / "run", tmp_path / "copy", peers)
        sent = noting(own.remote, "upload", wait_for_the_helper if peers.is_first else begin_to_help)
        own.start()
        assert own.finish(lambda: False) == (False, None)
        own.close()
        return sent

    assert on_each_peer(2, send) == shares
    is_over.set()
    verify_checkpoint(tmp_path / "copy/checkpoints/1")


def test_an_upload_goes_on_where_it_was_left_and_trusts_no_file_that_could_differ(tmp_path):
    left = shutil.copytree(checkpoint_in(tmp_path / "run"), tmp_path / "copy/checkpoints/1")
    (left / MANIFEST).unlink()
    (left / DATA[2]).write_bytes(b"cut")
    (left / DATA[3]).rename(left / "state/weights/d/stray")
    (left / "state/optimizer/_METADATA").write_bytes(b"old")
    own = mirror_of(tmp_path / "run", tmp_path / "copy")
    sent = noting(own.remote, "upload")
    own.bring_up_to_date()
    assert sent == DATA[2:]
    verify_checkpoint(left)
    assert not (left / "state/weights/d/stray").exists()


def test_any_host_that_must_go_ends_the_wait_and_the_mirror_changes_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(mirror, "LOOK_SECONDS", 0.02)
    checkpoint_in(tmp_path / "run")
    is_over = threading.Event()

    def leave(peers):
        own = mirror_of(tmp_path / "run", tmp_path / "copy", peers)
        noting(own.remote, "upload", lambda name: is_over.wait())
        own.start()
        assert own.finish(lambda: peers.index == 1).is_cut_short
        own.close()
        return own

    mirrors = on_each_peer(2, leave)
    is_over.set()
    for each in mirrors:
        each.thread.join()
    assert not (tmp_path / "copy/checkpoints").exists()


def test_a_mirror_that_never_answers_counts_as_down(tmp_path, monkeypatch):
    own = mirror_of(tmp_path / "run", tmp_path / "copy")
    monkeypatch.setattr(own.remote, "steps", threading.Event().wait)
    with pytest.raises(RunError, match=r"no answer in 0\.05 s"):
        own.manifests(patience=0.05)


def test_the_hosts_hash_equal_shares_of_the_bytes_with_a_heartbeat_for_each_chunk(tmp_path):
    folder = checkpoint_in(tmp_path)

    def verify(peers):
        verify_checkpoint(folder, peers)
        return peers.heartbeats

    assert on_each_peer(2, verify) == [3 + 1, 3]  # a chunk is about a megabyte


def test_a_save_that_is_waited_for_has_heartbeats_only_while_its_files_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "FIRST_LOOK", 0.01)
    store = CheckpointStore(tmp_path, CheckpointConfig())
    heartbeats = []
    monkeypatch.setattr(store.peers, "heartbeat", lambda: heartbeats.append(None))
    finalize = store.orbax._handler.finalize
    counts = []

    def slow_storage(folder):
        for _ in range(3):
            time.sleep(0.15)
            counts.append(len(heartbeats))
            if len(counts) == 2:
                (folder / "more").write_text("bytes")
        finalize(folder)

    monkeypatch.setattr(store.orbax._handler, "finalize", slow_storage)
    store.save(1, {"params": {"weight": jnp.ones(2)}, "step": jnp.int32(1)}, {})
    store.wait()
    assert counts[0] == counts[1] == counts[2] - 1
    assert store.orbax._async_manager._timeout_secs > 30 * 24 * 3600


def test_a_large_restore_has_a_heartbeat_after_each_part(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "BYTES_FOR_A_HEARTBEAT", 8)
    store = CheckpointStore(tmp_path, CheckpointConfig())
    store.save(1, {"params": {"a": jnp.ones(2), "b": jnp.ones(2)}, "step": jnp.int32(1)}, {})
    store.wait()
    heartbeats = []
    monkeypatch.setattr(store.peers, "heartbeat", lambda: heartbeats.append(None))
    state = store.restore(1, {"params": {"a": jnp.zeros(2), "b": jnp.zeros(2)}, "step": jnp.int32(0)})
    assert state["params"]["a"].sum() + state["params"]["b"].sum() + state["step"] == 5
    assert len(heartbeats) == 3
