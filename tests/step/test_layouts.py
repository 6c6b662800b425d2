"""Every layout against one device."""

import functools
import itertools

import jax
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.step.replicas import make_replica_check
from jaxlm.step.state import StepPlan
from tests.helpers import ROOT, assert_close, long_but_for, moment, python, random_batch, take_steps, tiny

MODEL = dict(mlp_bias=True, qkv_bias=True, attention_out_bias=True, z_loss=1e-3)
# Adam divides by the gradient's size. A larger eps keeps it from magnifying the rounding of gradients near 0.
OPTIMIZER = dict(lr=1e-3, clip_norm=0.5, eps=1e-5)


@functools.cache
def trained(devices, tensor=1, zero=0, micro_batch=None, tied=False, scan=False):
    config = tiny(
        model=dict(MODEL, tie_embeddings=tied, scan_layers=scan),
        optimizer=OPTIMIZER,
        mesh=dict(tensor=tensor, zero=zero),
        train=dict(micro_batch=micro_batch, remat="selective" if scan else "none"),
    )
    return take_steps(config, [random_batch(config, seed) for seed in range(3)], devices)


def assert_same_training(result, expected):
    (state, history), (expected_state, expected_history) = result, expected
    for name in ("loss", "grad_norm", "param_norm"):
        np.testing.assert_allclose([m[name] for m in history], [m[name] for m in expected_history], rtol=0, atol=1e-5)
    for name, value in state.params.items():
        np.testing.assert_allclose(value, expected_state.params[name], rtol=0, atol=1e-6, err_msg=name)
    assert_close(state.opt_state, expected_state.opt_state, 1e-4)


@pytest.mark.parametrize(
    ("zero", "tensor", "micro_batch"), long_but_for(itertools.product([0, 1, 2], [1, 2], [None, 1]), 2, 5, 8, 11)
)
def test_eight_devices_match_one_and_split_the_state(zero, tensor, micro_batch):
    result = trained(8, tensor, zero, micro_batch)
    assert_same_training(result, trained(1))
    state = result[0]
    for tree in (state.params, moment(state, "mu"), moment(state, "nu")):
        for name in ("layers.0.mlp.up.weight", "layers.1.attention.out.weight"):
            assert tree[name].addressable_shards[0].data.size * (8 if zero else tensor) == tree[name].size
        if zero:  # 259 rows divide by nothing, so the width is split
            assert tree["head.weight"].addressable_shards[0].data.size * 8 // tensor <= tree["head.weight"].size


@pytest.mark.oldest_jax
@pytest.mark.long
def test_a_tied_scanned_recomputed_model_matches_one_device():
    assert_same_training(trained(8, 2, 2, 2, tied=True, scan=True), trained(1, tied=True))


@pytest.mark.parametrize(("devices", "micro_batch"), [(1, 1), (2, None)])
@pytest.mark.slow
def test_rows_of_3_and_60_targets_count_by_token(devices, micro_batch):
    config = tiny(data=dict(seq_len=64), train=dict(global_batch=2), optimizer=OPTIMIZER, model=dict(init_std=0.3))
    batch = random_batch(config) | {"weights": np.float32(np.arange(64) < np.array([[3], [60]]))}
    whole, one = take_steps(config, [batch]), jax.devices()[:1]
    evaluate, state = jax.jit(jaxlm.make_eval_step(config, one)), jaxlm.init_state(config, one)
    first, second = (evaluate(state, {name: x[[row]] for name, x in batch.items()})["loss"] for row in (0, 1))
    assert whole[1][0]["loss"] == pytest.approx(float(3 * first + 60 * second) / 63, abs=1e-5)
    config.train.micro_batch = micro_batch
    assert_same_training(take_steps(config, [batch], devices), whole)


@pytest.mark.parametrize(
    ("devices", "tensor", "zero"), long_but_for([(8, 1, 0), (8, 1, 1), (8, 2, 2), (3, 1, 2)], 2, 3)
)
def test_clipping_uses_the_whole_norm(devices, tensor, zero):
    config = tiny(optimizer=dict(name="sgd", lr=10, clip_norm=0.01, weight_decay=0), train=dict(global_batch=24))
    batch = random_batch(config)
    _, (alone,) = take_steps(config, [batch])
    config.mesh.update(tensor=tensor, zero=zero)
    before = jaxlm.init_state(config, jax.devices()[:devices])
    after, (metrics,) = take_steps(config, [batch], devices, before)
    assert metrics["grad_norm"] == pytest.approx(alone["grad_norm"], abs=1e-5)
    moved = jax.tree.map(np.subtract, *jax.device_get((after.params, before.params)))
    assert optax.tree.norm(moved) == pytest.approx(0.01 * 10, rel=1e-4)


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.long)])
def test_the_readmes_python_example_runs_as_written(devices, tmp_path):
    example = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    python("-c", example + "assert state.step == 1 and 5 < metrics['loss'] < 6", devices=devices, cwd=tmp_path)
    assert (tmp_path / "runs/try/checkpoints/20").is_dir()


def test_tensor_parallel_copies_stay_alike_though_each_device_sums_in_its_own_order(monkeypatch):
    def on_a_gpu(*args):
        return segment_sum(*args) * (1 + 1e-3 * jax.lax.axis_index("tensor"))

    segment_sum = jax.ops.segment_sum
    monkeypatch.setattr(jax.ops, "segment_sum", on_a_gpu)
    config = tiny(model=dict(layers=1, positions="learned"), mesh=dict(tensor=2))
    state, _ = take_steps(config, [random_batch(config)] * 2, devices=2)
    assert make_replica_check(StepPlan(parse_config(config), jax.devices()[:2]))(state) == []
