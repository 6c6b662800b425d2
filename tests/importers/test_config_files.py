"""How a config file is read: its syntax, its interpolations, its open values and its paths."""

import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from jaxlm.base.errors import DataError
from jaxlm.importers.interpolation import interpolate
from jaxlm.importers.reading import entries, parse_recipe
from tests.importers.samples import SAMPLES, of_text

NEMO = SAMPLES["nemo"]


def values_of(text):
    file = Path("recipe")
    return {entry.key: entry.value for entry in interpolate(list(entries(file, parse_recipe(file, text))))}


def neox_with(keys):
    return SAMPLES["neox"].replace('"warmup": 0.05', keys)


@pytest.mark.parametrize("escaped", [True, False])
def test_json_gives_the_text_that_the_json_module_wrote(escaped):
    written = {"emoji": "run \U0001f680", "backslashes": "\\ud83d\\ude80", "url": "s3://a/*b*/ #c", "tab": "é\t"}
    assert values_of(json.dumps(written, ensure_ascii=escaped)) == written


def test_merges_and_interpolations_give_what_omegaconf_gives():
    text = """
first: &first {lr: 1e-4, name: a, sizes: [1, 2]}
second: &second {<<: *first, name: b}
third: {<<: [{lr: 0.5}, *second], path: "/${.name}/${..first.name}", sizes: "${first.sizes}"}
which: first
nested: ${${which}.lr}
escaped: \\${which}
"""
    theirs = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    sections = {name: theirs.pop(name) for name in ("first", "second", "third")}
    theirs |= {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    assert values_of(text) == theirs


def test_the_environment_is_never_read(monkeypatch):
    monkeypatch.setenv("LAYERS", "7")
    text = "a: ${oc.env:LAYERS}\nb: ${oc.env:LAYERS,2}\nc: ${oc.decode:'\\${oc.env:LAYERS}'}"
    assert values_of(text) == {"a": "${oc.env:LAYERS}", "b": 2, "c": "${oc.env:LAYERS}"}


def doubling(first, step):
    return f"a0: {first}\n" + "".join(f"a{i + 1}: {step.format(new=f'a{i + 1}', old=f'a{i}')}\n" for i in range(60))


@pytest.mark.parametrize(
    "text",
    [
        doubling("&a0 {x: 1}", "&{new} {{<<: [*{old}, *{old}]}}"),
        doubling("&a0 [1]", "&{new} [[[*{old}]]]"),
        doubling("x" * 1000, "${{{old}}}${{{old}}}"),
        doubling("x" * 1000, '["${{{old}}}", "${{{old}}}"]'),
        f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 1000}]",
        "a: &a [*a]",
    ],
    ids=["merges", "depth", "text", "lists", "long text", "a cycle"],
)
def test_a_file_that_expands_without_bound_is_refused_at_its_line(text):
    with pytest.raises(DataError, match=r"line \d+ expands past the limit"):
        values_of(text)


def test_a_key_may_repeat_if_that_changes_nothing(tmp_path):
    assert of_text(tmp_path, neox_with('"num_layers": 2, "save": "a", "save": "b"'))[2].model.layers == 2
    assert "section optimizer, which comes again" in of_text(tmp_path, neox_with('"optimizer": {"type": "SGD"}'))[1]


@pytest.mark.parametrize("value", ["???", "${cluster.layers}", "${oc.env:LAYERS}"])
def test_an_open_value_that_changes_the_training_names_its_flag(value, tmp_path):
    text = NEMO.replace("num_layers: 2", f"num_layers: {value}")
    status, error, _ = of_text(tmp_path, text)
    assert status == 2 and "line 7: Give --config.model.layers." in error
    assert of_text(tmp_path, text, "--config.model.layers=3")[2].model.layers == 3


def test_a_templates_words_name_their_flags(tmp_path):
    text = '{"train_batch_size": BATCH, "fp16": {"enabled": USE_FP16}, "steps_per_print": LOG_EVERY}'
    flags = ["--config.precision.compute=float16"]
    assert "--config.precision.compute" in of_text(tmp_path, text)[1]
    assert "--config.train.global_batch" in of_text(tmp_path, text, *flags)[1]
    assert of_text(tmp_path, text, *flags, "--config.train.global_batch=8")[2].train.global_batch == 8


def test_other_open_values_are_only_warned_of(tmp_path):
    text = NEMO.replace("trainer:", "trainer:\n  devices: ${gpus}\n  val_check_interval: ???")
    _, account, config = of_text(tmp_path, f"{text}  micro_batch_size: ???\n  data:\n    data_prefix: ???\n")
    assert config.train.global_batch == 16
    assert "--config.data.train" in str(account["warnings"]) and "--config.eval.every" in str(account["warnings"])


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ('"train_data_paths": [""], "valid_data_paths": [], "vocab_file": ""', "Give --config.data.train"),
        ('"data_path": " ", "s3_path": "", "use_wandb": true, "wandb_project": ""', "Give --config.data.train"),
        ('"data_path": "/no/such/folder/pile"', "not on this machine. Give --config.data.train"),
        ('"data_path": "~nobody_here/pile"', "not on this machine"),
        ('"data_path": "${DATA}/pile"', "holds ${DATA}"),
        ('"log_interval": "often"', "It is left out"),
        ('"mlflow_run": "a", "log_router_stats": true', "does not change the training"),
    ],
    ids=range(7),
)
def test_paths_and_keys_that_leave_the_training_alone_are_warned_of(keys, warning, tmp_path):
    status, account, _ = of_text(tmp_path, neox_with(keys))
    assert status == 0 and warning in str(account["warnings"])


def test_a_path_that_is_here_is_not_warned_of(tmp_path):
    _, account, _ = of_text(tmp_path, neox_with(f'"data_path": "{tmp_path}/pile"'))
    assert "data.train" not in str(account["warnings"])


def test_a_blank_rate_is_not_taken_for_the_default(tmp_path):
    assert "must be a number" in of_text(tmp_path, SAMPLES["neox"].replace("1e-03", '""'))[1]


@pytest.mark.parametrize(("key", "status"), [("zero_forse_cpu", 0), ("gradient_cliping", 2), ("num_epochs", 2)])
def test_a_key_that_deepspeed_passes_over_stops_the_import_only_if_it_is_about_training(key, status, tmp_path):
    assert of_text(tmp_path, SAMPLES["deepspeed"].replace("{", f'{{"{key}": 1,', 1))[0] == status


def test_hydras_defaults_stop_the_import_if_they_bring_in_training(tmp_path):
    speed = "defaults: [_self_, optional tp_overlap@model.ub_tp_comm_overlap_cfg: h100, override hydra/launcher: a]\n"
    assert of_text(tmp_path, speed + NEMO)[0] == 0
    text = "defaults: [base, optim: lion, data: null]\n" + NEMO
    assert "line 1: It brings in ./base, optim/lion, which" in of_text(tmp_path, text)[1]
    assert of_text(tmp_path, text, "--waive=defaults")[0] == 0
