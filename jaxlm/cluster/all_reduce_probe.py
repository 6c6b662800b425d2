"""Times an all-reduce, over all the devices or within groups of hosts, and checks its sums."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

PROBE_BYTES = {"gpu": 2**28, "cpu": 2**22}
LOW_BANDWIDTH = {"gpu": 40.0, "cpu": 0.1}  # GB/s
TIMED_CALLS = 5


class AllReduce(NamedTuple):
    """As one process saw it."""

    gb_per_second: float  # the bus bandwidth, as NCCL's tests define it
    is_right: bool


def time_all_reduce(devices: Sequence[jax.Device], groups: Sequence[Sequence[int]]) -> AllReduce:
    """Each group of processes reduces by itself, all at once. Every process is in one, and must make this call."""
    size = PROBE_BYTES[devices[0].platform]
    members = [[i for i, device in enumerate(devices) if device.process_index in group] for group in groups]
    own = next(each for group, each in zip(groups, members, strict=True) if jax.process_index() in group)
    # Device i gives (i % 7 + 1) times a pattern of small integers, so the sums are exact in any order.
    factors = np.arange(len(devices), dtype=np.float32) % 7 + 1
    totals = np.zeros_like(factors)
    for each in members:
        totals[each] = factors[each].sum()

    def pattern_times(values: np.ndarray) -> jax.Array:
        return jnp.asarray(values)[jax.lax.axis_index("all")] * (jnp.arange(size // 4)[None] % 251)

    split = PartitionSpec("all")
    on_each = jax.shard_map(mesh=Mesh(np.array(devices), ("all",)), in_specs=split, out_specs=split, check_vma=False)
    x = jax.jit(on_each(lambda: pattern_times(factors)))()
    reduce = jax.jit(on_each(lambda x: jax.lax.psum(x, "all", axis_index_groups=members)))
    compare = jax.jit(on_each(lambda sums: jnp.all(sums == pattern_times(totals), axis=1)))
    seconds = []
    is_right = True
    for _ in range(1 + TIMED_CALLS):  # the first compiles, and waits for the others
        began = time.perf_counter()
        sums = reduce(x).block_until_ready()
        seconds.append(time.perf_counter() - began)
        is_right &= all(np.asarray(shard.data).all() for shard in compare(sums).addressable_shards)
    moved = 2 * (len(own) - 1) / len(own) * size
    return AllReduce(moved / statistics.median(seconds[1:]) / 1e9, is_right)


def rounds_of_pairs(count: int) -> list[list[list[int]]]:
    """Groups in which each process meets both of its neighbours on a ring. Of an odd count, one sits each round out."""
    rounds = []
    for shift in range(2 + count % 2):
        ring = [(index + shift) % count for index in range(count)]
        rounds.append([sorted(ring[i : i + 2]) for i in range(0, count, 2)])
    return rounds
