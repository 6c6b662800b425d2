"""The choice of micro-batch, and what happens when memory runs out."""

import json

import jax
import pytest

import jaxlm
from jaxlm.checkpoint.run_folder import lock_run_folder
from jaxlm.config.devices import on_devices
from jaxlm.config.load import parse_config
from jaxlm.plan import fit
from jaxlm.plan.hardware import Hardware
from jaxlm.plan.memory import memory_bytes
from jaxlm.training import prepare
from tests.helpers import tiny


def config(**train):
    return tiny(model=dict(layers=1), data=dict(seq_len=64), train=train)


@pytest.fixture
def machine(monkeypatch):
    """Sets the number of devices, and their memory to just what a micro-batch needs by the formula."""

    def set_up(devices, room_for):
        room = memory_bytes(on_devices(parse_config(config(micro_batch=room_for)), devices), "cpu")
        monkeypatch.setattr(prepare, "all_devices", lambda: jax.devices()[:devices])
        monkeypatch.setattr(prepare, "hardware_of", lambda _: Hardware("CPU", "cpu", room))
        monkeypatch.setattr(fit, "compiled_memory", lambda _: {"all": 0})

    return set_up


def micro_batch_after(workdir, **train):
    jaxlm.train(config(**train), workdir)
    return json.loads((workdir / "config.json").read_text())["train"]["micro_batch"]


@pytest.mark.slow
def test_the_largest_micro_batch_that_fits_is_kept_on_its_mesh_and_chosen_again_on_another(machine, tmp_path):
    machine(devices=1, room_for=4)
    assert micro_batch_after(tmp_path, stop_at=1) == 4
    machine(devices=1, room_for=16)
    assert micro_batch_after(tmp_path, stop_at=2) == 4
    machine(devices=2, room_for=8)
    assert micro_batch_after(tmp_path, stop_at=3) == 8


def test_the_compiler_overrules_the_formula(machine, monkeypatch, tmp_path):
    machine(devices=1, room_for=8)
    peaks = iter([2**40, 0, 2**40])
    monkeypatch.setattr(fit, "compiled_memory", lambda _: {"all": next(peaks)})
    assert micro_batch_after(tmp_path, stop_at=1) == 4
    with pytest.raises(jaxlm.ConfigError, match=r"needs a compiled 1024.0 GiB"):
        micro_batch_after(tmp_path, micro_batch=4)


def test_running_out_of_memory_ends_with_the_next_flags_to_try(machine, monkeypatch, tmp_path):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    machine(devices=1, room_for=8)
    monkeypatch.setattr("jaxlm.training.loop.first_state", exhausted)
    with pytest.raises(jaxlm.ConfigError, match=r"ran out of memory.*--config.train.micro_batch=4"):
        jaxlm.train(config(), tmp_path)


def test_a_folder_in_use_or_an_unusable_cache_is_refused(tmp_path, monkeypatch):
    with lock_run_folder(tmp_path), pytest.raises(jaxlm.DataError, match="Another run is using"):
        jaxlm.train(config(), tmp_path)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("JAXLM_CACHE", "/dev/null/cache")
    with pytest.raises(jaxlm.DataError, match="Set JAXLM_CACHE"):
        jaxlm.train(tiny(data=dict(train="builtin")), tmp_path)
