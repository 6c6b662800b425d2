"""A run's processes, and the calls by which they wait for one another and share what they know."""

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from jaxlm.base.heartbeat import heartbeat
from jaxlm.base.threads import in_background
from jaxlm.cluster.ending import Alarm, Ending

if TYPE_CHECKING:  # commands that only read files import this, and no JAX
    from jaxlm.cluster.runtime import Runtime

Result = TypeVar("Result")


class Peers:
    """Until `join`, it is a process on its own. Each call waits for all the others, so none is for every step."""

    def __init__(self) -> None:
        self.index = 0
        self.count = 1
        self.runtime: Runtime | None = None
        self.step = 0  # the latest that this process began
        self.rounds = collections.Counter[str]()
        self.ending = Ending(position=lambda: [self.step, self.rounds["main"]])

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def join(self, runtime: "Runtime") -> None:
        self.index = runtime.index
        self.count = len(runtime.everyone)
        self.runtime = runtime
        self.ending.start(runtime)

    def all_gather(self, value: Any, channel: str = "main") -> list[Any]:
        """Every process's value, which must suit JSON. Each thread that calls it has a channel of its own."""
        values = self.exchange({self.index: value}, channel)
        return [values[index] for index in range(self.count)]

    def barrier(self, channel: str = "main") -> None:
        self.exchange({}, channel)

    def first(self, work: Callable[[], Result]) -> Result:
        """Process 0 does the work. All wait for it, and get its result, which must suit JSON."""
        return self.exchange({0: work()} if self.is_first else {}, "main")[0]

    def exchange(self, own: dict[int, Any], channel: str) -> dict[int, Any]:
        """What all have given, by process. Each reads every value, so only those with something to say give one."""
        runtime = self.runtime
        if runtime is None:
            return own
        self.rounds[channel] += 1
        number = self.rounds[channel]

        def meet() -> dict[int, Any]:
            for index, value in own.items():
                runtime.set(f"{channel}/{number}/{index}", value)
            runtime.barrier(channel)
            if self.is_first:  # all have read that round, since they have come to this one
                runtime.delete(f"{channel}/{number - 1}")
            return runtime.by_process(f"{channel}/{number}")

        return in_background(meet).result()

    def heartbeat(self) -> None:
        """Says that this process is getting on, which counts for all. It waits for nobody."""
        heartbeat()

    def end_all(self, cause: str, status: int, details: str = "") -> NoReturn:
        """Ends every process at once, from any thread. `details` go to this one's log alone."""
        self.ending.end_all(Alarm(cause, status), details)
