import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.forward.losses import mean_of
from jaxlm.step.accumulation import sum_over_micro_batches
from jaxlm.step.batch import prepare_batch
from jaxlm.step.state import StepPlan
from tests.helpers import random_batch, take_steps, tiny


def changed(batch, name, value):
    array = batch[name].copy()
    array[0, 0] = value
    return {**batch, name: array}


@pytest.fixture(scope="module")
def started():
    """A step, a state whose moments are not 0, and a batch."""
    step, batch = jax.jit(jaxlm.make_train_step(tiny())), random_batch(tiny())
    return step, step(jaxlm.init_state(tiny()), batch)[0], batch


def test_a_batch_with_no_targets_changes_nothing_but_the_step(started):
    step, before, batch = started
    after, metrics = step(before, {**batch, "weights": 0 * batch["weights"]})
    chex.assert_trees_all_equal((after.params, after.opt_state), (before.params, before.opt_state))
    assert (after.step, metrics["loss"], metrics["grad_norm"], metrics["overflow_count"]) == (2, 0, 0, 0)


@pytest.mark.parametrize(("name", "value"), [("inputs", 259), ("inputs", -1), ("targets", 259), ("weights", np.inf)])
def test_a_bad_id_or_weight_gives_nan_and_no_update(started, name, value):
    step, before, batch = started
    after, metrics = step(before, changed(batch, name, value))
    chex.assert_trees_all_equal((after.params, after.opt_state), (before.params, before.opt_state))
    assert np.isnan(metrics["loss"])
    assert metrics["overflow_count"] == 1


def test_a_target_of_weight_0_may_be_anything(started):
    step, state, batch = started
    masked = changed(batch, "weights", 0)
    chex.assert_trees_all_equal(step(state, changed(masked, "targets", -100)), step(state, masked))


def test_the_eval_step_gives_the_loss_that_the_train_step_sees(started):
    step, state, batch = started
    metrics = jax.jit(jaxlm.make_eval_step(tiny(train=dict(micro_batch=1))))(state, batch)
    assert metrics["loss"] == pytest.approx(float(step(state, batch)[1]["loss"]), abs=1e-5)
    assert metrics["weight"] == batch["weights"].sum()


def test_a_misshapen_batch_is_refused(started):
    step, state, batch = started
    with pytest.raises(jaxlm.DataError, match="labels"):
        step(state, {"inputs": batch["inputs"], "labels": batch["targets"]})
    with pytest.raises(jaxlm.DataError, match="3 sequences"):
        step(state, {name: x[:3] for name, x in batch.items()})


def test_stages_share_one_compiled_step():
    config = tiny(stages=[dict(name="a", steps=2, lr=0.5), dict(name="b", steps=4, lr=0.25)])
    chex.clear_trace_counter()
    step, state, rates = jax.jit(chex.assert_max_traces(jaxlm.make_train_step(config), 1)), jaxlm.init_state(config), []
    for _ in range(4):
        state, metrics = step(state, random_batch(config))
        rates.append(metrics["lr"])
    assert rates == [0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("compute", ["float16", "bfloat16"])
@pytest.mark.slow
def test_16_bit_training_follows_fp32_and_leaves_unused_rows_finite(compute):
    batch = {name: x % 100 for name, x in random_batch(tiny()).items()}
    state, history = take_steps(tiny(precision=dict(compute=compute)), [batch] * 5, devices=2)
    _, expected = take_steps(tiny(), [batch] * 5)
    chex.assert_tree_all_finite(state)
    assert history[-1]["loss_scale"] == (65536 if compute == "float16" else 1)
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose([m[name] for m in history], [m[name] for m in expected], rtol=0.02)


def test_an_fp16_overflow_lowers_the_scale_until_training_goes_on():
    config = tiny(precision=dict(compute="float16", loss_scale=dict(initial=2.0**30, backoff=2**-8, hysteresis=1)))
    _, history = take_steps(config, [random_batch(config)] * 5)
    assert [metrics["loss_scale"] for metrics in history] == [2**30, 2**22, 2**14, 2**14, 2**14]
    assert history[-1]["overflow_count"] == 2
    assert history[-1]["loss"] < history[2]["loss"]


def test_fp32_master_weights_add_up_updates_that_bf16_would_round_away():
    config = tiny(precision=dict(compute="bfloat16"), optimizer=dict(lr=1e-5), train=dict(steps=100))
    first = jaxlm.init_state(config, jax.devices()[:1])
    last, _ = take_steps(config, [random_batch(config)] * 100, state=first)
    for name, before in jax.device_get(first.params).items():
        # Adam moves a weight by the rate while its gradient is steady. Above 0.01, bf16 has gaps of 6e-5 or more.
        moved = np.abs(np.asarray(last.params[name]) - before)[np.abs(before) > 0.01]
        assert np.quantile(moved, 0.8) == pytest.approx(100 * 1e-5, rel=0.3), name


def test_micro_batches_add_up_in_fp32_where_bf16_would_stop_at_256():
    plan = StepPlan(parse_config(tiny(train=dict(micro_batch=1))), jax.devices()[:1])
    total = sum_over_micro_batches(plan, dict, {"weights": jnp.ones(1000, jnp.bfloat16)})
    assert total["weights"].item() == 1000


def test_means_by_token_and_by_row_both_carry_the_loss_scale_and_ignore_a_nan_in_padding():
    plan = StepPlan(parse_config(tiny()), jax.devices()[:1])
    given = random_batch(tiny())
    given["weights"][3] = 0
    by_token = np.where(given["weights"] > 0, given["targets"], np.nan)
    by_row = by_token[:, 0]

    @jax.jit
    def means():
        batch, _ = prepare_batch(plan, given, scale=1024.0)
        return [mean_of(values, batch).value for values in (by_token, by_row)]

    np.testing.assert_allclose(means(), [1024 * np.nanmean(by_token), 1024 * np.nanmean(by_row)], rtol=1e-5)


def test_each_step_row_layer_and_branch_drops_values_of_its_own():
    config = tiny(model=dict(residual_dropout=0.5), data=dict(seq_len=64))
    plan = StepPlan(parse_config(config), jax.devices()[:1])

    @jax.jit
    def untouched(params, step):
        """Where both branches of both layers were dropped."""
        batch, _ = prepare_batch(plan, random_batch(config), 1.0, step)
        return plan.model.run_blocks(params, batch)[0] == plan.model.embed(params, batch)

    params = plan.init_state().params
    first, second = (np.asarray(untouched(params, step)) for step in (0, 1))
    chance = 0.5**4
    assert first.mean() == pytest.approx(chance, rel=0.1)
    assert (first & second).mean() == pytest.approx(chance**2, rel=0.5)
    assert (first[1:] & first[:-1]).mean() == pytest.approx(chance**2, rel=0.5)


def test_fp32_asks_for_full_precision_in_every_product():
    text = jax.jit(jaxlm.make_train_step(tiny())).lower(jaxlm.init_state(tiny()), random_batch(tiny())).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)
