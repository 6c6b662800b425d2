"""Runs micro-batches through a pipeline by 1F1B: in each turn every place takes one forward, and another backward.

With P places and V virtual stages on each, a place's work is a list of items: P micro-batches through its first stage,
the same P through its second, and so on. Place p takes item t - p forward in turn t, and hands the result on. The
backward passes run the same list from the other end, from the turn in which the last stage has its first loss. So a
stage holds the activations of at most 2P micro-batches, however many the step has.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlm.config.layouts import Unit, held_micro_batches, pipeline_turns, slots
from jaxlm.forward.losses import Batch, Means
from jaxlm.model.params import Params
from jaxlm.parallel.axes import PIPELINE
from jaxlm.parallel.collectives import share_of_loss
from jaxlm.step.batch import micro_batches
from jaxlm.step.stages import differentiated_in_stages, first_of, outside_layers
from jaxlm.step.state import StepPlan


def only(params: Params, names: Collection[str]) -> Params:
    return {name: x for name, x in params.items() if name in names}


def names_read(function: Callable[[Params], Any], params: Params) -> set[str]:
    """Those that its result may depend on. No other has a gradient, so no other needs to be accumulated."""
    jaxpr = jax.make_jaxpr(function)(params).jaxpr
    live = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if live.intersection(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
    return {name for name, variable in zip(sorted(params), jaxpr.invars, strict=True) if id(variable) in live}


def zeros_like_result(function: Callable[..., Any], *args: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, *args))


class Slot:
    """One unit of layers on every place, with its two passes apart, so that other work can come between them."""

    def __init__(
        self, plan: StepPlan, stage: int, units: list[Unit | None], weights: Params, trained: set[str]
    ) -> None:
        self.plan = plan
        self.stage = stage
        self.unit = first_of(units)
        self.first_layer = jnp.array([unit.layers.start if unit else -1 for unit in units])[lax.axis_index(PIPELINE)]
        self.weights = {name: x for name, x in weights.items() if plan.model.specs[name].layer in self.unit.layers}
        self.trained = trained
        self.forward = jax.jit(self.traced_forward)  # traced once, for both the shapes and the loop

    def traced_forward(self, weights: Params, x: Array, part: Batch, first: Array) -> tuple[Array, Any, list[Array]]:
        def run(trained: Params, x: Array) -> Any:
            params = self.plan.layout.for_model(weights | trained)
            y, routing = self.plan.model.run_unit(params, x, part, self.unit, first)
            return (y, routing and routing.loss), routing

        (y, _), pull_back, routing = jax.vjp(run, only(weights, self.trained), x, has_aux=True)
        saved, self.structure = jax.tree.flatten(pull_back)
        names = {id(weight): name for name, weight in weights.items()}
        self.sources = [names.get(id(each)) for each in saved]  # the weights are at hand, and need no saving
        return y, routing, [each for each, name in zip(saved, self.sources, strict=True) if name is None]

    def backward(self, saved: list[Array], grad: Array, has_routing: bool) -> tuple[Params, Array]:
        rest = iter(saved)
        pull_back = jax.tree.unflatten(self.structure, [self.weights[n] if n else next(rest) for n in self.sources])
        return pull_back((grad, jnp.float32(share_of_loss(1.0)) if has_routing else None))


class Carry(NamedTuple):
    x: Array
    d_x: Array
    means: Means
    saved: list[list[Array]]  # for each slot, rings over the micro-batches
    grads: Params


def when(holds: Array, work: Callable[..., Carry], carry: Carry, *args: Any) -> Carry:
    return lax.cond(holds, lambda carry: work(carry, *args), lambda carry: carry, carry)


class Pipeline:
    """One place's part of a step. Each gradient goes through `reduce`; without it there are none."""

    def __init__(
        self, plan: StepPlan, weights: Params, batch: Batch, reduce: Callable[[Params], Params] | None
    ) -> None:
        self.plan = plan
        self.reduce = reduce
        self.size = plan.config.mesh.pipeline
        self.virtual = plan.config.mesh.virtual_stages
        self.delay = self.size * self.virtual - 1  # turns, until the first backward pass
        self.place = lax.axis_index(PIPELINE)
        self.parts, self.count = micro_batches(batch, plan.config.train)
        self.trained = only(weights, differentiated_in_stages(plan))
        self.outer = outside_layers(plan, weights)
        self.slots = [Slot(plan, stage, units, weights, set(self.trained)) for stage, units in slots(plan.config)]

    def run(self) -> tuple[Means, Params]:
        """The sums over the micro-batches."""
        x = zeros_like_result(self.embed, {}, 0)
        means = zeros_like_result(self.head, {}, x, 0)[1]
        grads = Params()
        turns = pipeline_turns(self.plan.config.mesh, self.count)
        if self.reduce:
            grads = {name: jnp.zeros(g.shape) for name, g in jax.eval_shape(self.reduce, self.trained).items()}
            turns += self.delay
        carry = Carry(x, x, means, [self.rings(slot, x) for slot in self.slots], grads)
        carry = lax.fori_loop(0, turns, self.turn, carry)
        return carry.means, carry.grads

    def rings(self, slot: Slot, x: Array) -> list[Array]:
        length = min(held_micro_batches(self.plan.config.mesh, slot.stage), len(self.parts["weights"]))
        saved = jax.eval_shape(slot.forward, slot.weights, x, self.part(0), slot.first_layer)[2]
        return [jnp.zeros((length, *each.shape), each.dtype) for each in saved] if self.reduce else []

    def turn(self, number: Array, carry: Carry) -> Carry:
        is_first = self.place == 0
        is_last = self.place == self.size - 1
        stage, micro, exists = self.item(number - self.place)
        carry = when(exists & (stage == 0) & is_first, lambda carry: carry._replace(x=self.embed({}, micro)), carry)
        for i, slot in enumerate(self.slots):
            carry = when(exists & (stage == slot.stage) & (slot.first_layer >= 0), self.forward, carry, i, micro)
        carry = when(exists & (stage == self.virtual - 1) & is_last, self.turn_round, carry, micro)
        if self.reduce:
            from_end, micro, exists = self.item(number - self.delay - (self.size - 1 - self.place))
            for i, slot in reversed(list(enumerate(self.slots))):
                is_due = exists & (self.virtual - 1 - from_end == slot.stage) & (slot.first_layer >= 0)
                carry = when(is_due, self.backward, carry, i, micro)
            carry = when(exists & (from_end == self.virtual - 1) & is_first, self.into_embedding, carry, micro)
        # Both go when the turn's work is done, and in one order on every place.
        x, d_x = lax.optimization_barrier((carry.x, carry.d_x))
        x, d_x = lax.optimization_barrier((self.pass_on(x, 1), d_x))
        return carry._replace(x=x, d_x=self.pass_on(d_x, -1) if self.reduce else d_x)

    def item(self, number: Array) -> tuple[Array, Array, Array]:
        """Its virtual stage, its micro-batch, and whether there is such an item."""
        micro = number // (self.size * self.virtual) * self.size + number % self.size
        return number // self.size % self.virtual, micro, (number >= 0) & (micro < self.count)

    def part(self, micro: Array | int) -> Batch:
        return {name: x[micro] for name, x in self.parts.items()}

    def pass_on(self, x: Array, by: int) -> Array:
        return lax.ppermute(x, PIPELINE, [(i, (i + by) % self.size) for i in range(self.size)])

    def embed(self, trained: Params, micro: Array | int) -> Array:
        return self.plan.model.embed(self.plan.layout.for_model(self.outer | trained), self.part(micro))

    def head(self, trained: Params, x: Array, micro: Array | int) -> tuple[Array | float, Means]:
        means = self.plan.model.head_loss(self.plan.layout.for_model(self.outer | trained), x, self.part(micro))
        return share_of_loss(means.minimised), means

    def trained_in(self, piece: Callable[[Params], Any]) -> Params:
        """The weights outside the layers that get a gradient from it."""
        candidates = only(self.outer, self.trained)
        return only(candidates, names_read(piece, candidates))

    def add_grads(self, carry: Carry, grads: Params) -> Carry:
        assert self.reduce
        sums = self.plan.layout.accumulate(only(carry.grads, grads), self.reduce(grads))
        return carry._replace(grads=carry.grads | sums)

    def forward(self, carry: Carry, i: int, micro: Array) -> Carry:
        slot = self.slots[i]
        x, routing, saved = slot.forward(slot.weights, carry.x, self.part(micro), slot.first_layer)
        means = carry.means._replace(routing=jax.tree.map(jnp.add, carry.means.routing, routing))
        rings = [ring.at[micro % len(ring)].set(each) for ring, each in zip(carry.saved[i], saved, strict=False)]
        return carry._replace(x=x, means=means, saved=[*carry.saved[:i], rings, *carry.saved[i + 1 :]])

    def turn_round(self, carry: Carry, micro: Array) -> Carry:
        if self.reduce is None:
            means = self.head({}, carry.x, micro)[1]
        else:
            trained = self.trained_in(lambda trained: self.head(trained, carry.x, micro)[0])
            (grads, d_x), means = jax.grad(self.head, (0, 1), has_aux=True)(trained, carry.x, micro)
            carry = self.add_grads(carry._replace(d_x=d_x), grads)
        return carry._replace(means=jax.tree.map(jnp.add, carry.means, means))

    def backward(self, carry: Carry, i: int, micro: Array) -> Carry:
        saved = [ring[micro % len(ring)] for ring in carry.saved[i]]
        grads, d_x = self.slots[i].backward(saved, carry.d_x, carry.means.routing is not None)
        return self.add_grads(carry._replace(d_x=d_x), grads)

    def into_embedding(self, carry: Carry, micro: Array) -> Carry:
        def embed(trained: Params) -> Array:
            return self.embed(trained, micro)

        (grads,) = jax.vjp(embed, self.trained_in(embed))[1](carry.d_x)
        return self.add_grads(carry, grads)
