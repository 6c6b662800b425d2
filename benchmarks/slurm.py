"""Does a run come through what Slurm does to it? launch/slurm.sh on a real Slurm, whose nodes are all on loopback.

    python -m benchmarks.slurm [requeue] [fewer_hosts] [statuses]

It needs root, and Debian's slurm-wlm and munge. It exits with 1 if a trial fails.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.processes import Trainers, free_port

ROOT = Path(__file__).parents[1]
SETTINGS = {
    "model": dict(width=32, layers=1, heads=2),
    "data": dict(seq_len=32),
    "schedule": dict(kind="constant"),
    "precision": dict(compute="float32"),
    "train": dict(global_batch=8, log_every=1),  # 1, 2 or 4 hosts can share the batch, and 3 cannot
    "checkpoint": dict(every=1),
    "eval": dict(every=0),
}
ROUNDING = 1e-4  # of a loss, which another batch would move by far more


def flags(steps: int) -> list[str]:
    keys = [f"--config.{section}.{key}={x}" for section, each in SETTINGS.items() for key, x in each.items()]
    return ["--config=quickstart", *keys, f"--config.train.steps={steps}"]


def logged(workdir: Path, having: str) -> list[dict[str, Any]]:
    file = workdir / "metrics.jsonl"
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [row for row in map(json.loads, whole_lines) if having in row]


def events(workdir: Path, kind: str) -> list[dict[str, Any]]:
    return [row for row in logged(workdir, "event") if row["event"] == kind]


def free_ports(count: int) -> int:
    """The first of that many in a row."""
    while True:
        first = free_port()
        with contextlib.ExitStack() as probes, contextlib.suppress(OSError, OverflowError):
            for port in range(first, first + count):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


class Slurm:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        own = dict(SLURM_CONF=f"{folder}/slurm.conf", JAXLM_PYTHON=sys.executable, PYTHONPATH=str(ROOT))
        self.environment = os.environ | own | dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")

    def run(self, *command: str | Path) -> str:
        done = subprocess.run(command, env=self.environment, cwd=self.folder, capture_output=True, text=True)
        return done.stdout.strip()

    def submit(self, options: Sequence[str], arguments: Sequence[str]) -> str:
        return self.run("sbatch", "--parsable", *options, ROOT / "launch/slurm.sh", *arguments)

    def field(self, job: str, name: str) -> str:
        return re.findall(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job))[0]

    def output(self, job: str) -> str:
        return (self.folder / f"slurm-{job}.out").read_text()

    def until(self, holds: Callable[[], object], seconds: float = 240) -> None:
        deadline = time.monotonic() + seconds
        while not holds():
            if time.monotonic() > deadline:
                raise TimeoutError("\n".join(log.read_text()[-3000:] for log in self.folder.glob("*.out")))
            time.sleep(0.2)

    def until_ended(self, job: str) -> str:
        """The job's last state."""
        self.until(lambda: self.field(job, "JobState") not in ("PENDING", "RUNNING", "COMPLETING"))
        return self.field(job, "JobState")

    def until_saved_after(self, resumes: int, workdir: Path) -> None:
        """Until the run, resumed that often, has saved a further step."""

        def has_saved() -> bool:
            starts = [0, *(event["step"] for event in events(workdir, "resume"))]
            saved = [int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal()]
            return len(starts) > resumes and max(saved, default=0) > starts[resumes]

        self.until(has_saved)

    def lose_node(self, node: str) -> None:
        """Its tasks die with no warning, and then the controller learns of it."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                variables = process.environ() if "jaxlm.main" in process.cmdline() else {}
                is_ours = variables.get("SLURM_CONF") == self.environment["SLURM_CONF"]
                if is_ours and variables.get("SLURMD_NODENAME") == node and "SLURM_STEP_ID" in variables:
                    process.send_signal(signal.SIGKILL)
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")


@contextlib.contextmanager
def running_slurm(folder: Path, nodes: int = 1) -> Iterator[Slurm]:
    """The folder's path must be short, since it holds a socket."""
    slurm = Slurm(folder)
    command = [ROOT / "launch/one_node_slurm.sh", folder, str(free_ports(nodes + 1)), str(nodes)]
    with (folder / "daemons.out").open("w") as log:
        daemons = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        slurm.until((folder / "munge.socket").exists, 30)  # by then slurm.conf is whole
        try:
            slurm.until(lambda: slurm.run("sinfo", "-h", "-p", "main", "-o", "%D %t") == f"{nodes} idle")
            yield slurm
        finally:
            slurm.run("scancel", "--user=root")
            slurm.until(lambda: not slurm.run("squeue", "-h"), 90)
    finally:
        daemons.terminate()
        daemons.wait()


def preempt_and_warn(folder: Path, workdir: Path, command: Sequence[str]) -> list[str]:
    """Takes a run on one node through a pre-emption and a time limit's signal to its end. It returns the faults."""
    with running_slurm(folder) as slurm:
        job = slurm.submit([], [*command, f"--workdir={workdir}"])
        slurm.until_saved_after(0, workdir)
        slurm.run("sbatch", "--partition=urgent", "--exclusive", "--wrap=true")
        slurm.until_saved_after(1, workdir)
        slurm.run("scancel", "--signal=USR1", job)
        state = slurm.until_ended(job)
    reasons = [event["reason"] for event in events(workdir, "stop")]
    faults = [f"the job ended as {state}"] * (state != "COMPLETED")
    return faults + [f"it stopped because {reasons}"] * (reasons != ["it got SIGTERM", "it got SIGUSR1"])


def unbroken(folder: Path, command: Sequence[str]) -> Path:
    run = Trainers(folder / "unbroken", [*command, "--config.checkpoint.every=1000000"])
    if run.wait() != [0]:
        raise RuntimeError(run.said())
    return folder / "unbroken"


def requeue(folder: Path) -> dict[str, Any]:
    from benchmarks.trials import result_of

    faults = preempt_and_warn(folder, folder / "run", flags(60))
    is_same = result_of(folder / "run") == result_of(unbroken(folder, flags(60)))
    return {"bit_for_bit": is_same, "faults": faults + ["another result"] * (not is_same)}


def fewer_hosts(folder: Path) -> dict[str, Any]:
    """Four nodes lose the one that runs the script and coordinates. It is back before the time limit's warning."""
    workdir = folder / "run"
    endless = flags(10**6)
    sizes = []
    with running_slurm(folder, 4) as slurm:
        job = slurm.submit(["--nodes=2-4", "--time=60"], [*endless, "--min_processes=2", f"--workdir={workdir}"])

        def train_a_little() -> None:
            slurm.until_saved_after(len(sizes), workdir)
            mesh = json.loads((workdir / "config.json").read_text())["mesh"]
            sizes.append({"nodes": int(slurm.field(job, "NumNodes")), "training": mesh["data"]})

        train_a_little()
        lost = slurm.field(job, "BatchHost")
        slurm.lose_node(lost)
        train_a_little()
        slurm.run("scontrol", "update", f"NodeName={lost}", "State=RESUME")
        restarts = slurm.field(job, "Restarts")
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # Slurm warns within 30 s
        slurm.until(lambda: slurm.field(job, "Restarts") != restarts)
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        train_a_little()
        slurm.run("scancel", job)
        state = slurm.until_ended(job)
        warned = slurm.output(job).count("ended with status 75")

    got = logged(workdir, "loss")
    want = logged(unbroken(folder, [*endless, f"--config.train.stop_at={got[-1]['step']}"]), "loss")
    gap = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(got, want, strict=False))
    checks = {
        "other sizes": [list(size.values()) for size in sizes] == [[4, 4], [3, 2], [4, 4]],
        "no stop at the warning": any("SIGUSR1" in event["reason"] for event in events(workdir, "stop")),
        "a task did not end with 75 at the warning or the cancel": warned >= 3 + 4,
        f"the cancelled job ended as {state}": state == "CANCELLED",
        "other steps": [row["step"] for row in got] == [row["step"] for row in want],
        "other losses": gap <= ROUNDING,
    }
    faults = [fault for fault, holds in checks.items() if not holds]
    return {"sizes": sizes, "steps": len(got), "largest_loss_gap": gap, "faults": faults}


class Case(NamedTuple):
    """A job whose tasks are shell commands, which can abort or freeze on cue. Once `starts` are over, they succeed."""

    tasks: tuple[str, ...]
    starts: int
    state: str
    restarts: int
    minutes: int = 60


SAVE = "mkdir -p $run/checkpoints/$((start * 10 + 10))"
CASES = {
    "an abort is tried again": Case(("exit 0", "kill -ABRT $$"), 1, "COMPLETED", 1),
    "an abort hides no refusal": Case(("exit 2", "kill -ABRT $$"), 1, "FAILED", 0),
    "a kill hides no interruption, which is no failure": Case(("exit 75", "kill -KILL $$"), 2, "COMPLETED", 2),
    "failures without progress end the job": Case(("exit 1",), 3, "FAILED", 1),
    "failures with progress do not": Case((f"{SAVE}; exit 1",), 3, "COMPLETED", 3),
    "a frozen task is left behind": Case(("exit 1", "kill -STOP $$"), 1, "COMPLETED", 1),
    "a task that ignores the time limit is requeued": Case(("trap '' USR1; sleep 600",), 1, "COMPLETED", 1, minutes=1),
}
STAND_IN = """#!/bin/bash
[ "$2" = jaxlm.main ] || exec {python} "$@"
start=${{SLURM_RESTART_COUNT:-0}} run=${{4#--workdir=}}
((start >= {starts})) && exit 0
tasks=({tasks})
eval "${{tasks[SLURM_PROCID]}}"
"""


def statuses(folder: Path) -> dict[str, Any]:
    """What the script makes of each way in which tasks end, with one failure allowed."""
    faults = []
    with running_slurm(folder, sum(len(case.tasks) for case in CASES.values())) as slurm:
        jobs = {}
        for number, (name, case) in enumerate(CASES.items()):
            stand_in = folder / f"python{number}"
            stand_in.write_text(
                STAND_IN.format(python=sys.executable, starts=case.starts, tasks=shlex.join(case.tasks))
            )
            stand_in.chmod(0o755)
            options = [f"--nodes={len(case.tasks)}", f"--time={case.minutes}"]
            options.append(f"--export=ALL,JAXLM_PYTHON={stand_in},JAXLM_MAX_FAILURES=1")
            jobs[name] = slurm.submit(options, ["--config=quickstart", f"--workdir={folder}/run{number}"])
        for name, job in jobs.items():
            got = (slurm.until_ended(job), int(slurm.field(job, "Restarts")))
            if got != (CASES[name].state, CASES[name].restarts):
                faults.append(f"{name}: {got}. {slurm.output(job)[-1000:]}")
    return {"cases": len(CASES), "faults": faults}


TRIALS = {"requeue": requeue, "fewer_hosts": fewer_hosts, "statuses": statuses}


def run_trial(name: str) -> bool:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        result = TRIALS[name](Path(folder))
    print(name, json.dumps(result | {"seconds": round(time.monotonic() - began)}), flush=True)
    return not result["faults"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(TRIALS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(TRIALS):
        parser.error(f"there is no trial {unknown.pop()}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    with ThreadPoolExecutor() as pool:  # each has a Slurm of its own, and spends much of its time waiting for it
        return int(not all(list(pool.map(run_trial, parts))))


if __name__ == "__main__":
    sys.exit(main())
