"""An all-to-all of runs of rows whose lengths are known only while the step runs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Shaped

from jaxlm.parallel.collectives import mesh_axis

Rows = Shaped[Array, "rows width"]
PerRun = Int[Array, " runs"]  # as many for each peer, in the order of the peers

# Inside a host, XLA copies each run with one block of threads, so a few long runs would leave the links idle.
# Between hosts each run is a message of its own.
HOST_DEVICES = 8
RUNS_IN_HOST = 512


class Side(NamedTuple):
    """The runs that a device sends in one direction, and receives in the other."""

    starts: PerRun
    sizes: PerRun
    starts_at_peer: PerRun


Send = Callable[[Rows, Side, Side, int, str], Rows]
Collective = Callable[..., Rows]  # with the operands of `lax.ragged_all_to_all`


def cut_runs(side: Side, pieces: int) -> Side:
    edges = side.sizes[:, None] * jnp.arange(pieces + 1) // pieces
    starts, at_peer = (x[:, None] + edges[:, :-1] for x in (side.starts, side.starts_at_peer))
    return Side(starts.ravel(), jnp.diff(edges).ravel(), at_peer.ravel())


def reference_ragged_all_to_all(
    operand: Rows,
    output: Rows,
    input_offsets: PerRun,
    send_sizes: PerRun,
    output_offsets: PerRun,
    recv_sizes: PerRun,
    *,
    axis_name: str,
) -> Rows:
    """`lax.ragged_all_to_all`, which a CPU lacks. Each device gathers every row, and picks those that it was sent."""
    offered = jnp.stack([input_offsets, send_sizes, output_offsets])
    sources, sizes, starts = lax.all_to_all(offered, axis_name, 1, 1, tiled=True)
    place = jnp.arange(len(output))[:, None] - starts
    is_in_run = (place >= 0) & (place < jnp.minimum(sizes, recv_sizes))
    run = is_in_run.argmax(1)
    sender = run // (len(sizes) // lax.axis_size(axis_name))
    arrived = lax.all_gather(operand, axis_name)[sender, jnp.arange(len(output)) - starts[run] + sources[run]]
    return jnp.where(is_in_run.any(1, keepdims=True), arrived, output)


def ragged_all_to_all(x: Rows, sent: Side, received: Side, rows: int, axis: str) -> Rows:
    """The result has that many rows. Those that no run fills are zeros. No row may be in two runs."""
    name = mesh_axis(axis)
    assert name
    if lax.axis_size(name) <= HOST_DEVICES:
        pieces = -(-RUNS_IN_HOST // len(sent.sizes))
        sent, received = cut_runs(sent, pieces), cut_runs(received, pieces)
    return _exchange(functools.partial(_by_platform, axis_name=name), len(x), rows, x, sent, received)


def all_gather_runs(x: Rows, sent: Side, received: Side, rows: int, axis: str) -> Rows:
    """The same result from ordinary collectives, which need no option of the compiler and move every row."""
    name = mesh_axis(axis)
    assert name
    collective = functools.partial(reference_ragged_all_to_all, axis_name=name)
    return _exchange(collective, len(x), rows, x, sent, received)


def _by_platform(*operands: Array, axis_name: str) -> Rows:
    return lax.platform_dependent(
        *operands,
        cpu=functools.partial(reference_ragged_all_to_all, axis_name=axis_name),
        default=functools.partial(lax.ragged_all_to_all, axis_name=axis_name),
    )


def _send(collective: Collective, rows: int, x: Rows, sent: Side, received: Side) -> Rows:
    # No size is negative. Given constant zeros, XLA would keep one array of them all through the step, and copy it.
    zeros = jnp.full((rows, x.shape[1]), jnp.where(sent.sizes[0] < 0, x[0, 0], 0))
    return collective(x, zeros, sent.starts, sent.sizes, sent.starts_at_peer, received.sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _exchange(collective: Collective, rows_in: int, rows_out: int, x: Rows, sent: Side, received: Side) -> Rows:
    """The gradient goes back the way that the rows came. JAX's own rule would first ask the peers for their offsets."""
    return _send(collective, rows_out, x, sent, received)


def _forward(
    collective: Collective, rows_in: int, rows_out: int, x: Rows, sent: Side, received: Side
) -> tuple[Rows, tuple[Side, Side]]:
    return _send(collective, rows_out, x, sent, received), (received, sent)


def _backward(
    collective: Collective, rows_in: int, rows_out: int, way_back: tuple[Side, Side], grad: Rows
) -> tuple[Rows, None, None]:
    return _send(collective, rows_in, grad, *way_back), None, None


_exchange.defvjp(_forward, _backward)
