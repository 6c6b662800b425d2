"""Who trains when hosts are missing. Whole runs of this are in test_launchers.py."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxlm.base.errors import ConfigError, DoesNotFit, RunError
from jaxlm.cluster import roll_call
from jaxlm.cluster.host_count import HostRange
from jaxlm.cluster.place import Place
from jaxlm.cluster.roll_call import RollCall, at_own_host, attempt_name
from jaxlm.config.load import parse_config
from tests.helpers import python, tiny


def hosts(*indices, gpus=2):
    return {index: [f"host{index} {gpu}" for gpu in range(gpus)] for index in indices}


@pytest.mark.parametrize(
    ("changes", "devices", "chosen"),
    [
        (dict(train=dict(global_batch=16)), hosts(0, 1, 2, 3), [0, 1, 2, 3]),
        (dict(train=dict(global_batch=16)), hosts(1, 2, 3), [1, 2]),
        (dict(train=dict(global_batch=24)), hosts(1, 2, 3), [1, 2, 3]),
        (dict(train=dict(global_batch=24, micro_batch=3)), hosts(1, 2, 3), [1, 2]),
        (dict(train=dict(global_batch=24), mesh=dict(zero=3, zero_group=4)), hosts(0, 1, 3), [0, 1]),
        (dict(mesh=dict(data=2, tensor=2)), hosts(0, 2, 3), [0, 2]),
        (dict(train=dict(global_batch=24)), hosts(0, 2, 3) | hosts(1, gpus=1), [0, 2, 3]),
        (dict(), dict.fromkeys(range(3), hosts(0, gpus=8)[0]), [0, 1]),
    ],
    ids=["all", "batch", "three", "micro-batch", "zero group", "mesh", "lost GPU", "shared GPUs"],
)
def test_the_most_hosts_that_suit_the_config_are_chosen(changes, devices, chosen):
    assert HostRange(1, 4).choose(parse_config(tiny(**changes)), devices) == chosen


@pytest.mark.parametrize(
    ("mesh", "allowed", "error", "message"),
    [
        (dict(), HostRange(3, 4), RunError, "3 came .* needs 4"),
        (dict(data=8), HostRange(1, 4), RunError, "needs 4"),
        (dict(data=16), HostRange(1, None), RunError, "needs 8"),
        (dict(data=16), HostRange(1, 4), ConfigError, r"mesh.data \(16\)"),
        (dict(data=5), HostRange(1, None), ConfigError, r"mesh.data \(5\)"),
    ],
)
def test_too_few_hosts_may_be_tried_again_but_a_config_that_suits_none_is_refused(mesh, allowed, error, message):
    with pytest.raises(error, match=message):
        allowed.choose(parse_config(tiny(mesh=mesh)), hosts(0, 1, 2))


def test_a_minimum_above_the_number_of_processes_is_refused():
    with pytest.raises(ConfigError, match="--min_processes"):
        HostRange(3, 2)


@pytest.mark.parametrize(("present", "error"), [(3, RunError), (4, DoesNotFit)])
def test_lack_of_memory_is_final_only_with_all_the_hosts(present, error):
    with pytest.raises(error, match="no room"), HostRange(1, 4).retry_if_more_may_fit(present):
        raise DoesNotFit("no room")


def test_devices_are_counted_as_jax_will_count_them_and_without_starting_it():
    code = """
import os
del os.environ["JAX_NUM_CPU_DEVICES"]
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
import jax
from jaxlm.cluster.host_count import visible_devices
from jaxlm.cluster.process import has_backend_started
print(len(visible_devices(0)), has_backend_started(), jax.local_device_count())
"""
    assert python("-c", code).stdout == "3 False 3\n"


def test_under_slurm_each_restart_is_an_attempt_and_each_node_may_coordinate(monkeypatch):
    for name in ("JAXLM_ATTEMPT", *roll_call.SLURM_ATTEMPT):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match="JAXLM_ATTEMPT"):
        attempt_name()
    for name, value in dict(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURMD_NODENAME="gpu08").items():
        monkeypatch.setenv(name, value)
    first = attempt_name()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert attempt_name() != first
    assert at_own_host(Place("gpu07", 20_007, 2, 1)) == Place("gpu08", 20_007, 2, 1)


@pytest.fixture
def attend(tmp_path, monkeypatch):
    """Takes one of four processes through the roll call. It gives its place, or a spare's exit status."""
    monkeypatch.setenv("JAXLM_ATTEMPT", "first")
    monkeypatch.setattr(roll_call, "POLL_SECONDS", 0.01)

    def attend(index, work=lambda: None, start_timeout=1e-3):
        cluster = dict(start_timeout=start_timeout, peer_timeout=0.5)
        config = parse_config(tiny(train=dict(global_batch=96), cluster=cluster))
        try:
            with RollCall(Place(f"host{index}", 1, 4, index), HostRange(1, 4), config, tmp_path).attending() as place:
                work()
                return place
        except SystemExit as end:
            return end.code

    return attend


def test_processes_that_come_as_the_roll_closes_agree_on_who_trains(attend, monkeypatch):
    for attempt in range(10):
        monkeypatch.setenv("JAXLM_ATTEMPT", str(attempt))
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(attend, range(4)))
        members = [index for index, result in enumerate(results) if result != 0]
        places = [Place(f"host{members[0]}", 1, len(members), index) for index in range(len(members))]
        assert [results[index] for index in members] == (places if len(members) > 1 else [None])


def test_nobody_waits_once_all_are_there(attend):
    with ThreadPoolExecutor(4) as pool:
        places = list(pool.map(lambda index: attend(index, start_timeout=3600), range(4)))
    assert places == [Place("host0", 1, 4, index) for index in range(4)]


def test_a_spare_outwaits_the_time_out_while_the_run_lives_and_ends_with_its_status(attend):
    def work():
        spares.append(pool.submit(attend, 0))
        time.sleep(0.8)
        assert not spares[0].done()
        raise ConfigError("bad")

    spares = []
    with ThreadPoolExecutor() as pool, pytest.raises(ConfigError):
        attend(2, work)
    assert spares[0].result() == 2


def test_a_process_never_takes_the_place_of_a_dead_one_of_its_attempt(attend, tmp_path):
    assert attend(1) is None
    (tmp_path / ".roll_call/first/closed/state").write_text("running 5\n")  # as a kill leaves it
    with pytest.raises(RunError, match="silent"):
        attend(1)


def test_earlier_attempts_are_ignored_and_deleted_after_a_day(attend, tmp_path, monkeypatch):
    for index, name in enumerate(("old", "recent", "../new")):
        monkeypatch.setenv("JAXLM_ATTEMPT", name)
        assert attend(index) is None
        if name == "old":
            os.utime(tmp_path / ".roll_call/old/closed/state", (0, 0))
    assert {path.name for path in (tmp_path / ".roll_call").iterdir()} == {"recent", "___new"}
