"""A name from another framework suggests ours."""

import pytest

import jaxlm
from jaxlm.config.parse import walk
from jaxlm.config.synonyms import NAMES
from jaxlm.main import run_command


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("optimizer.learning_rate", "optimizer.lr"),
        ("learning_rate", "optimizer.lr"),
        ("stages.0.learning_rate", "stages.0.lr"),
        ("train.max_grad_norm", "optimizer.clip_norm"),  # Hugging Face
        ("model.num_key_value_heads", "model.kv_heads"),
        ("train.micro_batch_size", "train.micro_batch"),  # Megatron
        ("mesh.tensor-model-parallel-size", "mesh.tensor"),
        ("model.rotary_pct", "model.rotary_fraction"),  # GPT-NeoX
    ],
)
def test_an_override_suggests_our_key(theirs, ours):
    with pytest.raises(jaxlm.ConfigError, match=rf"{theirs} is not a config key\. Did you mean {ours}\?"):
        jaxlm.load_config("staged_adamw", {theirs: 1})


@pytest.mark.parametrize("flag", ["--learning_rate=1", "--learning-rate", "--optimizer.learning_rate=1"])
def test_a_flag_suggests_our_override(flag, capsys):
    assert run_command(["train", "--config=quickstart", flag]) == 2
    assert "Did you mean --config.optimizer.lr?" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["config.optimizer.learning_rate = 1", "config.optimizer.learning_rate *= 2"])
def test_a_file_suggests_our_key(line, tmp_path):
    source = f"import jaxlm\ndef get_config():\n    config = jaxlm.default_config()\n    {line}\n    return config"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(jaxlm.ConfigError, match=r"mine\.py.*Did you mean optimizer\.lr\?"):
        jaxlm.load_config(tmp_path / "mine.py")


def test_every_suggestion_is_a_key():
    assert set(" ".join(NAMES).split()) <= {key for key, _ in walk()}
