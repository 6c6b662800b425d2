"""The meetings, on JAX's real service, between processes that take steps of random lengths and no collective."""

import json
import subprocess
import sys

import pytest

from benchmarks.processes import free_port
from tests.helpers import environment

TAKES_STEPS = """
import json, random, sys, time
from pathlib import Path
from jaxlm.cluster.hosts import join_cluster
from jaxlm.cluster.meetings import Meetings
from jaxlm.cluster.place import Place
from jaxlm.config.schema import ClusterConfig
port, index = map(int, sys.argv[1:3])
rng, met, called = random.Random(index), [], []
with join_cluster(Place("127.0.0.1", port, 3, index), ClusterConfig(), Path(sys.argv[3])) as peers:
    meetings = Meetings(peers)
    for step in range(1, 601):
        time.sleep(rng.uniform(0, 0.002))
        if meetings.is_due():
            met.append(peers.all_gather(step))
        elif rng.random() < 0.02 or step == 600:
            meetings.call()
            called.append(step)
    meetings.close()
    keys = len(peers.runtime.client.key_value_dir_get("jaxlm/main/"))
print(json.dumps(dict(met=met, called=called, keys=keys)))
"""


@pytest.mark.slow
@pytest.mark.oldest_jax
def test_all_come_to_each_meeting_at_one_step_and_old_rounds_are_deleted(tmp_path):
    command = [sys.executable, "-c", TAKES_STEPS, str(free_port())]
    processes = [
        subprocess.Popen([*command, str(i), tmp_path], stdout=subprocess.PIPE, env=environment()) for i in range(3)
    ]
    try:
        results = [json.loads(process.communicate(timeout=120)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0]
    met = results[0]["met"]
    assert len(met) > 5 and all(result["met"] == met for result in results)
    assert all(len(set(steps)) == 1 for steps in met)
    assert all(step < met[-1][0] for result in results for step in result["called"] if step < 400)
    assert max(result["keys"] for result in results) <= 9
