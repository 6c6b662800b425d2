"""A sum over a number of rounds that is known only while the step runs, and is nearly always one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

OneRound = Callable[[Any, Any, Array | int], Array]  # from the operands, the routes and the round's number
Join = Callable[[Any, Any], Any]  # two rounds' gradients
SCOPE = "later_rounds"  # in a trace, and in the compiled step


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def sum_rounds(one_round: OneRound, join: Join, operands: Any, routes: Any, count: Array) -> Array:
    """The first round keeps what its backward pass needs. The others keep nothing, and that pass runs them again.

    Each loop begins from the first round's results, so with no further round it costs only the test of its count.
    """
    return _add_later_rounds(one_round, one_round(operands, routes, 0), operands, routes, count)


@jax.named_scope(SCOPE)
def _add_later_rounds(one_round: OneRound, first: Array, operands: Any, routes: Any, count: Array) -> Array:
    return lax.fori_loop(1, count, lambda number, total: total + one_round(operands, routes, number), first)


def _forward(one_round: OneRound, join: Join, operands: Any, routes: Any, count: Array) -> tuple[Array, tuple]:
    first, pull_back = jax.vjp(lambda operands: one_round(operands, routes, 0), operands)
    return _add_later_rounds(one_round, first, operands, routes, count), (pull_back, operands, routes, count)


def _backward(one_round: OneRound, join: Join, saved: tuple, grad: Array) -> tuple[Any, None, None]:
    pull_back, operands, routes, count = saved

    def add_round(number: Array, total: Any) -> Any:
        return join(total, *jax.vjp(lambda operands: one_round(operands, routes, number), operands)[1](grad))

    (first,) = pull_back(grad)
    with jax.named_scope(SCOPE):
        return lax.fori_loop(1, count, add_round, first), None, None


sum_rounds.defvjp(_forward, _backward)
