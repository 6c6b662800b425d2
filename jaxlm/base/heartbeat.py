"""How long work of any kind tells a run's watchdog that it is getting on."""

import time

_latest = time.monotonic()


def heartbeat() -> None:
    """Call it when a piece of work is done, and never because time has passed."""
    global _latest
    _latest = time.monotonic()


def latest_heartbeat() -> float:
    return _latest
