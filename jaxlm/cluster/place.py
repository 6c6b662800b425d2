"""Finds this process's place in a run, from flags or from its launcher."""

import ipaddress
import os
import re
from dataclasses import dataclass

from jaxlm.base.errors import ConfigError

# The variables for the number of processes and for this one's. Only `srun` sets Slurm's: a batch script is no task.
LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


@dataclass(frozen=True)
class Place:
    host: str  # the coordinator's
    port: int
    count: int
    index: int

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def bind_address(self) -> str:
        """A loopback coordinator is not opened to the network. Any other listens on IPv4 and IPv6."""
        try:
            is_loopback = self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            is_loopback = False
        return self.address if is_loopback else f"[::]:{self.port}"


def find_place(coordinator: str | None, count: int | None, index: int | None) -> Place | None:
    """None for a process on its own."""
    for size, rank in LAUNCHERS:
        if count is None and os.environ.get(size, "").isdecimal() and os.environ.get(rank, "").isdecimal():
            count = int(os.environ[size])
            index = int(os.environ[rank]) if index is None else index
    if (count is None and coordinator is None and index is None) or (count == 1 and not index):
        return None
    if count is None or index is None or index >= count:
        raise ConfigError(
            f"--num_processes is {count} and --process_id is {index}. Give every process the same --num_processes=N "
            "and --coordinator=HOST:PORT, and a --process_id of its own from 0 to N - 1."
        )
    host, _, port = (coordinator or launchers_coordinator()).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ConfigError(
            f"--coordinator is {coordinator or 'not given'}. Give process 0's host and a free port, as HOST:PORT."
        )
    return Place(host.strip("[]"), int(port), count, index)


def launchers_coordinator() -> str:
    if "MASTER_ADDR" in os.environ:
        return f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT', 29500)}"
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    job = os.environ.get("SLURM_JOB_ID", "0")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # gpu[07-09,12],b1 begins with gpu07
    return f"{first}:{20_000 + int(job) % 10_000}"
