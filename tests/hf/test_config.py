import json

import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.hf.config import read_config
from jaxlm.main import run_command
from jaxlm.plan.size import count_parameters
from tests.helpers import python

SMALL = dict(model_type="llama", hidden_size=64, num_attention_heads=4, num_hidden_layers=2, intermediate_size=96)


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "llama-3-8b",
        "llama-3.1-8b",
        "llama-3.2-1b",
        "mistral-7b-v0.1",
        "mixtral-8x7b",
        "qwen2.5-0.5b",
        "qwen3-0.6b",
    ],
)
def test_a_public_config_imports_with_its_published_size(name, shared, tmp_path, capsys):
    source = shared / f"configs/hf/{name}.json"
    assert run_command(["import", str(source), f"--out={tmp_path}/c.py", "--json"]) == 0
    assert [each["key"] for each in json.loads(capsys.readouterr().out)["keys"]] == list(json.loads(source.read_text()))
    expected = json.loads((shared / "configs/expected.json").read_text())[f"hf/{name}.json"]
    assert count_parameters(parse_config(jaxlm.load_config(tmp_path / "c.py")).model) == expected["params"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(model_type="gemma"), "knows are llama, mistral"),
        (dict(rope_scaling=dict(rope_type="dynamic", factor=4)), "sets rope_scaling"),
        (dict(hidden_act="mish"), "sets hidden_act"),
        (dict(attn_logit_softcapping=30), "sets attn_logit_softcapping"),
        (dict(auto_map={"AutoModelForCausalLM": "own.Model"}), "never runs"),
        (dict(model_type="gpt2", scale_attn_by_inverse_layer_idx=True), "sets scale_attn_by_inverse_layer_idx"),
        (dict(is_causal=False), "sets is_causal"),
        (dict(vocab_size=None), "null for vocab_size"),
        (dict(hidden_size="wide"), "at hidden_size"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(change, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        read_config(SMALL | change, "config.json")


def test_an_import_loads_no_jax_takes_flags_first_and_overwrites_nothing(tmp_path):
    (source := tmp_path / 'a """ b.json').write_text(json.dumps(SMALL))
    args = ["import", str(source), f"--out={tmp_path}/c.py", "--config.model.layers=5"]
    python("-c", f"import sys; from jaxlm.main import *; assert not run_command({args}) and 'jax' not in sys.modules")
    config = jaxlm.load_config(tmp_path / "c.py")
    assert (config.model.layers, config.model.width, config.model.norm_eps) == (5, 64, 1e-6)
    assert run_command(args) == 2
