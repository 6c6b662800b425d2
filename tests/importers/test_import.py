"""`jaxlm import` on small recipes of our own: what they mean, how people save them, and bad ones."""

import json
import random
import re
from operator import attrgetter

import pytest

import jaxlm
from jaxlm.importers.reference import render
from tests.helpers import ROOT, long_but_for, python, rows
from tests.importers.samples import FLAGS, SAMPLES, imported, of_text

MEANINGS = {
    "neox": {
        "model.mlp_width": 64,
        "model.output_init": "scaled_normal",
        "train.global_batch": 16,
        "schedule.warmup_steps": 10,
        "schedule.kind": "linear_floored",
    },
    "deepspeed": {"optimizer.lr": 1e-3, "optimizer.beta2": 0.999, "schedule.warmup_shape": "log", "train.steps": 50},
    "megatron": {
        "model.layers": 2,
        "model.mlp_width": 256,
        "schedule.warmup_steps": 80,
        "precision.compute": "bfloat16",
        "data.split": "98,2,0",
    },
    "nemo": {"model.mlp_width": 96, "schedule.decay_until": 80, "model.residual_dropout": 0.1},
    "graphcore": {"data.seq_len": 32, "train.global_batch": 16, "mesh.stage_layers": (1, 1), "objective": "masked_lm"},
    "staged": {"train.steps": 2, "optimizer.beta2": 0.999},
    "hugging_face": {"data.seq_len": 16, "model.norm_eps": 1e-6},
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_means_what_its_framework_means(name, tmp_path):
    config = of_text(tmp_path, SAMPLES[name], *FLAGS.get(name, ()))[2]
    assert {key: attrgetter(key)(config) for key in MEANINGS[name]} == MEANINGS[name]


@pytest.mark.slow
@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("name", long_but_for(SAMPLES, 2))
@pytest.mark.long
def test_an_import_is_shrunk_and_trains(name, tmp_path):
    small = {"data.train": "synthetic", "model.vocab_size": 300, "model.layers": 1, "data.seq_len": 16, "eval.every": 0}
    small |= {"checkpoint.every": 0} | ({} if name == "staged" else {"train.steps": 2})
    flags = [f"--config.{key}={value}" for key, value in small.items()]
    assert of_text(tmp_path, SAMPLES[name], *FLAGS.get(name, ()), "--devices=2", *flags)[0] == 0
    jaxlm.train(jaxlm.load_config(tmp_path / "out.py"), tmp_path / "run")
    assert [5 < row["loss"] < 7.5 for row in rows(tmp_path / "run")] == [True, True]


SAVED = {
    "comments": lambda text: "// by hand\n" + text.replace(",\n", ", /* why\n so */ // not\n"),
    "trailing commas": lambda text: text.replace("}\n}", ",},\n}"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "bare UTF-16": lambda text: text.encode("utf-16-le"),
    "title": lambda text: "Run 7: ds_config.json\n\n" + text,
    "dashes and tabs": lambda text: text.replace("_", "-").replace("  ", "\t"),
    "quoted": lambda text: text.replace("true", '"True"').replace("1e-05", '"1e-5"').replace(" 16", " 16.0"),
    "one line": lambda text: "".join(text.split()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_config(form, tmp_path):
    expected = of_text(tmp_path, SAMPLES["deepspeed"])[2]
    assert of_text(tmp_path, SAVED[form](SAMPLES["deepspeed"]))[2] == expected is not None


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SAMPLES["deepspeed"].replace('"auto",', '"auto"'), "line 4 is not JSON or YAML"),
        (SAMPLES["neox"].replace('"warmup"', '"num_layers"'), "line 5 repeats the key num_layers of line 2"),
        (SAMPLES["neox"].replace('"warmup": 0.05', '"fp16": {"enabled": true}'), "contradicts fp16.enabled at"),
        (SAMPLES["neox"].replace('"warmup": 0.05', '"attention_config": [[["rwkv"], 2]]'), "not a transformer"),
        (SAMPLES["neox"].replace(": 48", ': "wide"'), "hidden-size at"),
        (SAMPLES["neox"].replace('layers": 2', 'layers": 2e9'), "past the limit"),
        (SAMPLES["nemo"].replace("${.hidden_size}", "${oc.env:HOME}"), "oc.env:HOME"),
        (SAMPLES["nemo"].replace("${.hidden_size}", "${.ffn_hidden_size}"), "refers to itself"),
        (SAMPLES["graphcore"], "holds the recipes base, longer"),
        ("lr: !!python/object/apply:os.system [echo]", "builds no objects"),
        (BOMB, "expands past the limit"),
        ("a: " + "[" * 99 + "]" * 99, "nested past the limit"),
        ("#" * 2**21, "limit of 1 MiB"),
        ('{"name": "a package", "version": 2, "main": "a.js"}', "is not a config of"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_refused_with_its_place(text, message, tmp_path):
    status, error, _ = of_text(tmp_path, text)
    assert status == 2 and message in error


def test_an_unknown_or_unsupported_key_stops_the_import_until_it_is_waived(tmp_path):
    text = SAMPLES["neox"].replace('"warmup"', '"gpt_j_tied": true, "wramup": 1, "warmup"')
    status, error, _ = of_text(tmp_path, text, "--waive=gpt-j-tied")
    assert status == 2 and "Did you mean warmup?" in error and "gpt_j_tied" not in error
    status, account, _ = of_text(tmp_path, text, "--waive=gpt_j_tied,wramup")
    assert [each["key"] for each in account["keys"] if each["status"] == "unsupported"] == ["gpt_j_tied", "wramup"]


@pytest.mark.parametrize(("enabled", "status"), [(False, 0), (True, 2)])
def test_compression_stops_the_import_only_when_it_is_on(enabled, status, tmp_path):
    pruning = {"sparse_pruning": {"shared_parameters": {"enabled": enabled, "method": "l1"}}}
    source = json.dumps({"train_batch_size": 8, "zero_optimization": {"stage": 1}, "compression_training": pruning})
    assert of_text(tmp_path, source, *FLAGS.get("deepspeed", ()))[0] == status


def test_a_script_is_read_as_far_as_is_certain_without_running_it(tmp_path):
    script = """mkdir --parents out
GBS=8
GBS=16
DATA="0.3 /a"
if [ "$GATED" = 1 ]; then EXTRA="--swiglu --use-flash-attn"; fi
srun --mpi=pmix python pretrain_bert.py --num-layers 2 --hidden-size 32 --global-batch-size $GBS \\
    --data-path $DATA \\
        0.7 /b --lr 1e-4 --lr 1e-4 $EXTRA; echo done
"""
    status, error, _ = of_text(tmp_path, script)
    assert status == 2 and "--swiglu at" in error and "line 5" in error and "flash" not in error
    config = of_text(tmp_path, script, "--waive=swiglu")[2]
    assert (config.objective, config.train.global_batch, config.model.gated_mlp) == ("masked_lm", 16, False)
    assert [(source.path, source.weight) for source in config.data.mixture] == [("/a", 0.3), ("/b", 0.7)]
    computed = script.replace("GBS=16", "GBS=$((GBS * $(nproc)))")
    assert "--env GBS=" in of_text(tmp_path, computed, "--waive=swiglu")[1]
    assert of_text(tmp_path, computed, "--waive=swiglu", "--config.train.global_batch=32")[0] == 0
    assert of_text(tmp_path, script.replace("1e-4 $", "2e-4 $"), "--env=GATED=0")[2].optimizer.lr == 2e-4


def test_flags_for_the_layout_keep_the_batch_and_those_for_the_length_the_warm_ups_share(tmp_path):
    config = of_text(tmp_path, SAMPLES["neox"], "--devices=4", "--config.mesh.tensor=2", "--config.train.steps=40")[2]
    assert (config.train.global_batch, config.schedule.warmup_steps) == (8, 2)


def test_flags_then_sources_then_defaults_then_the_base(tmp_path):
    for name in ("hugging_face", "deepspeed"):
        (tmp_path / name).write_text(SAMPLES[name])
    sources = tmp_path / "hugging_face", tmp_path / "deepspeed"
    _, account, config = imported(tmp_path, *sources, "--config=d1536_L16:adamh", "--config.model.layers=3")
    assert (config.model.layers, config.model.width, config.model.qk_norm) == (3, 32, False)
    assert (config.optimizer.name, config.optimizer.lr, config.optimizer.beta2) == ("adamw", 1e-3, 0.999)
    assumed = {each["key"]: each["value"] for each in account["assumed"]}
    assert (assumed["optimizer.clip_norm"], assumed["data.seq_len"], assumed["optimizer.beta2"]) == (0.1, 4096, 0.999)


def test_a_layout_that_does_not_suit_is_left_out_and_the_batch_kept(tmp_path):
    _, account, config = of_text(tmp_path, SAMPLES["graphcore"], "--recipe=longer", "--devices=1")
    assert (config.train.global_batch, config.train.micro_batch, config.mesh.pipeline) == (16, 2, 1)
    assert "The published layout does not work here" in account["warnings"][-1]


def test_text_stays_text_in_an_output_that_is_clean_and_made_without_jax(tmp_path):
    path = "a\"); import os  #\\\n'\U0001f600" * 12
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    (source := tmp_path / 'x"""\nimport y.yml').write_text(
        SAMPLES["neox"].replace('"warmup": 0.05', f'"data_path": "{escaped}"')
    )
    args = ["import", str(source), f"--out={tmp_path}/c.py"]
    python("-c", f"import sys; from jaxlm.main import *; assert not run_command({args}) and 'jax' not in sys.modules")
    assert jaxlm.load_config(tmp_path / "c.py").data.train == path
    python("-m", "ruff", "check", "--config", ROOT / "pyproject.toml", tmp_path / "c.py")


def damaged(text, rng):
    words = [
        "null",
        "-1",
        "0",
        "1e99",
        "[]",
        "{}",
        '"x"',
        "true",
        "[1, [2]]",
        "0.5",
        "${a}",
        "*a",
        ":",
        "\n",
        '"',
        "\0",
    ]
    spans = [
        match.span()
        for match in re.finditer(
            r'"[^"\n]*"|[\w.+-]+' if rng.random() < 0.3 else r"(?<=[ \[])(\d[\w.-]*|true|false)", text
        )
    ]
    start, end = rng.choice(spans)
    return rng.choice([text[:start] + rng.choice(words) + text[end:]] * 8 + [text[:start], text[:start] + text[end:]])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_sample_gives_an_import_or_a_refusal(name, tmp_path):
    rng = random.Random(0)
    statuses = {of_text(tmp_path, damaged(SAMPLES[name], rng), *FLAGS.get(name, ()))[0] for _ in range(30)}
    assert 2 in statuses and statuses <= {0, 2}


def test_the_page_of_keys_is_current():
    assert (ROOT / "docs/recipe_keys.md").read_text() == render(), "run make docs"
