"""Dropless experts: the assignments are sorted by expert, and each expert takes all that come."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxlm.ops.experts.buffer import (
    Assigned,
    Gates,
    Parameters,
    Placing,
    Tokens,
    Work,
    collect,
    inverse,
    keep,
    spread,
    spread_gates,
)
from jaxlm.ops.experts.exchange import Loads, buffer_rows, may_overflow, plan_round, rounds_needed
from jaxlm.ops.experts.rounds import sum_rounds
from jaxlm.parallel.collectives import all_gather, shard_count, shard_start
from jaxlm.parallel.ragged import Send


def dropless(
    work: Work,
    send: Send,
    parameters: Parameters,
    x: Float[Array, "batch seq width"],
    experts: Assigned,
    gates: Gates,
    count: int,
) -> Float[Array, "batch seq width"]:
    tokens = x.reshape(-1, x.shape[-1])
    top_k = experts.shape[-1]
    order = jnp.argsort(experts.ravel())
    placing = keep(Placing(order, inverse(order, len(order)).reshape(-1, top_k)))
    sizes = (experts.reshape(-1, 1) == jnp.arange(count)).sum(0)
    peers = shard_count("experts")
    if peers == 1:
        results = work(parameters, spread(tokens, placing), spread_gates(gates, placing), keep(sizes))
        return collect(results, placing).reshape(x.shape)

    loads = keep(all_gather(sizes[None], "experts", dim=0))
    room = buffer_rows(len(tokens), top_k, count, peers)
    one_round = functools.partial(through_peers, work, send, room)
    operands = (tokens, gates, parameters)
    if not may_overflow(top_k, count, peers):
        return one_round(operands, (placing, loads), 0).reshape(x.shape)
    rounds = rounds_needed(loads, room)
    return sum_rounds(one_round, join_gradients, operands, (placing, loads), rounds).reshape(x.shape)


Operands = tuple[Tokens, Gates, Parameters]


def through_peers(
    work: Work, send: Send, room: int, operands: Operands, routes: tuple[Placing, Loads], number: Int[Array, ""] | int
) -> Tokens:
    """The sums over the assignments that this round takes."""
    tokens, gates, parameters = operands
    placing, loads = routes
    home, away, sizes = plan_round(loads, shard_start("experts", 1), number, room)
    rows = send(spread(tokens, placing), home, away, room, "experts")
    row_gates = send(spread_gates(gates, placing), home, away, room, "experts")
    results = work(parameters, rows, row_gates, sizes)
    return collect(send(results, away, home, gates.size, "experts"), placing)


def join_gradients(first: Operands, second: Operands) -> Operands:
    """Of two rounds. FP8's scales get largest magnitudes in place of gradients."""
    tokens, gates, parameters = jax.tree.map(jnp.add, first, second)
    maxima = jax.tree.map(jnp.maximum, first[2].fp8_scales, second[2].fp8_scales)
    return tokens, gates, parameters._replace(fp8_scales=maxima)
