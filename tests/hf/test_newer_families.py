"""Tiny models of the newer families, which transformers makes and saves."""

import json

import numpy as np
import pytest

from jaxlm.hf.export import export
from jaxlm.pretrained.open import open_model
from tests.families import logits_of, their_greedy, their_logits, their_random_model, theirs, weights_of
from tests.helpers import assert_close, long_but_for, moment, take_steps, tiny

pytestmark = pytest.mark.oracle

TOKENS = np.random.default_rng(0).integers(256, size=(2, 40))
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, beta_fast=4.0, beta_slow=0.25)
LONGROPE = dict(type="longrope", short_factor=[1.0, 1.2, 1.5], long_factor=[1.1, 2.0, 5.0])
EXPERTS = dict(num_experts=5, num_experts_per_tok=2)
GEMMA = dict(head_dim=10, query_pre_attn_scalar=7, sliding_window=6, final_logit_softcapping=2.5)
DEEPSEEK = dict(
    num_key_value_heads=6, kv_lora_rank=11, q_lora_rank=13, qk_nope_head_dim=5, qk_rope_head_dim=6, v_head_dim=7,
    n_routed_experts=9, num_experts_per_tok=3, n_group=3, topk_group=2, n_shared_experts=2, moe_intermediate_size=14,
    first_k_dense_replace=1,
)  # fmt: skip
# The first three cover the most parts.
CASES = {
    "deepseek_v3": DEEPSEEK | dict(rope_scaling=YARN | dict(mscale=1.3, mscale_all_dim=0.8), num_hidden_layers=2),
    "gemma3_text": GEMMA
    | dict(layer_types=[SLIDING, FULL], num_hidden_layers=2, rope_local_base_freq=50.0)
    | dict(rope_scaling=dict(rope_type="linear", factor=3.0)),
    "gpt_oss": dict(num_local_experts=5, num_experts_per_tok=2, head_dim=10, sliding_window=6, num_hidden_layers=2)
    | dict(rope_scaling=YARN | dict(truncate=False), initializer_range=0.5),  # so that the clamps bite
    "gpt_oss:unscaled": dict(num_local_experts=3, num_experts_per_tok=2, rope_scaling=dict(rope_type="default")),
    "deepseek_v3:moonlight": DEEPSEEK | dict(q_lora_rank=None, n_group=1, topk_group=1, rms_norm_eps=1e-2),
    "deepseek_v3:halves": DEEPSEEK | dict(rope_interleave=False, norm_topk_prob=False, topk_group=3, rope_scaling=YARN),
    "deepseek_v3:dense": DEEPSEEK | dict(first_k_dense_replace=3, tie_word_embeddings=True),
    "gemma2": GEMMA | dict(attn_logit_softcapping=1.5, attention_bias=True),
    "qwen3_moe": EXPERTS
    | dict(moe_intermediate_size=14, norm_topk_prob=True, mlp_only_layers=[0], head_dim=10)
    | dict(use_sliding_window=True, sliding_window=9),
    "qwen3_moe:every_other": EXPERTS | dict(moe_intermediate_size=14, decoder_sparse_step=2),
    "olmoe": EXPERTS | dict(attention_bias=True),
    "olmo2": dict(head_dim=10),
    "olmo3": dict(sliding_window=6, num_hidden_layers=5, rope_scaling=YARN | dict(attention_factor=1.3)),
    "phi3": dict(rope_scaling=LONGROPE, partial_rotary_factor=0.75, original_max_position_embeddings=32),
    "phi3:short": dict(rope_scaling=LONGROPE, partial_rotary_factor=0.75, original_max_position_embeddings=48),
    "phi3:window": dict(sliding_window=7),
    "granite": dict(embedding_multiplier=3.0, residual_multiplier=0.22, attention_multiplier=0.1, logits_scaling=7.0)
    | dict(mlp_bias=True),
    "smollm3": dict(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=6),
    "qwen3:yarn": dict(rope_scaling=YARN, layer_types=[SLIDING, FULL, SLIDING], head_dim=10)
    | dict(use_sliding_window=True, sliding_window=6),
    "gpt_neox:linear": dict(rope_scaling=dict(rope_type="linear", factor=2.5), num_key_value_heads=None),
}


def their_gradients(model, folder):
    """By our names. They go through the files, as the weights did whose logits are known to be right."""
    import torch

    model.requires_grad_(True)
    model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    for name, weight in model.named_parameters():
        is_gain_less_one = "gemma" in model.config.model_type and "norm" in name
        weight.data = weight.grad - float(is_gain_less_one)
    model.save_pretrained(folder)
    return {name: x for name, x in weights_of(folder).items() if ".balance." not in name}


def our_gradients(folder):
    moe = dict(aux_weight=0) if open_model(str(folder)).model.moe.experts else {}
    config = tiny(train=dict(init_from=str(folder)), model=dict(moe=moe), optimizer=dict(clip_norm=None, beta1=0))
    weights = np.broadcast_to(np.arange(40) < 39, TOKENS.shape).astype(np.float32)
    return moment(take_steps(config, [dict(inputs=TOKENS, targets=np.roll(TOKENS, -1, 1), weights=weights)])[0], "mu")


@pytest.mark.parametrize("case", long_but_for(CASES, 0, 1, 2))
def test_their_model_gives_their_logits_and_gradients_and_its_export_loads_there(case, tmp_path):
    model = their_random_model(case.partition(":")[0], **CASES[case])
    model.save_pretrained(tmp_path / "in", max_shard_size="60KB")
    expected = their_logits(model, TOKENS)
    assert_close(logits_of(tmp_path / "in", TOKENS), expected, 1e-4)

    export(open_model(str(tmp_path / "in")), tmp_path / "out", "float32")
    back = theirs(tmp_path / "out")
    assert back.config.model_type == model.config.model_type
    assert_close(their_logits(back, TOKENS), expected, 1e-5)

    ours = our_gradients(tmp_path / "in")
    gradients = their_gradients(model, tmp_path / "gradients")
    assert_close({name: ours[name] for name in gradients}, gradients, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_cached_generation_continues_as_their_uncached_model_does(case, tmp_path, capsys):
    from jaxlm.main import run_command

    model = their_random_model(case.partition(":")[0], **CASES[case])
    model.save_pretrained(tmp_path)
    prompt = "The miller paints"
    capsys.readouterr()
    flags = [f"--model={tmp_path}", "--tokenizer=bytes", f"--prompt={prompt}", "--max_tokens=14"]
    assert run_command(["generate", "--json", *flags]) == 0
    ours = json.loads(capsys.readouterr().out)["token_ids"]
    assert ours == their_greedy(model, list(prompt.encode()), 14, use_cache=False)[: len(ours)]
    assert len(ours) == 14 or ours[-1] == 256


@pytest.mark.parametrize("kind", long_but_for(["deepseek_v3", "qwen3_moe", "mixtral"], 0))
def test_experts_that_are_saved_as_stacks_are_the_same_weights(kind, tmp_path):
    model = their_random_model(kind, **CASES.get(kind, {}))
    model.save_pretrained(tmp_path / "apart")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "stacked/model.safetensors").read_bytes()
    np.testing.assert_equal(weights_of(tmp_path / "stacked"), weights_of(tmp_path / "apart"))


@pytest.mark.long
@pytest.mark.parametrize("is_original", [True, False])
def test_a_model_with_a_vision_tower_gives_its_text_logits_and_says_so(is_original, tmp_path, caplog):
    import torch
    import transformers

    text = their_random_model("gemma3_text", **CASES["gemma3_text"] | dict(final_logit_softcapping=None))
    tower = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    config = transformers.Gemma3Config(text_config=text.config, vision_config=tower, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval().to(torch.float32)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=is_original)
    assert (b'"model.language_model.' in (tmp_path / "model.safetensors").read_bytes()) != is_original
    assert_close(logits_of(tmp_path, TOKENS), their_logits(model, TOKENS), 1e-4)
    assert "vision tower, which is left out" in caplog.text


@pytest.mark.long
def test_an_imported_aux_weight_gives_their_auxiliary_loss(tmp_path):
    """On one sequence and one sparse layer, since they pool all of both."""
    import torch

    model = their_random_model("olmoe", **EXPERTS, num_hidden_layers=1, router_aux_loss_coef=0.3)
    model.save_pretrained(tmp_path)
    expected = 0.3 * model(torch.tensor(TOKENS[:1]), output_router_logits=True).aux_loss.item()
    moe = dict(aux_weight=open_model(str(tmp_path)).model.moe.aux_weight)
    batch = dict(inputs=TOKENS[:1], targets=TOKENS[:1], weights=np.ones((1, 40)))
    _, (metrics,) = take_steps(tiny(train=dict(init_from=str(tmp_path)), model=dict(moe=moe)), [batch])
    assert metrics["moe_balance_loss"] == pytest.approx(expected, rel=1e-5)
