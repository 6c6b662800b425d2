"""Peers that are threads of one process, so that a test can see what each of them does."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor


class ThreadPeers:
    def __init__(self, index, values, meeting):
        self.index = index
        self.count = len(values)
        self.is_first = index == 0
        self.values = values
        self.meeting = meeting
        self.heartbeats = 0

    def all_gather(self, value, channel="main"):
        self.values[self.index] = value
        self.meeting.wait()
        gathered = json.loads(json.dumps(self.values))
        self.meeting.wait()
        return gathered

    def barrier(self, channel="main"):
        self.all_gather(None)

    def first(self, work):
        return self.all_gather(work() if self.is_first else None)[0]

    def heartbeat(self):
        self.heartbeats += 1


def on_each_peer(count, work):
    values = [None] * count
    meeting = threading.Barrier(count, timeout=30)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, [ThreadPeers(index, values, meeting) for index in range(count)]))
