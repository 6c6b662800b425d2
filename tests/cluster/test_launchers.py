"""The launchers, with real processes on loopback."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from benchmarks.processes import Trainers, free_port
from tests.helpers import ROOT, environment, flags, rows, stored_arrays

ENDLESS = flags(model=dict(layers=1), train=dict(steps=10**6), checkpoint=dict(every=5), eval=dict(every=0))


@pytest.mark.slow
def test_the_local_launcher_restarts_a_failed_run_and_passes_text_and_signals_on(tmp_path):
    workdir = tmp_path / 'it\'s a "run" $(exit 3)'
    command = [
        sys.executable,
        ROOT / "launch/local.py",
        "--processes=2",
        "--pause=0",
        "--",
        *ENDLESS,
        f"--workdir={workdir}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as launcher:
        next(line for line in launcher.stdout if line.startswith("step 12/"))
        psutil.Process(launcher.pid).children()[1].kill()
        next(line for line in launcher.stdout if line.startswith("Resuming"))
        next(line for line in launcher.stdout if line.startswith("step "))
        launcher.terminate()
        launcher.communicate(timeout=120)
    assert launcher.returncode == 75
    assert [row["step"] for row in rows(workdir)] == list(range(1, len(rows(workdir)) + 1))


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not os.path.exists("/usr/sbin/slurmctld"), reason="needs root and slurm-wlm")  # noqa: PTH110
def test_a_slurm_job_survives_a_pre_emption_and_a_warning_and_ends_as_an_unbroken_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # a socket's path must be short
    env = environment() | {
        "SLURM_CONF": f"{folder}/slurm.conf",
        "JAXLM_PYTHON": sys.executable,
        "XLA_FLAGS": os.environ["XLA_FLAGS"],
    }
    workdir = folder / 'it\'s a "run"'
    command = flags(model=dict(layers=1), train=dict(steps=60), checkpoint=dict(every=1), eval=dict(every=0))

    def slurm(*args):
        return subprocess.run(args, env=env, cwd=folder, capture_output=True, text=True).stdout.strip()

    def until(holds):
        deadline = time.monotonic() + 240
        while not holds():
            assert time.monotonic() < deadline, [log.read_text()[-3000:] for log in folder.glob("*.out")]
            time.sleep(0.1)

    def events(kind):
        return (
            [row for row in rows(workdir, "event") if row["event"] == kind]
            if (workdir / "metrics.jsonl").exists()
            else []
        )

    with (folder / "daemons.out").open("w") as log:
        daemons = subprocess.Popen(
            [ROOT / "launch/one_node_slurm.sh", folder, str(free_port())], stdout=log, stderr=log
        )
    try:
        until(lambda: (folder / "slurm.conf").exists() and "idle" in slurm("sinfo", "-h"))
        job = slurm("sbatch", "--parsable", ROOT / "launch/slurm.sh", *command, f"--workdir={workdir}")
        until(lambda: any(workdir.glob("checkpoints/*[0-9]")))
        slurm("sbatch", "--partition=urgent", "--exclusive", "--wrap=true")
        until(lambda: events("resume") and rows(workdir)[-1]["step"] > events("resume")[0]["step"])
        slurm("scancel", "--signal=USR1", job)  # as before the time limit
        until(lambda: not slurm("squeue", "-h"))
        assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job)
    finally:
        slurm("scancel", "--user=root")
        daemons.terminate()
        daemons.wait()
    assert [event["reason"] for event in events("stop")] == ["it got SIGTERM", "it got SIGUSR1"]
    assert Trainers(folder / "whole", [*command, "--config.checkpoint.every=60"]).wait() == [0]
    np.testing.assert_equal(stored_arrays(workdir, 60), stored_arrays(folder / "whole", 60))
