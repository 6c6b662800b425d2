"""The search for a bad device or host. Faults are planted in one of several real processes on loopback."""

import re
import socket

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.processes import Trainers
from jaxlm.cluster.all_reduce_probe import AllReduce, rounds_of_pairs, time_all_reduce
from jaxlm.cluster.device_check import DeviceResult, Host, slow_matmuls, wrong_matmuls
from jaxlm.cluster.matmul_probe import GPU_OPTIONS, checksum_of, checksums, problem_and_checksum, time_matmul
from jaxlm.main import run_command
from jaxlm.plan.compile import WITHOUT_LIBRARIES, described_devices
from jaxlm.training.hooks.stragglers import OwnTime, lagging_hosts
from tests.helpers import flags, long_but_for, rows

COMMAND = flags(model=dict(layers=1), train=dict(steps=24, global_batch=12), eval=dict(every=0))
HOSTS = [Host(index, f"node{index}") for index in range(4)]
# These delays begin when the devices have finished, so that the slow steps of a busy machine cannot hide them.
DELAY = "import time, jax\ndelay = lambda *_: (jax.block_until_ready(jax.live_arrays()), time.sleep(0.2))"
SLOW_DATA = f"""{DELAY}
from jaxlm.data.sampling.batches import TrainingBatches as Batches
Batches.prefetched = lambda *args, plain=Batches.prefetched: (delay() and batch for batch in plain(*args))
"""
SLOW_HOST = f"""{DELAY}
from jaxlm.training.hooks.tracing import Tracing
Tracing.before_step = delay
"""
# A device that goes bad once the run is under way: the matmul itself takes longer, or gives another product.
GOES_BAD = """
import itertools, time, jax
from jaxlm.cluster import device_check, matmul_probe
from jaxlm.training import bad_hosts
from jaxlm.training.hooks import stragglers
def slow(problem, plain=matmul_probe.checksums):
    return jax.pure_callback(lambda x: time.sleep(0.05) or x, jax.eval_shape(plain, problem), plain(problem))
def wrong(problem, plain=matmul_probe.checksums):
    return plain(problem._replace(left=problem.left.at[3, 5].add(1)))
calls = itertools.count()
def check_matmuls(*args):
    if next(calls) == {after}:
        matmul_probe.checksums = {fault}
    return device_check.check_matmuls(*args)
bad_hosts.check_matmuls = stragglers.check_matmuls = check_matmuls
"""
# What process 1 gives to an all-reduce with another is late, or wrong. All run this: Gloo needs one program.
BAD_LINK = """
import time, jax, numpy as np
from jaxlm.cluster import device_check
def late(x):
    wait = lambda: time.sleep(0.4 * (jax.process_index() == 1)) or np.float32(0)
    return x + jax.pure_callback(wait, jax.ShapeDtypeStruct((), x.dtype))
def wrong(x):
    return x.at[0, 9].add(jax.lax.axis_index("all") == 2)
def time_all_reduce(devices, groups, plain=device_check.time_all_reduce, psum=jax.lax.psum):
    if [1] not in groups:
        jax.lax.psum = lambda x, *args, **options: psum({fault}(x), *args, **options)
    result = plain(devices, groups)
    jax.lax.psum = psum
    return result
device_check.time_all_reduce = time_all_reduce
"""


def events(workdir, kind):
    return [(row["step"], row["process"], row["cause"]) for row in rows(workdir, "event") if row["event"] == kind]


def test_a_device_gives_the_checksum_of_numpys_product_and_any_flipped_bit_changes_it():
    problem, right = problem_and_checksum("cpu")
    product = problem.left.astype(np.float32) @ problem.right.astype(np.float32)
    assert int(checksum_of(product, problem.weights)) == right
    assert time_matmul(jax.devices()[1]).checksums == [right]
    flipped = np.repeat(product[None], 32, axis=0)
    flipped.view(np.uint32)[:, 3, 5] ^= 1 << np.arange(32, dtype=np.uint32)
    assert right not in np.asarray(jax.jit(jax.vmap(checksum_of, (0, None)))(flipped, problem.weights))


@pytest.mark.parametrize(
    ("found", "blamed"),
    [
        ([[7], [7], [7]], []),
        ([[7], [8], [7]], [1]),
        ([[8], [7]], [0]),
        ([[8], [8], [7]], [0, 1]),
        ([[7], [7, 8]], [1]),
        ([[8]], [0]),
        ([[8], [8]], []),
    ],
)
def test_a_device_is_blamed_for_other_bits_unless_all_agree(found, blamed):
    results = [DeviceResult(HOSTS[0], device, "H100", 1.0, each) for device, each in enumerate(found)]
    assert [finding.details["device"] for finding in wrong_matmuls(results, right=7)] == blamed


def test_one_slow_gpu_is_named_against_the_median():
    seconds = {(0, 0): 1.0, (0, 1): 1.1, (1, 0): 0.98, (1, 1): 4.0}
    results = [DeviceResult(HOSTS[host], device, "", x, [7]) for (host, device), x in seconds.items()]
    (finding,) = slow_matmuls(results, "gpu")
    assert finding.text == "On device 1 of node1 (process 1), a matmul takes 4.00 times the usual time."


@pytest.mark.parametrize("count", [3, 4, 5, 256])
def test_each_host_is_paired_with_two_others(count):
    partners = {index: set() for index in range(count)}
    for groups in rounds_of_pairs(count):
        assert sorted(index for group in groups for index in group) == list(range(count))
        for group in groups:
            for index in group:
                partners[index] |= set(group) - {index}
    assert {len(each) for each in partners.values()} == {2}


@pytest.mark.h100
def test_on_an_h100_each_turn_of_the_timed_loop_is_one_matmul_into_fp32():
    sharding = NamedSharding(Mesh(described_devices(1), "device"), PartitionSpec())
    problem = problem_and_checksum("gpu")[0]
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), problem)
    compiled = jax.jit(checksums).lower(shapes).compile(GPU_OPTIONS | WITHOUT_LIBRARIES)
    loop = compiled.as_text().partition("\nENTRY")[0]
    assert len(re.findall(r"f32\[4096,4096\].* custom-call\(.*__cublas", loop)) == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28


def test_an_all_reduce_on_sound_devices_is_right():
    result = time_all_reduce(jax.devices()[:2], [[0]])
    assert result == AllReduce(result.gb_per_second, True) and result.gb_per_second > 0


def test_only_a_host_that_idles_longer_than_the_others_lags():
    times = [OwnTime(100, 30, 20), OwnTime(100, 40, 29), OwnTime(100, 50, 21), OwnTime(100, 30, 20)]
    found = [(each.host.name, each.cause, each.details["share"]) for each in lagging_hosts(HOSTS, times)]
    assert found == [("node2", "host_work", 0.2), ("node1", "data_wait", 0.1)]
    assert lagging_hosts(HOSTS[:2], [OwnTime(100, 30, 30), OwnTime(100, 34, 34)]) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "cause"),
    long_but_for([(SLOW_DATA, "data_wait"), (SLOW_HOST, "host_work")], 0),
    ids=["data", "host"],
)
@pytest.mark.long
def test_the_log_the_console_and_the_report_name_a_slowed_host_and_its_slow_device(prelude, cause, tmp_path):
    workdir = tmp_path / "run"
    faults = prelude + GOES_BAD.format(after=2, fault="slow")
    run = Trainers(workdir, [*COMMAND, "--config.checkpoint.every=12"], 2, prelude={1: faults})
    assert run.wait() == [0, 0], run.said()
    found = events(workdir, "straggler")
    assert [each for each in found if each[2] != "matmul"] == [(12, 1, cause), (24, 1, cause)]
    assert (24, 1, "matmul") in found
    assert f"Warning: Host {socket.gethostname()} (process 1) held the others up" in run.said()
    assert run_command(["report", str(workdir), f"--out={tmp_path}/r.html"]) == 0
    assert f"<td>{socket.gethostname()} (process 1)</td>" in (tmp_path / "r.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("after", "step"), long_but_for([(0, 0), (1, 12)], 0))
def test_a_device_that_gives_other_bits_ends_the_run_with_its_hosts_name(after, step, tmp_path):
    workdir = tmp_path / "run"
    prelude = {1: GOES_BAD.format(after=after, fault="wrong")}
    run = Trainers(workdir, [*COMMAND, "--config.checkpoint.every=12"], 2, prelude=prelude)
    assert run.wait() == [1, 1], run.said()
    assert f"On device 0 of {socket.gethostname()} (process 1), a matmul gives a wrong result." in run.said()
    assert "Traceback" not in run.said() + run.said(1)
    assert events(workdir, "wrong_bits") == [(step, 1, "matmul")]
    assert (workdir / "checkpoints/12/checkpoint.json").exists() == (step == 12)


@pytest.mark.long
@pytest.mark.parametrize(("fault", "event", "status"), [("late", "straggler", 0), ("wrong", "wrong_bits", 1)])
def test_pairs_of_hosts_find_the_one_with_a_bad_link(fault, event, status, tmp_path):
    command = [*COMMAND, "--config.train.steps=1"]
    run = Trainers(tmp_path / "run", command, 3, 2, prelude=dict.fromkeys(range(3), BAD_LINK.format(fault=fault)))
    assert run.wait() == [status] * 3, run.said()
    found = events(tmp_path / "run", event)
    assert [each for each in found if each[2] == "all_reduce"] == [(0, 1, "all_reduce")]
