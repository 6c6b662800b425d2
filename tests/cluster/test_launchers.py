"""The launchers, with real processes on loopback."""

import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import yaml

from benchmarks.processes import CONTEXT, free_port, train
from benchmarks.slurm import preempt_and_warn, unbroken
from jaxlm.checkpoint.run_folder import read_record
from tests.helpers import ROOT, environment, flags, python, rows, stored_arrays

ENDLESS = flags(model=dict(layers=1), train=dict(steps=10**6), checkpoint=dict(every=5), eval=dict(every=0))
RAMP = {"ramp.start": 2, "ramp.increment": 7, "ramp.samples": 20}  # sizes that the hosts do not divide
SIX_STEPS = flags(model=dict(layers=1), train=RAMP, eval=dict(every=0))
JOBSET = yaml.safe_load((ROOT / "launch/jobset.yaml").read_text())
JOB = JOBSET["spec"]["replicatedJobs"][0]["template"]["spec"]
(CONTAINER,) = JOB["template"]["spec"]["containers"]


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
    workdir = folder / 'it\'s a "run"'
    command = flags(model=dict(layers=1), train=dict(steps=60), checkpoint=dict(every=1), eval=dict(every=0))
    assert preempt_and_warn(folder, workdir, command) == []
    np.testing.assert_equal(stored_arrays(workdir, 60), stored_arrays(unbroken(folder, command), 60))


# Stands for the trainer, where the launcher's own rules are tested. It runs the task of its process.
STAND_IN = """
import os, pathlib, signal, sys, time
index = int(sys.argv[-1].partition("=")[2])
starts = pathlib.Path(f"starts{index}")
with starts.open("a") as file:
    file.write("x")
start = len(starts.read_text())
exec(os.environ[f"TASK{index}"])
"""
OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
NEWEST_STEP = "import os; print(max(map(int, os.listdir('saved'))))"


def launch_stand_ins(folder, tasks, *options):
    """`python -m` looks in the current folder first."""
    (folder / "jaxlm/cli").mkdir(parents=True)
    (folder / "saved/0").mkdir(parents=True)
    (folder / "jaxlm/__init__.py").touch()
    (folder / "jaxlm/main.py").write_text(STAND_IN)
    (folder / "jaxlm/cli/saved_step.py").write_text(NEWEST_STEP)
    command = [sys.executable, ROOT / "launch/local.py", f"--processes={len(tasks)}", "--pause=0", *options, "--", "x"]
    variables = os.environ | {f"TASK{i}": task for i, task in enumerate(tasks)}
    return subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("tasks", "status", "starts"),
    [
        (["", "start > 1 or sys.exit(134)"], 0, 2),
        (["sys.exit(2)", "sys.exit(134)"], 2, 1),
        (["sys.exit(75)", "os.kill(os.getpid(), signal.SIGKILL)"], 75, 1),
        (["sys.exit(1)"], 1, 2),
        (["os.mkdir(f'saved/{start}'); sys.exit(1)"], 1, 2),
        (["os.mkdir(f'saved/{start * 10}'); sys.exit(start < 4)"], 0, 4),
    ],
    ids=["abort", "refusal", "interruption", "no progress", "one step each", "progress"],
)
def test_the_local_launcher_tries_failures_again_while_the_run_gets_on(tmp_path, tasks, status, starts):
    with launch_stand_ins(tmp_path, tasks, "--restarts=1") as launcher:
        assert launcher.wait(60) == status
    assert len((tmp_path / "starts0").read_text()) == starts


@pytest.mark.parametrize(
    ("sent", "ignored"),
    [*(([number], False) for number in OTHER_SIGNALS), ([signal.SIGHUP, signal.SIGTERM], True)],
)
def test_the_local_launcher_passes_a_signal_on_unless_it_is_ignored(tmp_path, sent, ignored):
    task = """
for number in signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU, signal.SIGTERM:
    signal.signal(number, lambda number, _: (os.write(1, b"%d\\n" % number), os._exit(75)))
print("ready", flush=True)  # a signal may come before this returns, so its handler cannot print
time.sleep(60)
"""
    before = signal.signal(sent[0], signal.SIG_IGN if ignored else signal.SIG_DFL)
    try:
        launcher = launch_stand_ins(tmp_path, [task])
    finally:
        signal.signal(sent[0], before)
    with launcher:
        assert launcher.stdout.readline() == "ready\n"
        for number in sent:
            launcher.send_signal(number)
        assert int(launcher.stdout.readline()) == sent[-1]
    assert launcher.returncode == 75


def test_the_saved_step_is_found_from_the_trainers_own_flags(tmp_path):
    for name in ("9", "20", "30.partial", "40.damaged"):
        (tmp_path / "runs/quickstart/checkpoints" / name).mkdir(parents=True)
    assert python("-m", "jaxlm.cli.saved_step", *ENDLESS, cwd=tmp_path).stdout == "20\n"


@pytest.mark.parametrize(
    ("exit_code", "is_evicted", "action"),
    [
        (2, False, "FailJobSet"),
        (75, False, "RestartJobSetAndIgnoreMaxRestarts"),
        (137, True, "RestartJobSetAndIgnoreMaxRestarts"),
        *((code, False, "RestartJobSet") for code in (1, 134, 137)),
    ],
)
def test_the_jobset_ends_on_a_refusal_alone_and_does_not_count_interruptions(exit_code, is_evicted, action):
    """The reasons and messages are those of Kubernetes' Job controller, and the matching is JobSet's."""
    reason, message = "BackoffLimitExceeded", "Job has reached the specified backoff limit"
    for rule in reversed(JOB["podFailurePolicy"]["rules"]):  # the first that matches holds
        assert rule["action"] == "FailJob"
        if exit_code in rule.get("onExitCodes", {}).get("values", []):
            reason = "PodFailurePolicy"
            message = f"Container c for pod a/b failed with exit code {exit_code} matching FailJob rule at index 0"
        if is_evicted and {"type": "DisruptionTarget", "status": "True"} in rule.get("onPodConditions", []):
            reason, message = "PodFailurePolicy", "Pod a/b has condition DisruptionTarget matching FailJob rule"
    actions = [
        rule["action"]
        for rule in JOBSET["spec"]["failurePolicy"]["rules"]
        if reason in rule["onJobFailureReasons"]
        and any(re.search(pattern, message) for pattern in rule.get("onJobFailureMessagePatterns", [""]))
    ]
    assert [*actions, "RestartJobSet"][0] == action


def test_the_jobsets_pods_have_what_nccl_needs_for_rdma():
    assert any(name.startswith("rdma/") for name in CONTAINER["resources"]["limits"])
    assert "IPC_LOCK" in CONTAINER["securityContext"]["capabilities"]["add"]
    (name,) = [mount["name"] for mount in CONTAINER["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    (volume,) = [each["emptyDir"] for each in JOB["template"]["spec"]["volumes"] if each["name"] == name]
    assert volume["medium"] == "Memory" and volume["sizeLimit"].endswith("Gi")


class Pods:
    """The manifest's container, run as the kubelet would, with a folder for its volume and loopback for its DNS."""

    def __init__(self, folder, job_uid, count, settings):
        self.folder, self.job_uid, self.count, self.settings = folder, job_uid, count, settings
        self.port = free_port()
        self.processes = {}

    def start(self, index):
        fields = {
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
            "metadata.labels['batch.kubernetes.io/job-name']": "jaxlm-hosts-0",
            "metadata.labels['batch.kubernetes.io/controller-uid']": self.job_uid,
            "metadata.labels['jobset.sigs.k8s.io/jobset-name']": "jaxlm",
        }
        variables = {
            each["name"]: each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            for each in CONTAINER["env"]
        }

        def here(text):
            text = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)
            text = text.replace(f"jaxlm-hosts-0-{index}.jaxlm:29500", f"127.0.0.{index + 1}:{self.port}")
            return text.replace("/shared", str(self.folder))

        assert CONTAINER["command"] == ["python", "-m", "jaxlm.main"]
        assert f"--num_processes={JOB['parallelism']}" in CONTAINER["args"] and JOB["completions"] == JOB["parallelism"]
        arguments = [*map(here, CONTAINER["args"]), *self.settings, f"--num_processes={self.count}"]
        assert f"--coordinator=127.0.0.{index + 1}:{self.port}" in arguments
        self.log(index).touch()
        own = os.environ | {name: here(value) for name, value in variables.items()}
        self.processes[index] = CONTEXT.Process(
            target=train, args=(arguments, self.log(index), 1, own, ""), daemon=True
        )
        self.processes[index].start()

    def log(self, index):
        return self.folder / f"{self.job_uid}.{index}.log"

    def until_said(self, index, text):
        deadline = time.monotonic() + 120
        while text not in self.log(index).read_text() and self.processes[index].is_alive():
            assert time.monotonic() < deadline, self.log(index).read_text()
            time.sleep(0.05)
        assert text in self.log(index).read_text()

    def statuses(self):
        for process in self.processes.values():
            process.join(120)
        return {index: process.exitcode for index, process in self.processes.items()}


def start_pods(folder, job_uid, count, present, stop_at, start_timeout):
    settings = [*SIX_STEPS, f"--config.train.stop_at={stop_at}", f"--config.cluster.start_timeout={start_timeout}"]
    pods = Pods(folder, job_uid, count, settings)
    for index in present:
        pods.start(index)
    return pods


def assert_losses_are_an_unbroken_runs(folder):
    got, want = rows(folder / "runs/d2048_L21"), rows(unbroken(folder, SIX_STEPS))
    np.testing.assert_allclose([row["loss"] for row in got], [row["loss"] for row in want], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.long
def test_a_jobset_goes_on_without_its_first_pod_and_takes_it_in_at_the_next_restart(tmp_path):
    short = start_pods(tmp_path, "first", 2, [1], stop_at=3, start_timeout=0.1)
    short.until_said(1, "Training on 1 of 2 processes. Missing: 0.")
    short.start(0)
    short.until_said(0, "is a spare")
    assert short.statuses() == {0: 0, 1: 0}
    assert start_pods(tmp_path, "second", 2, [0, 1], stop_at=6, start_timeout=60).statuses() == {0: 0, 1: 0}
    assert read_record(tmp_path / "runs/d2048_L21")[0].mesh.data == 2
    assert_losses_are_an_unbroken_runs(tmp_path)


@pytest.mark.long
def test_of_three_pods_left_two_train_under_a_new_coordinator_and_one_is_a_spare(tmp_path):
    assert set(start_pods(tmp_path, "first", 4, range(4), stop_at=3, start_timeout=60).statuses().values()) == {0}
    short = start_pods(tmp_path, "second", 4, [1, 2, 3], stop_at=6, start_timeout=10)
    short.until_said(1, "Training on 2 of 4 processes. Missing: 0. Spares: 3.")
    assert short.statuses() == {1: 0, 2: 0, 3: 0}
    assert_losses_are_an_unbroken_runs(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(
    ("victim", "number", "statuses"),
    [(1, signal.SIGTERM, {0: 75, 1: 75}), (1, signal.SIGKILL, {0: 1, 1: -9}), (0, signal.SIGTERM, {0: 75, 1: 75})],
)
def test_a_spare_ends_with_the_run_and_on_a_signal(tmp_path, victim, number, statuses):
    pods = Pods(
        tmp_path, "first", 2, [*ENDLESS, "--config.cluster.start_timeout=0.1", "--config.cluster.peer_timeout=5"]
    )
    pods.start(1)
    pods.until_said(1, "step 2/")
    pods.start(0)
    pods.until_said(0, "is a spare")
    os.kill(pods.processes[victim].pid, number)
    pods.processes[0].join(60)
    if victim == 0:  # as the Job controller does once a pod has failed
        pods.processes[1].terminate()
    assert pods.statuses() == statuses


@pytest.mark.long
@pytest.mark.parametrize(("present", "status"), [([1, 2], 1), ([0, 1, 2], 2)])
def test_a_model_that_does_not_fit_is_final_only_with_all_the_hosts(tmp_path, present, status):
    wide = flags(model=dict(width=2**17, layers=8), cluster=dict(start_timeout=10))
    pods = Pods(tmp_path, "first", 3, wide)
    for index in present:
        pods.start(index)
    assert set(pods.statuses().values()) == {status}
    assert "does not fit in memory" in pods.log(present[0]).read_text()
