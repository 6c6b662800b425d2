"""Times a matmul on each of this process's devices, and checks its every element.

The inputs are small integers, so each sum is exact in fp32 in any order, whichever kernel computes it.
"""

import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

WIDTH = {"gpu": 4096, "cpu": 128}
MATMULS = {"gpu": 64, "cpu": 8}  # in each timed call
TIMED_CALLS = {"gpu": 4, "cpu": 10}
LARGEST_INPUT = 7  # 4096 x 7 x 7 is far below 2^24
# cuBLAS needs little tuning, and no host is to wait for another's.
GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_shard_autotuning": False}


class Problem(NamedTuple):
    left: Float[np.ndarray, "width width"]
    right: Float[np.ndarray, "width width"]
    signs: Float[np.ndarray, " matmuls"]  # they keep the compiler from computing the product only once
    weights: UInt32[np.ndarray, "2 width"]  # of the checksum's rows and columns


class Timing(NamedTuple):
    seconds: float  # of one matmul, in the best call
    checksums: list[int]  # each one that came out


@functools.cache
def problem_and_checksum(platform: str) -> tuple[Problem, int]:
    """The same on every host. The checksum of a product, u (A B) v, is (u A) (B v), which needs no matmul."""
    width = WIDTH[platform]
    random = np.random.default_rng(0)
    left, right = random.integers(-LARGEST_INPUT, LARGEST_INPUT + 1, (2, width, width), np.int8)
    weights = random.integers(2**32, size=(2, width), dtype=np.uint32) | 1  # odd, so that no one error cancels
    checksum = np.einsum("i,ik", weights[0], left.astype(np.uint32)) @ (right.astype(np.uint32) @ weights[1])
    signs = np.resize([1, -1], MATMULS[platform])
    narrow = [x.astype(jnp.bfloat16) for x in (left, right, signs)]
    return Problem._make([*narrow, weights]), int(checksum)


def checksum_of(product: Float[Array, "width width"], weights: UInt32[Array, "2 width"]) -> UInt32[Array, ""]:
    """Modulo 2^32. It counts each element that is not a whole number too, since a cast would hide a low bit."""
    whole = product.astype(jnp.int32)
    terms = whole.astype(jnp.uint32) + (whole != product).astype(jnp.uint32) * 0x9E3779B
    return jnp.sum(terms * weights[0][:, None] * weights[1], dtype=jnp.uint32)


def checksums(problem: Problem) -> UInt32[Array, " matmuls"]:
    def one(sign: Float[Array, ""]) -> UInt32[Array, ""]:
        product = jnp.matmul(sign * problem.left, problem.right, preferred_element_type=jnp.float32)
        return checksum_of(sign * product, jnp.asarray(problem.weights))

    return jax.lax.map(one, problem.signs)


def time_matmul(device: jax.Device) -> Timing:
    problem = jax.device_put(problem_and_checksum(device.platform)[0], device)
    compute = jax.jit(checksums, compiler_options=GPU_OPTIONS if device.platform == "gpu" else None)
    found = set(np.asarray(compute(problem)).tolist())
    seconds = []
    for _ in range(TIMED_CALLS[device.platform]):
        began = time.perf_counter()
        result = compute(problem).block_until_ready()
        seconds.append(time.perf_counter() - began)
        found.update(np.asarray(result).tolist())
    return Timing(min(seconds) / len(problem.signs), sorted(found))


def devices_to_time(devices: Sequence[jax.Device]) -> list[jax.Device]:
    """This process's. A CPU's devices are all the same cores, so one stands for them."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    return own[:1] if own[0].platform == "cpu" else own
