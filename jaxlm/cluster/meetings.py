"""Lets one process call all the others to a step ahead, at no cost to the steps in which nobody does.

A thread in each process waits for the call, and says how many steps its process has passed. The meeting is at the first
step that none has passed. While the threads work that out, no process passes another step.
"""

import threading
from concurrent import futures

from jaxlm.base.threads import in_background
from jaxlm.cluster.peers import Peers
from jaxlm.cluster.runtime import Runtime


class Meetings:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.lock = threading.Lock()
        self.passed = 0  # steps, counting those that a rollback undid
        self.due = 0
        self.calls = 0  # that have been answered
        runtime = peers.runtime
        self.answering = in_background(lambda: self.answer_calls(runtime)) if runtime else None

    def is_due(self) -> bool:
        """Every process calls it once in a step, and all get the same answer. A process on its own always meets."""
        if self.answering is None:
            return True
        if self.answering.done():
            self.answering.result()  # it has failed
        with self.lock:
            self.passed += 1
            return self.passed == self.due

    def call(self) -> None:
        assert self.peers.runtime
        with self.lock:
            if self.due <= self.passed:  # or one is coming
                self.peers.runtime.set(f"calls/{self.calls}", True)

    def answer_calls(self, runtime: Runtime) -> None:
        while runtime.wait_for(f"calls/{self.calls}"):
            with self.lock:
                self.due = max(self.peers.all_gather(self.passed, channel="meetings")) + 1
                self.calls += 1

    def close(self) -> None:
        """Every process calls it, after its last step."""
        runtime = self.peers.runtime
        if runtime and self.answering:
            self.peers.barrier()  # no call is made after this
            while not self.answering.done():  # one may still be being answered
                with self.lock:
                    runtime.set_if_unset(f"calls/{self.calls}", False)
                futures.wait([self.answering], timeout=0.01)
