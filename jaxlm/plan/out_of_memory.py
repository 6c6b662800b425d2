"""Turns XLA's report of a failed allocation into a message that says what to change."""

import contextlib
import re
from collections.abc import Callable, Iterator

from jaxlm.base.errors import ConfigError, DataError, DoesNotFit, RunError, either

# RESOURCE_EXHAUSTED alone would not do: a full disk and a kernel's shared memory have that status too.
PINNED_HOST = re.compile(r"Out of host memory|XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB")
JAX_POOL = re.compile(r"Out of memory (while trying to allocate|allocating)|Failed to allocate request for")
# CUDA, NCCL, cuBLAS and cuDNN allocate from what JAX has left of the card.
BESIDE_POOL = re.compile(
    r"CUDA_ERROR_OUT_OF_MEMORY|Cuda failure.*out of memory|ran out of memory trying to instantiate|_ALLOC\w*_FAILED"
)
SIZE = re.compile(r"(?:allocate|allocating|request for) ([\d.]+ ?(?:[KMGT]?i?B|bytes))")


class OutOfMemory(DoesNotFit):
    """Its message already has the advice."""


def reports(error: BaseException | None) -> Iterator[str]:
    """What the libraries said. Our own errors wrap theirs, and may quote a user's text."""
    while error is not None and not isinstance(error, OutOfMemory):
        if not isinstance(error, ConfigError | DataError | RunError):
            yield str(error)
        error = error.__cause__


@contextlib.contextmanager
def advice_if_out_of_memory(doing: str, advise: Callable[[], str]) -> Iterator[None]:
    """`advise` says how to need less of a device's memory. Of nested uses, the innermost gives the message."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        report = "\n".join(reports(error))
        size = SIZE.search(report)
        when = f"while {doing}" + (f", asking for {size[1]}" if size else "")
        if PINNED_HOST.search(report):
            raise OutOfMemory(
                f"The host ran out of pinned memory {when}. Raise XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB if you set it, "
                "or turn off train.offload_optimizer or train.offload_activations."
            ) from None
        if JAX_POOL.search(report):
            raise OutOfMemory(
                f"A device ran out of memory {when}. Check that no other process is using it. {advise()}"
            ) from None
        if BESIDE_POOL.search(report):
            raise OutOfMemory(
                f"A device ran out of memory {when}, outside JAX's share of it. Check that no other process is using "
                "it, or leave CUDA and NCCL more room with a lower XLA_PYTHON_CLIENT_MEM_FRACTION, such as 0.8. "
                f"{advise()}"
            ) from None
        raise


def ways_to_fit(dtype: str, *own_ways: str) -> str:
    """The advice of a command that runs a saved model."""
    ways = [*own_ways, *["--dtype=bfloat16"] * (dtype == "float32"), "GPUs with more memory"]
    return f"Try {either(ways)}."
