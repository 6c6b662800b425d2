"""Frozen weights have no gradient, no optimizer state and no share in the clip."""

import math

import chex
import jax
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.load import parse_config
from jaxlm.model.params import ParamSpec
from jaxlm.optim.groups import trainable_names
from jaxlm.step.state import StepPlan
from tests.helpers import assert_close, moment, random_batch, rows, stored_arrays, take_steps, tiny

FROZEN = [dict(name="frozen", pattern=r"^embedding|mlp\.up", lr_multiplier=0)]
FROZEN_NAMES = {"embedding.weight", "layers.0.mlp.up.weight"}


def one_layer(optimizer, **changes):
    return tiny(model=dict(layers=1), optimizer=optimizer, **changes)


def test_frozen_weights_stay_and_count_in_neither_the_norm_nor_the_clip():
    sgd = dict(name="sgd", lr=1, momentum=0.5, weight_decay=0, clip_norm=None)
    batches = [random_batch(tiny())]
    grads = jax.device_get(moment(take_steps(one_layer(sgd), batches)[0], "momentum"))
    trained = {name: x for name, x in grads.items() if name not in FROZEN_NAMES}
    norm = math.hypot(*map(np.linalg.norm, trained.values()))
    assert 0.01 < norm < 0.99 * math.hypot(*map(np.linalg.norm, grads.values()))

    config = one_layer(sgd | dict(clip_norm=0.01, groups=FROZEN), stats=dict(gradients=True))
    before = jax.device_get(jaxlm.init_state(config, jax.devices()[:1]).params)
    state, (metrics,) = take_steps(config, batches)
    clipped = {name: x * 0.01 / norm for name, x in trained.items()}
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert metrics["stats"]["gradients"].keys() == trained.keys()
    assert_close(moment(state, "momentum"), clipped, 1e-5)
    assert_close(state.params, {name: x - clipped.get(name, 0) for name, x in before.items()}, 1e-6)
    for name in FROZEN_NAMES:
        np.testing.assert_array_equal(state.params[name], before[name])


def test_a_spec_freezes_its_weight_and_a_floor_of_its_own_keeps_a_group_moving():
    groups = [
        dict(name="moving", pattern="a", lr_multiplier=0, min_lr=1e-3),
        dict(name="still", pattern="b", lr_multiplier=0, min_lr=0),
    ]
    specs = {name: ParamSpec((), (), "gain", 1.0, trainable=name != "c") for name in "abcd"}
    assert trainable_names(parse_config(one_layer(dict(groups=groups))), specs) == {"a", "d"}


def test_freezing_everything_is_refused():
    with pytest.raises(jaxlm.ConfigError, match=r"Every weight is frozen.*optimizer\.groups"):
        jaxlm.make_train_step(one_layer(dict(groups=[dict(name="all", pattern=".", lr_multiplier=0)])))


@pytest.mark.parametrize(
    ("factory", "field", "first_value"),
    [(None, "nu", 0), (lambda rate, _: optax.adagrad(rate, 0.25), "sum_of_squares", 0.25)],
    ids=["ours", "a users"],
)
def test_a_restore_drops_the_state_of_a_weight_that_is_now_frozen_and_starts_an_unfrozen_ones_afresh(
    tmp_path, factory, field, first_value
):
    def plan_freezing(pattern):
        config = one_layer(dict(groups=[dict(name="frozen", pattern=pattern, lr_multiplier=0)]))
        return StepPlan(parse_config(config, jaxlm.Components(optimizer=factory)), jax.devices()[:2])

    before = plan_freezing("^embedding")
    after = plan_freezing("^head")
    saved = jax.tree.map(lambda x: x + 3, before.init_state())
    store = CheckpointStore(tmp_path, before.config.checkpoint)
    store.save(3, saved, {})
    store.wait()
    assert store.differences(3, after.abstract_state()) == []
    state = store.restore(3, after.abstract_state(), after.state_around)
    chex.assert_trees_all_equal(state.params, saved.params)
    values = {name: np.unique(x).item() for name, x in moment(state, field).items()}
    assert values.pop("embedding.weight") == first_value
    assert values == dict.fromkeys(state.params.keys() - {"embedding.weight", "head.weight"}, first_value + 3)


@pytest.mark.usefixtures("two_devices")
@pytest.mark.long
def test_a_run_may_unfreeze_a_group_when_it_resumes(tmp_path):
    jaxlm.train(one_layer(dict(groups=FROZEN), train=dict(steps=2, stop_at=1)), tmp_path)
    frozen = stored_arrays(tmp_path, 1)
    jaxlm.train(one_layer({}, train=dict(steps=2), resume=dict(accept=("optimizer.groups",))), tmp_path)
    thawed = stored_arrays(tmp_path, 2)
    assert [row["step"] for row in rows(tmp_path)] == [1, 2]
    assert "opt_state.direction.mu.embedding.weight" in thawed.keys() - frozen.keys()
    assert (thawed["params.embedding.weight"] != frozen["params.embedding.weight"]).any()
