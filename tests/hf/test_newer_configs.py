"""The newer families' settings, in and out."""

import copy
import json
from dataclasses import replace

import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.config.schema import Mtp
from jaxlm.forward.build import specs_of
from jaxlm.hf.canonical import differing_keys
from jaxlm.hf.choice import as_family, exact_family
from jaxlm.hf.config import kind_of, read_config
from jaxlm.main import run_command
from jaxlm.plan.size import count_parameters
from tests.families import GEMMA, WINDOWS, config_of
from tests.helpers import long_but_for
from tests.hf.published import FULL, PUBLISHED, SLIDING
from tests.importers.samples import of_text


def model_of(name, **changes):
    return read_config(PUBLISHED[name] | changes, "config.json")[0]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_imports_with_every_key_known_and_exports_as_its_family(name, tmp_path):
    status, account, config = of_text(tmp_path, json.dumps(PUBLISHED[name], indent=1))
    assert status == 0, account
    assert [note for note in account["keys"] if note["status"] == "unsupported"] == []
    assert config.model == model_of(name)
    kind = "mistral" if name == "Phi-3-mini-4k" else kind_of(PUBLISHED[name], name)
    assert exact_family(config.model) == kind


@pytest.mark.oracle
@pytest.mark.parametrize("name", long_but_for(PUBLISHED, 1))
def test_a_published_config_has_as_many_parameters_as_in_transformers_and_reads_alike_in_their_spelling(name):
    import torch
    import transformers

    settings = copy.deepcopy(PUBLISHED[name].get("text_config", PUBLISHED[name]))
    kind = kind_of(settings, name)
    config = transformers.AutoConfig.for_model(kind, **{k: x for k, x in settings.items() if k != "model_type"})
    model = model_of(name)
    assert read_config(json.loads(config.to_json_string()), name)[0] == model
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    biases = [x for name, x in theirs.named_buffers() if name.endswith("e_score_correction_bias")]
    assert count_parameters(replace(model, mtp=Mtp())) == sum(x.numel() for x in (*theirs.parameters(), *biases))


@pytest.mark.parametrize(
    ("shipped", "name", "differing"),
    [
        ("olmoe_1b_7b", "OLMoE-1B-7B", set()),
        ("qwen3_30b_a3b", "Qwen3-30B-A3B", set()),
        ("moonlight_16b_a3b", "Moonlight-16B-A3B", set()),
        ("deepseek_v3", "DeepSeek-V3", {"rope_scaling", "attention_scale", "max_positions", "init_std"}),  # before YaRN
    ],
)
def test_a_shipped_config_has_the_published_architecture(shipped, name, differing):
    model = parse_config(jaxlm.load_config(shipped)).model
    assert set(differing_keys(model, model_of(name))) == differing
    assert count_parameters(model) == count_parameters(model_of(name))


def test_qwen3_coders_further_keys_change_nothing():
    further = dict(use_qk_norm=True, qkv_bias=False, shared_expert_intermediate_size=0)
    assert model_of("Qwen3-30B-A3B", **further) == model_of("Qwen3-30B-A3B")


def test_what_follows_from_a_config_is_in_our_terms():
    gemma = model_of("gemma-3-4b")
    assert (gemma.window_pattern, gemma.window_rope_theta, gemma.rope_theta) == ("LLLLLG", 10_000, 1e6)
    assert (model_of("SmolLM3-3B").rope_pattern, model_of("gemma-2-27b").attention_scale) == ("RRRN", 1 / 12)
    deepseek = model_of("DeepSeek-V3")
    assert (deepseek.moe.aux_weight, model_of("Kimi-K2").moe.aux_weight) == (0, 0.001)
    assert as_family(deepseek, "deepseek_v3")["rope_scaling"].items() >= {("mscale", 1), ("mscale_all_dim", 1)}
    phi = as_family(model_of("Phi-4-mini"), "phi3")  # transformers 4 refuses any other key there
    assert phi["rope_scaling"] == PUBLISHED["Phi-4-mini"]["rope_scaling"]


def test_plan_takes_a_config_json_whatever_its_quantisation(tmp_path, capsys):
    settings = PUBLISHED["OLMoE-1B-7B"] | dict(quantization_config=dict(quant_method="awq"))
    (tmp_path / "olmoe.json").write_text(json.dumps(settings))
    flags = ["plan", f"--config={tmp_path}/olmoe.json", "--config.model.layers=1", "--json"]
    assert run_command(flags) == 0
    model = json.loads(capsys.readouterr().out)["config"]["model"]
    assert (model["layers"], model["moe"]["experts"], model["qk_norm_across_heads"]) == (1, 64, True)
    (tmp_path / "olmoe.json").write_text(json.dumps(settings | dict(clip_qkv=8)))
    assert run_command(flags) == 2
    assert "clip_qkv" in capsys.readouterr().err


SCALED = dict(rope_type="linear", factor=2)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("OLMoE-1B-7B", dict(clip_qkv=8.0)),
        ("OLMoE-1B-7B", dict(head_dim=64)),
        ("gemma-3-1b", dict(use_bidirectional_attention=True)),
        ("gemma-3-1b", dict(attn_logit_softcapping=50.0)),
        ("gemma-3-1b", dict(rope_parameters={SLIDING: SCALED, FULL: {}})),
        ("gemma-3-1b", dict(layer_types=["chunked_attention"] * 26)),
        ("gemma-3-1b", dict(sliding_window_pattern=0)),
        ("gemma-3-4b", dict(audio_config=dict(hidden_size=8))),
        ("gemma-2-27b", dict(query_pre_attn_scalar="wide")),
        ("Qwen3-30B-A3B", dict(mlp_only_layers=[1, 2])),
        ("Qwen3-30B-A3B", dict(shared_expert_intermediate_size=512)),
        ("Qwen3-30B-A3B", dict(rope_scaling=dict(rope_type="default", mrope_section=[24, 20, 20]))),
        ("gpt-oss-20b", dict(swiglu_limit=5.0)),
        ("gpt-oss-20b", dict(swiglu_alpha=1.0)),
        ("gpt-oss-20b", dict(rope_scaling=dict(rope_type="yarn", factor="4"))),
        ("DeepSeek-V3", dict(scoring_func="softmax")),
        ("DeepSeek-V3", dict(topk_method="greedy")),
        ("DeepSeek-V3", dict(moe_layer_freq=2)),
        ("DeepSeek-V3", dict(index_topk=2048)),
        ("DeepSeek-V3", dict(use_rope=False)),
        ("DeepSeek-V3", dict(auto_map=dict(AutoModelForCausalLM="own.Model"))),
        ("DeepSeek-V3", dict(kv_lora_rank=None)),
        ("DeepSeek-V3", dict(n_group=7)),
        ("Phi-4-mini", dict(rope_scaling=PUBLISHED["Phi-4-mini"]["rope_scaling"] | dict(long_mscale=1.2))),
        ("Phi-4-mini", dict(lm_head_bias=True)),
        ("granite-3.1-2b", dict(logits_scaling=0)),
        ("granite-3.1-2b", dict(partial_rotary_factor=0.5)),
        ("SmolLM3-3B", dict(no_rope_layers=[1, 0])),
        ("OLMo-2-1B", dict(something_new=3)),
        ("OLMo-2-1B", dict(output_multiplier_scale=0.5)),
        ("Qwen3-30B-A3B", dict(use_qk_norm=False)),
    ],
)
def test_a_key_that_may_change_the_mathematics_is_refused_by_name(name, change):
    with pytest.raises(jaxlm.ConfigError, match=rf"(sets|at|for|an) {next(iter(change))}\b"):
        model_of(name, **change)


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("llama", dict(attention_scale=6**-0.5, rope_pattern="RRN"), "llama"),  # it has two layers
        ("mistral", dict(window_pattern="LL", window_rope_theta=99), "mistral"),
        ("mistral", dict(window_pattern="GG"), "llama"),
        ("qwen2", dict(full_attention_layers=0, window_pattern="GL"), "qwen2"),
        ("mixtral", dict(moe=dict(experts=3, mlp_width=14)), "mixtral"),
        ("qwen3_moe", dict(moe=dict(experts=3, dense_layers=1)), "qwen3_moe"),
        (
            "deepseek_v3",
            dict(moe=dict(experts=4, every=2, scores="sigmoid", balance_bias=True, shared_experts=1)),
            None,
        ),
        ("olmo2", dict(window_rope_theta=10_000, **WINDOWS), "olmo3"),
        ("gemma2", dict(sliding_window=5, full_attention_layers=1), "gemma2"),
    ],
)
def test_an_export_goes_by_what_the_keys_amount_to(kind, changes, expected):
    model = parse_config(config_of(kind, model=changes)).model
    assert exact_family(model) == (expected or kind)
    back = read_config(as_family(model, expected or kind), "it")[0]
    assert {name: x.shape for name, x in specs_of(back).items()} == {n: x.shape for n, x in specs_of(model).items()}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gemma2", GEMMA | dict(attention_scale=0.3), r"Gemma 2 cannot have model.attention_scale \(0.3\)"),
        ("gemma2", dict(embedding_multiplier=6.32), r"Gemma 2 cannot have model.embedding_multiplier"),
        ("gemma3_text", dict(attention_softcap=9), r"Gemma 3 cannot have model.attention_softcap"),
        ("olmoe", dict(moe=dict(experts=3, every=2)), r"Qwen3-MoE cannot have model.qk_norm_across_heads"),
        ("deepseek_v3", dict(moe=dict(experts=3)), r"DeepSeek-V3 cannot have model.moe.shared_experts \(0\) or"),
        ("deepseek_v3", dict(rope_scaling={}), r"DeepSeek-V3 cannot have model.attention_scale"),
    ],
)
def test_what_the_nearest_family_lacks_is_named(kind, changes, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        exact_family(parse_config(config_of(kind, model=changes)).model)
