"""Finds this process's place in a run, from flags or from its launcher, and connects it to the others."""

import ipaddress
import os
import re
import socket
import time
from dataclasses import dataclass

from jaxlm.base.errors import ConfigError, RunError
from jaxlm.cluster.peers import Link, Peers

# The variables for the number of processes and for this one's. Only `srun` sets Slurm's: a batch script is no task.
LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
GREETING_SECONDS = 5.0
GREETING_BYTES = 4096


@dataclass(frozen=True)
class Place:
    host: str  # the coordinator's
    port: int
    count: int
    index: int

    @property
    def listening_on(self) -> str:
        """A loopback coordinator is not opened to the network."""
        try:
            is_loopback = self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            is_loopback = False
        return self.host if is_loopback else ""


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


def connect(place: Place, seconds: float) -> Peers:
    deadline = time.monotonic() + seconds
    links = await_others(place, deadline) if place.index == 0 else {0: call_first(place, deadline)}
    return Peers(place.index, place.count, links)


def await_others(place: Place, deadline: float) -> dict[int, Link]:
    try:
        family = socket.AF_INET6 if ":" in place.host else socket.AF_INET
        server = socket.create_server((place.listening_on, place.port), family=family, backlog=place.count)
    except OSError as error:
        raise ConfigError(
            f"Process 0 cannot listen on port {place.port}: {error.strerror}. Give --coordinator a free port, and "
            "--process_id=0 to one process alone."
        ) from None
    links: dict[int, Link] = {}
    fault: ConfigError | RunError | None = None
    with server:
        while len(links) < place.count - 1 and not fault:
            left = deadline - time.monotonic()
            if left <= 0:
                missing = ", ".join([str(i) for i in range(1, place.count) if i not in links][:20])
                fault = RunError(
                    f"Of {place.count} processes, these did not join within cluster.start_timeout: {missing}. Check "
                    f"--num_processes, and that they run and can reach {place.host}:{place.port}."
                )
                break
            try:
                server.settimeout(left)
                link = Link(server.accept()[0])
                link.socket.settimeout(GREETING_SECONDS)
                hello = link.receive(GREETING_BYTES)
                index = hello["index"]
                count = hello["count"]
                link.name = f"Process {hello['index']} on {hello['host']}"
            except (OSError, ValueError, KeyError, TypeError):  # the deadline, or some other program
                continue
            if count != place.count:
                fault = ConfigError(f"{link.name} has --num_processes={count}, and process 0 has {place.count}.")
            elif index in links:
                fault = ConfigError(f"Two processes have --process_id={index}. Give each its own.")
            links[-1 if fault else index] = link
    for link in links.values():
        link.send(refused=fault and str(fault), is_config=isinstance(fault, ConfigError), host=socket.gethostname())
    if fault:
        raise fault
    return links


def call_first(place: Place, deadline: float) -> Link:
    while True:
        try:
            link = Link(socket.create_connection((place.host, place.port), GREETING_SECONDS))
            link.send(index=place.index, count=place.count, host=socket.gethostname())
            link.socket.settimeout(max(deadline - time.monotonic(), 0) + GREETING_SECONDS)
            answer = link.receive(GREETING_BYTES)
            link.name = f"Process 0 on {answer['host']}"
            refusal = answer["refused"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            if time.monotonic() < deadline:
                time.sleep(0.2)
                continue
            raise RunError(
                f"The coordinator {place.host}:{place.port} did not answer within cluster.start_timeout "
                f"({str(error) or 'it hung up'}). Check that process 0 runs there, and that all the others have begun."
            ) from None
        if refusal:
            raise (ConfigError if answer["is_config"] else RunError)(refusal)
        return link
