"""What a resume makes of a changed config, judged with no training."""

from pathlib import Path

import pytest

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.retention import kept_steps
from jaxlm.checkpoint.run_folder import config_json
from jaxlm.config.load import parse_config
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.sources import Sources
from jaxlm.training.resume import Changes
from tests.helpers import tiny


def changes(before, after, **manifest):
    stored = config_json(parse_config(before))
    return Changes({"step": 50, "asked": stored, "config": stored, **manifest}, parse_config(after), Path("run"))


def test_a_longer_run_keeps_a_warm_up_that_was_given_as_a_share():
    found = changes(*(tiny(schedule=dict(warmup_share=0.1), train=dict(steps=steps)) for steps in (105, 333)))
    found.check()
    assert found.config_to_follow().schedule.warmup_steps == 10


def test_another_batch_does_not_change_an_amount_of_data_unseen():
    configs = (tiny(train=dict(steps=None, samples=1600, global_batch=n), resume=dict(accept="all")) for n in (16, 32))
    with pytest.raises(ConfigError, match=r"train\.steps=75 "):
        changes(*configs).check()


def test_accepting_another_batch_does_not_accept_other_tokens():
    after = tiny(train=dict(global_batch=8), resume=dict(accept="train.global_batch"))
    with pytest.raises(DataError, match=r"accept=train\.global_batch,data"):
        changes(tiny(), after, data={"train": "old"}, used={"old": 800}).check_data({"train": "new"})


def test_sources_may_move_but_not_trade_their_weights():
    def mixed(first, second):
        sources = [dict(name="a", path=first, weight=9), dict(name="b", path=second, weight=1)]
        return tiny(data=dict(train="builtin", mixture=sources))

    found = changes(mixed("x", "y"), mixed("y", "x"), data=dict(a="X", b="Y"), used=dict(X=720, Y=80))
    found.check_data(dict(a="X", b="Y"))
    with pytest.raises(DataError, match="other weights"):
        found.check_data(dict(a="Y", b="X"))


def test_steps_saved_for_good_outlast_the_keys_that_named_them():
    before, after = tiny(checkpoint=dict(keep_every=20, extra_steps=(5, 70))), tiny(checkpoint=dict(keep=1))
    batches = TrainingBatches(Sources(parse_config(after)))
    found = changes(before, after, history=dict(run=""), data=batches.identities, used=batches.used(50))
    newest = {"history": vars(found.continued_history(batches))}
    assert kept_steps(parse_config(after).checkpoint, [5, 20, 40, 50, 60, 70, 75], newest) == [5, 20, 40, 75]


def test_a_best_step_that_is_gone_is_forgotten_on_going_back():
    for saved, best in (([8, 10], 8), ([10, 12], None)):
        (history := History("", best_step=8, best_loss=1.0)).go_back(10, 14, saved)
        assert history.best_step == best


@pytest.mark.parametrize("accepted", ["custom", "custom.weight"])
def test_a_changed_custom_key_alters_the_training(accepted):
    before = tiny(custom=dict(weight=0.1))
    with pytest.raises(ConfigError, match=r"custom\.weight was 0\.1 and is now 0\.2.*accept=custom\.weight"):
        changes(before, tiny(custom=dict(weight=0.2))).check()
    changes(before, tiny(custom=dict(weight=0.2), resume=dict(accept=accepted))).check()


def longer(schedule, before=50, resume=None):
    """At step 50, the length is raised to 100."""
    found = changes(
        tiny(schedule=schedule, train=dict(steps=before)),
        tiny(schedule=schedule, train=dict(steps=100), resume=dict(schedule=resume)),
    )
    found.check()
    followed = found.config_to_follow()
    found.check_rates(followed)
    return found.rate_warnings(followed)


@pytest.mark.parametrize(
    ("schedule", "before", "resume"),
    [
        (dict(kind="wsd"), 50, None),
        (dict(kind="wsd", min_lr=1e-3), 50, None),
        (dict(kind="wsd"), 80, None),
        (dict(kind="cosine"), 50, None),
        (dict(kind="linear", min_lr=1e-8, unit="samples"), 50, None),
        (dict(kind="inverse_sqrt", decay_until=50), 50, None),
        (dict(kind="wsd", decay_until=50), 50, "new"),
    ],
)
def test_a_longer_run_does_not_train_on_after_its_decay(schedule, before, resume):
    with pytest.raises(ConfigError, match=rf"(?s)steps {before + 1} to 100 would train .*branch_from.*schedule=new"):
        longer(schedule, before, resume)


def test_a_longer_run_goes_on_at_a_rate_that_trains_or_at_the_users_word():
    assert longer(dict(kind="constant")) == []
    assert longer(dict(kind="cosine", min_lr=1e-3)) == []
    assert longer(dict(kind="wsd"), resume="stored") == []


def test_a_jump_in_the_rate_is_announced():
    assert longer(dict(kind="wsd"), resume="new") == ["At step 51 the learning rate jumps from 0 to 0.01."]
    assert longer(dict(kind="wsd"), before=80, resume="new") == []  # neither had begun to decay
