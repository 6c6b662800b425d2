"""A checkpoint that is pruned, or that the storage fails to give, is not a damaged one."""

import errno
import json
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest

from jaxlm.base.errors import DataError, exit_status
from jaxlm.checkpoint import integrity, reading
from jaxlm.checkpoint.integrity import MANIFEST, Damaged, parse_manifest, read_manifest, write_manifest
from jaxlm.checkpoint.reading import Pruned
from jaxlm.checkpoint.recovery import Recovery
from jaxlm.checkpoint.run_folder import config_json
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.load import parse_config
from jaxlm.config.schema import CheckpointConfig
from jaxlm.main import run_command
from jaxlm.pretrained.open import open_model
from tests.checkpoint.threads import on_each_peer
from tests.helpers import tiny

pytestmark = pytest.mark.oldest_jax


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Steps 1 to 3. Each weight holds its step's number."""
    store = CheckpointStore(tmp_path_factory.mktemp("saves"), CheckpointConfig(keep=None))
    for step in (1, 2, 3):
        state = {"params": {name: jnp.full(1024, step) for name in "ab"}, "step": jnp.int32(step)}
        store.save(step, state, {"config": config_json(parse_config(tiny()))})
    store.wait()
    return store


class LiveRun:
    def __init__(self, workdir, saves):
        self.store = CheckpointStore(workdir, CheckpointConfig(keep=1))
        self.saves = saves
        self.step = 0
        (workdir / "run.json").write_text("{}")
        self.save()

    def save(self):
        if self.step < 3:
            self.step += 1
            shutil.copytree(self.saves.path(self.step), self.store.path(self.step))
            self.store.prune({})

    def saves_before(self, monkeypatch, owner, name):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: self.save() or plain(*args))


@pytest.fixture
def run(tmp_path, saves):
    return LiveRun(tmp_path, saves)


MOMENTS = [(reading, "read_manifest_once", 3), (reading, "allow_open_files", 3), (reading, "digests", 1)]


@pytest.mark.parametrize(("owner", "moment", "step"), MOMENTS)
def test_a_reader_takes_a_whole_step_whenever_the_run_prunes(run, tmp_path, monkeypatch, owner, moment, step):
    warnings = []
    monkeypatch.setattr(reading, "warn_once", warnings.append)
    run.saves_before(monkeypatch, owner, moment)
    saved = open_model(str(tmp_path))
    assert saved.name.endswith(f"checkpoints/{step}")
    assert {int(x[0]) for _, x in saved.weights().read("ab")} == {step}
    assert not warnings


@pytest.mark.parametrize(("owner", "moment", "step"), MOMENTS)
def test_verify_judges_the_newest_whenever_the_run_prunes(run, tmp_path, monkeypatch, capsys, owner, moment, step):
    run.saves_before(monkeypatch, owner, moment)
    assert run_command(["verify", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{run.store.path(step)}: whole\n"


@pytest.mark.parametrize("name", ["", "checkpoints/1"])
def test_a_read_that_is_slower_than_the_saves_stays_with_its_step_and_then_lets_go(run, tmp_path, name):
    weights = open_model(str(tmp_path / name)).weights()
    descriptor = next(iter(weights.checkpoint.descriptors.values()))
    for _, x in weights.read("ab"):
        assert (x == 1).all()
        run.save()
    assert run.store.steps() == [3]
    assert weights.shapes() == {"a": (1024,), "b": (1024,)}
    del weights
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


def test_where_a_deleted_file_cannot_be_read_the_reader_says_so_and_may_try_again(run, tmp_path):
    weights = open_model(str(tmp_path)).weights()
    for file in run.store.path(1).glob("state/weights/**/d/*"):
        os.truncate(file, 0)
    run.save()
    with pytest.raises(Pruned, match=r"deleted .*checkpoints/1 while") as caught:
        dict(weights.read("ab"))
    assert exit_status(caught.value) == 1


def test_all_hosts_take_the_same_step_though_the_run_saves_between_their_looks(run, tmp_path, monkeypatch):
    plain = reading.OpenCheckpoint.open_files

    def one_is_late(checkpoint):
        if checkpoint.peers.index == 1:
            run.save()
        plain(checkpoint)

    monkeypatch.setattr(reading.OpenCheckpoint, "open_files", one_is_late)
    assert on_each_peer(2, lambda peers: open_model(str(tmp_path), peers=peers).name) == [str(run.store.path(3))] * 2


@pytest.mark.parametrize(("number", "status"), [(errno.EIO, 1), (errno.ESTALE, 1), (errno.EACCES, 2)])
@pytest.mark.parametrize(("owner", "call"), [(Path, "iterdir"), (Path, "read_bytes"), (integrity, "hash_file")])
def test_a_fault_of_the_storage_is_not_taken_for_damage(saves, monkeypatch, capsys, owner, call, number, status):
    plain = getattr(owner, call)

    def fails_on_the_newest(path, *args):
        if path == saves.folder or path.is_relative_to(saves.path(3)) or path.is_symlink():
            raise OSError(number, os.strerror(number))
        return plain(path, *args)

    monkeypatch.setattr(owner, call, fails_on_the_newest)
    with pytest.raises((DataError, OSError)) as caught:
        Recovery(saves, None).starting_point(None)
    assert not isinstance(caught.value, Damaged)
    assert exit_status(caught.value) == status
    assert run_command(["verify", str(saves.folder)]) == status
    assert "damaged" not in "".join(capsys.readouterr()).lower().replace(str(saves.folder).lower(), "")


def test_a_fault_of_the_storage_inside_tensorstore_exits_with_1(saves, monkeypatch):
    def fails(*args, **options):
        raise ValueError("UNAVAILABLE: Error reading local file \"d/0\": Input/output error [os_error_code='5']")

    monkeypatch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.restore", fails)
    with pytest.raises(DataError, match="checkpoints/3 cannot be read: Input/output error") as caught:
        dict(open_model(str(saves.path(3))).weights().read("ab"))
    assert exit_status(caught.value) == 1


def test_every_flipped_bit_of_a_manifest_is_found(tmp_path):
    write_manifest(tmp_path, {"step": 1, "eps": 1e-8, "loss": 0.1 + 0.2, "name": "é", "files": {}})
    text = (tmp_path / MANIFEST).read_bytes()
    for place in range(len(text)):
        for bit in range(8):
            with pytest.raises(Damaged):
                parse_manifest(text[:place] + bytes([text[place] ^ 1 << bit]) + text[place + 1 :], tmp_path)
    assert parse_manifest(json.dumps(json.loads(text), indent=4).encode(), tmp_path)["step"] == 1


def test_a_manifest_may_list_no_file_outside_its_folder(tmp_path):
    write_manifest(tmp_path, {"step": 1, "files": {"state/../../other": ""}})
    with pytest.raises(Damaged, match="outside its folder"):
        read_manifest(tmp_path)
