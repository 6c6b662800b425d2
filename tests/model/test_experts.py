"""The stack of experts, on one device and several, against every expert applied to every token."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from jaxlm.config.load import parse_config
from jaxlm.config.schema import Fp8Scaling
from jaxlm.model.experts import Experts
from jaxlm.model.layers import Context
from jaxlm.model.params import bind, name_parameters, param_specs
from jaxlm.model.recompute import policy
from jaxlm.ops.activation import activate
from jaxlm.ops.grouped.products import GroupedMatmul
from jaxlm.parallel.axes import MESH_AXIS
from tests.helpers import assert_close, long_but_for, tiny

COUNT, TOP_K, BATCH, LENGTH, WIDTH, CAPACITY = 16, 2, 8, 6, 32, 3
SCALES = np.float32([16, 64, 8])


def spoiled(rows, sizes):
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, jnp.nan)


def weight_gradient(rows, grad, sizes):
    owned = (jnp.arange(len(rows))[:, None] >= jnp.cumsum(sizes)).sum(1) == jnp.arange(len(sizes))[:, None]
    return jnp.where(owned[..., None], rows, 0).mT @ jnp.where(owned[..., None], grad, 0)


# It makes the most of its right to leave anything past the last group.
CARELESS = GroupedMatmul(
    lambda rows, weights, sizes: spoiled(lax.ragged_dot(rows, weights, sizes), sizes),
    lambda grad, weights, sizes: spoiled(lax.ragged_dot(grad, weights.mT, sizes), sizes),
    weight_gradient,
)


def rounded(x, scale, dtype=ml_dtypes.float8_e4m3fn):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x * scale, -limit, limit).astype(dtype).astype(np.float32) / scale


@dataclasses.dataclass
class Case:
    model: dict = dataclasses.field(default_factory=dict)
    fp8: bool = False
    has_capacity: bool = False
    length: int = LENGTH

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.config = parse_config(tiny(model=dict(moe=dict(experts=COUNT), **self.model))).model
        self.layer = Experts(self.config)
        if self.fp8:
            self.layer.use_fp8(Fp8Scaling())
        name_parameters(self.layer)
        self.specs = param_specs(self.layer)
        self.params = {
            name: SCALES if spec.role == "fp8_scales" else rng.normal(0, 0.3, spec.shape).astype(np.float32)
            for name, spec in self.specs.items()
        }
        self.x, self.grad = rng.normal(size=(2, BATCH, self.length, WIDTH)).astype(np.float32)
        self.gates = rng.uniform(size=(BATCH, self.length, TOP_K)).astype(np.float32)
        noise = rng.normal(size=(BATCH, self.length, COUNT))
        # Even; expert 3 gets every token; two experts of one device get them all, and the others none.
        leanings = (0, 99 * (np.arange(COUNT) == 3), 99 * (np.arange(COUNT) // 2 == 3))
        self.routings = [np.argsort(-noise - leaning)[..., :TOP_K] for leaning in leanings]

    def ranks(self, experts):
        chosen = experts.reshape(BATCH, -1, 1) == np.arange(COUNT)
        return (np.cumsum(chosen, 1) - 1)[chosen].reshape(experts.shape)

    def is_kept(self, experts):
        return self.ranks(experts) < (CAPACITY if self.has_capacity else np.inf)

    def expected(self, experts):
        def run(params, x, gates):
            def linear(name, x):
                return x @ params[f"{name}.weight"] + params.get(f"{name}.bias", np.zeros((1, 1)))[:, None]

            names = ("gate", "up") if self.config.gated_mlp else ("up",)
            hidden = activate(self.config.activation, *(linear(name, x.reshape(-1, WIDTH)) for name in names))
            weights = (jax.nn.one_hot(experts, COUNT) * (gates * self.is_kept(experts))[..., None]).sum(2)
            return jnp.einsum("etw,te->tw", linear("down", hidden), weights.reshape(-1, COUNT)).reshape(x.shape)

        y, pull_back = jax.vjp(run, self.params, self.x, self.gates)
        return y, pull_back(self.grad)

    def on_mesh(self, remat=None, dtype="float32", **sizes):
        """A function of the routing, which gives the result and the gradients."""
        sizes = dict(expert=1, context=1, tensor=1) | sizes
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod([*sizes.values()])], [*sizes.values()]), (*sizes,))
        splits = {name: [MESH_AXIS[axis] for axis in spec.axes] for name, spec in self.specs.items()}

        def local(params, x, gates, grad, experts, ranks):
            def run(params, x, gates):
                cast = {name: w.astype(dtype) if "weight" in name else w for name, w in params.items()}
                layer, x = bind(self.layer, cast), x.astype(dtype)
                if self.has_capacity:
                    return layer.with_capacity(x, experts, gates, ranks, CAPACITY)
                return layer.dropless(x, experts, gates, Context(None, dtype, grouped_matmul=CARELESS))

            run = jax.checkpoint(run, policy=policy(remat, offloads=False)) if remat else run
            y, pull_back = jax.vjp(run, params, x, gates)
            d_params, *d_inputs = pull_back(grad.astype(dtype))
            for name, d in d_params.items():
                copies = tuple(axis for axis in sizes if axis not in splits[name])
                d_params[name] = (lax.pmax if "scales" in name else lax.psum)(d, copies)
            return lax.psum(y, "tensor"), (d_params, *lax.psum(d_inputs, "tensor"))

        weights, tokens = {name: jax.P(*split) for name, split in splits.items()}, jax.P("expert", "context")
        specs = dict(in_specs=(weights, *[tokens] * 5), out_specs=(tokens, (weights, tokens, tokens)))
        run = jax.jit(jax.shard_map(local, mesh=mesh, check_vma=False, **specs))
        return lambda experts: run(self.params, self.x, self.gates, self.grad, experts, self.ranks(experts))

    def expected_in_fp8(self, experts):
        """Of ReLU experts, with both passes written out for each assignment."""
        e, kept = experts.ravel(), self.is_kept(experts).reshape(-1, 1)
        x, grad = (np.repeat(each.reshape(-1, WIDTH), TOP_K, 0) * kept for each in (self.x, self.grad))
        gates, owners, d = self.gates.reshape(-1, 1), np.eye(COUNT, dtype=np.float32)[e], {}

        def forward(name, x):
            return np.einsum("ti,tio->to", rounded(x, SCALES[0]), rounded(self.params[f"{name}.weight"], SCALES[1])[e])

        def backward(name, x, grad):
            weight, grad8 = self.params[f"{name}.weight"], rounded(grad, SCALES[2], ml_dtypes.float8_e5m2)
            d[f"{name}.weight"] = np.einsum("te,ti,to->eio", owners, rounded(x, SCALES[0]), grad8)
            d[f"{name}.scales"] = np.float32([np.abs(each).max() for each in (x, weight, grad)])
            return np.einsum("to,tio->ti", grad8, rounded(weight, SCALES[1])[e])

        def by_token(rows):
            return rows.reshape(*experts.shape, WIDTH).sum(2)

        hidden = np.maximum(forward("up", x), 0)
        d_gated = backward("down", hidden * gates, grad)
        d_x = backward("up", x, d_gated * gates * (hidden > 0))
        d_gates = (d_gated * hidden).sum(1).reshape(experts.shape)
        return by_token(forward("down", hidden * gates)), (d, by_token(d_x), d_gates)


BIASED = dict(mlp_bias=True, activation="clamped_swiglu")
UNGATED = dict(gated_mlp=False, activation="relu")


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    ("case", "layout"),
    long_but_for(
        [
            (dict(model=BIASED), dict(expert=4, tensor=2, remat="selective")),
            (dict(model=BIASED, has_capacity=True), dict(expert=2, context=2, tensor=2)),
            (dict(model=BIASED), dict()),
            (dict(model=UNGATED, length=1), dict(remat="full")),
            (dict(), dict(expert=8)),
            (dict(), dict(expert=8, remat="full")),
            (dict(), dict(expert=4, context=2, remat="none")),
            (dict(model=UNGATED), dict(expert=2, tensor=4)),
            (dict(has_capacity=True), dict(remat="selective")),
            (dict(has_capacity=True, length=8), dict(context=8, remat="none")),
        ],
        0,
        1,
    ),
)
def test_results_and_gradients_are_right_at_any_load(case, layout):
    case = Case(**case)
    run = case.on_mesh(**layout)
    for experts in case.routings:
        assert_close(run(experts), case.expected(experts), 1e-5)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2)])
def test_sixteen_bits_change_only_the_rounding(dtype, tolerance):
    case = Case(dict(mlp_bias=True))
    run = case.on_mesh(dtype=dtype, expert=4)
    for experts in case.routings:
        assert_close(run(experts), case.expected(experts), tolerance)


@pytest.mark.parametrize(
    ("has_capacity", "layout"),
    long_but_for([(False, dict(expert=8)), (True, dict(expert=2, context=2)), (False, {}), (True, {})], 0),
)
def test_fp8_gives_the_matmuls_of_rounded_operands_and_their_maxima_over_all_rounds(has_capacity, layout):
    case = Case(UNGATED, fp8=True, has_capacity=has_capacity)
    run = case.on_mesh(**layout)
    for experts in case.routings:
        assert_close(run(experts), case.expected_in_fp8(experts), 1e-5)


def test_selective_recomputation_keeps_the_order_of_the_rows_that_it_keeps():
    case, calls = Case(UNGATED), []

    def router():
        """It decides otherwise when it is asked again."""
        calls.append(None)
        return case.routings[len(calls) - 1].astype(np.int32)

    @functools.partial(jax.checkpoint, policy=policy("selective", offloads=False))
    def run(params, x, gates):
        experts = jax.pure_callback(
            lambda _: router(), jax.ShapeDtypeStruct(gates.shape, np.int32), lax.stop_gradient(x)
        )
        return bind(case.layer, params).dropless(x, experts, gates, Context(None, "float32", grouped_matmul=CARELESS))

    @jax.jit
    def both_passes(*inputs):
        y, pull_back = jax.vjp(run, *inputs)
        return y, pull_back(case.grad)

    assert_close(both_passes(case.params, case.x, case.gates), case.expected(case.routings[0]), 1e-5)


def test_one_device_makes_each_matmul_once_with_no_loop_and_no_atomic_sum():
    case = Case(dict(mlp_bias=True))
    experts = case.routings[0]
    text = str(jax.make_jaxpr(lambda: case.on_mesh()(experts))())
    assert len(re.findall(r"= ragged_dot", text)) == 6  # three forward, and three for the inputs' gradients
    assert not re.search(r"while|scatter.add", text)
