"""Each encoder's step against one device, and its loop through a resume."""

import json

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.load import parse_config
from jaxlm.config.schema import DataConfig
from jaxlm.forward.build import specs_of
from jaxlm.hf.export import export
from jaxlm.main import run_command
from tests.encoders import SETTINGS, data_for, encoder
from tests.families import InMemory
from tests.helpers import long_but_for, rows, stored_arrays, take_steps

DROPOUT = dict(embedding_dropout=0.1, residual_dropout=0.1, attention_dropout=0.1)
SPLIT = dict(tensor=2, sequence_parallel=True, context=2, zero=3)


def uneven_batches(config):
    batches = [jaxlm.get_batch(config, step) for step in range(2)]
    for batch in batches:
        batch["weights"][3] = 0
        if "lengths" in batch:
            batch["lengths"][:] = np.arange(48, 16, -2)
        if "answers" in batch:
            batch["answers"] %= 16
        if "masked_positions" in batch:
            batch["weights"][::3, 2:] = 0
    return batches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "mesh"),
    long_but_for(
        [
            ("masked_lm", dict(tensor=2, pipeline=2)),
            ("retrieval", dict(tensor=2)),
            ("masked_lm", SPLIT),
            ("span_qa", dict(pipeline=2, context=2)),
            ("image_classification", SPLIT),
        ],
        0,
    ),
)
def test_eight_devices_match_one_with_lamb_and_dropout(objective, mesh):
    common = dict(model=DROPOUT | dict(layers=mesh.get("pipeline", 1)), optimizer=dict(name="lamb", lr=1e-3, eps=1e-4))
    alone = encoder(objective, **common)
    split = encoder(objective, **common, mesh=mesh, train=dict(micro_batch=None if objective == "retrieval" else 2))
    (expected, wanted), (state, history) = (
        take_steps(config, uneven_batches(alone), devices) for config, devices in ((alone, 1), (split, 8))
    )
    assert wanted[0]["grad_norm"] > 0
    for metrics, each in zip(history, wanted, strict=True):
        assert jax.tree.map(float, metrics) == pytest.approx(jax.tree.map(float, each), abs=1e-5, rel=1e-6)
    for name, value in state.params.items():
        np.testing.assert_allclose(value, expected.params[name], rtol=0, atol=2e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("objective", long_but_for(SETTINGS, 1, 3))
def test_a_run_resumes_bit_for_bit_and_its_commands_work(objective, tmp_path, capsys):
    data, optimizer = data_for(objective, tmp_path), dict(first_moment="bfloat16")
    for folder, stop in (("whole", None), ("broken", 3), ("broken", None)):
        changes = dict(model=DROPOUT | dict(layers=1), data=data, optimizer=optimizer, train=dict(stop_at=stop))
        last = jaxlm.train(encoder(objective, **changes), tmp_path / folder)
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 6), stored_arrays(tmp_path / "whole", 6))
    assert [row["loss"] for row in rows(tmp_path / "broken")] == [row["loss"] for row in rows(tmp_path / "whole")]

    capsys.readouterr()
    assert run_command(["eval", f"--model={tmp_path}/whole", f"--data={data['train']}", "--json"]) == 0
    score = {"masked_lm": "masked_accuracy", "span_qa": "f1"}.get(objective, "top1_accuracy")
    assert 0 <= json.loads(capsys.readouterr().out)[score] <= 100 and f"eval_{score}" in last
    assert run_command(["inspect", f"--workdir={tmp_path}/whole", "--step=2"]) == 0
    assert "row 15" in capsys.readouterr().out
    assert run_command(["generate", f"--model={tmp_path}/whole", "--prompt=a"]) == 2
    assert (
        f"needs a causal_lm model, and {tmp_path}/whole/checkpoints/6 is a {objective} one" in capsys.readouterr().err
    )


def test_a_classifier_follows_its_classes_into_another_order(tmp_path):
    def settings(labels):
        return encoder("image_classification", model=dict(layers=1, image=dict(classes=None, labels=labels)))

    model, rng = parse_config(settings(("real", "fake"))).model, np.random.default_rng(0)
    weights = InMemory({name: rng.random(spec.shape, np.float32) for name, spec in specs_of(model).items()})
    export(SavedModel("two", model, DataConfig(), lambda: weights), tmp_path / "vit", "float32")
    (config := settings(("fake", "real"))).train.init_from = str(tmp_path / "vit")
    np.testing.assert_equal(
        np.asarray(jaxlm.init_state(config).params["head.out.bias"]), weights["head.out.bias"][::-1]
    )


def test_padding_changes_nothing_and_a_bad_id_shows():
    config, devices = encoder("masked_lm", model=dict(layers=1)), jax.devices()[:1]
    state, step = jaxlm.init_state(config, devices), jax.jit(jaxlm.make_eval_step(config, devices))
    batch = uneven_batches(config)[0]
    batch["masked_positions"] %= 16
    is_padding = np.arange(48) >= batch["lengths"][:, None]
    padded, changed = (
        batch | {"inputs": np.where(where, 7, batch["inputs"])} for where in (is_padding, np.arange(48) == 17)
    )
    assert step(state, padded)["loss"] == step(state, batch)["loss"] != step(state, changed)["loss"]
    assert np.isnan(step(state, batch | {"is_random": batch["is_random"] + 1})["loss"])
    with pytest.raises(jaxlm.DataError, match="masked_lm config holds"):
        step(state, {name: x for name, x in batch.items() if name != "lengths"})


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("retrieval", dict(train=dict(micro_batch=1)), r"micro_batch \(1\) cuts .* negatives"),
        ("retrieval", dict(mesh=dict(pipeline=2)), "mesh.pipeline cuts .* negatives"),
        ("masked_lm", dict(model=dict(sliding_window=4)), "belongs to causal_lm"),
        ("span_qa", dict(data=dict(masking=dict(rate=0.2))), "data.masking belongs to masked_lm"),
        ("span_qa", dict(data=dict(questions=dict(stride=40))), "no room to advance"),
        ("span_qa", dict(data=dict(train="builtin")), "Set data.train to a SQuAD file"),
        ("image_classification", dict(model=dict(image=dict(patch=5))), "Set it to 10 or 15"),
        ("image_classification", dict(data=dict(seq_len=9)), "gives 16 tokens"),
    ],
)
def test_what_an_objective_cannot_do_is_refused(objective, changes, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        jaxlm.make_train_step(encoder(objective, **changes))


@pytest.mark.parametrize("variant", ["", ":published"])
def test_phase_2_has_the_recipes_size_and_needs_no_data_to_plan(variant, capsys):
    assert run_command(["plan", f"--config=bert_large_phase2{variant}", "--devices=16", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["parameters"], plan["steps"], plan["fits"]) == (336_226_108, 2137, True)
    by_hand = 6 * 24 * 12 * 1024**2 + 12 * 24 * 384 * 1024 + 6 * 1024 * (1024 + 30_522) * 56 / 384
    assert plan["flops_per_token"] == pytest.approx(by_hand)


def test_phase_2_has_the_recipes_rates(shared):
    rates = json.loads((shared / "recipes/lr_reference.json").read_text())["schedules"]["bert_large_phase2"]["lr_at"]
    schedule = jaxlm.make_schedule(jaxlm.load_config("bert_large_phase2"))
    np.testing.assert_allclose(schedule(np.array(list(map(int, rates)))), list(rates.values()), atol=2.8e-9, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("two_devices")
@pytest.mark.long
def test_the_shrunken_recipe_runs_from_phase_1_to_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {"model.width": 32, "model.layers": 1, "model.heads": 2, "model.vocab_size": 257, "data.tokenizer": "bytes"}
    small |= {"train.global_batch": 8, "train.micro_batch": 4, "data.train": data_for("masked_lm", tmp_path)["train"]}
    squad = data_for("span_qa", tmp_path)["train"]
    stages = {
        "phase1": {"train.steps": 3, "data.seq_len": 32},
        "phase2": {"train.steps": 3, "data.seq_len": 64},
        "squad": {"data.train": squad, "data.eval": squad, "data.seq_len": 256},
    }
    for name, changes in stages.items():
        flags = [f"--config.{key}={value}" for key, value in (small | changes).items()]
        assert run_command(["train", f"--config=bert_large_{name}", *flags, "--config.checkpoint.extra_steps=0"]) == 0
    for before, after in (("phase1", "phase2"), ("phase2", "squad")):
        ended, began = stored_arrays(f"runs/bert_large_{before}", 3), stored_arrays(f"runs/bert_large_{after}", 0)
        np.testing.assert_equal(*(each["params.layers.0.mlp.up.weight"] for each in (ended, began)))
    assert rows("runs/bert_large_squad")[-1]["step"] == 12  # three epochs of 30 windows
    assert run_command(["eval", "--model=runs/bert_large_squad", f"--data={squad}", "--predictions=answers.json"]) == 0
    assert list(json.loads((tmp_path / "answers.json").read_text())) == [f"q{i}" for i in range(30)]
