"""Times the devices and the network before the first step."""

import statistics
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

PROBE_BYTES = {"gpu": 2**28, "cpu": 2**22}
LOW_BANDWIDTH = {"gpu": 40.0, "cpu": 0.1}  # GB/s


def all_reduce_bandwidth(devices: Sequence[jax.Device]) -> float:
    """The bus bandwidth in GB/s, as NCCL's tests define it."""
    mesh = Mesh(np.array(devices), ("all",))
    size = PROBE_BYTES[devices[0].platform]
    count = len(devices)
    split = PartitionSpec("all")
    x = jax.jit(lambda: jnp.zeros((count, size // 4)), out_shardings=NamedSharding(mesh, split))()
    reduce = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "all"), mesh=mesh, in_specs=split, out_specs=split))
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        reduce(x).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * (count - 1) / count * size / statistics.median(seconds[1:]) / 1e9
