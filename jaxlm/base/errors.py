"""The failures that end a command with a message instead of a traceback, and the suggestions in such messages."""

import contextlib
import difflib
import errno
import math
import re
from collections.abc import Iterable, Iterator

TRANSIENT_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EBUSY, errno.ENOLCK),  # storage
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.ENFILE, errno.ENOBUFS),  # no room
    *(errno.ENOTCONN, errno.ESHUTDOWN),  # a FUSE daemon that died; a Lustre client that was evicted
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ECONNREFUSED, errno.ECONNRESET, errno.ECONNABORTED),
}
# Base classes in Python, httpx, requests, botocore and aiohttp. They go by name, so that none need be imported.
NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"),
    *("Timeout", "ChunkedEncodingError", "HTTPClientError", "ClientConnectionError", "ClientPayloadError"),
}
TRY_AGAIN = "This fault may pass: run the same command again."


class ConfigError(ValueError):
    """A setting is wrong. The message names the key and a way out."""


class DoesNotFit(ConfigError):
    """The run needs more memory than its devices have."""


class DataError(ValueError):
    """An input is missing or wrong. The message names the file and a way out."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason that the message states in full."""


class Interrupted(SystemExit):
    """A signal or the time limit stopped the run, with nothing lost. The status is EX_TEMPFAIL: run it again."""

    def __init__(self) -> None:
        super().__init__(75)


def is_transient(error: BaseException | None) -> bool:
    """Whether storage or the network failed, so that the same command may work later.

    It also looks at the errors that were being handled when this one was raised, even with `from None`. So a
    `DataError` that stands for an EIO is transient, and whoever raises it need not say so. Code that passes over an
    error, or calls a file damaged, must ask first.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        kinds = {kind.__name__ for kind in type(error).__mro__}
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):
            return status >= 500 or status in (408, 429)
        if kinds & NETWORK_ERRORS:
            return "OfflineModeIsEnabled" not in repr(error)  # the user's choice; `datasets` only quotes the name
        number = errno_of(error)
        if number:
            return number in TRANSIENT_ERRNOS
        error = error.__cause__ or error.__context__
    return False


@contextlib.contextmanager
def unless_transient(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but a fault that may pass is no reason to take a file for missing or damaged."""
    try:
        yield
    except kinds as error:
        if is_transient(error):
            raise


def errno_of(error: BaseException) -> int | None:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    # As safetensors and TensorStore quote it.
    quoted = re.search(r"[(\[]os(?: error |_error_code=\W*)(\d+)", str(error), re.IGNORECASE)
    return int(quoted[1]) if quoted else None


def exit_status(error: Exception) -> int:
    """2 if the config or the input must change first, and 1 if a scheduler may try again."""
    is_bad_path = isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError | IsADirectoryError)
    is_bad_input = is_bad_path or isinstance(error, ConfigError | DataError)
    return 2 if is_bad_input and not is_transient(error) else 1


def error_message(error: Exception) -> str:
    """What the user is told of an error that ends a command."""
    if isinstance(error, RunError) or not is_transient(error):
        return str(error)
    return f"{str(error).rstrip('.')}. {TRY_AGAIN}"


def either(values: Iterable[object]) -> str:
    """Lists alternatives: `1, 2 or 4`."""
    *rest, last = (str(value) for value in values)
    return f"{', '.join(rest)} or {last}" if rest else last


def some(names: Iterable[str], most: int = 6) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def divisors(n: int) -> list[int]:
    small = [i for i in range(1, math.isqrt(n) + 1) if n % i == 0]
    return sorted({*small, *(n // i for i in small)})


def nearest_multiples(value: int, factor: int) -> str:
    below = value // factor * factor
    return either(n for n in (below, below + factor) if n)


def printable(text: str) -> str:
    """Text from a user's file must not move the cursor or set a terminal's colours."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)
