"""The balance bias as state, and routing on each layout against one device."""

import functools

import jax
import numpy as np
import optax
import pytest

import jaxlm
from tests.helpers import long_but_for, moment, random_batch, stored_arrays, take_steps, tiny

RATE = 2.0**-6
MOE = dict(experts=8, top_k=2, mlp_width=6, shared_experts=2, scores="sigmoid", router_bias=True, groups=4)
MOE |= dict(top_groups=2, gate_scale=2.5, balance_bias=True, balance_rate=RATE, aux_weight=0.1, z_loss=0.01)
BIAS = "layers.1.mlp.balance.bias"


def settings(moe=(), model=(), optimizer=(), **sections):
    # Adam divides by the gradient's size. A larger eps keeps it from magnifying the rounding of gradients near 0.
    optimizer = dict(lr=1e-3, eps=1e-5) | dict(optimizer)
    return tiny(model=dict(model, mlp_bias=True, moe=MOE | dict(moe)), optimizer=optimizer, **sections)


def test_the_bias_follows_the_loads_of_real_rows_after_accepted_updates_alone():
    stats = dict(routing=True)
    config = settings(dict(dense_layers=1), dict(attention_pattern="none", qk_norm=False), stats=stats)
    devices = jax.devices()[:1]
    step = jax.jit(jaxlm.make_train_step(config, devices))
    batch = random_batch(config)
    batch["weights"][1:] = 0  # 32 assignments, so that some expert has just the mean
    state, metrics = step(jaxlm.init_state(config, devices), batch)

    dense, sparse = np.asarray(metrics["stats"]["routing"])
    loads = np.round(sparse[:-1] * 32)
    assert loads.sum() == 32 and 4 in loads and not dense.any()
    np.testing.assert_array_equal(state.params[BIAS], RATE * np.sign(4 - loads))
    assert (metrics["moe_min_load"], metrics["moe_max_load"]) == (loads.min() / 4, loads.max() / 4)
    assert metrics["moe_z_loss"] > 0
    assert BIAS not in moment(state, "mu")
    for weight in (0, np.nan):
        skipped, _ = step(state, batch | {"weights": batch["weights"] * np.float32(weight)})
        np.testing.assert_array_equal(skipped.params[BIAS], state.params[BIAS])


@pytest.mark.slow
def test_the_small_sparse_config_learns_and_the_bias_alone_keeps_its_experts_in_balance():
    smaller = {"model.width": 32, "model.layers": 2, "model.moe.experts": 8, "model.moe.mlp_width": 16}
    smaller |= {"model.vocab_size": 259, "model.attention_pattern": "none", "model.qk_norm": False}
    smaller |= {"data.seq_len": 32, "train.steps": 80, "schedule.warmup_steps": 5, "precision.compute": "float32"}
    config = jaxlm.load_config("small_moe", smaller)
    devices = jax.devices()[:1]
    step = jax.jit(jaxlm.make_train_step(config, devices))
    first = jaxlm.init_state(config, devices)
    strides = np.random.default_rng(0).choice([1, 2, 5], size=(80, 16, 33))
    strides[..., 0] = np.arange(16) * 4
    samples = (strides.cumsum(-1) % 64).astype(np.int32)  # a loss of ln 3 is the best, and of ln 64 a guess

    def last_metrics(keeps_bias):
        state = first
        history = []
        for rows in samples:
            batch = {"inputs": rows[:, :-1], "targets": rows[:, 1:], "weights": np.ones((16, 32), "f4")}
            state, metrics = step(state, batch)
            if not keeps_bias:  # as a balance_rate of 0, without a second compile
                state = state.replace(params=state.params | {BIAS: first.params[BIAS]})
            history.append(jax.device_get(metrics))
        return jax.tree.map(lambda *values: np.mean(values), *history[-20:])

    balanced = last_metrics(keeps_bias=True)
    left_alone = last_metrics(keeps_bias=False)
    assert balanced["loss"] < 1.6 and balanced["moe_balance_loss"] == 0
    assert balanced["moe_max_load"] < 1.6 < 2.5 < left_alone["moe_max_load"]
    assert balanced["moe_min_load"] > 0.5 > 0.3 > left_alone["moe_min_load"]


@pytest.mark.long
@pytest.mark.parametrize("mesh", [dict(context=2), dict(pipeline=2)])
def test_the_blocks_of_multi_token_prediction_have_loads_and_a_bias_of_their_own(mesh):
    def trained(devices, **mesh):
        config = settings(dict(dense_layers=1), dict(mtp=dict(depth=1)), mesh=mesh, stats=dict(routing=True))
        return take_steps(config, [random_batch(config)], devices)

    name = "mtp.0.block.mlp.balance.bias"
    state, (metrics,) = trained(2, **mesh)
    expected, _ = trained(1)
    np.testing.assert_allclose(metrics["stats"]["routing"].sum(1), [0, 1, 1], atol=1e-6)
    loads = np.round(metrics["stats"]["routing"][2, :-1] * 512)
    np.testing.assert_array_equal(state.params[name], RATE * np.sign(64 - loads))
    np.testing.assert_array_equal(state.params[name], expected.params[name])


def lion(learning_rate, decay_mask):
    assert BIAS not in decay_mask
    return optax.lion(learning_rate, weight_decay=10.0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("optimizer", "transform"),
    [
        (dict(name="muon", weight_decay=10.0, decay_vectors=True), None),
        (dict(groups=[dict(name="biases", pattern="bias", lr_multiplier=0.0)]), None),
        (dict(eps=1e-8), lion),
    ],
)
def test_no_optimizer_or_group_touches_the_bias(optimizer, transform):
    config = settings(optimizer=optimizer)
    components = jaxlm.Components(optimizer=transform)
    state = jaxlm.init_state(config, jax.devices()[:1], components=components)
    step = jax.jit(jaxlm.make_train_step(config, jax.devices()[:1], components=components))
    for seed in range(3):
        state, _ = step(state, random_batch(config, seed))
    moves = np.asarray(state.params[BIAS]) / RATE
    assert moves.any() and set(moves) <= set(range(-3, 4))


@pytest.mark.long
def test_the_bias_of_a_frozen_router_is_frozen():
    config = settings(optimizer=dict(groups=[dict(name="frozen", pattern=r"1\.mlp\.router", lr_multiplier=0.0)]))
    state, _ = take_steps(config, [random_batch(config)])
    assert state.params["layers.0.mlp.balance.bias"].any() and not state.params[BIAS].any()


@pytest.mark.long
def test_the_loss_scale_does_not_reach_the_bias():
    def bias(scale):
        config = settings(precision=dict(compute="float16", loss_scale=dict(initial=scale)))
        return take_steps(config, [random_batch(config)])[0].params[BIAS]

    unscaled = bias(1.0)
    assert unscaled.any()
    np.testing.assert_array_equal(bias(1000.0), unscaled)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(optimizer=dict(groups=[dict(name="still", pattern="balance")])), "set model.moe.balance_rate"),
        (dict(moe=dict(mlp_width=7), mesh=dict(tensor=2)), r"moe.mlp_width \(7\) is not a multiple of mesh.tensor"),
    ],
)
def test_what_cannot_work_is_refused_before_a_step(changes, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        jaxlm.make_train_step(settings(**changes), jax.devices())


def batches(config):
    result = [random_batch(config, seed) for seed in range(3)]
    result[0]["weights"][3] = 0  # a row that is only padding
    return result


def dropping(overflow):
    return dict(capacity_factor=0.8, overflow=overflow, reserved_expert=True) if overflow else {}


def layout_settings(overflow, dense_layers, model=(), **sections):
    """With a dense layer it has no attention, which leaves little to compile."""
    model = dict(model, attention_pattern="none", qk_norm=False) if dense_layers else model
    return settings(dict(dropping(overflow), dense_layers=dense_layers), model, **sections)


@functools.cache
def alone(overflow, dense_layers):
    config = layout_settings(overflow, dense_layers)
    return take_steps(config, batches(config))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overflow", "dense_layers", "mesh", "remat", "model"),
    long_but_for(
        [
            ("priority", 1, dict(context=2, expert=2, tensor=2, sequence_parallel=True, zero=3), "full", {}),
            ("causal", 0, dict(context=4), "none", dict(scan_layers=True)),
            ("uniform", 0, dict(context=2, expert=2, pipeline=2), "none", {}),
            (None, 0, dict(context=2, expert=2, tensor=2), "selective", {}),
            (None, 0, dict(pipeline=2, context=2, zero=3), "full", {}),
            ("priority", 1, dict(pipeline=2, tensor=2), "none", {}),
            (None, 0, dict(zero=0), "none", {}),
        ],
        0,
    ),
)
def test_each_layout_routes_as_one_device_and_gives_the_bias_the_same_bits(overflow, dense_layers, mesh, remat, model):
    config = layout_settings(overflow, dense_layers, model, mesh=mesh, train=dict(micro_batch=1, remat=remat))
    state, history = take_steps(config, batches(config), devices=8)
    expected, expected_history = alone(overflow, dense_layers)
    assert (history[0]["moe_dropped"] > 0.1) == bool(overflow)
    for metrics, wanted in zip(history, expected_history, strict=True):
        assert jax.tree.map(float, metrics) == pytest.approx(jax.tree.map(float, wanted), abs=1e-5)
    for name, value in state.params.items():
        np.testing.assert_allclose(value, expected.params[name], rtol=0, atol=2e-6, err_msg=name)
    assert state.params[BIAS].any()
    for shard in state.params[BIAS].addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(expected.params[BIAS])[shard.index])


@pytest.mark.long
def test_a_resumed_run_that_evaluates_ends_with_the_bits_of_a_plain_one(corpus, tmp_path):
    def config(every, **train):
        data = dict(train=corpus, tokenizer="bytes", split="9,1")
        return settings(data=data, train=train, eval=dict(every=every, batches=1))

    jaxlm.train(config(0), tmp_path / "plain")
    jaxlm.train(config(2, stop_at=3), tmp_path / "resumed")
    jaxlm.train(config(2), tmp_path / "resumed")
    plain, resumed = (stored_arrays(tmp_path / run, 6) for run in ("plain", "resumed"))
    assert [name for name in plain if BIAS in name] == [f"params.{BIAS}"]
    assert plain[f"params.{BIAS}"].any()
    np.testing.assert_equal(resumed, plain)
