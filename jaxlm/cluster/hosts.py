"""Starts JAX on many hosts, and checks that they belong together."""

import atexit
import contextlib
import os
import socket
import subprocess
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from jaxlm.base.errors import ConfigError, DataError, Interrupted, RunError, exit_status
from jaxlm.cluster.peers import Peers
from jaxlm.cluster.place import Place, connect
from jaxlm.config.schema import ClusterConfig


@contextlib.contextmanager
def join_cluster(place: Place | None, config: ClusterConfig) -> Iterator[Peers]:
    """A failure inside ends every process, each with the cause and the same exit status."""
    if place is None:
        yield Peers()
        return
    peers = connect(place, config.start_timeout)
    peers.watch(config)
    who = f"Process {place.index} on {socket.gethostname()}"
    try:
        start_jax(place, peers, config)
        yield peers
        peers.part()
    except (ConfigError, DataError, RunError) as error:
        peers.end_all(f"{who}: {error}", exit_status(error))
    except Interrupted:
        peers.end_all(f"{who} was asked to stop before its first step. Run the same command again.", os.EX_TEMPFAIL)
    except BaseException as error:
        time.sleep(1)  # a collective fails when a peer dies, and the line to that peer then tells the true cause
        traceback.print_exc()
        peers.end_all(f"{who} failed with {type(error).__name__}: {str(error)[:500]}", 1)


def start_jax(place: Place, peers: Peers, config: ClusterConfig) -> None:
    def free_port() -> int:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return probe.getsockname()[1]

    def address(host: str) -> str:
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    port = peers.first(free_port)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    jax.distributed.initialize(
        address(place.host),
        place.count,
        place.index,
        local_device_ids=own_gpus(peers),
        cluster_detection_method="deactivate",  # which may call a cloud's metadata service
        coordinator_bind_address=address(place.listening_on or "::"),
        initialization_timeout=round(config.start_timeout) + 10,
        heartbeat_timeout_seconds=round(2 * config.peer_timeout) + 60,  # after ours
    )
    peers.first(lambda: keep_open_after_death(port))


def keep_open_after_death(port: int) -> None:
    """JAX aborts a process the moment that its coordinator hangs up, before it could say what happened.

    So a child holds those connections too, until a few seconds after this process has gone.
    """
    descriptors = [each.fd for each in psutil.Process().net_connections() if each.raddr and each.laddr.port == port]
    quiet: dict[str, Any] = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
    child = subprocess.Popen(["sh", "-c", "read _; sleep 3"], stdin=subprocess.PIPE, pass_fds=descriptors, **quiet)
    atexit.register(lambda: child)  # its pipe must stay open until then


def own_gpus(peers: Peers) -> list[int] | None:
    """Processes that see the same GPUs share them out."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else sorted(file.name for file in Path("/dev").glob("nvidia[0-9]*"))
    views = peers.all_gather([socket.gethostname(), gpus])
    sharing = [index for index, view in enumerate(views) if view == views[peers.index]]
    if len(sharing) == 1 or len(gpus) < len(sharing):
        return None
    return np.array_split(range(len(gpus)), len(sharing))[sharing.index(peers.index)].tolist()


def require_same(peers: Peers, values: Mapping[str, Any]) -> None:
    first, *others = peers.all_gather(dict(values))
    for index, theirs in enumerate(others, 1):
        if keys := [key for key in {**first, **theirs} if first.get(key) != theirs.get(key)]:
            listed = "; ".join(f"{key} is {first.get(key)!r} and {theirs.get(key)!r}" for key in keys[:5])
            raise ConfigError(f"Processes 0 and {index} disagree: {listed}. Give all the same command, code and files.")


def check_tensor_is_local(tensor: int, devices: Sequence[jax.Device]) -> None:
    local = sum(device.process_index == 0 for device in devices)
    if local < len(devices) and local % tensor:
        raise ConfigError(
            f"mesh.tensor ({tensor}) does not divide a process's {local} devices, so each layer would wait on the "
            "network. Lower it, or run one process on each host, with all of its devices."
        )
