"""Experts with a capacity: each takes as many rows from every sequence, so all shapes follow from the config."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxlm.ops.experts.buffer import (
    Assigned,
    Gates,
    Parameters,
    Placing,
    Rows,
    Sizes,
    Work,
    collect,
    inverse,
    keep,
    spread,
    spread_gates,
)
from jaxlm.ops.grouped.products import GroupedMatmul
from jaxlm.parallel.collectives import all_gather, all_to_all, psum_scatter, shard_count


def stacked(rows: Rows, sizes: Sizes) -> Float[Array, "experts places width"]:
    return rows.reshape(len(sizes), -1, rows.shape[1])


# Groups of one size need only a batched matmul.
batched_matmul = GroupedMatmul(
    forward=lambda rows, weights, sizes: (stacked(rows, sizes) @ weights).reshape(len(rows), -1),
    input_gradient=lambda grad, weights, sizes: (stacked(grad, sizes) @ weights.mT).reshape(len(grad), -1),
    weight_gradient=lambda rows, grad, sizes: stacked(rows, sizes).mT @ stacked(grad, sizes),
)


def with_capacity(
    work: Work,
    parameters: Parameters,
    x: Float[Array, "batch seq width"],
    experts: Assigned,
    gates: Gates,
    ranks: Assigned,
    count: int,
    capacity: int,
) -> Float[Array, "batch seq width"]:
    """Devices that share a sequence each fill some of its places. They sum their buffers, and share out the places."""
    batch, _, width = x.shape
    local = count // shard_count("experts")
    places = batch * capacity
    places += -places % shard_count("sequence")
    size = count * places
    rows = experts * places + jnp.arange(batch)[:, None, None] * capacity + ranks
    nowhere = size + jnp.arange(rows.size).reshape(rows.shape)
    rows = keep(jnp.where(ranks < capacity, rows, nowhere).reshape(-1, experts.shape[-1]))
    placing = Placing(inverse(rows.ravel(), size), rows)

    def send(buffer: Rows) -> Rows:
        own = psum_scatter(buffer.reshape(count, places, -1), "sequence")
        return all_to_all(own, "experts", split=0, join=1).reshape(-1, buffer.shape[1])

    arrived = send(spread(x.reshape(-1, width), placing))
    results = work(parameters, arrived, send(spread_gates(gates, placing)), jnp.full(local, len(arrived) // local))
    returned = all_gather(all_to_all(results.reshape(local, -1, width), "experts", split=1, join=0), "sequence")
    return collect(returned.reshape(size, width), placing).reshape(x.shape)
