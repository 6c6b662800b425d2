"""`components.optimizer`, against plain optax on one device."""

import functools
import runpy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.devices import on_devices
from jaxlm.config.load import parse_config
from jaxlm.model.params import ParamSpec
from jaxlm.optim.optimizer import Optimizer
from jaxlm.plan.memory import memory_parts
from jaxlm.step.replicas import make_replica_check
from jaxlm.step.state import StepPlan
from jaxlm.step.stats import StateStats
from jaxlm.step.steps import make_train_step
from tests.helpers import ROOT, assert_close, moment, random_batch, tiny

EXAMPLE = runpy.run_path(str(ROOT / "examples/adafactor.py"))
SPECS = {
    "kernel": ParamSpec((6, 4), (), "matrix", 0.0, stage="layer", layer=1),
    "head": ParamSpec((4, 4), (), "head", 0.0),
    "scale": ParamSpec((), (), "gain", 1.0),
}
ONES = {name: np.ones(spec.shape, np.float32) for name, spec in SPECS.items()}
FACTORIES = {
    "lion": lambda rate, mask: optax.lion(rate, weight_decay=0.1, mask=mask),
    "injected": lambda rate, mask: optax.inject_hyperparams(optax.adamw)(rate, mask=mask),
    "multi_steps": lambda rate, mask: optax.MultiSteps(optax.adamw(rate, mask=mask), 2),
    "muon": lambda rate, mask: optax.contrib.muon(rate, weight_decay=0.1, weight_decay_mask=mask),
}


def with_optimizer(factory, **changes):
    return parse_config(tiny(**changes), jaxlm.Components(optimizer=factory))


def first_updates(factory, step=0, rate_factor=1.0, loss=0.0, **changes):
    """For weights and gradients that are all 1, after `step` steps whose updates were all skipped."""
    changes["optimizer"] = dict(lr=1, clip_norm=None) | changes.get("optimizer", {})
    optimizer = Optimizer(with_optimizer(factory, **changes), SPECS)
    state = optimizer.init(ONES)
    updates, _ = jax.jit(optimizer.update)(ONES, state, ONES, step=step, rate_factor=rate_factor, loss=loss)
    return {name: float(np.ravel(x)[0]) for name, x in updates.items()}


def odd_state(learning_rate, decay_mask):
    """It keeps a random key, a flag, an empty array, and two fields of the same name."""
    odd = optax.GradientTransformation(
        lambda params: {"flags": jnp.array([True, False]), "empty": jnp.zeros(0)}, lambda x, state, _: (x, state)
    )
    return optax.chain(optax.add_noise(1e-6, 0.5, key=0), odd, optax.trace(0.5), optax.sgd(learning_rate, 0.9))


@pytest.mark.parametrize("name", FACTORIES)
def test_a_stock_optimizer_gives_what_it_gives_after_optaxs_own_clipping(name):
    optimizer = Optimizer(with_optimizer(FACTORIES[name], schedule=dict(kind="linear")), SPECS)
    alone = FACTORIES[name](optax.linear_schedule(0.01, 0, 6), {"kernel": True, "head": True, "scale": False})
    clip = optax.clip_by_global_norm(1)
    state = optimizer.init(ONES)
    expected_state = alone.init(ONES)
    update = jax.jit(optimizer.update)
    expected_update = jax.jit(alone.update)
    rng = np.random.default_rng(0)
    for step in range(4):
        grads = {name: np.float32(rng.normal(size=x.shape) * (1 + step)) for name, x in ONES.items()}
        updates, state = update(grads, state, ONES, step=step)
        expected, expected_state = expected_update(clip.update(grads, ())[0], expected_state, ONES)
        assert_close(updates, expected, 1e-4)


@pytest.mark.long
def test_adafactor_on_a_mesh_matches_plain_optax_on_one_device():
    changes = dict(model=dict(layers=1), schedule=dict(kind="linear"))
    config = with_optimizer(EXAMPLE["adafactor"], **changes, mesh=dict(data=2, tensor=2, zero=3))
    plan = StepPlan(config, jax.devices()[:4])
    state = plan.init_state()
    params = jax.device_get(state.params)
    step = jax.jit(make_train_step(plan))

    # A step of plain SGD gives the gradients, as its momentum.
    sgd = dict(name="sgd", momentum=0.5, weight_decay=0, clip_norm=None)
    probe = StepPlan(parse_config(tiny(**changes, optimizer=sgd)), jax.devices()[:1])
    probe_step = jax.jit(make_train_step(probe))
    adafactor = EXAMPLE["adafactor"](optax.linear_schedule(0.01, 0, 6), {n: x.ndim > 1 for n, x in params.items()})
    reference = optax.chain(optax.clip_by_global_norm(1), adafactor)
    reference_state = reference.init(params)
    for seed in range(3):
        batch = random_batch(config, seed)
        state, _ = step(state, batch)
        grads = moment(probe_step(probe.state_around(params), batch)[0], "momentum")
        updates, reference_state = jax.jit(reference.update)(grads, reference_state, params)
        params = jax.device_get(optax.apply_updates(params, updates))
    assert_close(state.params, params, 1e-5)
    assert moment(state, "v_row")["layers.0.mlp.up.weight"].shape == (32,)
    assert moment(state, "v_row")["layers.0.mlp.up.weight"].is_fully_replicated
    assert moment(state, "v")["final_norm.gain"].sharding == state.params["final_norm.gain"].sharding


def test_the_examples_state_is_factored():
    config = EXAMPLE["get_config"]()
    config.model.vocab_size = 257
    state = StepPlan(parse_config(config, EXAMPLE["get_components"](config)), jax.devices()[:1]).abstract_state()
    assert sum(x.size for x in jax.tree.leaves(state.opt_state)) < sum(x.size for x in state.params.values()) / 20


@pytest.mark.parametrize("factory", [EXAMPLE["adafactor"], FACTORIES["lion"], None], ids=["adafactor", "lion", "ours"])
def test_the_plan_counts_the_bytes_of_the_state_that_a_device_holds(factory):
    frozen = dict(groups=[dict(name="table", pattern="^embedding", lr_multiplier=0)])
    config = on_devices(with_optimizer(factory, optimizer=frozen, mesh=dict(data=2, tensor=2, zero=2)), 4)
    arrays = [x for x in jax.tree.leaves(StepPlan(config, jax.devices()[:4]).abstract_state().opt_state) if x.ndim]
    held = sum(np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
    assert memory_parts(config, "cpu")["optimizer"] == held


@pytest.mark.oldest_jax
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.slow
def test_any_state_is_checked_measured_saved_and_restored(tmp_path, offload):
    changes = dict(model=dict(layers=1), train=dict(offload_optimizer=offload), stats=dict(optimizer=True))
    config = with_optimizer(odd_state, **changes)
    plan = StepPlan(config, jax.devices()[:2])
    step = jax.jit(make_train_step(plan), donate_argnums=0)
    state, _ = step(plan.init_state(), random_batch(config))
    assert make_replica_check(plan)(state) == []

    stats = StateStats(plan).after(state, {})
    assert {kind for kind in stats if kind.startswith("optimizer")} == {"optimizer_momentum", "optimizer_3.0.trace"}

    store = CheckpointStore(tmp_path, config.checkpoint)
    store.save(1, state, {})
    store.wait()
    assert "opt_state.custom.2.trace.head.weight" in store.stored_shapes(1)
    restored = store.restore(1, plan.abstract_state(), plan.state_around)
    batch = random_batch(config, 1)
    chex.assert_trees_all_equal(step(restored, batch)[0].params, step(state, batch)[0].params)
    ours = StepPlan(with_optimizer(None, **changes), jax.devices()[:2]).abstract_state()
    assert "opt_state.direction.mu.head.weight is not in the checkpoint" in store.differences(1, ours)


@pytest.mark.parametrize("sgd", [optax.sgd, optax.inject_hyperparams(optax.sgd)], ids=["plain", "injected"])
def test_skipped_updates_do_not_delay_the_schedule_and_the_guards_factor_scales_it(sgd):
    got = first_updates(lambda rate, _: sgd(rate), step=3, rate_factor=0.1, schedule=dict(kind="linear"))
    assert got["head"] == pytest.approx(-0.5 * 0.1)


def test_the_schedule_at_a_plain_number_is_a_plain_rate():
    got = first_updates(lambda rate, _: optax.sgd(float(rate(0))), step=3, schedule=dict(kind="linear"))
    assert got["head"] == -1


def test_a_transform_that_takes_the_loss_gets_it():
    got = first_updates(lambda rate, _: optax.polyak_sgd(), loss=4.1)
    assert got["head"] == pytest.approx(-4.1 / (24 + 16 + 1))


def test_groups_and_depth_scale_the_updates():
    optimizer = dict(layer_lr_decay=0.5, groups=[dict(name="head", pattern="head", lr_multiplier=3)])
    got = first_updates(lambda rate, _: optax.sign_sgd(rate), optimizer=optimizer)
    assert got == {"kernel": -0.5, "head": -3, "scale": -1}


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (dict(), dict(kernel=True, head=True, scale=False)),
        (dict(groups=[dict(name="head", pattern="head", lr_multiplier=0)]), dict(kernel=True, scale=False)),
        (
            dict(decay_vectors=True, groups=[dict(name="head", pattern="head", decay_multiplier=0)]),
            dict(kernel=True, head=False, scale=True),
        ),
    ],
)
def test_the_mask_says_which_of_the_weights_that_train_decay(optimizer, expected):
    masks = []

    def factory(*, decay_mask, learning_rate):
        masks.append(decay_mask)
        return optax.sgd(learning_rate)

    Optimizer(with_optimizer(factory, optimizer=optimizer), SPECS)
    assert masks == [expected]


def test_keys_that_only_our_optimizers_read_are_refused_all_at_once():
    group = dict(name="all", pattern=".", decay_multiplier=2, min_lr=0)
    changes = dict(
        optimizer=dict(name="muon", beta2=0.9, amsgrad=True, groups=[group]),
        schedule=dict(kind="linear", min_weight_decay=0),
        stages=[dict(name="all", steps=6, weight_decay=0)],
        model=dict(mup=dict(base_width=16)),
    )
    with pytest.raises(jaxlm.ConfigError, match="pass what you need to your transform") as error:
        with_optimizer(FACTORIES["lion"], **changes)
    keys = ("optimizer.name", "beta2", "amsgrad", "groups.0.decay_multiplier", "groups.0.min_lr")
    for key in (*keys, "schedule.min_weight_decay", "stages.0.weight_decay", "model.mup.base_width"):
        assert key in str(error.value)
    assert "momentum" not in str(error.value)


@pytest.mark.parametrize("name", ["quickstart", "d1536_L16"])
def test_the_main_configs_take_a_users_optimizer_as_they_are(name):
    parse_config(jaxlm.load_config(name), jaxlm.Components(optimizer=FACTORIES["lion"]))


def updating(update, learning_rate, decay_mask):
    return optax.GradientTransformation(lambda params: {"count": jnp.int32(0)}, update)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda rate, mask: None, "must return an optax transform.*returned NoneType"),
        (lambda rate, mask: optax.lion(rate, beta=1), "It raised TypeError.*beta"),
        (lambda rate, mask: optax.lbfgs(), r"update\(grads, state, params\).*value_fn"),
        (lambda rate, mask: optax.GradientTransformation(lambda _: "text", print), "tree of arrays"),
        (functools.partial(updating, lambda x, state, _: x), r"must return \(updates, state\)"),
        (functools.partial(updating, lambda x, state, _: ({}, state)), r"head is missing in place of float32\[4, 4\]"),
        (functools.partial(updating, lambda x, state, _: (jax.tree.map(jnp.sum, x), state)), r"head is float32\[\] in"),
        (functools.partial(updating, lambda x, state, _: (x, {"count": 0.5})), r"count is float32\[\] in place of int"),
    ],
)
def test_a_faulty_optimizer_is_named_with_what_was_expected(factory, message):
    with pytest.raises(jaxlm.ConfigError, match=rf"components\.optimizer.*{message}"):
        Optimizer(with_optimizer(factory), SPECS)
