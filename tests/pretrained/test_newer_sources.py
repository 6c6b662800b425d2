"""What a run keeps of its own when it starts from one of the newer families."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import as_config_dict, override, parse_config
from jaxlm.config.schema import Config, Mtp
from jaxlm.hf.choice import as_family, exact_family
from jaxlm.pretrained.open import open_model
from jaxlm.pretrained.source_settings import taken_from
from tests.families import NEWER, ROUTING, exported, random_model, weights_of
from tests.helpers import rows, tiny


def started(source, **model):
    own = override(Config(), {"train.init_from": "source", "data.seq_len": 256, "model": model})
    return taken_from(source, parse_config(as_config_dict(own))).model


def test_the_run_keeps_how_to_train_its_experts_and_a_bias_needs_no_auxiliary_loss():
    source = random_model("deepseek_v3", moe=ROUTING | dict(aux_weight=0, z_loss=0.5))
    assert started(source).moe == replace(source.model.moe, z_loss=0)
    own = dict(aux_weight=1e-4, balance_rate=0, z_loss=0.1, kernel="reference")
    assert started(source, moe=own).moe == replace(source.model.moe, **own)
    assert started(random_model("olmoe", moe=dict(experts=3, aux_weight=0))).moe.aux_weight == 0.01


@pytest.mark.parametrize(("kind", "key", "value"), [("olmoe", "balance_bias", True), ("granite", "top_k", 1)])
def test_a_routing_key_that_the_source_cannot_take_is_refused(kind, key, value):
    with pytest.raises(jaxlm.ConfigError, match=f"model.moe.{key}"):
        started(random_model(kind), moe={key: value})


def test_mtp_is_the_sources_unless_the_run_sets_a_depth_or_a_weight_of_0():
    source = random_model("deepseek_v3", mtp=dict(depth=1, weight=0.9))
    found = [started(source, mtp=own).mtp for own in ({}, dict(weight=0.1), dict(depth=2), dict(weight=0))]
    assert found == [Mtp(1), Mtp(1, 0.1), Mtp(2), Mtp()]


def test_a_weight_for_mtp_is_refused_where_there_are_no_such_blocks():
    with pytest.raises(jaxlm.ConfigError, match=r"model\.mtp\.weight does nothing"):
        started(random_model("llama"), mtp=dict(weight=0.1))


def test_a_runs_own_rotation_is_checked_against_the_sources_heads_and_window():
    source = random_model("llama", head_dim=6, sliding_window=4)
    scaling = dict(kind="longrope", short_factors=(1, 1, 1), long_factors=(1, 2, 4))
    model = started(source, rope_scaling=scaling, window_rope_theta=50.0)
    assert (model.rope_scaling.long_factors, model.window_rope_theta) == ((1, 2, 4), 50)
    with pytest.raises(jaxlm.ConfigError, match="each of the 3 pairs"):
        started(source, rope_scaling=scaling | dict(long_factors=(1, 2)))


@pytest.mark.parametrize("kind", ["qwen3", "olmo3", "gpt_oss"])
def test_yarn_lengthens_a_sources_context_and_its_export_says_so(kind):
    source = random_model(kind)
    model = started(source, rope_scaling=dict(kind="yarn", factor=4, original_length=64))
    assert replace(model, rope_scaling=source.model.rope_scaling, max_positions=64) == source.model
    settings = as_family(model, exact_family(model))
    assert (settings["model_type"], settings["max_position_embeddings"]) == (kind, 256)
    assert settings["rope_scaling"].items() >= dict(rope_type="yarn", original_max_position_embeddings=64).items()


@pytest.mark.long
def test_a_new_mtp_block_starts_at_random_beside_the_sources_weights(tmp_path, caplog):
    config = tiny(train=dict(init_from=exported("granite", tmp_path)), model=dict(mtp=dict(depth=1)))
    params = jax.device_get(jaxlm.init_state(config, jax.devices()[:1]).params)
    np.testing.assert_equal({name: x for name, x in params.items() if name[:3] != "mtp"}, weights_of(tmp_path))
    assert params["mtp.0.projection.weight"].std() == pytest.approx(0.02, rel=0.2)
    assert "has no such weights, so mtp.0." in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("kind", NEWER)
def test_a_family_trains_from_its_export_and_is_exported_again(kind, corpus, tmp_path):
    from jaxlm.main import run_command

    train = dict(init_from=exported(kind, tmp_path / "in"), steps=3)
    mtp = dict(depth=int(kind == "deepseek_v3"))
    config = tiny(train=train, model=dict(mtp=mtp), data=dict(train=corpus, split="9,1"))
    jaxlm.train(config, tmp_path / "run")
    before, after = (row["eval_loss"] for row in rows(tmp_path / "run", "eval_loss"))
    assert after < before
    assert run_command(["export", f"--model={tmp_path}/run", f"--out={tmp_path}/out"]) == 0
    assert open_model(str(tmp_path / "out")).family == kind
