"""How hooks ask for a stop, and how the processes agree on one."""

from typing import Literal, NamedTuple

from jaxlm.cluster.meetings import Meetings
from jaxlm.cluster.peers import Peers
from jaxlm.monitor.signals import StopRequests

# The same command goes on after all but the two that have `ended`. `interrupted` exits with 75, and `failed` with 1.
StopKind = Literal["failed", "ended_by_hook", "ended", "paused", "interrupted"]
# These come before any other, since they would not be asked for again after a resume.
URGENCY = {"failed": 2, "ended_by_hook": 1}


class Stop(NamedTuple):
    reason: str
    kind: StopKind
    failure: str | None = None  # the whole message of a `failed` one


def most_urgent(stops: list[Stop]) -> Stop | None:
    """Of equals, the first."""
    return max(stops, key=lambda stop: URGENCY.get(stop.kind, 0), default=None)


class Control:
    """The processes agree at a meeting, and wait for one another only then. Most steps have none."""

    def __init__(self, peers: Peers, signals: StopRequests) -> None:
        self.peers = peers
        self.signals = signals
        self.meetings = Meetings(peers)
        self.meets_now = False
        self.requested: list[Stop] = []  # by this process
        self.stop: Stop | None = None  # agreed by all
        self.saved_step: int | None = None  # of the latest save

    def request_stop(self, stop: Stop) -> None:
        """It takes effect within two steps, or at this one after `meet_at_this_step`."""
        self.requested.append(stop)

    def stop_for_signal(self) -> Stop | None:
        received = self.signals.received
        return Stop(f"it got {received[0]}", "interrupted") if received else None

    def meet_at_this_step(self) -> None:
        """Every process must call it, for a reason that all of them know."""
        self.meets_now = True

    def settle(self, wants_save: bool) -> bool:
        """Every process calls it once in a step. It returns what `agree` does if there is a meeting, or else False."""
        is_due = self.meetings.is_due() or self.meets_now
        self.meets_now = False
        if is_due:
            return self.agree(wants_save)
        if wants_save or self.requested:
            self.meetings.call()
        return False

    def agree(self, wants_save: bool = False) -> bool:
        """Settles `stop`, and returns whether any process wants a save. It waits for all of them.

        Clocks and signals differ between hosts, so any one's word is enough.
        """
        answers = self.peers.all_gather([wants_save, most_urgent(self.requested)])
        self.stop = most_urgent([Stop(*stop) for _, stop in answers if stop])
        return any(save for save, _ in answers)

    def reset(self) -> None:
        """Forgets what was asked for in steps that a rollback undoes."""
        self.meets_now = False
        self.requested = []
        self.stop = None
        self.saved_step = None
