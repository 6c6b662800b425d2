"""Whole runs that nobody watches: a signal during the start-up, a mixture of 200 sources, and a very long log.

    python -m benchmarks.unattended [signals] [sources] [rows] [--count=N]

It exits with 1 if a target is missed. Times are the process's CPU time, so that a busy machine changes them little.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.compiled import Figure

TINY = {"model.width": 32, "model.layers": 1, "model.heads": 2, "data.seq_len": 16, "data.train": "synthetic"}
TINY |= {"train.global_batch": 4, "train.log_every": 1, "eval.every": 0}
SOURCES = 200
ROWS = 500_000
MIXTURE = """
import glob, jaxlm
def get_config():
    config = jaxlm.load_config("quickstart")
    files = sorted(glob.glob("{folder}/*.jsonl"))
    config.data.mixture = tuple(dict(name=f"source{{i}}", path=file, weight=1.0) for i, file in enumerate(files))
    config.data.split = "80,20,0"
    return config
"""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def train_command(workdir: Path, settings: dict[str, object], config: object = "quickstart") -> list[str]:
    overrides = [f"--config.{key}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "jaxlm.main", f"--config={config}", f"--workdir={workdir}", *overrides]


def cost_of(command: list[str]) -> Cost:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} ended with {process.returncode}.")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10)


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def handles_sigterm(pid: int) -> bool:
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return bool(int(caught, 16) >> (signal.SIGTERM - 1) & 1)


def signals(folder: Path, count: int) -> list[Figure]:
    """Each start goes on in the folder that the one before left, and compiles anew."""
    endless = TINY | {"train.steps": 10**6}
    cold = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=cold)
    with subprocess.Popen(train_command(folder / "whole", endless), **options) as process:
        next(line for line in process.stdout if line.startswith("step 1/"))
        start_up = cpu_seconds(process.pid)
        process.kill()

    rng = random.Random(0)
    clean = 0
    unguarded = []
    waits = []
    for turn in range(count):
        moment = start_up * (turn + rng.random()) / count
        with subprocess.Popen(train_command(folder / "run", endless), **options) as process:
            while not handles_sigterm(process.pid):
                time.sleep(0.001)
            unguarded.append(cpu_seconds(process.pid))
            while cpu_seconds(process.pid) < moment:
                time.sleep(0.005)
            process.terminate()
            sent = time.monotonic()
            try:
                said = process.communicate(timeout=60)[0]
            except subprocess.TimeoutExpired:
                process.kill()
                said = "The run went on."
        if "before its first step" in said:
            waits.append(time.monotonic() - sent)
        if process.returncode == 75 and "Traceback" not in said:
            clean += 1
        else:
            print(f"SIGTERM after {moment:.2f} s gave {process.returncode}: {said[-2000:]}")
    cost_of(train_command(folder / "run", endless | {"stop.every": 2}))
    return [
        Figure(f"of {count} signals, ended with 75 and no traceback", clean, low=count),
        Figure("of those, before the first step", len(waits), low=count // 2),
        Figure("longest wait for such an exit, s by the clock", max(waits), high=10),
        Figure("until the handlers are in place, s", max(unguarded), high=0.2),
    ]


def sources(folder: Path, _count: int) -> list[Figure]:
    for number in range(SOURCES):
        lines = (json.dumps({"text": f"Line {line} of source {number}, with a few more words."}) for line in range(40))
        (folder / f"{number}.jsonl").write_text("\n".join(lines) + "\n")
    (folder / "mixture.py").write_text(MIXTURE.format(folder=folder))
    settings = TINY | {"train.steps": 4, "eval.every": 2, "eval.batches": 1}
    del settings["data.train"]
    cost_of(train_command(folder / "run", settings, folder / "mixture.py"))
    report = cost_of([sys.executable, "-m", "jaxlm", "report", f"{folder}/run", f"--out={folder}/report.html"])
    page = (folder / "run/report.html").read_text()
    return [
        Figure("sources in the run's own report", sum(f'"source{i}"' in page for i in range(SOURCES)), low=SOURCES),
        Figure(f"a report on {SOURCES} sources, s", report.seconds, high=5),
    ]


def rows(folder: Path, _count: int) -> list[Figure]:
    """Two copies of a run resume alike, but one has its first row 500,000 times."""
    settings = TINY | {"train.steps": 100, "stop.every": 2}
    cost_of(train_command(folder / "short", settings))
    cost_of(train_command(folder / "short", settings))  # fills the compile cache for a resume
    shutil.copytree(folder / "short", folder / "long")
    first, *rest = (folder / "short/metrics.jsonl").read_text().splitlines(keepends=True)
    with (folder / "long/metrics.jsonl").open("w") as log:
        log.writelines(first for _ in range(ROWS))
        log.writelines(rest)
    short = cost_of(train_command(folder / "short", settings))
    unread = cost_of(train_command(folder / "long", settings))
    long = cost_of(train_command(folder / "long", settings))
    return [
        Figure("a resume with a short log, and its report, s", short.seconds),
        Figure("its memory, MiB", short.mebibytes),
        Figure(f"with {ROWS:,} rows, s", long.seconds, high=1.25 * short.seconds),
        Figure("its memory, MiB", long.mebibytes, high=short.mebibytes + 50),
        Figure("if no report has read those rows before, s", unread.seconds, high=short.seconds + 8),
        Figure("its memory, MiB", unread.mebibytes, high=short.mebibytes + 50),
    ]


def main() -> int:
    trials = {"signals": signals, "sources": sources, "rows": rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(trials))
    parser.add_argument("--count", type=int, default=30, help="of signals")
    args = parser.parse_args()
    has_missed = False
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(JAX_PLATFORMS="cpu", JAXLM_CACHE=f"{folder}/cache")
            for name, value, low, high in trials[part](Path(folder), args.count):
                is_met = low <= value <= high
                print(f"{name:<52}{value:>10,.2f}  {'ok' if is_met else 'MISSED'} ({low:g} to {high:g})", flush=True)
                has_missed |= not is_met
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
