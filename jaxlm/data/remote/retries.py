"""Makes a request to a store, waits while the store is away, and names what went wrong without any credential."""

import contextlib
import errno
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxlm.base.errors import DataError, is_transient
from jaxlm.base.secrets import without_keys

Result = TypeVar("Result")

log = logging.getLogger("jaxlm")

PATIENCE = 900.0  # seconds, for a store that has answered before. It is half of the default cluster.stall_timeout.
FIRST_TRIES = 3  # for one that has not, since its address may be wrong
FIRST_PAUSE = 0.2
LONGEST_PAUSE = 4.0
QUIET_SECONDS = 2.0  # a fault that passes sooner is not worth a word
REMIND_SECONDS = 60.0
CREDENTIALS = {
    "s3": "Check AWS_PROFILE or AWS_ACCESS_KEY_ID, and AWS_ENDPOINT_URL. A public bucket needs FSSPEC_S3_ANON=true",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "hf": "If it is private or gated, accept its terms on the hub, and set HF_TOKEN or run `hf auth login`",
}


class StoreError(DataError):
    errno = errno.EIO  # so that no decompressor's caller takes it for a damaged archive


class Denied(StoreError):
    pass


def causes(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    """Where aiohttp, gcsfs, the hub's client and botocore each keep it."""
    for each in causes(error):
        response = getattr(each, "response", None)
        of_boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        own = getattr(each, "status", None) or getattr(each, "code", None)
        for status in (own, getattr(response, "status_code", of_boto)):
            if isinstance(status, int) and status >= 400:
                return status
    return None


def may_pass(error: Exception) -> bool:
    status = http_status(error)
    return status >= 500 or status in (408, 429) if status else is_transient(error)


def is_denial(error: Exception) -> bool:
    has_no_keys = any("Credential" in type(each).__name__ for each in causes(error))
    is_forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")  # as gcsfs puts it
    return is_forbidden or http_status(error) in (401, 403) or has_no_keys


def reason_for(error: Exception) -> str:
    """fsspec calls a web server that is down a missing file, and keeps the truth as the cause."""
    told = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    return without_keys(f"{type(told).__name__}: {told}").partition("\n")[0][:200].rstrip(":. ")


def lasting_fault(url: str, error: Exception) -> Exception:
    if is_denial(error):
        advice = CREDENTIALS.get(url.partition(":")[0], "Check the credentials that fsspec has for it")
        return Denied(f"Access to {url} is denied ({reason_for(error)}). {advice}.")
    if isinstance(error, FileNotFoundError | NotADirectoryError) or http_status(error) == 404:
        return FileNotFoundError(errno.ENOENT, "No such file", url)
    return StoreError(f"The request for {url} failed ({reason_for(error)}).")


class Waiter:
    """What the requests to one store share, so that an outage is told once."""

    def __init__(self) -> None:
        self.has_answered = False
        self.said_at: float | None = None
        self.back_at = 0.0
        self.lock = threading.Lock()

    def ask(self, url: str, request: Callable[[], Result]) -> Result:
        began = time.monotonic()
        must_go = _must_go
        tries = 0
        while True:
            tried_at = time.monotonic()
            try:
                result = request()
            except Exception as caught:  # each file system has errors of its own
                error = caught  # and ours are raised outside this block, since theirs may quote a key
            else:
                self.note_answer(url, is_after_wait=tries > 0)
                return result
            if not may_pass(error):
                self.note_answer(url, is_after_wait=tries > 0)
                raise lasting_fault(url, error)
            tries += 1
            waited = time.monotonic() - began
            if must_go() or (waited > PATIENCE if self.has_answered else tries >= FIRST_TRIES):
                message = f"{url} has been out of reach for {waited:.0f} s ({reason_for(error)})."
                raise StoreError(message) from ConnectionError()
            if self.has_answered and waited > QUIET_SECONDS:
                self.say_why(url, error, tried_at)
            time.sleep(min(FIRST_PAUSE * 2 ** min(tries, 8), LONGEST_PAUSE) * random.uniform(0.5, 1))

    def say_why(self, url: str, error: Exception, tried_at: float) -> None:
        with self.lock:
            if tried_at < self.back_at:  # a late word of an outage that is over
                return
            if self.said_at is None or time.monotonic() - self.said_at > REMIND_SECONDS:
                self.said_at = time.monotonic()
                patience = f"{PATIENCE / 60:g} minutes"
                log.warning(f"{url} is out of reach ({reason_for(error)}). Waiting for it, for up to {patience}.")

    def note_answer(self, url: str, is_after_wait: bool) -> None:
        self.has_answered = True
        with self.lock:
            if is_after_wait and self.said_at is not None:
                self.said_at = None
                self.back_at = time.monotonic()
                log.warning(f"{url} is within reach again.")


_must_go: Callable[[], bool] = bool


@contextlib.contextmanager
def waiting_unless(must_go: Callable[[], bool]) -> Iterator[None]:
    """A request that begins in this block waits for its store only until the block ends, or the run `must_go`."""
    global _must_go
    has_ended = threading.Event()
    before = _must_go
    _must_go = lambda: has_ended.is_set() or must_go()  # noqa: E731
    try:
        yield
    finally:
        has_ended.set()
        _must_go = before
