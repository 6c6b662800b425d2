"""The launchers of `jaxlm prepare --shard`. benchmarks/from_a_store.py has the whole of it, on Slurm and S3."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import yaml

from benchmarks.slurm import running_slurm
from jaxlm.main import run_command
from tests.data.stores import open_batches, raw_corpus
from tests.helpers import ROOT, environment, word_tokenizer

JOB = yaml.safe_load((ROOT / "launch/prepare.yaml").read_text())["spec"]
(CONTAINER,) = JOB["template"]["spec"]["containers"]
TEXT = 'it\'s a "corpus" $(exit 3) *'


def executable(file, script):
    file.write_text(f"#!/bin/bash\n{script}\n")
    file.chmod(0o755)
    return file


def run_task(folder, script, *arguments, state="RUNNING", **variables):
    """Task 5 of an array of one, with stand-ins for Python and Slurm. Returns its status, and what Slurm was told."""
    executable(folder / "squeue", f"echo {state}")
    executable(folder / "scontrol", 'echo "$@"')
    python = executable(folder / "python", f'printf "%s\\n" "$@" >arguments; {script}')
    variables |= dict(SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="5", SLURM_ARRAY_TASK_COUNT="1")
    variables |= dict(SLURM_CPUS_ON_NODE="3", JAXLM_PYTHON=str(python), PATH=f"{folder}:{os.environ['PATH']}")
    command = [ROOT / "launch/prepare.sh", *arguments]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout.strip()


def test_one_index_submitted_again_keeps_the_number_of_shares_and_arguments_stay_text(tmp_path):
    assert run_task(tmp_path, "", "64", TEXT, f"--out={TEXT}") == (0, "")
    words = ["-m", "jaxlm", "prepare", "--shard=5/64", "--workers=3", TEXT, f"--out={TEXT}"]
    assert (tmp_path / "arguments").read_text().splitlines() == words
    assert run_task(tmp_path, "", "raw", "--out=a") == (2, "")


def signalled(name):
    return f"trap 'sleep 0.1; exit 75' TERM; sleep 0.1; kill -{name} $PPID; while :; do sleep 0.02; done"


@pytest.mark.parametrize(
    ("script", "settings", "status", "is_requeued"),
    [
        ("exit 2", {}, 2, False),
        ("exit 1", {}, 1, True),
        ("exit 1", dict(SLURM_RESTART_COUNT="2", JAXLM_MAX_RESTARTS="2"), 1, False),
        ("kill -KILL $$", {}, 137, True),
        (signalled("USR1"), {}, 75, True),
        (signalled("TERM"), {}, 75, True),
        (signalled("TERM"), dict(state="COMPLETING"), 75, False),
    ],
    ids=["refusal", "failure", "too many", "kill", "time limit", "SIGTERM", "cancelled"],
)
def test_the_array_requeues_a_task_unless_that_cannot_help(tmp_path, script, settings, status, is_requeued):
    assert run_task(tmp_path, script, "8", **settings) == (status, "requeue 7_5" * is_requeued)


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root and slurm-wlm")
def test_slurm_starts_a_warned_task_again_and_not_a_cancelled_one_or_the_others(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # a socket's path must be short
    script = 'i=$SLURM_ARRAY_TASK_ID; echo >>"starts$i"; ((${SLURM_RESTART_COUNT:-0} || !i)) || exec sleep 600'
    python = executable(folder / "python", script)
    with running_slurm(folder) as slurm:
        options = ["--parsable", "--array=0-2", "--mem=100", f"--export=ALL,JAXLM_PYTHON={python}"]
        job = slurm.run("sbatch", *options, ROOT / "launch/prepare.sh", "3")
        slurm.until(lambda: len(list(folder.glob("starts*"))) == 3)
        slurm.run("scancel", f"{job}_1")
        slurm.run("scancel", "--batch", "--signal=USR1", f"{job}_2")
        slurm.until(lambda: not slurm.run("squeue", "-h"))
        assert [slurm.field(f"{job}_{task}", "JobState") for task in range(3)] == [
            "COMPLETED",
            "CANCELLED",
            "COMPLETED",
        ]
    assert [len((folder / f"starts{task}").read_text()) for task in range(3)] == [1, 1, 2]


def test_the_jobs_pods_together_make_the_corpus(tmp_path):
    """Each container's arguments, as the kubelet would give them, with a folder for the bucket."""
    raw_corpus(tmp_path / "raw", files=2)
    tokenizer = str(word_tokenizer(tmp_path, ["The"]))
    assert CONTAINER["command"] == ["python", "-m", "jaxlm", "prepare"]
    assert f"--shard=$(SHARE)/{JOB['completions']}" in CONTAINER["args"] and JOB["completionMode"] == "Indexed"
    for index in (1, 0):
        fields = {"metadata.annotations['batch.kubernetes.io/job-completion-index']": index, "limits.cpu": 1}
        sources = {each["name"]: each["valueFrom"] for each in CONTAINER["env"] if "valueFrom" in each}
        values = {name: fields[key] for name, to in sources.items() for each in to.values() for key in each.values()}
        text = re.sub(r"\$\((\w+)\)", lambda match: str(values[match[1]]), "\n".join(CONTAINER["args"]))  # noqa: B023
        text = text.replace("s3://bucket", str(tmp_path)).replace("openai-community/gpt2", tokenizer)
        assert run_command(["prepare", *text.splitlines()]) == 0
    assert len(open_batches(tmp_path / "corpus", tokenizer=tokenizer).samples["train"].corpus.shards) == 2


def test_the_job_gives_up_a_share_only_on_bad_input_and_does_not_count_sigterm():
    rules = [rule for rule in JOB["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    assert {rule["onExitCodes"]["containerName"] for rule in rules} == {CONTAINER["name"]}
    actions = {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]}
    assert actions == {75: "Ignore", 2: "FailIndex"} and JOB["backoffLimitPerIndex"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.long)])
def test_sigterm_ends_a_share_and_its_workers_with_75_and_the_same_command_goes_on(tmp_path, workers):
    (tmp_path / "raw").mkdir()
    for number in range(8):
        (tmp_path / f"raw/{number}.jsonl").write_text('{"text": "A line."}\n' * 10_000)
    words = ["prepare", f"{tmp_path}/raw", "--tokenizer=bytes", f"--out={tmp_path}/a", "--shard=0/1"]
    command = [sys.executable, "-m", "jaxlm", *words, f"--workers={workers}"]
    with psutil.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as share:
        while not any(tmp_path.glob("a.shards/*.idx")):
            assert share.poll() is None
            time.sleep(0.005)
        share.send_signal(signal.SIGTERM)
        said = share.communicate(timeout=60)[1]  # which also waits for the workers, since they hold the pipe
    assert (share.returncode, said) == (75, "The share was asked to stop. The same command goes on.\n")
    assert run_command([*words, "--workers=1"]) == 0
    assert open_batches(tmp_path / "a", split="1,0").usage()[0]["tokens"] == 8 * 10_000 * 8
