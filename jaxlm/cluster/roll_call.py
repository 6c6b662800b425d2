"""Lets the processes that did start agree on who trains and who coordinates, before JAX's runtime can connect them.

They do so through files in `.roll_call/ATTEMPT/` of the run folder, with no locks:

    INDEX.json           a process is here: its address, its devices, and a token that no earlier process had
    closed/roll.json     those who were here when the roll closed; of many who rename a folder to `closed`, one succeeds
    closed/state         a count that the coordinator raises while it lives, and then the status that it ends with

The others are spares. They follow the run until it ends, so that a scheduler has their hosts at its next restart.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from jaxlm.base.errors import ConfigError, Interrupted, RunError, exit_status, some
from jaxlm.base.paths import write_whole
from jaxlm.cluster.host_count import HostRange, visible_devices, with_all_devices
from jaxlm.cluster.place import Place
from jaxlm.config.schema import Config

FOLDER = ".roll_call"
POLL_SECONDS = 0.5
KEEP_SECONDS = 24 * 3600  # after its last sign of life, an attempt's folder is deleted
SLURM_ATTEMPT = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")

Roll = dict[int, dict[str, Any]]  # each process's entry, by its index


def attempt_name() -> str:
    """The same in all the processes of one start, and another at each restart."""
    if name := os.environ.get("JAXLM_ATTEMPT"):
        return re.sub(r"[^\w-]", "_", name)
    if "SLURM_STEP_ID" in os.environ:
        return "-".join(os.environ.get(variable, "0") for variable in SLURM_ATTEMPT)
    raise ConfigError(
        "--min_processes must tell this start from earlier ones. Set JAXLM_ATTEMPT to one name on all the hosts, and "
        "to a new one at each start, as the files in launch/ do."
    )


def at_own_host(place: Place | None) -> Place | None:
    """Under srun all are given the first node as the coordinator, and any of them may have to take its part."""
    if place and place.index and "SLURM_STEP_ID" in os.environ:
        return replace(place, host=os.environ.get("SLURMD_NODENAME", place.host))
    return place


class RollCall:
    """One process's part in it. `place` has the address at which it would coordinate. With no `hosts`, all train."""

    def __init__(self, place: Place | None, hosts: HostRange | None, config: Config, workdir: Path) -> None:
        self.place = place
        self.hosts = hosts
        self.config = config
        self.workdir = workdir
        self.present = 1
        self.is_leading = False  # whether spares follow this process
        self.state_lock = threading.Lock()

    @contextlib.contextmanager
    def attending(self) -> Iterator[Place | None]:
        """Gives this process's place among those who train. A spare does not return, and exits as the run does."""
        if self.hosts is None:
            yield self.place
            return
        if self.place is None:
            self.hosts.choose(self.config, {0: visible_devices(0)})
            yield None
            return
        own = self.place.index
        self.folder = self.workdir / FOLDER / attempt_name()
        self.state_file = self.folder / "closed/state"
        token = uuid.uuid4().hex
        roll = self.answer(self.place, token)
        devices = {index: entry["devices"] for index, entry in roll.items()}
        self.present = len(with_all_devices(devices))
        members = self.hosts.choose(self.config, devices)
        if own not in members or roll[own]["token"] != token:
            self.stand_by(own, len(members))
        if own == members[0]:
            announce(roll, members, self.place.count)
            self.lead()
        first = roll[members[0]]
        with self.reporting_failure():
            yield Place(first["host"], first["port"], len(members), members.index(own)) if members[1:] else None
        self.report_end(0)

    def retry_if_more_may_fit(self) -> contextlib.AbstractContextManager[None]:
        return self.hosts.retry_if_more_may_fit(self.present) if self.hosts else contextlib.nullcontext()

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Tells the spares of a failure. One that ends several processes at once does not come by here."""
        try:
            yield
        except Interrupted:
            self.report_end(os.EX_TEMPFAIL)
            raise
        except Exception as error:
            self.report_end(exit_status(error))
            raise

    def answer(self, place: Place, token: str) -> Roll:
        """Waits for the roll to close: once all are here, or the first has waited for `cluster.start_timeout`."""
        entry = {"host": place.host, "port": place.port, "devices": visible_devices(place.index), "token": token}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / f"{place.index}.json", json.dumps(entry))
        deadline = time.monotonic() + self.config.cluster.start_timeout
        while "closed" not in (names := {path.name for path in self.folder.iterdir()}):
            here = [index for index in range(place.count) if f"{index}.json" in names]
            if len(here) == place.count or time.monotonic() > deadline:
                self.close(here, token)
            else:
                time.sleep(POLL_SECONDS)
        return {int(index): each for index, each in json.loads((self.folder / "closed/roll.json").read_text()).items()}

    def close(self, here: list[int], token: str) -> None:
        roll = {index: json.loads((self.folder / f"{index}.json").read_text()) for index in here}
        draft = self.folder / token
        draft.mkdir()
        write_whole(draft / "roll.json", json.dumps(roll))
        (draft / "state").touch()
        try:
            draft.rename(self.folder / "closed")
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not (self.folder / "closed").exists():
                raise

    def lead(self) -> None:
        def show_life() -> None:
            for beat in itertools.count():
                with self.state_lock, contextlib.suppress(OSError):
                    if not self.is_leading:
                        return
                    self.state_file.write_text(f"running {beat}\n")  # in place: NFS may cache what a name points to
                time.sleep(self.config.cluster.peer_timeout / 10)

        self.is_leading = True
        threading.Thread(target=show_life, name="roll call", daemon=True).start()
        for state in self.folder.parent.glob("*/closed/state"):
            with contextlib.suppress(OSError):
                if state.stat().st_mtime < time.time() - KEEP_SECONDS:
                    shutil.rmtree(state.parents[1])

    def report_end(self, status: int) -> None:
        with self.state_lock, contextlib.suppress(OSError):
            if self.is_leading:
                self.is_leading = False
                self.state_file.write_text(f"ended {status}\n")

    def stand_by(self, index: int, training: int) -> NoReturn:
        who = f"Process {index} on {socket.gethostname()}"
        print(f"{who} is a spare until the next restart. The run has {training} without it.", file=sys.stderr)
        last = ""
        silent_polls = 0  # not seconds, so that a file system that stalls for all of them ends nothing
        while silent_polls * POLL_SECONDS <= self.config.cluster.peer_timeout:
            state = last
            with contextlib.suppress(OSError):
                state = self.state_file.read_text()
            if ended := re.fullmatch(r"ended (\d+)\n", state):
                print(f"{who}, a spare, ends: attempt {self.folder.name} ended with {ended[1]}.", file=sys.stderr)
                raise SystemExit(int(ended[1]))
            silent_polls = silent_polls + 1 if state == last else 0
            last = state
            time.sleep(POLL_SECONDS)
        raise RunError(f"{who} is a spare, and the run has been silent for cluster.peer_timeout. Start it again.")


def announce(roll: Roll, members: list[int], count: int) -> None:
    if len(members) == count:
        return
    missing = some(str(index) for index in range(count) if index not in roll) or "none"
    spares = some(str(index) for index in sorted(roll) if index not in members) or "none"
    print(f"Training on {len(members)} of {count} processes. Missing: {missing}. Spares: {spares}.", flush=True)
