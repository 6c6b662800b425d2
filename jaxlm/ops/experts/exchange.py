"""Which rows go where under expert parallelism. Every device works it out from the same table of loads.

The rows bound for a device stand in a line: by expert, and for each expert by sender. So they arrive as the grouped
matmul needs them. Each round takes as much of the line as fills the device's buffer.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jaxlm.ops.experts.buffer import Sizes
from jaxlm.parallel.ragged import Side

Loads = Int[Array, "senders experts"]  # the assignments that each device has for each expert

# A buffer holds this many even shares. The worst case is up to `mesh.expert` of them, in memory and elementwise work.
HEADROOM = 2


class Round(NamedTuple):
    home: Side  # this device's sorted assignments: a run for each expert
    away: Side  # its buffer: a run for each sender and local expert
    sizes: Sizes


def most_rows_per_token(top_k: int, experts: int, peers: int) -> int:
    """That one device can be sent, for each token that it has itself. A token goes to an expert once at most."""
    return peers * min(top_k, experts // peers)


def may_overflow(top_k: int, experts: int, peers: int) -> bool:
    return most_rows_per_token(top_k, experts, peers) > HEADROOM * top_k


def buffer_rows(tokens: int, top_k: int, experts: int, peers: int) -> int:
    return tokens * min(HEADROOM * top_k, most_rows_per_token(top_k, experts, peers))


def by_receiver(loads: Loads) -> Int[Array, "senders receivers local_experts"]:
    return loads.reshape(len(loads), len(loads), -1)


def rounds_needed(loads: Loads, room: int) -> Int[Array, ""]:
    return -(-by_receiver(loads).sum((0, 2)).max() // room)


def starts_of(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis) - sizes


def plan_round(loads: Loads, device: Array | int, number: Array | int, room: int) -> Round:
    runs = by_receiver(loads)
    in_line = starts_of(runs.sum(0), 1) + starts_of(runs, 0) - number * room
    at_receiver = jnp.clip(in_line, 0, room)
    sizes = jnp.clip(in_line + runs, 0, room) - at_receiver
    already_sent = jnp.clip(-in_line, 0, runs)
    at_sender = starts_of(loads, 1).reshape(runs.shape) + already_sent
    return Round(
        home=Side(*(x[device].ravel() for x in (at_sender, sizes, at_receiver))),
        away=Side(*(x[:, device].ravel() for x in (at_receiver, sizes, at_sender))),
        sizes=sizes[:, device].sum(0),
    )
