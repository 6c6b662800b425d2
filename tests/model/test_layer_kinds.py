"""Models whose layers differ: in a loop, in a pipeline, and on each other axis."""

import functools

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.layer_kinds import cycles
from jaxlm.config.layouts import slots
from jaxlm.config.load import parse_config
from jaxlm.step.compile import abstract_batch
from jaxlm.step.state import StepPlan
from jaxlm.step.steps import make_eval_step
from tests.encoders import SETTINGS, encoder
from tests.helpers import long_but_for, random_batch, take_steps, tiny
from tests.model.test_attention import MLA, SCORES

LONG_ROPE = dict(kind="longrope", factor=4, original_length=12, short_factors=(1, 1, 2, 2), long_factors=(1, 2, 4, 8))
MODELS = {
    "patterned": dict(
        layers=5,
        sliding_window=5,
        window_pattern="LG",
        rope_pattern="RRRRN",
        window_rope_theta=100.0,
        rope_scaling=LONG_ROPE,
        pre_norm=False,
        branch_norm=True,
        embedding_multiplier=3.0,
        residual_multiplier=0.7,
        logit_multiplier=1.5,
        logit_softcap=0.5,
        residual_dropout=0.1,
        mtp=dict(depth=2),
    ),
    "sparse": dict(
        **MLA,
        **SCORES,
        attention="reference",  # which compiles sooner
        layers=2,
        branch_norm=True,
        rope_scaling=dict(kind="yarn", factor=4, original_length=8),
        activation="clamped_swiglu",
        tie_embeddings=True,
        moe=dict(experts=4, dense_layers=1, mlp_width=20),
        mtp=dict(depth=1),
    ),
}
MODELS["patterned_sparse"] = MODELS["patterned"] | dict(layers=2, moe=dict(experts=4), mtp=dict(depth=1))


def two_steps(name, devices=1, model=(), **changes):
    config = tiny(model=MODELS[name] | dict(model), optimizer=dict(name="sgd", lr=0.1), **changes)
    documents = np.sort(np.random.default_rng(0).integers(3, size=(16, 16)))
    positions = np.arange(16) % np.where(np.arange(16) % 2, 16, 10)[:, None]  # only every other row is long
    batches = [random_batch(config, seed) | dict(segment_ids=documents, positions=positions) for seed in range(2)]
    state, history = take_steps(config, batches, devices)
    return jax.device_get(state.params), jax.tree.map(float, history)


alone = functools.cache(two_steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    long_but_for(
        [
            ("sparse", dict(mesh=dict(pipeline=2, expert=2, tensor=2, zero=3))),
            ("sparse", dict(model=dict(scan_layers=True), mesh=dict(context=2, expert=2), train=dict(remat="full"))),
            ("patterned", dict(model=dict(scan_layers=True), mesh=dict(context=2, tensor=2, sequence_parallel=True))),
            ("patterned", dict(mesh=dict(pipeline=2, stage_layers=(3, 2), tensor=2, zero=3))),
            ("patterned", dict(mesh=dict(pipeline=2, virtual_stages=2, stage_layers=(1, 2, 1, 1)))),
            ("patterned_sparse", dict(mesh=dict(expert=4, zero=3), train=dict(remat="selective"))),
        ],
        0,
    ),
)
def test_unlike_layers_and_mtp_match_one_device(name, changes):
    params, history = two_steps(name, 8, **changes | dict(train=changes.get("train", {}) | dict(micro_batch=2)))
    expected, wanted = alone(name)
    assert history == [pytest.approx(metrics, rel=1e-5, abs=1e-5) for metrics in wanted]
    for key, value in params.items():
        np.testing.assert_allclose(value, expected[key], rtol=0, atol=2e-6, err_msg=key)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("precision", [dict(fp8=True), dict(compute="float16", loss_scale=dict(initial=64))])
def test_a_pipeline_rounds_unlike_layers_and_mtp_as_one_device_does(precision):
    common = dict(model=dict(layers=2, mtp=dict(depth=1)), precision=precision, train=dict(micro_batch=4))
    _, wanted = two_steps("patterned", **common)
    _, history = two_steps("patterned", 2, mesh=dict(pipeline=2), **common)
    assert history == [pytest.approx(metrics, rel=1e-3) for metrics in wanted]


@pytest.mark.parametrize("objective", long_but_for(SETTINGS, 0))
def test_an_encoder_takes_each_part_that_it_does_not_refuse(objective):
    parts = dict(
        SCORES,
        positions="rope",
        rope_pattern="NR",
        rope_scaling=LONG_ROPE,
        post_norm=False,
        pre_norm=False,
        branch_norm=True,
        residual_multiplier=0.7,
        qk_norm=True,
        qk_norm_across_heads=True,
        gated_mlp=True,
        activation="clamped_swiglu",
    )
    plan = StepPlan(parse_config(encoder(objective, model=parts)), jax.devices()[:1])
    batch = abstract_batch(plan, plan.model.objective.fields())
    assert jax.eval_shape(make_eval_step(plan), plan.abstract_state(), batch)["loss"].shape == ()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (dict(layers=3), [[range(3)]]),
        (dict(layers=61, moe=dict(experts=4, dense_layers=3)), [[range(3)], [range(3, 61)]]),
        (
            dict(layers=8, sliding_window=4, window_pattern="LLG"),
            [[range(0, 6, 3), range(1, 6, 3), range(2, 6, 3)], [range(6, 8)]],
        ),
        (dict(layers=2, rope_pattern="RN"), [[range(1)], [range(1, 2)]]),
    ],
)
def test_scan_layers_loops_over_the_longest_stretches_that_repeat(model, expected):
    assert cycles(parse_config(tiny(model=model)).model) == expected


def test_a_dense_first_layer_costs_a_pipeline_one_more_slot():
    config = parse_config(tiny(model=dict(layers=6, moe=dict(experts=4, dense_layers=1)), mesh=dict(pipeline=2)))
    firsts = [[unit and unit.layers.start for unit in units] for _, units in slots(config)]
    assert firsts == [[0, None], [1, 3], [2, 4], [None, 5]]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dict(window_pattern="LG"), "window_pattern does nothing without model.sliding_window"),
        (dict(window_pattern="SF", sliding_window=4), "letters L and G"),
        (dict(window_rope_theta=10.0), "window_rope_theta does nothing without model.sliding_window"),
        (dict(window_pattern="LG", sliding_window=4, full_attention_layers=1), "Keep one"),
        (dict(rope_pattern="RN", positions="alibi"), "rope_pattern is set, and alibi positions rotate nothing"),
        (dict(rope_scaling=dict(factor=2, beta_fast=8)), "beta_fast does nothing while .* is llama3. Set that to yarn"),
        (dict(rope_scaling=dict(kind="longrope", short_factors=(1, 2))), "each of the 4 pairs"),
        (dict(pre_norm=False, post_norm=True), "post_norm needs the norms"),
        (dict(activation="clamped_swiglu", gated_mlp=False), "needs two branches"),
        (dict(mtp=dict(weight=0.1)), "mtp.weight does nothing without model.mtp.depth"),
    ],
)
def test_a_part_that_would_do_nothing_is_refused(model, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        parse_config(tiny(model=model))
