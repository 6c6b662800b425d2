"""`launch/sweep.sh`, with stand-ins for Python and Slurm."""

import os
import subprocess

import pytest

from tests.cluster.test_prepare_launchers import TEXT, executable, signalled
from tests.helpers import ROOT


def run_task(folder, script, *arguments, state="RUNNING", **variables):
    """Task 5 of an array. Returns its status, and what Slurm was told."""
    executable(folder / "squeue", f"echo {state}")
    executable(folder / "scontrol", 'echo "$@"')
    python = executable(folder / "python", f'printf "%s\\n" "$@" >arguments; {script}')
    variables |= dict(SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="5")
    variables |= dict(JAXLM_PYTHON=str(python), PATH=f"{folder}:{os.environ['PATH']}")
    command = [ROOT / "launch/sweep.sh", *arguments]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout.strip()


def test_a_task_takes_the_member_of_its_index_and_arguments_stay_text(tmp_path):
    assert run_task(tmp_path, "", f"--over=data.train={TEXT}") == (0, "")
    words = ["-m", "jaxlm", "sweep", "--member=5", f"--over=data.train={TEXT}"]
    assert (tmp_path / "arguments").read_text().splitlines() == words


@pytest.mark.parametrize(
    ("script", "settings", "status", "is_requeued"),
    [
        ("exit 2", {}, 2, False),
        ("exit 1", {}, 1, True),
        ("exit 1", dict(JAXLM_MAX_FAILURES="0"), 1, False),
        (signalled("USR1"), dict(JAXLM_MAX_FAILURES="0"), 75, True),
        (signalled("TERM"), dict(state="COMPLETING"), 75, False),
    ],
    ids=["refusal", "failure", "too many", "time limit", "cancelled"],
)
def test_a_task_is_requeued_unless_that_cannot_help(tmp_path, script, settings, status, is_requeued):
    assert run_task(tmp_path, script, **settings) == (status, "requeue 7_5" * is_requeued)
