"""Runs that differ only in their hyperparameters share a program, and none trains with another's values."""

import jax
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.config.load import override, parse_config
from jaxlm.config.parse import flattened
from jaxlm.config.schema import as_dict
from jaxlm.optim.hyperparameters import without_hyperparameters
from jaxlm.step.compile import (
    abstract_batch,
    abstract_hyperparameters,
    compile_train_step,
    jit_eval_step,
    with_hyperparameters,
)
from jaxlm.step.sharing import sharing_programs
from jaxlm.step.state import StepPlan
from jaxlm.step.steps import make_shared_train_step, make_train_step
from tests.helpers import long_but_for, random_batch, tiny

FIELDS = ("inputs", "targets", "weights")
GROUPS = [dict(name="up", pattern="mlp.up", lr_multiplier=1.7, decay_multiplier=3, min_lr=2e-3)]
OTHER_VALUES = {
    "optimizer.lr": 0.0137,
    "optimizer.adam_lr": 0.0137,
    "optimizer.weight_decay": 0.3,
    "schedule.warmup_from": 7e-4,
    "schedule.min_lr": 3e-4,
    "schedule.min_weight_decay": 0.02,
    "stages.1.lr": 0.004,
    "stages.1.weight_decay": 0.5,
    "stages.1.schedule.min_lr": 1e-3,
    "train.seed": 4_000_000_000,
}


def with_every_hyperparameter(name):
    return parse_config(
        tiny(
            model=dict(layers=1, residual_dropout=0.1),
            optimizer=dict(name=name, groups=GROUPS, adam_lr=3e-3 if name in ("muon", "adamh") else None),
            schedule=dict(kind="cosine", warmup_steps=2, min_weight_decay=0.01),
            stages=[dict(name="first", steps=4), dict(name="second", steps=4)],
            train=dict(steps=8),
        )
    )


def with_other_values(config):
    has_adam_lr = config.optimizer.adam_lr is not None
    return override(config, {key: x for key, x in OTHER_VALUES.items() if has_adam_lr or key != "optimizer.adam_lr"})


def plan_of(config):
    return StepPlan(config, jax.devices()[:1])


def program_text(config):
    plan = plan_of(config)
    arguments = (plan.abstract_state(), abstract_batch(plan, FIELDS), abstract_hyperparameters(plan))
    return jax.jit(make_shared_train_step(plan)).lower(*arguments).as_text()


def test_these_tests_change_every_key_that_a_shared_program_ignores():
    config = with_other_values(with_every_hyperparameter("adamh"))
    keys = flattened(as_dict(config) | {"stages": list(as_dict(config)["stages"])})
    blank = as_dict(without_hyperparameters(config))
    blank = flattened(blank | {"stages": list(blank["stages"])})
    assert {key for key in keys if keys[key] != blank[key] and "stages.0" not in key} == set(OTHER_VALUES)


@pytest.mark.parametrize("name", long_but_for(["adamh", "adamw", "adam", "sgd", "lamb", "muon"], 0))
def test_no_hyperparameter_is_a_constant_of_the_step(name):
    config = with_every_hyperparameter(name)
    assert program_text(config) == program_text(with_other_values(config))


@pytest.mark.long
def test_nor_is_the_rate_of_a_users_optimizer():
    components = jaxlm.Components(optimizer=lambda learning_rate, decay_mask: optax.lion(learning_rate))
    first, second = (parse_config(tiny(optimizer=dict(lr=lr)), components) for lr in (0.01, 0.02))
    assert program_text(first) == program_text(second)


@pytest.mark.long
@pytest.mark.parametrize("name", ["adamw", "adamh"])
def test_another_runs_program_gives_the_bits_of_the_pure_step(name):
    config = with_every_hyperparameter(name)
    plan = plan_of(with_other_values(config))
    with sharing_programs():
        compiled = compile_train_step(plan_of(config), FIELDS)
        assert compile_train_step(plan, FIELDS) is compiled
    results = []
    for step in (with_hyperparameters(plan, compiled), jax.jit(make_train_step(plan))):
        state = plan.init_state()
        history = []
        for number in range(8):
            state, metrics = step(state, random_batch(config, number))
            history.append([metrics["loss"], metrics["lr"]])
        results.append(jax.device_get((history, state.params)))
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_nothing_is_shared_across_other_keys_with_a_users_traced_code_or_outside_a_sweep():
    plain = plan_of(parse_config(tiny()))
    components = jaxlm.Components(optimizer=lambda learning_rate, decay_mask: optax.sgd(learning_rate))
    users = plan_of(parse_config(tiny(), components))
    with sharing_programs():
        program = jit_eval_step(plain)
        assert jit_eval_step(plan_of(parse_config(tiny(train=dict(seed=1))))) is program
        assert jit_eval_step(plan_of(parse_config(tiny(optimizer=dict(beta2=0.99))))) is not program
        assert jit_eval_step(users) is not jit_eval_step(users)
    assert jit_eval_step(plain) is not program
