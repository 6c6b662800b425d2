"""Does a run come through a slow and a frozen mirror? On a real S3 server, with 1 and 2 processes.

    python -m benchmarks.mirror

It needs SeaweedFS's `weed` on the path, and exits with 1 if a trial fails.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import fsspec

from benchmarks.processes import Trainers
from benchmarks.s3 import Line, environment_for, s3_server
from benchmarks.trials import flags, result_of
from jaxlm.checkpoint.integrity import MANIFEST, Damaged, verify_checkpoint
from jaxlm.checkpoint.upload import is_data_file

STEPS = 260
PAUSE_AT = 250  # the run on the empty disk takes the rest
SAVING = ["--config.checkpoint.every=1000", "--config.checkpoint.extra_steps=(2,)", "--config.checkpoint.keep=2"]
SIZE = ["--config.model.width=128", "--config.model.vocab_size=259"]  # a checkpoint has about 4 MB
COMMAND = [*flags(STEPS), *SAVING, *SIZE, "--config.data.train=synthetic"]
SLOW = 300_000  # bytes a second, for each host
EXIT_SECONDS = 15  # from a signal, with the save. Slurm's KillWait is 30 s.
TAKES_SLOW_STEPS = """
import time
from jaxlm.data.sampling.batches import TrainingBatches as Batches
Batches.batch = lambda *args, plain=Batches.batch: time.sleep(0.2) or plain(*args)
"""


class Trial:
    def __init__(self, folder: Path, server: subprocess.Popen[bytes], port: int, processes: int) -> None:
        self.folder = folder
        self.server = server
        self.processes = processes
        self.root = f"bucket/run{processes}"
        self.fs = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        self.lines = [Line(port) for _ in range(processes)]
        self.figures: dict[str, Any] = {"processes": processes}
        self.faults: list[str] = []
        self.there_at_start: set[str] = set()

    def require(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def start(self, bytes_per_second: float, stop_at: int | None = PAUSE_AT, prelude: str = "") -> Trainers:
        # Of an upload that is cut off before its first byte, SeaweedFS makes an empty file, which must be sent again.
        there = self.fs.find(self.root, detail=True)
        self.there_at_start = {path for path, info in there.items() if is_data_file(path) and info["size"]}
        preludes = {}
        for index, line in enumerate(self.lines):
            line.bytes_per_second = bytes_per_second
            line.requests.clear()
            preludes[index] = f"import os; os.environ.update({environment_for(line.port)})\n{prelude}"
        command = [*COMMAND, f"--config.checkpoint.mirror=s3://{self.root}", f"--config.train.stop_at={stop_at}"]
        return Trainers(self.folder / "run", command, self.processes, prelude=preludes)

    def data_files(self, method: str) -> list[set[str]]:
        """Those that each process has asked for since its start."""
        return [{path for verb, path in line.requests if verb == method and is_data_file(path)} for line in self.lines]

    def ends_with(self, run: Trainers, status: int, when: str) -> None:
        statuses = run.wait()
        self.require(set(statuses) == {status}, f"{when}: statuses {statuses}, after {run.said()[-500:]}")
        self.require(not any("Traceback" in run.said(i) for i in range(self.processes)), f"{when}: a traceback")
        again = self.there_at_start & set().union(*self.data_files("PUT"))
        self.require(not again, f"{when}: sent again {again}")

    def stop(self, run: Trainers, when: str) -> None:
        began = time.monotonic()
        run.signal(self.processes - 1, signal.SIGTERM)
        self.ends_with(run, 75, when)
        seconds = time.monotonic() - began
        self.figures[f"seconds to exit, {when}"] = round(seconds, 1)
        self.require("The same command uploads" in run.said(), f"{when}: the upload had ended")
        self.require(seconds < EXIT_SECONDS, f"{when}: the exit was held up")

    def check_the_mirror(self) -> list[str]:
        """Each checkpoint that counts there must be whole. Returns the steps whose upload is unfinished."""
        copy = self.folder / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        self.fs.get(f"{self.root}/checkpoints/", str(copy), recursive=True)
        for manifest in copy.glob(f"*/{MANIFEST}"):
            try:
                verify_checkpoint(manifest.parent)
            except Damaged as error:
                self.faults.append(str(error))
        return [path.name for path in copy.iterdir() if any(path.rglob("d/*")) and not (path / MANIFEST).exists()]

    def freeze_the_server_while_training(self) -> None:
        run = self.start(SLOW, prelude=TAKES_SLOW_STEPS)
        run.until(lambda: len(self.data_files("PUT")[0]) > 1)  # so one has arrived
        self.server.send_signal(signal.SIGSTOP)
        try:
            self.stop(run, "server frozen")
        finally:
            self.server.send_signal(signal.SIGCONT)
        self.require(self.check_the_mirror(), "the server was not frozen in mid-upload")

    def stop_the_last_upload(self) -> None:
        run = self.start(SLOW)
        run.until(lambda: f"stopped at step {PAUSE_AT}" in run.said())
        run.until(lambda: all(self.data_files("PUT")))
        self.require(all(self.data_files("PUT")), "a process uploaded nothing")
        self.stop(run, "last upload slow")
        self.check_the_mirror()

    def upload_the_rest(self) -> None:
        self.ends_with(self.start(float("inf")), 0, "uploading the rest")
        self.require(not self.check_the_mirror(), "an upload was left unfinished")

    def resume_on_an_empty_disk(self) -> None:
        shutil.rmtree(self.folder / "run")
        run = self.start(float("inf"), stop_at=None)
        self.ends_with(run, 0, "on an empty disk")
        self.require(f"Fetching the checkpoint of step {PAUSE_AT}" in run.said(), "it did not take the newest")
        fetched = self.data_files("GET")
        self.figures["data files fetched by each"] = [len(files) for files in fetched]
        self.require(all(fetched) and sum(map(len, fetched)) == len(set().union(*fetched)), "the fetch was not shared")
        self.ends_with(Trainers(self.folder / "whole", COMMAND, self.processes), 0, "unbroken")
        self.require(result_of(self.folder / "run") == result_of(self.folder / "whole"), "another result")


def main() -> int:
    os.environ["JAX_PLATFORMS"] = "cpu"
    failed = False
    with tempfile.TemporaryDirectory() as name, s3_server(Path(name, "server")) as (server, port):
        os.environ.update(environment_for(port))
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir("bucket")
        for processes in (1, 2):
            folder = Path(name, str(processes))
            folder.mkdir()
            trial = Trial(folder, server, port, processes)
            trial.freeze_the_server_while_training()
            trial.stop_the_last_upload()
            trial.upload_the_rest()
            trial.resume_on_an_empty_disk()
            print("mirror", json.dumps(trial.figures | {"faults": trial.faults}), flush=True)
            failed = failed or bool(trial.faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
