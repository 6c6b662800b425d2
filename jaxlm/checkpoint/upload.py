"""Sends a checkpoint's files to the mirror, from all the hosts at once.

Process 0 lists each one's share in a file of the run folder, which the others watch. Nobody waits for anybody: when
process 0 is through its own share, it sends whatever is still missing. So a host that is slow, or cannot reach the
mirror, costs only time.
"""

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from jaxlm.base.paths import write_whole
from jaxlm.checkpoint.integrity import MANIFEST
from jaxlm.checkpoint.remote import Remote
from jaxlm.checkpoint.sharing import balanced_shares
from jaxlm.cluster.peers import Peers

SHARES_FILE = ".upload.json"
WATCH_SECONDS = 1.0


def is_data_file(name: str) -> bool:
    """TensorStore keeps the arrays in files that it names by 128 random bits, and never changes.

    So one of that name and size in the mirror need not be sent again, and one that arrives late overwrites nothing.
    """
    return re.search("/d/[0-9a-f]{32}$", name) is not None


class Uploader:
    """A checkpoint's `folder` is relative to the run folder, and to the mirror."""

    def __init__(self, remote: Remote, workdir: Path, peers: Peers) -> None:
        self.remote = remote
        self.workdir = workdir
        self.peers = peers
        self.shares_file = workdir / SHARES_FILE
        self.withdraw_shares()  # a killed run's

    def send_files(self, folder: str, names: Collection[str]) -> None:
        """In process 0. Afterwards the mirror's folder has these files, and no manifest."""
        there = self.remote.sizes(folder)
        for name in sorted(there.keys() - names, key=lambda name: name != MANIFEST):
            self.remote.delete(f"{folder}/{name}")
        sizes = {name: (self.workdir / folder / name).stat().st_size for name in names}
        data = {name: size for name, size in sizes.items() if is_data_file(name) and there.get(name) != size}
        can_share = self.remote.is_folder or self.remote.is_object_store  # elsewhere two writers may spoil a file
        own, *others = balanced_shares(data, self.peers.count if can_share else 1)
        try:
            if others:
                self.offer_shares(folder, [own, *others])
            for name in (*own, *(name for name in names if not is_data_file(name))):
                self.remote.upload(f"{folder}/{name}", self.workdir / folder / name)
            if others:
                self.send_the_rest(folder, data)
        finally:
            self.withdraw_shares()

    def send_the_rest(self, folder: str, sizes: Mapping[str, int]) -> None:
        there = self.remote.sizes(folder)
        for name in sorted(sizes, key=lambda name: sizes[name]):  # the others begin with their largest
            if there.get(name) != sizes[name]:
                self.send_unless_there(f"{folder}/{name}")

    def send_unless_there(self, name: str) -> None:
        file = self.workdir / name
        if self.remote.size(name) != file.stat().st_size:
            self.remote.upload(name, file)

    def offer_shares(self, folder: str, shares: list[list[str]]) -> None:
        with contextlib.suppress(OSError):  # a full disk is no reason to keep a checkpoint from the mirror
            write_whole(self.shares_file, json.dumps([[f"{folder}/{name}" for name in share] for share in shares]))

    def withdraw_shares(self) -> None:
        if self.peers.is_first:
            with contextlib.suppress(OSError):
                self.shares_file.unlink()

    def offer_stamp(self) -> tuple[int, int]:
        status = self.shares_file.stat()
        return status.st_ino, status.st_mtime_ns

    def help_out(self) -> None:
        """In every other process, until the run ends."""
        taken = None
        while not self.remote.closed.wait(WATCH_SECONDS):
            with contextlib.suppress(Exception):  # process 0 sends what is left, and reports a fault that lasts
                stamp = self.offer_stamp()
                if stamp != taken:
                    taken = stamp
                    self.send_share(stamp)

    def send_share(self, stamp: tuple[int, int]) -> None:
        if self.remote.size("run.json") is None:  # such as a folder on process 0's own disk
            return
        for name in json.loads(self.shares_file.read_bytes())[self.peers.index]:
            if self.offer_stamp() != stamp:
                return
            self.send_unless_there(name)
