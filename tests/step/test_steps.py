import chex
import jax
import numpy as np
import pytest

import jaxlm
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


def test_small_updates_add_up_under_bf16():
    config = tiny(precision=dict(compute="bfloat16"), optimizer=dict(lr=1e-5), train=dict(steps=100))
    state, _ = take_steps(config, [random_batch(config)] * 100)
    assert np.median(np.abs(state.params["final_norm.gain"] - 1)) == pytest.approx(1e-3, rel=0.3)


def test_fp32_asks_for_full_precision_in_every_product():
    text = jax.jit(jaxlm.make_train_step(tiny())).lower(jaxlm.init_state(tiny()), random_batch(tiny())).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)
