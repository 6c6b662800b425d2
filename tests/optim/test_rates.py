"""What a plan and a run say of a schedule before it starts."""

import json
import re

import pytest

from jaxlm.config.load import parse_config
from jaxlm.main import run_command
from jaxlm.optim.rates import schedule_warnings
from tests.helpers import flags, tiny

STAGES = (dict(name="main", steps=80), dict(name="cool", steps=20, schedule=dict(kind="linear")))


def warnings(start=0, train=(), stages=(), **schedule):
    length = dict(steps=None if stages else 100) | dict(train)
    return schedule_warnings(parse_config(tiny(schedule=schedule, stages=stages, train=length)), start)


def test_a_plan_shows_each_stages_first_and_last_rate_and_names_an_inherited_warm_up(capsys):
    command = ["plan", *flags(train=dict(steps=None), schedule=dict(warmup_steps=4)), f"--config.stages={STAGES}"]
    assert run_command([*command, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["rates"] == [
        dict(name="main", first_step=1, last_step=80, first_lr=0, last_lr=0.01),
        dict(name="cool", first_step=81, last_step=100, first_lr=0, last_lr=0.01 / 16),
    ]
    assert "set stages.1.schedule.warmup_steps to 0" in plan["warnings"][0]
    assert run_command([*command, "--config.stages.1.schedule.warmup_steps=0"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"cool +learning rate 0.01 at step 81, and 0.0005 at step 100", text)
    assert "warm" not in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(warmup_steps=100), r"all of the run \(100\).*Lower schedule.warmup_steps"),
        (dict(warmup_steps=1600, unit="samples"), r"1,600 samples\) takes all"),
        (dict(warmup_share=0.5, kind="linear", decay_until=400), r"\(200 steps\) takes all"),
        (dict(warmup_share=0.1, stages=STAGES), "cool inherits schedule.warmup_share, so at step 81 .* for 2 steps"),
        (dict(stages=[dict(name="a", steps=5, schedule=dict(warmup_steps=9))]), "Lower stages.0.schedule.warmup_steps"),
        (dict(kind="cosine", decay_until=60), "steps 61 to 100 would train at a rate of 0"),
        (dict(kind="wsd", decay_until=960, unit="samples", start=70), "steps 71 to 100 would train at a rate of 0"),
    ],
)
def test_a_schedule_that_is_seldom_meant_gets_a_warning_with_its_key(settings, message):
    (warning,) = warnings(**settings)
    assert re.search(message, warning)


@pytest.mark.parametrize(
    "settings",
    [
        dict(warmup_steps=99),
        dict(warmup_steps=200, unit="samples"),
        dict(kind="cosine", decay_until=60, min_lr=1e-3),
        dict(stages=STAGES),
        dict(warmup_steps=4, stages=[STAGES[0], dict(name="again", steps=20, schedule=dict(warmup_steps=4))]),
    ],
)
def test_a_usual_schedule_gets_none(settings):
    assert warnings(**settings) == []
