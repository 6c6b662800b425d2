import chex
import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.load import parse_config
from jaxlm.forward.model_with_loss import ModelWithLoss
from tests.helpers import assert_close, rows, take_steps, tiny

RAMP = dict(start=4, increment=4, samples=30)


def sizes(config):
    config = parse_config(config)
    return [batch_sizes(config.train).size(step) for step in range(config.train.steps)]


def test_the_linear_ramp_follows_megatrons_formula():
    expected, consumed = [], 0
    while consumed < 400_000:
        expected.append(min(16 + 8 * (consumed * 126 // 300_000), 1024))
        consumed += expected[-1]
    assert (
        sizes(
            tiny(
                train=dict(
                    global_batch=1024, ramp=dict(start=16, increment=8, samples=300_000), steps=None, samples=400_000
                )
            )
        )
        == expected
    )


@pytest.mark.parametrize("length", [dict(steps=None, samples=2048), dict(steps=20), dict(steps=None, tokens=2048 * 16)])
def test_the_batch_doubles_at_shares_of_the_samples(length):
    config = tiny(train=dict(global_batch=256, ramp=dict(double_at=(0.125, 0.25, 0.5)), **length))
    assert sizes(config) == [32] * 8 + [64] * 4 + [128] * 4 + [256] * 4


def test_a_schedule_may_count_samples():
    schedule = dict(kind="linear", unit="samples", warmup_steps=16)
    config = tiny(optimizer=dict(lr=1), schedule=schedule, train=dict(ramp=RAMP, steps=None, samples=64))
    assert sizes(config) == [4, 4, 4, 8, 12, 16, 16]
    np.testing.assert_allclose(
        jaxlm.make_schedule(config)(np.arange(7)), [0, 1 / 4, 2 / 4, 3 / 4, 44 / 48, 32 / 48, 16 / 48], 1e-6
    )
    config = tiny(
        optimizer=dict(lr=1), schedule=schedule | dict(warmup_steps=0), train=dict(global_batch=5000, steps=10**6)
    )
    assert float(jaxlm.make_schedule(config)(750_000)) == pytest.approx(0.25, abs=1e-6)


@pytest.mark.parametrize(
    ("ramp", "message"),
    [
        (dict(start=4), "Set all of"),
        (RAMP | dict(increment=5), "1, 2, 3, 4, 6 or 12"),
        (dict(double_at=(0.5, 0.2)), "must rise"),
    ],
)
def test_a_bad_ramp_is_refused(ramp, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        parse_config(tiny(train=dict(ramp=ramp)))


@pytest.mark.oldest_jax
@pytest.mark.slow
def test_a_ramp_takes_the_same_samples_and_computes_only_their_micro_batches_in_one_compile(monkeypatch):
    config = tiny(train=dict(ramp=RAMP, micro_batch=2), mesh=dict(zero=2), optimizer=dict(lr=1e-3, eps=1e-5))
    batches, devices = [jaxlm.get_batch(config, step) for step in range(6)], jax.devices()[:2]
    used = np.concatenate([batch["inputs"][batch["weights"].any(axis=1)] for batch in batches])
    assert {batch["inputs"].shape for batch in batches} == {(16, 16)}
    np.testing.assert_array_equal(used, jaxlm.get_batch(tiny(train=dict(global_batch=48)), 0)["inputs"])
    expected, _ = take_steps(tiny(optimizer=dict(lr=1e-3, eps=1e-5)), batches)

    calls, loss = [], ModelWithLoss.loss
    monkeypatch.setattr(
        ModelWithLoss, "loss", lambda *args: (jax.debug.callback(lambda: calls.append(1)), loss(*args))[1]
    )
    chex.clear_trace_counter()
    step, state = (
        jax.jit(chex.assert_max_traces(jaxlm.make_train_step(config, devices), 1)),
        jaxlm.init_state(config, devices),
    )
    for batch in batches:
        state, _ = jax.block_until_ready(step(state, batch))
    jax.effects_barrier()
    assert len(calls) == 48 // 2
    assert_close(state.params, expected.params, 1e-5)


def test_the_log_counts_the_tokens_that_were_used(tmp_path):
    jaxlm.train(tiny(train=dict(ramp=RAMP), eval=dict(every=0), checkpoint=dict(every=0)), tmp_path)
    assert [(row["batch_size"], row["tokens"] // 16) for row in rows(tmp_path)] == [
        (4, 4),
        (4, 8),
        (4, 12),
        (8, 20),
        (12, 32),
        (16, 48),
    ]
