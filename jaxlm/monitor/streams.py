"""Lets a run outlive its console: a pipe that nobody reads, a full disk, a terminal that has hung up."""

import contextlib
import io
import os
import select
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

STANDARD_OUTPUT = 1
STANDARD_ERROR = 2
PATIENCE_SECONDS = 5.0  # with a console that takes nothing


def fill_closed_descriptors() -> None:
    """Or the next file to be opened, such as a checkpoint's, would take that number and get what libraries print."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= STANDARD_ERROR:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115


def file_under(stream: TextIO | None) -> io.FileIO | None:
    buffer = getattr(stream, "buffer", None)
    file = getattr(buffer, "raw", buffer)  # `python -u` has no buffer between them
    return file if isinstance(file, io.FileIO) else None


def lossy_write(file: io.FileIO) -> Callable[[Any], int]:
    """The file's `write`, which drops what it cannot take. Each call tries again, since a full disk may get room."""
    write = file.write
    has_warned = False
    patience = PATIENCE_SECONDS

    def write_or_drop(data: Any) -> int:
        nonlocal has_warned, patience
        left = memoryview(data)
        try:
            while left:
                if not select.select([], [file], [], patience)[1]:  # nobody reads it, as under `less` or after Ctrl-S
                    patience = 0
                    break
                patience = PATIENCE_SECONDS
                left = left[write(left[: select.PIPE_BUF]) or 0 :]  # more might block
        except OSError as error:
            if not has_warned and file.fileno() == STANDARD_OUTPUT:
                has_warned = True
                warning = f"Warning: Cannot print ({error.strerror}). The run goes on, and metrics.jsonl records it.\n"
                with contextlib.suppress(OSError):
                    os.write(STANDARD_ERROR, warning.encode())
        return len(data)

    return write_or_drop


def flush(stream: TextIO) -> None:
    with contextlib.suppress(ValueError):  # it was closed
        stream.flush()


@contextlib.contextmanager
def lossy_console(for_good: bool = False) -> Iterator[None]:
    """No print fails inside, whoever makes it.

    It changes the files under the streams, and not `sys.stdout`, to which libraries keep references of their own.
    """
    fill_closed_descriptors()
    with contextlib.ExitStack() as undo:
        for stream in (sys.stdout, sys.stderr):
            file = file_under(stream)
            if file is not None and "write" not in vars(file):
                vars(file)["write"] = lossy_write(file)
                undo.callback(vars(file).pop, "write")
                undo.callback(flush, stream)
        if for_good:
            undo.pop_all()
        yield
