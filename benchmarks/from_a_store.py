"""Does a corpus get into a real S3 server, and a run come through that server's faults?

    python -m benchmarks.from_a_store [array] [outage] [signal] [refusals]

array     A Slurm array prepares it, with one task killed, and two processes train on it with a local run's losses.
outage    The server refuses connections for a minute, and is then frozen for another. The losses are the same.
signal    SIGTERM comes during each kind of outage. The run saves, ends promptly, and later goes on.
refusals  A denied bucket, a missing one, wrong keys and a wrong endpoint are each named before training.

It needs SeaweedFS's `weed` on the path, and `array` needs root and Debian's slurm-wlm and munge. It exits with 1 if a
trial fails. One does if a key is in any of its logs or files.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import psutil

from benchmarks.delay import delaying
from benchmarks.processes import Trainers, free_port
from benchmarks.s3 import KEYS, STRANGERS_KEYS, environment_for, s3_server
from benchmarks.slurm import ROOT, Slurm, flags, logged, running_slurm
from jaxlm.main import run_command

STEPS = 60
SHARES = 3
FILES = 12
AWAY_SECONDS = 60
EXIT_SECONDS = 25  # from a signal, with the save. Slurm's KillWait is 30 s.
WRONG_KEYS = {"AWS_ACCESS_KEY_ID": "a-wrong-id", "AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}
# Without it, the run could end before the server goes away. The file `limit` says how many batches may be read.
HOLDS_STEPS = """
import pathlib, time
from jaxlm.data.sampling.batches import TrainingBatches as Batches

def batch(self, step, rows=None, plain=Batches.batch):
    while step >= int(pathlib.Path({limit!r}).read_text() or 0):
        time.sleep(0.05)
    return plain(self, step, rows)

Batches.batch = batch
"""


def write_raw(folder: Path, records: int) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(FILES):
        texts = (rng.bytes(size).hex() for size in rng.integers(10, 200, records))
        (folder / f"part {number:02}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def losses(workdir: Path) -> list[tuple[int, float]]:
    return [(row["step"], row["loss"]) for row in logged(workdir, "loss")]


class Trial:
    """The server is reached through a proxy, whose port refuses connections once it has gone."""

    def __init__(self, folder: Path, server: subprocess.Popen[bytes], server_port: int) -> None:
        self.folder = folder
        self.server = server
        self.ports = (free_port(), server_port)
        self.proxy = contextlib.ExitStack()
        self.fs = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        self.figures: dict[str, Any] = {}
        self.faults: list[str] = []

    def require(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def prepare_here(self, out: str, *more: str) -> None:
        command = ["prepare", str(self.folder / "raw"), "--tokenizer=bytes", f"--out={self.folder / out}", *more]
        self.require(run_command(command) == 0, "it could not be prepared on the disk")

    def put_corpus(self) -> None:
        write_raw(self.folder / "raw", 100)
        self.prepare_here("local", "--shard=0/1", "--workers=1")
        self.fs.put(str(self.folder / "local.shards"), "bucket/corpus.shards", recursive=True)

    def train(self, name: str, data: object, processes: int = 1, is_held: bool = False, **variables: str) -> Trainers:
        prelude = f"import os; os.environ.update({environment_for(self.ports[0]) | variables})\n"
        prelude += HOLDS_STEPS.format(limit=str(self.folder / "limit")) if is_held else ""
        command = [*flags(STEPS), "--config.checkpoint.every=1000", f"--config.data.train={data}"]
        return Trainers(self.folder / name, command, processes, prelude=dict.fromkeys(range(processes), prelude))

    def allow(self, steps: int) -> None:
        (self.folder / "limit").write_text(str(steps))

    def ends_with(self, run: Trainers, status: int, when: str) -> None:
        statuses = run.wait(600)
        self.require(set(statuses) == {status}, f"{when}: statuses {statuses}, after {run.said()[-500:]}")
        self.require(not any("Traceback" in log.read_text() for log in run.logs), f"{when}: a traceback")

    def compare_with_a_local_run(self, processes: int) -> None:
        self.ends_with(self.train("on the disk", self.folder / "local", processes), 0, "on the disk")
        got = losses(self.folder / "run")
        self.require(len(got) == STEPS and got == losses(self.folder / "on the disk"), "other losses")

    def connect(self) -> None:
        self.proxy.enter_context(delaying(*self.ports, 0))

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        self.proxy.close()
        yield
        self.connect()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.server.send_signal(signal.SIGSTOP)
        yield
        self.server.send_signal(signal.SIGCONT)

    def look_for_keys(self) -> None:
        keys = [key.encode() for each in (KEYS, STRANGERS_KEYS, WRONG_KEYS) for key in each.values()]
        for file in self.folder.rglob("*"):
            # Slurm keeps each job's environment.
            if file.is_file() and file.relative_to(self.folder).parts[0] not in ("state", "spool"):
                self.require(not any(key in file.read_bytes() for key in keys), f"a key is in {file}")


def find_share(slurm: Slurm, share: int) -> psutil.Process | None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_share = f"--shard={share}/{SHARES}" in process.cmdline()
            if is_share and process.environ().get("SLURM_CONF") == slurm.environment["SLURM_CONF"]:
                return process
    return None


def array(trial: Trial) -> None:
    """The last share is left out at first, and then submitted alone."""
    out = "s3://bucket/it's a $(corpus)"
    write_raw(trial.folder / "raw", 20_000)
    trial.fs.put(str(trial.folder / "raw"), "bucket/raw", recursive=True)

    def made(share: int) -> dict[str, Any]:
        infos = (info for info in trial.fs.find(f"{out}.shards", detail=True).values() if info["name"].endswith(".idx"))
        return {
            info["name"]: info["LastModified"] for info in infos if int(Path(info["name"]).name[:6]) % SHARES == share
        }

    with running_slurm(trial.folder) as slurm:

        def submit(indices: str) -> str:
            arguments = [str(SHARES), "s3://bucket/raw", "--tokenizer=bytes", f"--out={out}"]
            return slurm.run("sbatch", "--parsable", f"--array={indices}", ROOT / "launch/prepare.sh", *arguments)

        job = submit("0-1")
        slurm.until(lambda: made(1))
        victim = find_share(slurm, 1)
        assert victim
        victim.kill()
        before = made(1)
        trial.figures["shards of the task when killed"] = f"{len(before)} of {FILES // SHARES}"
        slurm.until(lambda: not slurm.run("squeue", "-h"))
        ends = [[slurm.field(f"{job}_{share}", name) for name in ("JobState", "Restarts")] for share in (0, 1)]
        trial.require(ends == [["COMPLETED", "0"], ["COMPLETED", "1"]], f"the tasks ended as {ends}")
        trial.require(before.items() <= made(1).items(), "a finished shard was made again")
        early = trial.train("early", out)
        trial.ends_with(early, 2, "with a share unfinished")
        trial.require(f"--shard=2/{SHARES}" in early.said(), "the unfinished share was not named")
        trial.require(slurm.until_ended(submit("2")) == "COMPLETED", "the last share failed")
    trial.prepare_here("local")
    trial.ends_with(trial.train("run", out, 2), 0, "from the store")
    trial.compare_with_a_local_run(2)


def outage(trial: Trial) -> None:
    trial.put_corpus()
    trial.allow(20)
    run = trial.train("run", "s3://bucket/corpus", 2, is_held=True)
    for step, away in ((20, trial.refusing), (40, trial.frozen)):
        run.until(lambda: f"step {step - 2}/" in run.said(), 600)  # noqa: B023
        with away():
            said = len(run.said())
            trial.allow(step + 20)
            time.sleep(AWAY_SECONDS)
            trial.require(len(losses(trial.folder / "run")) <= step, f"{away.__name__}: the run did not wait")
            reasons = [line for line in run.said()[said:].splitlines() if "out of reach" in line]
            trial.require(reasons, f"{away.__name__}: the run did not say why it waits")
            trial.figures[away.__name__] = reasons
    trial.ends_with(run, 0, "after the outages")
    trial.compare_with_a_local_run(2)


def signal_in_an_outage(trial: Trial) -> None:
    """Two processes may be held up at different steps, so they do not save."""
    trial.put_corpus()
    for step, away, processes in ((20, trial.refusing, 1), (40, trial.frozen, 1), (20, trial.frozen, 2)):
        when = f"{away.__name__}, processes: {processes}"
        trial.allow(step)
        run = trial.train("run" if processes == 1 else "pair", "s3://bucket/corpus", processes, is_held=True)
        run.until(lambda: f"step {step - 2}/" in run.said(), 600)  # noqa: B023
        with away():
            trial.allow(STEPS)
            run.until(lambda: "out of reach" in run.said())  # noqa: B023
            began = time.monotonic()
            run.signal(processes - 1, signal.SIGTERM)
            trial.ends_with(run, 1, when)
            seconds = time.monotonic() - began
        trial.figures[f"seconds to exit, {when}"] = round(seconds, 1)
        trial.require(seconds < EXIT_SECONDS, f"{when}: the exit was held up")
        saved = [int(path.name) for path in trial.folder.glob("run/checkpoints/*") if path.name.isdecimal()]
        trial.require(processes > 1 or max(saved, default=0) >= step - 2, f"{when}: it saved {saved}")
    trial.ends_with(trial.train("run", "s3://bucket/corpus"), 0, "going on")
    trial.compare_with_a_local_run(1)


def refusals(trial: Trial) -> None:
    """A wrong endpoint cannot be told from a server that is away, so it ends with 1."""
    trial.put_corpus()
    cases = {
        "denied bucket": ("bucket", STRANGERS_KEYS, 2, "is denied"),
        "missing bucket": ("nowhere", {}, 2, "no bucket"),
        "wrong id": ("bucket", WRONG_KEYS, 2, "is denied"),
        "wrong secret": ("bucket", WRONG_KEYS | {"AWS_ACCESS_KEY_ID": KEYS["AWS_ACCESS_KEY_ID"]}, 2, "is denied"),
        "wrong endpoint": ("bucket", {}, 1, f"127.0.0.1:{trial.ports[0]}"),
    }
    for name, (bucket, variables, status, cause) in cases.items():
        with trial.refusing() if name == "wrong endpoint" else contextlib.nullcontext():
            run = trial.train(name, f"s3://{bucket}/corpus", **variables)
            trial.ends_with(run, status, name)
        trial.figures[name] = run.said().strip()
        trial.require(f"s3://{bucket}" in run.said() and cause in run.said(), f"{name}: it was not named")
        trial.require(not losses(trial.folder / name), f"{name}: it trained")


TRIALS: dict[str, Callable[[Trial], None]]
TRIALS = {"array": array, "outage": outage, "signal": signal_in_an_outage, "refusals": refusals}


def run_trial(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder, "server")) as (server, port):
        os.environ.update(environment_for(port), JAXLM_CACHE=f"{folder}/cache")
        Path(folder, "trial").mkdir()
        trial = Trial(Path(folder, "trial"), server, port)
        trial.fs.mkdir("bucket")
        with trial.proxy:
            trial.connect()
            TRIALS[name](trial)
        trial.look_for_keys()
    return trial.figures | {"faults": trial.faults}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(TRIALS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(TRIALS):
        parser.error(f"there is no trial {unknown.pop()}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    failed = False
    for name in parts:
        result = run_trial(name)
        print(name, json.dumps(result), flush=True)
        failed = failed or bool(result["faults"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
