"""What the user set counts under `train.init_from`, or is refused."""

import copy
import operator
import pickle
import re
from dataclasses import replace

import pytest
from ml_collections import ConfigDict

import jaxlm
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.files import shipped_names
from jaxlm.config.load import parse_config
from jaxlm.config.parse import replace_at
from jaxlm.config.schema import DataConfig, Mtp, RopeScaling
from jaxlm.main import run_command
from jaxlm.pretrained.source_settings import taken_from
from tests.encoders import encoder
from tests.families import ROUTING, random_model
from tests.helpers import word_tokenizer

FILE = """
import jaxlm

def get_config():
    config = jaxlm.default_config()
    config.train.init_from = "source"
    config.{key} = {value!r}
    return config
"""


def by_override(key, value, tmp_path):
    return jaxlm.load_config("finetune", {key: str(value)})


def by_assignment(key, value, tmp_path):
    config = jaxlm.load_config("finetune")
    section, _, name = key.rpartition(".")
    setattr(config[section], name, value)
    return config


def in_a_file(key, value, tmp_path):
    (tmp_path / "mine.py").write_text(FILE.format(key=key, value=value))
    return jaxlm.load_config(tmp_path / "mine.py")


def pickled(config):
    return pickle.loads(pickle.dumps(config))


def started(source, overrides=(), file="finetune"):
    return taken_from(source, parse_config(jaxlm.load_config(file, {"train.init_from": "source", **dict(overrides)})))


@pytest.fixture(scope="module")
def source():
    moe = ROUTING | dict(top_k=3, aux_weight=0)
    return random_model("mistral", rope_theta=5e5, rope_scaling=dict(factor=8), moe=moe, mtp=dict(depth=1))


@pytest.mark.parametrize("way", [by_override, by_assignment, in_a_file])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.rope_theta", 10_000),
        ("model.rope_scaling.factor", 1),
        ("model.sliding_window", None),
        ("model.norm_eps", 1e-5),
        ("model.moe.top_k", 2),
        ("model.moe.aux_weight", 0.01),
        ("model.mtp.depth", 0),
    ],
)
def test_a_key_that_is_set_to_its_default_counts(way, key, value, source, tmp_path):
    unset = started(source, {"data.seq_len": 16})
    config = way(key, value, tmp_path)
    config.data.seq_len = 16
    taken = taken_from(source, parse_config(config))
    assert operator.attrgetter(key)(unset) != value == operator.attrgetter(key)(taken)
    section = key.split(".")[1]
    assert replace(taken.model, **{section: getattr(unset.model, section)}) == unset.model


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        copy.copy,
        ConfigDict,
        ConfigDict.lock,
        pickled,
        operator.methodcaller("copy_and_resolve_references"),
    ],
)
def test_a_copy_of_a_config_knows_what_was_set_and_sets_nothing_itself(duplicate, source):
    config = jaxlm.default_config()
    config.update(train=dict(init_from="source"), model=dict(rope_theta=10_000))
    config.model.rope_scaling = dict(original_length=64)
    model = taken_from(source, parse_config(duplicate(config))).model
    assert (model.rope_theta, model.sliding_window, model.width) == (10_000, 5, 40)
    assert model.rope_scaling == RopeScaling(factor=8, original_length=64)


@pytest.mark.parametrize(
    "copy_into",
    [
        lambda config, other: config.update(other),
        lambda config, other: config.update(other.to_dict()),
        lambda config, other: setattr(config, "model", other.model),
    ],
)
def test_defaults_that_are_copied_in_wholesale_leave_the_source_as_it_is(copy_into, source):
    source = replace(source, model=replace_at(source.model, "moe.aux_weight", 1e-4))
    config = jaxlm.load_config("finetune")
    expected = taken_from(source, parse_config(config)).model
    copy_into(config, jaxlm.load_config("finetune"))
    model = taken_from(source, parse_config(config)).model
    assert (model.mtp.depth, model.moe.aux_weight) == (1, 1e-4)
    assert model == expected


def test_a_plain_dict_sets_what_is_not_the_default(source):
    config = jaxlm.load_config("finetune", {"model.norm_eps": 0.1})
    model = taken_from(source, parse_config(config.to_dict())).model
    assert (model.norm_eps, model.rope_theta) == (0.1, 5e5)
    assert ConfigDict(config.to_dict(), type_safe=False) == config


@pytest.mark.parametrize("file", ["finetune", "d1536_L16"])
@pytest.mark.parametrize(
    ("key", "value"),
    [("layers", 4), ("width", 96), ("qkv_bias", True), ("tie_embeddings", True), ("vocab_size", 258)],
)
def test_a_setting_that_the_weights_cannot_take_is_refused(file, key, value, source):
    with pytest.raises(jaxlm.ConfigError, match=f"do not fit the config: model.{key} is {value}, where the source has"):
        started(source, {f"model.{key}": value}, file)


@pytest.mark.parametrize("file", [name for name in shipped_names() if not re.search("bert|squad|vit|retr", name)])
def test_a_file_for_another_model_gives_way_to_the_source(file, caplog):
    source = replace(random_model("llama", width=64, heads=8, kv_heads=8), name=f"for {file}")
    axes = {f"mesh.{axis}": 1 for axis in ("tensor", "pipeline", "context", "expert")} | {"mesh.stage_layers": ()}
    model = started(source, axes | {"stats.routing": False, "model.norm_eps": 1e-5}, file).model
    kept = ("width", "layers", "heads", "vocab_size", "rope_theta", "rope_scaling", "qk_norm", "moe")
    assert [getattr(model, key) for key in kept] == [getattr(source.model, key) for key in kept]
    assert model.norm_eps == 1e-5
    assert ("in place of the config's" in caplog.text) == (file not in ("finetune", "dpo"))


def test_the_file_that_made_the_source_may_lengthen_its_context_and_its_vocabulary():
    model = parse_config(jaxlm.load_config("d1536_L16", {"model.rope_theta": 1e4, "model.vocab_size": 300})).model
    taken = started(replace(random_model("llama"), model=model), file="d1536_L16").model
    assert (taken.rope_theta, taken.vocab_size) == (5e5, 128_256)


def test_a_weight_for_mtp_is_refused_beside_a_depth_of_0(source):
    assert started(source).model.mtp == Mtp(1)
    with pytest.raises(jaxlm.ConfigError, match=r"since model.mtp.depth is 0"):
        started(source, {"model.mtp.depth": 0, "model.mtp.weight": 0.5})


@pytest.fixture
def with_words(tmp_path):
    def tokenizer(*words):
        (folder := tmp_path / "_".join(words)).mkdir()
        return word_tokenizer(folder, words)

    model = random_model("llama", vocab_size=4)
    return replace(model, data=DataConfig(tokenizer=tokenizer("a", "<unused0>"))), tokenizer


def test_added_tokens_take_the_spare_rows_first(with_words):
    source, tokenizer = with_words
    for words, rows in [(("a", "b"), 4), (("a", "<unused0>", "b"), 4), (("a", "<unused0>", "b", "c", "d"), 6)]:
        config = started(source, {"data.tokenizer": (name := tokenizer(*words))})
        assert (config.data.tokenizer, config.model.vocab_size) == (name, rows)
    assert started(source, {"data.tokenizer": name, "model.vocab_size": 8}).model.vocab_size == 8
    with pytest.raises(jaxlm.ConfigError, match=r"model.vocab_size \(5\) is less than the 6 tokens"):
        started(source, {"data.tokenizer": name, "model.vocab_size": 5})


def test_a_tokenizer_that_does_not_extend_the_sources_is_refused(with_words):
    source, tokenizer = with_words
    with pytest.raises(jaxlm.ConfigError, match=r"does not extend the tokenizer of llama, where id 1 is 'a'"):
        started(source, {"data.tokenizer": tokenizer("b", "a")}, "quickstart")
    assert started(source, file="quickstart").data.tokenizer == source.data.tokenizer


def test_a_larger_vocabulary_is_checked_against_the_sources_heads_and_not_the_defaults():
    source = random_model("llama", width=48, heads=6, kv_heads=3, mlp_width=48)
    assert started(source, {"model.vocab_size": 300, "mesh.tensor": 3}).model.vocab_size == 300


def test_fine_tuning_with_no_data_is_refused_before_the_source_is_opened(tmp_path, capsys):
    flags = ["--config=finetune", f"--config.train.init_from={tmp_path}/absent", f"--workdir={tmp_path}/run"]
    assert run_command(["train", *flags]) == 2
    assert "data.train is not set" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
    assert run_command(["train", *flags, "--config.data.train=builtin"]) == 2
    assert "absent does not exist" in capsys.readouterr().err


def test_an_imported_config_keeps_a_flag_that_equals_the_default(source, tmp_path):
    (tmp_path / "ds.json").write_text('{"train_batch_size": 8, "gradient_clipping": 0.5}')
    flags = ["--config=finetune", "--config.model.rope_theta=10000", f"--out={tmp_path}/out.py"]
    assert run_command(["import", f"{tmp_path}/ds.json", *flags]) == 0
    model = taken_from(source, parse_config(jaxlm.load_config(tmp_path / "out.py"))).model
    assert (model.rope_theta, model.sliding_window) == (10_000, 5)


def test_a_classifier_takes_a_setting_before_the_data_has_told_its_classes():
    model = parse_config(encoder("image_classification")).model
    source = SavedModel("vit", model, DataConfig(seq_len=model.max_positions), dict)
    config = jaxlm.default_config()
    config.update(objective="image_classification", train=dict(init_from="vit"), data=dict(train="folder"))
    config.model.image.mean = (0.25,)
    assert taken_from(source, parse_config(config)).model.image == replace(model.image, mean=(0.25,), classes=None)
