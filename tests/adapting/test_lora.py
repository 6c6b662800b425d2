"""LoRA: what is frozen, what is stored, and what comes out. test_against_peft.py has the numerics."""

import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.hf.export import export
from jaxlm.hf.peft.export import export_adapter
from jaxlm.plan.memory import memory_parts
from jaxlm.pretrained.open import open_model
from jaxlm.step.state import StepPlan
from tests.adapting.helpers import (
    EXPERTS,
    LAYOUTS,
    assert_same_on,
    loss_and_gradients,
    losses,
    moved,
    starting_from,
    train_in_two_goes,
)
from tests.encoders import SETTINGS, encoder
from tests.families import exported, weights_of
from tests.helpers import assert_close, long_but_for, random_batch, rows, stored_arrays, tiny

LORA = dict(rank=4, alpha=8)
BATCH = random_batch(tiny())


def plan_of(**changes):
    return StepPlan(parse_config(tiny(**changes)), jax.devices()[:1])


def lora_on(base, corpus, **lora):
    data = dict(train=corpus, split="9,1")
    return starting_from(
        base, lora=LORA | lora, data=data, train=dict(global_batch=4), eval=dict(every=6, batches=None)
    )


@pytest.fixture(scope="module")
def run(base, corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("lora") / "run"
    jaxlm.train(lora_on(base, corpus), workdir)
    return workdir


def test_frozen_weights_are_in_the_compute_type_with_no_moments():
    state = plan_of(lora=LORA, precision=dict(compute="bfloat16")).abstract_state()
    assert len(state.params) == 2 * 7 * 2 and all(".lora." in name for name in state.params)
    assert state.frozen.keys() == plan_of().specs.keys()
    assert {str(x.dtype) for x in state.frozen.values() if x.ndim == 2} == {"bfloat16"}
    moments = sum(x.size for x in jax.tree.leaves(state.opt_state) if x.ndim)
    assert moments == 2 * sum(x.size for x in state.params.values())


def test_the_plan_counts_the_state_that_the_step_has():
    plan = plan_of(lora=LORA)
    parts = memory_parts(plan.config, "cpu")
    state = plan.abstract_state()
    assert parts["weights"] == sum(4 * x.size for x in state.params.values())
    assert parts["frozen_weights"] == sum(4 * x.size for x in state.frozen.values())


@pytest.mark.parametrize(
    "changes", long_but_for([dict(train=dict(remat="full")), dict(mesh=dict(zero=3)), dict(model=EXPERTS), {}], 0, 1)
)
def test_no_frozen_matrix_has_a_gradient_computed(changes):
    """No array of the step but the weight itself has a weight's shape, so no matmul may give one."""
    config = tiny(lora=LORA, **changes)
    devices = jax.devices()[:1]
    step = jax.jit(jaxlm.make_train_step(config, devices))
    text = step.lower(plan_of(lora=LORA, **changes).abstract_state(), BATCH).as_text()
    results = {line.rpartition("-> tensor<")[2] for line in text.splitlines() if "dot_general" in line}
    assert any(result.startswith(("4x48x", "48x4x")) for result in results)
    assert not [result for result in results if result.startswith(("32x48xf", "48x32xf", "320x32xf", "32x320xf"))]


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [
        ("q_proj,v_proj", ["attention.query", "attention.value"]),
        (r"mlp\.up", ["mlp.up"]),
        (["c_attn"], ["attention.key", "attention.query", "attention.value"]),
    ],
)
def test_targets_are_patterns_or_pefts_names(targets, adapted):
    names = plan_of(lora=dict(rank=2, targets=targets)).trainable
    assert names == {f"layers.{i}.{module}.lora.{x}" for i in (0, 1) for module in adapted for x in "ab"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(lora=dict(rank=2, targets="query,qurey")), "'qurey', which matches no matrix.*layers.0.attention.query"),
        (dict(lora=dict(rank=2, unfrozen="embeding")), "lora.unfrozen has 'embeding'"),
        (dict(lora=dict(rank=2, targets="a(")), "lora.targets.0"),
        (dict(lora=dict(alpha=2)), "lora.alpha does nothing without lora.rank"),
        (dict(lora=dict(rank=2), optimizer=dict(name="adamh")), "start at 0"),
        (dict(lora=dict(rank=2, targets=r"layers\.1"), model=dict(scan_layers=True)), "treats them differently"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        plan_of(**changes)


def test_a_run_needs_a_base_that_has_every_frozen_weight(base, corpus, tmp_path):
    with pytest.raises(jaxlm.ConfigError, match=r"train\.init_from, which is not set"):
        jaxlm.train(tiny(lora=LORA), tmp_path / "a")
    config = lora_on(base, corpus)
    config.model.vocab_size = 300
    with pytest.raises(jaxlm.ConfigError, match=r"--config\.lora\.unfrozen=\^embedding"):
        jaxlm.train(config, tmp_path / "b")


@functools.cache
def on_one_device(has_experts=False):
    changes = dict(
        lora=LORA | dict(targets="attention,mlp"), model=dict(init_std=0.2) | (EXPERTS if has_experts else {})
    )
    return changes, loss_and_gradients(tiny(**changes), BATCH)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "layout"), long_but_for(LAYOUTS, 0))
def test_each_layout_matches_one_device(devices, layout):
    changes, expected = on_one_device()
    assert_same_on(devices, layout, expected, BATCH, **changes)


@pytest.mark.long
def test_adapters_of_experts_match_one_device():
    changes, expected = on_one_device(has_experts=True)
    assert np.abs(expected[1]["layers.0.mlp.experts.down.lora.a"]).max() > 0
    assert_same_on(8, dict(mesh=dict(expert=4, tensor=2)), expected, BATCH, **changes)


@pytest.mark.long
@pytest.mark.parametrize("kind", SETTINGS)
def test_an_encoder_trains_its_adapters_and_its_head(kind):
    config = encoder(kind, lora=LORA)
    _, grads, state = loss_and_gradients(config, jaxlm.get_batch(config, 0))
    assert all(".lora." in name or "head." in name for name in state.params)
    assert all(np.abs(x).max() > 0 for name, x in grads.items() if ".lora." in name)


def test_a_checkpoint_holds_only_what_trains(run):
    names = [name for name in stored_arrays(run, 6) if "layers." in name or "embedding" in name]
    assert len(names) == 3 * 14 and all(".lora." in name for name in names)


def test_a_run_resumes_exactly(run, base, corpus, tmp_path):
    train_in_two_goes(lora_on(base, corpus), tmp_path)
    assert losses(tmp_path) == losses(run)
    assert losses(run)[-1] < losses(run)[0]


def test_the_merged_model_gives_the_runs_own_loss(run, base, corpus, tmp_path):
    export(open_model(str(run)), tmp_path / "merged", "float32")
    config = lora_on(tmp_path / "merged", corpus)
    config.lora = jaxlm.default_config().lora
    config.train.steps = 1
    config.optimizer.lr = 0
    found = jaxlm.train(config, tmp_path / "check")["eval_loss"]
    assert found == pytest.approx(rows(run, "eval_loss")[-1]["eval_loss"], rel=1e-5)


def test_an_exported_adapter_loads_as_the_same_model(run, base, tmp_path):
    export_adapter(open_model(str(run)), tmp_path / "adapter", "float32")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["base_model_name_or_path"]) == (4, 8, base)
    assert settings["target_modules"] == [f"{x}_proj" for x in ("down", "gate", "k", "o", "q", "up", "v")]
    assert_close(weights_of(tmp_path / "adapter"), weights_of(run), 1e-6)

    for change, message in ((dict(use_dora=True), "use_dora=True"), (dict(init_lora_weights="pissa"), "pissa")):
        (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(settings | change))
        with pytest.raises(jaxlm.ConfigError, match=f"{message}.*merge_and_unload"):
            open_model(str(tmp_path / "adapter"))
    other = exported("llama", tmp_path / "other", layers=1, mlp_width=20)
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(settings | dict(base_model_name_or_path=other)))
    with pytest.raises(jaxlm.DataError, match="does not fit its base"):
        weights_of(tmp_path / "adapter")
    with pytest.raises(jaxlm.ConfigError, match="Leave out --adapter"):
        export_adapter(open_model(base), tmp_path / "none", "float32")


@pytest.mark.parametrize("write", [export, export_adapter])
def test_an_export_never_replaces_its_own_base(write, run, base):
    before = weights_of(base)
    with pytest.raises(jaxlm.DataError, match=r"is the base of .* Give another --out"):
        write(open_model(str(run)), Path(base), "float32")
    assert_close(weights_of(base), before, 0)


def test_a_base_may_move_with_its_run_and_may_not_change(base, corpus, tmp_path):
    shutil.copytree(base, tmp_path / "a/base")
    config = lora_on(tmp_path / "a/base", corpus)
    config.train.stop_at = 1
    jaxlm.train(config, tmp_path / "a/run")
    before = weights_of(tmp_path / "a/run")
    export_adapter(open_model(str(tmp_path / "a/run")), tmp_path / "adapter", "float32")
    (tmp_path / "a").rename(tmp_path / "b")
    assert_close(weights_of(tmp_path / "b/run"), before, 0)
    with pytest.raises(jaxlm.DataError, match="is an adapter, and needs its base_model_name_or_path"):
        open_model(str(tmp_path / "adapter"))
    (tmp_path / "b").rename(tmp_path / "a")

    file = tmp_path / "a/base/model.safetensors"
    content = bytearray(file.read_bytes())
    content[-8] ^= 1
    file.write_bytes(content)
    config.train.stop_at = None
    uses = [functools.partial(weights_of, tmp_path / name) for name in ("a/run", "adapter")]
    for use in (*uses, lambda: jaxlm.train(config, tmp_path / "a/run")):
        with pytest.raises(jaxlm.DataError, match=r"a/base was .* it has changed since"):
            use()


@pytest.mark.long
def test_a_lora_run_is_the_base_of_another_and_new_tokens_train_whole(run, corpus, tmp_path):
    config = lora_on(run, corpus, unfrozen="embed_tokens")
    config.model.vocab_size = 262
    state = jaxlm.init_state(config, jax.devices()[:1])
    np.testing.assert_array_equal(state.frozen["layers.0.mlp.up.weight"], weights_of(run)["layers.0.mlp.up.weight"])
    assert moved(state).params["embedding.weight"].shape[0] == 262
    jaxlm.train(config, tmp_path / "second")
    export_adapter(open_model(str(tmp_path / "second")), tmp_path / "adapter", "float32")
    expected = weights_of(tmp_path / "second")
    assert_close(weights_of(tmp_path / "adapter"), expected | {"head.weight": expected["embedding.weight"]}, 1e-6)
