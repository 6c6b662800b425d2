"""What a resume makes of a changed length or batch, judged from the configs alone."""

from pathlib import Path

import pytest

from jaxlm.checkpoint.resume import Changes
from jaxlm.checkpoint.run_folder import config_json
from jaxlm.config.errors import ConfigError
from jaxlm.config.load import checked
from tests.helpers import tiny


def changes(before, after):
    stored = config_json(checked(before))
    return Changes({"step": 50, "asked": stored, "config": stored}, checked(after), Path("run"))


def test_a_longer_run_keeps_a_warm_up_that_was_given_as_a_share():
    found = changes(*(tiny(schedule=dict(warmup_share=0.1), train=dict(steps=steps)) for steps in (105, 333)))
    found.check()
    assert found.config_to_follow().schedule.warmup_steps == 10


def test_another_batch_does_not_change_an_amount_of_data_unseen():
    configs = (tiny(train=dict(steps=None, samples=1600, global_batch=n), resume=dict(accept="all")) for n in (16, 32))
    with pytest.raises(ConfigError, match=r"train\.steps=75 "):
        changes(*configs).check()
