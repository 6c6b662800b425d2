"""Turns a failure inside Orbax into one line. Left alone, each of its threads and coroutines prints a traceback."""

import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from jaxlm.base.errors import errno_of


def reason_for(error: BaseException) -> str:
    """TensorStore puts the system's reason after several long paths."""
    number = errno_of(error)
    return os.strerror(number) if number else str(error)[:300]


def is_news(record: logging.LogRecord) -> bool:
    """False for a report of a failure that Orbax also raises to its caller."""
    if record.name == "absl":
        return not (record.levelno == logging.ERROR and f"{os.sep}orbax{os.sep}" in record.pathname)
    return not re.search("exception was never retrieved.*(orbax|local file)", record.getMessage(), re.DOTALL)


class WithoutLateWrites:
    """A `sys.unraisablehook`. TensorStore reports there each write that ends after Orbax has left its event loop."""

    def __init__(self, usual_hook: Callable[[Any], object]) -> None:
        self.usual_hook = usual_hook

    def __call__(self, unraisable: Any) -> None:
        if not (unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"):
            self.usual_hook(unraisable)


def hide_repeated_failures() -> None:
    """For good: Orbax raises at the first failure, and its other writes fail at any time after that."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_news)
    if not isinstance(sys.unraisablehook, WithoutLateWrites):
        sys.unraisablehook = WithoutLateWrites(sys.unraisablehook)
