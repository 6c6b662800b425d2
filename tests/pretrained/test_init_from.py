import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.hf.export import export
from jaxlm.main import run_command
from jaxlm.pretrained.open import open_model
from jaxlm.pretrained.source_settings import with_source
from tests.families import config_of, exported, random_model, weights_of
from tests.helpers import (
    assert_close,
    flags,
    long_but_for,
    random_batch,
    rows,
    stored_arrays,
    take_steps,
    tiny,
    word_tokenizer,
)


def starting_from(source, **changes):
    return tiny(train=dict(init_from=str(source), **changes.pop("train", {})), **changes)


def test_the_source_gives_the_model_and_tokenizer_and_the_config_keeps_how_to_train(tmp_path):
    source = exported("gpt_neox", tmp_path / "m", attention_dropout=0.1)
    model = dict(width=16, layers=1, z_loss=0.1, rope_theta=9.0)
    mine = dict(model=model, data=dict(tokenizer=word_tokenizer(tmp_path, ["a"])))
    config = with_source(parse_config(starting_from(source, **mine)))
    assert (config.model.width, config.model.rope_theta, config.data.tokenizer) == (40, 10_000, "bytes")
    assert (config.model.z_loss, config.model.attention_dropout) == (0.1, 0.1)


def test_bytes_are_never_taken_for_a_sources_missing_tokenizer(tmp_path):
    source = exported("gpt2", tmp_path / "m")
    (tmp_path / "m/tokenizer.json").unlink()
    with pytest.raises(jaxlm.ConfigError, match="bytes are not its tokens"):
        jaxlm.init_state(starting_from(source, data=dict(train="builtin")))


def test_a_longer_context_may_come_with_another_rotation(tmp_path):
    config = jaxlm.default_config()
    config.train.init_from, config.data.seq_len, config.model.rope_theta = exported("mistral", tmp_path / "m"), 200, 1e6
    model = with_source(parse_config(config)).model
    assert (model.rope_theta, model.max_positions, model.sliding_window) == (1e6, 200, 5)


def test_weights_arrive_sharded_and_a_learned_table_grows(tmp_path):
    config = starting_from(exported("gpt2", tmp_path / "m"), data=dict(seq_len=80), mesh=dict(tensor=2))
    params = jaxlm.init_state(config).params
    assert params["layers.0.mlp.up.weight"].addressable_shards[0].data.size == 40 * 52 // 8
    table = np.asarray(params["position_embedding.weight"])
    assert table[64:].std() == pytest.approx(0.02, rel=0.2)
    np.testing.assert_equal(
        jax.device_get(params) | {"position_embedding.weight": table[:64]}, weights_of(random_model("gpt2"))
    )


@pytest.mark.slow
def test_a_run_starts_from_another_with_a_fresh_optimizer_and_resumes_without_it(corpus, tmp_path):
    jaxlm.train(tiny(data=dict(train=corpus, tokenizer="bytes")), tmp_path / "first")
    changes = dict(data=dict(train=corpus, split="9,1"), checkpoint=dict(extra_steps=(0,)))
    jaxlm.train(starting_from(tmp_path / "first", **changes), tmp_path / "whole")
    start, end = stored_arrays(tmp_path / "whole", 0), stored_arrays(tmp_path / "first", 6)
    for name, value in start.items():
        if name.startswith(("params.", "opt_state.", "step")):
            np.testing.assert_array_equal(value, end[name] if name.startswith("params.") else 0)
    assert [row["step"] for row in rows(tmp_path / "whole", "eval_loss")] == [0, 6]

    jaxlm.train(starting_from(tmp_path / "first", train=dict(stop_at=2), **changes), tmp_path / "broken")
    shutil.rmtree(tmp_path / "first")
    jaxlm.train(starting_from(tmp_path / "first", **changes), tmp_path / "broken")
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 6), stored_arrays(tmp_path / "whole", 6))


@pytest.mark.long
def test_a_run_keeps_its_sources_generation_settings_and_a_copied_checkpoint_its_tokenizer(corpus, tmp_path):
    export(replace(random_model("llama"), generation=dict(eos_token_id=7, top_p=0.9)), tmp_path / "m", "float32")
    for stop in (1, 2):
        config = starting_from(tmp_path / "m", train=dict(stop_at=stop), data=dict(train=corpus), eval=dict(every=0))
        jaxlm.train(config, tmp_path / "run")
        shutil.rmtree(tmp_path / "m", ignore_errors=True)
    export(open_model(str(tmp_path / "run")), tmp_path / "out", "float32")
    assert open_model(str(tmp_path / "out")).generation == dict(eos_token_id=[256, 7], top_p=0.9)

    word_tokenizer(tmp_path, ["a"])
    copy = shutil.copytree(tmp_path / "run/checkpoints/2", tmp_path / "keep/best")
    assert open_model(str(copy)).data.tokenizer == "bytes"


def test_a_plan_needs_no_source_if_it_has_a_vocabulary(tmp_path, capsys):
    assert run_command(["plan", "--json", *flags(train=dict(init_from=tmp_path / "later"))]) == 0
    assert json.loads(capsys.readouterr().out)["config"]["model"]["width"] == 32
    assert run_command(["plan", "--config=quickstart", f"--config.train.init_from={tmp_path}/later"]) == 2


@pytest.mark.parametrize("kind", long_but_for(["gpt2", "gpt_neox", "qwen2"], 0))
@pytest.mark.long
def test_a_familys_options_and_dropout_train_alike_on_any_layout(kind):
    model = dict(embedding_dropout=0.1, residual_dropout=0.2, attention_dropout=0.3)
    common = dict(optimizer=dict(name="sgd", lr=0.5))
    batches = [random_batch(config_of(kind), seed) for seed in range(2)]
    one = take_steps(config_of(kind, model=model, **common), batches)
    split = config_of(kind, model=model, mesh=dict(tensor=2), train=dict(micro_batch=2, remat="full"), **common)
    many = take_steps(split, batches, devices=8)
    assert_close(many[1], one[1], 1e-5)
    assert_close(*(np.concatenate([np.ravel(x) for x in run[0].params.values()]) for run in (many, one)), 1e-5)
    assert take_steps(config_of(kind, **common), batches[:1])[1][0]["loss"] != one[1][0]["loss"]
