"""`schedule.kind=cooldown`, judged with no training."""

import math

import numpy as np
import pytest

from jaxlm.base.errors import ConfigError
from jaxlm.config.load import override, parse_config
from jaxlm.optim.rates import rate_reached
from jaxlm.optim.schedule import rate_schedule
from jaxlm.training.cooldown import warn_of_replaced_keys, with_cooldown
from tests.helpers import tiny

COOLING = {"train.branch_from": "run", "schedule.kind": "cooldown", "train.steps": 68, "stages": ()}
STAGES = [dict(name="a", steps=64, lr=0.02), dict(name="b", steps=36, schedule=dict(warmup_steps=5))]


@pytest.mark.parametrize(
    ("parents", "rate"),
    [
        (dict(schedule=dict(kind="inverse_sqrt", warmup_steps=16)), 0.005),
        (dict(schedule=dict(kind="cosine")), 0.005 * (1 + math.cos(0.64 * math.pi))),
        (dict(schedule=dict(kind="wsd", warmup_steps=1280, unit="samples", decay_steps=160)), 0.008),
        (dict(stages=STAGES, train=dict(steps=None)), 0.02),
    ],
)
def test_a_cool_down_falls_in_a_line_from_the_rate_that_its_parent_had_reached(parents, rate):
    parent = parse_config(tiny(**(dict(train=dict(steps=100)) | parents)))
    branch = with_cooldown(override(parent, COOLING), 64, rate_reached(parent, 64))
    np.testing.assert_allclose(rate_schedule(branch)(np.arange(64, 69)), np.linspace(rate, 0, 5), rtol=1e-5)


def test_adams_own_rate_keeps_its_ratio():
    config = override(parse_config(tiny(optimizer=dict(name="muon", adam_lr=1e-3))), COOLING)
    assert with_cooldown(config, 64, 0.005).optimizer.adam_lr == pytest.approx(5e-4)


def test_a_key_that_the_cool_down_replaces_is_named(caplog, monkeypatch):
    monkeypatch.setattr("jaxlm.training.cooldown.log.handlers", [caplog.handler])
    parent = parse_config(tiny())
    warn_of_replaced_keys(override(parent, COOLING), parent)
    assert not caplog.text
    warn_of_replaced_keys(override(parent, COOLING | {"schedule.decay_steps": 2}), parent)
    assert "schedule.decay_steps (2) has no effect" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Name that in train.branch_from"),
        (dict(stages=STAGES, train=dict(steps=None, branch_from="run")), "stages"),
    ],
)
def test_a_cool_down_needs_a_parent_and_no_stages(changes, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(tiny(schedule=dict(kind="cooldown"), **changes))
