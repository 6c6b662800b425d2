"""What it costs a run's processes to agree, and how they take the loss of one. Real runs, on loopback.

    python -m benchmarks.coordination [overhead] [peers]

It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import Trainers
from benchmarks.trials import flags

STEPS = 200
TARGET_MS = 1.0
PEER_TIMEOUT = 12
# Times all that a step spends on the other processes, and counts the calls that it makes to JAX's service.
TIMES_COORDINATION = """
import threading, time
from jaxlm.cluster.runtime import Runtime
from jaxlm.training.hooks.control import Control
from jaxlm.training.hooks.recording import Heartbeat
seconds, calls = [], []
def timed(plain):
    def method(*args, **kwargs):
        began, before = time.perf_counter(), len(calls)
        result = plain(*args, **kwargs)
        if not Control.is_last:
            seconds.append((time.perf_counter() - began, len(calls) - before))
        return result
    return method
def counted(plain):
    return lambda *args: calls.append(args) or plain(*args)
def last(self):
    Control.is_last = self.meets_now = True
    print("coordination", sum(each for each, _ in seconds), sum(each for _, each in seconds), flush=True)
Control.is_last, Control.meet_at_this_step = False, last
Control.settle, Heartbeat.before_step = timed(Control.settle), timed(Heartbeat.before_step)
Runtime.barrier = counted(Runtime.barrier)
"""


def overhead(folder: Path, count: int, steps: int = STEPS) -> dict[str, Any]:
    """The mean over the steps before the last, in the process that spent the most."""
    command = [*flags(steps), "--config.checkpoint.every=0", "--config.cluster.start_timeout=120"]
    command.append("--config.cluster.peer_timeout=120")
    run = Trainers(folder / "run", command, count, prelude=dict.fromkeys(range(count), TIMES_COORDINATION))
    if set(run.wait(900)) != {0}:
        sys.exit(run.said())
    found = [re.search(r"coordination (\S+) (\d+)", run.said(index)) for index in range(count)]
    milliseconds = max(1000 * float(match[1]) / (steps - 1) for match in found)
    waits = max(int(match[2]) for match in found)
    faults = ["too slow"] * (milliseconds > TARGET_MS) + ["a step waited for another process"] * (waits > 0)
    return {"processes": count, "ms_per_step": round(milliseconds, 4), "barriers": waits, "faults": faults}


def lost_peer(folder: Path, count: int, victim: int, number: signal.Signals, mid_save: bool) -> dict[str, Any]:
    """The others must exit with 1 and name it, and the run must resume from its last checkpoint."""
    workdir = folder / "run"
    timeout = PEER_TIMEOUT if number == signal.SIGSTOP else 120  # a death is seen long before it
    run = Trainers(workdir, [*flags(10**6), f"--config.cluster.peer_timeout={timeout}"], count)
    if not run.until(lambda: "step 8/" in run.said()):
        sys.exit(run.said())
    run.until(lambda: any(workdir.glob("checkpoints/*.partial")) == mid_save)
    run.signal(victim, number)
    began = time.monotonic()
    others = [index for index in range(count) if index != victim]
    for index in others:
        run.processes[index].join(60)
    seconds = time.monotonic() - began
    statuses = run.wait(0)
    faults = [f"process {index} exited with {statuses[index]}" for index in others if statuses[index] != 1]
    named = re.compile(rf"Error: Process {victim} on \S+ has died, or is frozen")
    faults += [
        f"process {index} said: {run.said(index)[-500:]}" for index in others if not named.search(run.said(index))
    ]
    faults += ["too slow"] * (seconds > PEER_TIMEOUT)

    saved = max(int(path.name) for path in workdir.glob("checkpoints/*[0-9]"))
    again = Trainers(workdir, [*flags(10**6), f"--config.train.stop_at={saved + 1}"])
    if again.wait() != [0] or f"Resuming from the checkpoint of step {saved:,}." not in again.said():
        faults.append(f"no resume: {again.said()[-500:]}")
    return {
        "victim": victim,
        "signal": number.name,
        "mid_save": mid_save,
        "seconds": round(seconds, 1),
        "faults": faults,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["overhead", "peers"])
    os.environ["JAX_PLATFORMS"] = "cpu"
    losses = [
        (i, number, saves) for i in (0, 1) for number in (signal.SIGKILL, signal.SIGSTOP) for saves in (False, True)
    ]
    parts = {
        "overhead": [(overhead, count) for count in (2, 4, 8)],
        "peers": [(lost_peer, 2, *loss) for loss in losses]
        + [(lost_peer, 4, i, signal.SIGKILL, False) for i in (0, 2)],
    }
    failed = False
    for name in parser.parse_args().parts:
        for trial, *arguments in parts[name]:
            with tempfile.TemporaryDirectory() as folder:
                result = trial(Path(folder), *arguments)
            print(name, json.dumps(result), flush=True)
            failed = failed or bool(result["faults"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
