"""Runs templates in a process of their own, under limits that the kernel enforces.

Jinja's sandbox keeps a template from files and commands, but not from `'x' * 10**10` or an endless loop, and a single
call of a builtin cannot be interrupted from within Python. The process imports nothing but Jinja.
"""

import atexit
import contextlib
import functools
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.base.errors import RunError

# For one conversation. Each limit grows with the record, so that a long one is not refused for its length.
SECONDS, SECONDS_PER_BYTE = 3, 2e-5
MEMORY, MEMORY_PER_BYTE = 2**29, 64
OUTPUT, OUTPUT_PER_BYTE = 2**18, 32
PACKAGE_PARENT = str(Path(__file__).parents[3])  # an editable install may be found by a hook, which the worker lacks
START = "import sys; sys.path[:] = sys.argv[1:]; from jaxlm.data.chat.worker import serve; serve()"


class Failure(NamedTuple):
    """In place of a result."""

    reason: str  # goes on from "the chat template"
    is_fatal: bool  # the template is at fault, and not the record


class Worker:
    """It starts on first use, and ends with the process that started it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: Any = None
        atexit.register(self.close)

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            for pipe in (self.process.stdin, self.process.stdout):
                with contextlib.suppress(OSError):
                    pipe.close()
            self.process = None

    def start(self) -> None:
        self.close()
        command = [sys.executable, "-I", "-S", "-c", START, PACKAGE_PARENT, *sys.path]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def call(self, template: tuple[Any, ...], method: str, items: Sequence[Any]) -> list[Any]:
        """That method of `Renderer(*template)` for each item. The results end at the first fatal failure.

        The caller holds `lock`.
        """
        requests = [pickle.dumps(item) for item in items]
        if self.process is None or self.process.poll() is not None:
            self.start()
        results: list[Any] = []
        is_sound = False
        try:
            pickle.dump((template, method, requests), self.process.stdin)
            self.process.stdin.flush()
            for _ in requests:
                results.append(pickle.load(self.process.stdout))
                if isinstance(results[-1], Failure) and results[-1].is_fatal:
                    return results
            is_sound = True
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self.process.wait()
            if status != -signal.SIGPROF:
                raise RunError(f"The process that runs chat templates ended with status {status}.") from None
            seconds = seconds_for(requests[len(results)])
            results.append(Failure(f"passes the limit of {seconds:.0f} s for one conversation", True))
        finally:
            if not is_sound:
                self.close()
        return results


@functools.cache
def worker_of(pid: int) -> Worker:
    """One for each process, since a fork must not share the pipes."""
    return Worker()


def seconds_for(request: bytes) -> float:
    return SECONDS + SECONDS_PER_BYTE * len(request)


def serve() -> None:
    from jaxlm.data.chat.rendering import Renderer

    # A scheduler warns every process of a job. This one stays until its input ends, so that the run can stop in order.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    inherited = resource.getrlimit(resource.RLIMIT_AS)
    renderer_for = functools.lru_cache(maxsize=4)(lambda template: Renderer(*pickle.loads(template)))
    while True:
        try:
            template, method, requests = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):  # the parent has ended
            return
        key = pickle.dumps(template)
        memory = MEMORY + MEMORY_PER_BYTE * sum(map(len, requests))
        if inherited[0] == resource.RLIM_INFINITY or memory < inherited[0]:
            with contextlib.suppress(ValueError):  # macOS has no such limit
                resource.setrlimit(resource.RLIMIT_AS, (memory, inherited[1]))
        for request in requests:
            signal.setitimer(signal.ITIMER_PROF, seconds_for(request))
            result = attempt(renderer_for, key, method, request, memory)
            signal.setitimer(signal.ITIMER_PROF, 0)
            sys.stdout.buffer.write(result)
            sys.stdout.buffer.flush()
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_AS, inherited)


def attempt(renderer_for: Any, template: bytes, method: str, request: bytes, memory: int) -> bytes:
    """The result or the failure, pickled."""
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import SecurityError

    from jaxlm.data.chat.spans import NoMask
    from jaxlm.data.chat.template import Refusal, TooLong

    limit = OUTPUT + OUTPUT_PER_BYTE * len(request)
    try:
        renderer = renderer_for(template)
        renderer.template.limit = limit
        return pickle.dumps(getattr(renderer, method)(pickle.loads(request)))
    except TooLong:
        failure = Failure(f"writes more than the limit of {limit:,} characters for one conversation", True)
    except Refusal as error:
        failure = Failure(f"says: {str(error)[:500].rstrip('.')}", False)
    except NoMask as error:
        failure = Failure(str(error), False)
    except TemplateSyntaxError as error:
        failure = Failure(f"is broken at line {error.lineno}: {str(error.message)[:500].rstrip('.')}", True)
    except (SecurityError, OverflowError) as error:
        failure = Failure(f"does what the sandbox forbids: {str(error)[:500].rstrip('.')}", True)
    except MemoryError:
        failure = Failure(f"passes the limit of {memory // 2**20:,} MiB of memory", True)
    except RecursionError:
        failure = Failure(f"nests or recurses past the limit of {sys.getrecursionlimit():,} calls", True)
    except (SyntaxError, ValueError) as error:  # Python's own limits, on nested blocks and on a number's digits
        failure = Failure(f"cannot be compiled: {str(error)[:500]}", True)
    return pickle.dumps(failure)
