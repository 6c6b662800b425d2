"""How `benchmarks/on_gpu.py` runs parts and keeps their results. `make rehearse` runs the parts themselves."""

import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.gpu import results
from benchmarks.gpu.job import Job
from benchmarks.gpu.parts import Part, find_part
from benchmarks.gpu.runner import is_running, run_parts
from tests.helpers import ROOT, environment, python

PROVENANCE = dict(platform="gpu", card="H100", versions={"jax": "1"}, commit="abc", date="2000-01-01")


def stand_in(name, gpus="one", minutes=0):
    return Part(name, f"tests.benchmarks.stand_ins:{name}", gpus, minutes, name)


def run(folder, *parts, devices=1, seconds=60, deadline=None):
    job = Job(folder, folder, "text", "bytes", sys.executable, devices, 100, is_rehearsal=False)
    run_parts(parts, job, PROVENANCE, [folder / "results.json"], seconds, deadline)
    return {result["part"]: result for result in results.read(folder / "results.json")}


def wait_for(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return not is_running(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


def test_a_failed_part_keeps_its_figures_and_cause_and_stops_no_other(tmp_path):
    found = run(tmp_path, *map(stand_in, ("raises", "crashes", "fails_one_trial", "passes")))
    assert [result["status"] for result in found.values()] == ["failed", "failed", "failed", "passed"]
    assert found["raises"]["cause"] == "ValueError: no room in part-raises"
    assert found["raises"]["rows"] == {"row": {"ratio": 1.0}}
    assert "status 134" in found["crashes"]["cause"] and "Check failed" in found["crashes"]["cause"]
    assert found["crashes"]["rows"] == {"row": {"ratio": 3.0}}
    assert found["fails_one_trial"]["cause"] == "first: ValueError: too large It is not true that two is three."
    assert found["fails_one_trial"]["rows"] == {"second": {"ratio": 2.0}}
    assert found["passes"]["rows"]["row"]["last_loss"] is None
    assert PROVENANCE.items() <= found["passes"].items()
    assert "Traceback" in (tmp_path / "log.txt").read_text()
    assert not list(tmp_path.glob("part-*"))


def test_a_part_past_its_limit_is_killed_with_its_children(tmp_path):
    result = run(tmp_path, stand_in("hangs"), seconds=5)["hangs"]
    assert result["status"] == "failed" and "out of time" in result["cause"]
    assert is_gone(result["rows"]["row"]["calls"])


def test_a_killed_runner_leaves_its_figures_and_no_process(tmp_path):
    script = "from tests.benchmarks.test_gpu_runner import *; run(ROOT / sys.argv[1], stand_in('hangs'))"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=environment()) as runner:
        try:
            wait_for((tmp_path / "results.json").exists)
        finally:
            runner.kill()
    (result,) = results.read(tmp_path / "results.json")
    assert result["status"] == "failed" and "stopped before its end" in result["cause"]
    wait_for(lambda: is_gone(result["rows"]["row"]["calls"]))


@pytest.mark.parametrize(("gpus", "visible"), [("one", "4"), ("all", "4,5"), ("several", "4,5")])
def test_a_part_sees_only_its_gpus(tmp_path, monkeypatch, gpus, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    result = run(tmp_path, stand_in("passes", gpus), devices=2)["passes"]
    assert (result["rows"]["row"]["remark"], result["devices"]) == (visible, len(visible.split(",")))


def test_a_part_for_several_gpus_says_so_on_one(tmp_path):
    result = run(tmp_path, stand_in("raises", "several"))["raises"]
    assert result["status"] == "skipped" and "several GPUs" in result["cause"]


def test_a_part_that_would_pass_the_deadline_is_not_started(tmp_path):
    parts = stand_in("passes", minutes=9), stand_in("hangs", minutes=9), stand_in("raises", minutes=1)
    assert list(run(tmp_path, *parts, deadline=time.monotonic() + 300)) == ["passes", "raises"]


def test_a_configs_name_is_a_part():
    part = find_part("configs/d1152_L12.py:adamh")
    assert part.name == "d1152_L12:adamh"
    assert part.function.endswith(f"{ROOT}/configs/d1152_L12.py:adamh")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lop"], "neither a part nor a config"),
        (["loop"], "add --rehearse"),
        (["--text=/nowhere/*.txt"], "/nowhere"),
        (["--peer_python=/nowhere/python"], "--peer_python"),
        (["--steps=25"], "multiple of 10"),
    ],
)
def test_bad_input_is_refused_before_any_part_and_nothing_is_written(tmp_path, arguments, message):
    files = f"--results={tmp_path}/results.json", f"--out={tmp_path}/out"
    done = python(ROOT / "benchmarks/on_gpu.py", *files, *arguments, cwd=tmp_path, check=False)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.long
def test_a_rehearsal_with_no_peer_fails_and_leaves_the_results_alone(tmp_path):
    peer = tmp_path / "python"
    peer.write_text("#!/bin/sh\necho No module named torch >&2\nexit 1\n")
    peer.chmod(0o755)
    flags = f"--results={tmp_path}/kept.json", f"--out={tmp_path}", f"--peer_python={peer}", "--commit=abc"
    done = python(ROOT / "benchmarks/on_gpu.py", "--rehearse", "peer", *flags, check=False)
    (result,) = results.read(*tmp_path.glob("*/results.json"))
    assert done.returncode == 1 and "No module named torch" in result["cause"]
    assert (result["platform"], result["commit"]) == ("cpu", "abc")
    assert not (tmp_path / "kept.json").exists()
