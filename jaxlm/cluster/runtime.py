"""JAX's coordination service, which runs in process 0: a store of keys, barriers, and a list of who is alive."""

import contextlib
import ctypes
import json
import math
import platform
import signal
from collections.abc import Callable, Iterator
from typing import Any

import jax
import psutil
from jax._src.distributed import global_state  # JAX has no public name for its client

from jaxlm.cluster.place import Place
from jaxlm.config.schema import ClusterConfig

FOREVER_MS = 2**40  # it is for the watchdog to end a wait
START_MARGIN = 60  # seconds. JAX answers its own time-out with an abort, so ours comes first.
NAMING_MARGIN = 6  # seconds of cluster.peer_timeout that are left for finding out who is silent, and exiting

_abort_handlers: list[Any] = []  # C keeps no reference


class Runtime:
    """Values suit JSON. A call raises `JaxRuntimeError` if the service is gone, and hangs if it is frozen."""

    def __init__(self, place: Place, config: ClusterConfig) -> None:
        """Returns when all the processes have come."""
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
        jax.config.update("jax_enable_recoverability", True)  # or a death aborts the rest before they can name it
        jax.distributed.initialize(
            place.address,
            place.count,
            place.index,
            cluster_detection_method="deactivate",  # which may call a cloud's metadata service
            coordinator_bind_address=place.bind_address,
            initialization_timeout=math.ceil(config.start_timeout) + START_MARGIN,
            heartbeat_timeout_seconds=math.ceil(max(config.peer_timeout - NAMING_MARGIN, config.peer_timeout / 2)),
        )
        self.client: Any = global_state.client
        self.index = place.index
        if place.index == 0:
            self.set("count", place.count)
        self.everyone = list(range(self.wait_for("count")))  # the service waits for process 0's number, and no other
        self.peer_timeout = config.peer_timeout
        self.hosts = {place.index: platform.node()}
        self.port = place.port
        self.connected = min(self.count_connections(), place.count)

    def name(self, index: int) -> str:
        return f"Process {index} on {self.hosts[index]}" if index in self.hosts else f"Process {index}"

    def set(self, key: str, value: Any) -> None:
        self.client.key_value_set(f"jaxlm/{key}", json.dumps(value), allow_overwrite=True)

    def set_if_unset(self, key: str, value: Any) -> None:
        with ignoring("ALREADY_EXISTS"):
            self.client.key_value_set(f"jaxlm/{key}", json.dumps(value))

    def get(self, key: str) -> Any:
        """None if it is not set."""
        with ignoring("NOT_FOUND"):
            return json.loads(self.client.key_value_try_get(f"jaxlm/{key}"))

    def wait_for(self, key: str) -> Any:
        return json.loads(self.client.blocking_key_value_get(f"jaxlm/{key}", FOREVER_MS))

    def by_process(self, folder: str) -> dict[int, Any]:
        """The values of the keys `FOLDER/INDEX`."""
        pairs = self.client.key_value_dir_get(f"jaxlm/{folder}/")
        return {int(key.rpartition("/")[2]): json.loads(value) for key, value in pairs}

    def delete(self, folder: str) -> None:
        self.client.key_value_delete(f"jaxlm/{folder}/")

    def barrier(self, name: str) -> None:
        self.client.wait_at_barrier(f"jaxlm/{name}", FOREVER_MS)

    def live_processes(self) -> list[int]:
        """Returns when each process has called it too, has left, or has missed its heartbeats."""
        return list(self.client.get_live_nodes(self.everyone))

    def count_connections(self) -> int:
        if self.index > 0:
            return 0
        connections = psutil.Process().net_connections("tcp")
        return sum(each.status == psutil.CONN_ESTABLISHED and each.laddr.port == self.port for each in connections)

    def has_lost_connection(self) -> bool:
        """The system closes a dead process's connection at once. JAX's service goes by heartbeats alone."""
        return self.count_connections() < self.connected

    def leave(self) -> None:
        if self.index == 0:
            self.live_processes()  # returns once the others have left
        jax.distributed.shutdown()


@contextlib.contextmanager
def ignoring(status: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith(status):
            raise


def on_abort(last_words: Callable[[], object]) -> None:
    """JAX aborts a process that loses the coordinator. The aborting thread then runs `last_words`.

    A handler of Python's own would come too late: it runs after the C one has returned, which ends the process.
    """
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _number: last_words())
    _abort_handlers.append(handler)
    ctypes.CDLL(None).signal(signal.SIGABRT, handler)
