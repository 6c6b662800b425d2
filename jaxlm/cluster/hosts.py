"""Starts JAX on many hosts, and checks that they belong together."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import portpicker

from jaxlm.base.errors import ConfigError, DataError, Interrupted, RunError, error_message, exit_status
from jaxlm.base.threads import in_background
from jaxlm.cluster.arrivals import await_others, other_count
from jaxlm.cluster.own_gpus import take_own_gpus
from jaxlm.cluster.peers import Peers
from jaxlm.cluster.place import Place
from jaxlm.cluster.runtime import Runtime, on_abort
from jaxlm.config.schema import ClusterConfig

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


@contextlib.contextmanager
def join_cluster(place: Place | None, config: ClusterConfig, workdir: Path) -> Iterator[Peers]:
    """A failure inside ends every process, each with the cause and the same exit status."""
    peers = Peers()
    if place is None:
        yield peers
        return
    if place.index == 0 and not portpicker.is_port_free(place.port):  # JAX would crash on it
        raise ConfigError(
            f"Process 0 cannot listen on port {place.port}: it is in use. Give --coordinator a free port, and "
            "--process_id=0 to one process alone."
        )
    on_abort(peers.ending.aborted)
    with ending_all_on_failure(peers):
        starting = in_background(lambda: Runtime(place, config))
        await_others(starting, place, workdir, config.start_timeout)
        runtime = starting.result()
        peers.join(runtime)
        runtime.hosts = dict(enumerate(peers.all_gather(platform.node())))
        check_count(peers, place)
        take_own_gpus(peers)
        yield peers
        peers.barrier()
        peers.ending.part(runtime)


@contextlib.contextmanager
def ending_all_on_failure(peers: Peers) -> Iterator[None]:
    """Python's own exit would wait for JAX's threads, and they for the other processes."""

    def who() -> str:
        return peers.runtime.name(peers.index) if peers.runtime else f"This process on {platform.node()}"

    try:
        yield
    except Interrupted:
        peers.end_all(f"{who()} was asked to stop before its first step. Run the same command again.", os.EX_TEMPFAIL)
    except BaseException as error:
        is_foreseen = isinstance(error, ConfigError | DataError | RunError | OSError)
        if isinstance(error, Exception) and is_foreseen:
            peers.end_all(f"{who()}: {error_message(error)}", exit_status(error))
        peers.end_all(f"{who()} failed with {type(error).__name__}: {str(error)[:500]}", 1, traceback.format_exc())


def check_count(peers: Peers, place: Place) -> None:
    if place.count != peers.count:
        raise ConfigError(other_count(place.index, place.count, peers.count))


def code_versions() -> dict[str, str]:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    versions = {f"the version of {name}": importlib.metadata.version(name) for name in LIBRARIES}
    return versions | {"the code of jaxlm": digest.hexdigest()[:12]}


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
