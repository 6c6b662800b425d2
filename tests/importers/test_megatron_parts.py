"""Megatron Core's flags for newer models."""

from operator import attrgetter

import pytest

from tests.importers.samples import of_text

SCRIPT = (
    "python pretrain_gpt.py --num-layers 6 --hidden-size 96 --num-attention-heads 4 --seq-length 16 --swiglu "
    "--global-batch-size 8 --lr 0.01 --train-iters 100 --position-embedding-type rope --normalization RMSNorm "
    "--ffn-hidden-size 200 "
)
MLA = "--multi-latent-attention --qk-layernorm --kv-lora-rank 24 "
YARN = "--rotary-scaling-factor 40 --mscale 1.0 --mscale-all-dim 0.707 "
GROUPS = "--num-experts 16 --moe-router-num-groups 4 --moe-router-group-topk 2 "
SIGMOID = "--moe-router-score-function sigmoid "
FLAGS = {
    "--num-experts 4 --moe-layer-freq '([0]*2+[1]*4)' --moe-ffn-hidden-size 32 "
    "--moe-shared-expert-intermediate-size 64 --moe-z-loss-coeff 1e-3": {
        "moe.dense_layers": 2,
        "moe.every": 1,
        "moe.mlp_width": 32,
        "mlp_width": 200,
        "moe.shared_experts": 2,
        "moe.z_loss": 1e-3,
    },
    "--num-experts 4 --moe-layer-freq '[0,1,0,1,0,1]'": {"moe.dense_layers": 0, "moe.every": 2},
    GROUPS + SIGMOID + "--moe-router-topk 4 --moe-router-pre-softmax --moe-router-enable-expert-bias "
    "--moe-router-bias-update-rate 0.01 --moe-router-topk-scaling-factor 2.5": {
        "moe.scores": "sigmoid",
        "moe.normalize": True,
        "moe.groups": 4,
        "moe.top_groups": 2,
        "moe.balance_bias": True,
        "moe.balance_rate": 0.01,
        "moe.gate_scale": 2.5,
    },
    "--num-experts 4 --moe-router-load-balancing-type none --moe-aux-loss-coeff 0.1": {"moe.aux_weight": 0},
    "--moe-router-group-topk 3 --moe-layer-freq 2 --mtp-loss-scaling-factor 0.2": {"moe.experts": None},
    MLA + "--kv-channels 128 --qk-head-dim 10 --qk-pos-emb-head-dim 6 --v-head-dim 12 --norm-epsilon 1e-4": {
        "head_dim": 16,
        "mla.kv_rank": 24,
        "mla.query_rank": None,
        "mla.value_dim": 12,
        "mla.norm_eps": 1e-4,
        "attention_norms": None,
        "qkv_bias": False,
        "rope_scaling.factor": 1,
    },
    MLA + "--no-rope-freq 2": {"rope_pattern": None},
    "--num-experts 4 --moe-layer-freq \"'([0]*1+[1]*5)'\"": {"moe.dense_layers": 1},
    "--mtp-num-layers 2": {"mtp.depth": 2, "mtp.weight": 0.1},
    "--window-size 7,0 --window-attn-skip-freq 3 --no-rope-freq '[0,1]*3' --softmax-type learnable": {
        "window_pattern": "LLG",
        "rope_pattern": "RN",
        "attention_sinks": True,
    },
    "--rotary-seq-len-interpolation-factor 4": {"rope_scaling.kind": "linear", "rope_scaling.factor": 4},
}


@pytest.mark.parametrize("flags", FLAGS)
def test_flags_for_newer_models_mean_what_they_mean_to_megatron(flags, tmp_path):
    status, account, config = of_text(tmp_path, SCRIPT + flags)
    assert status == 0, account
    assert {key: attrgetter(key)(config.model) for key in FLAGS[flags]} == FLAGS[flags]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--num-experts 4 --moe-layer-freq 2", "moe-layer-freq"),
        ("--num-experts 4 --moe-layer-freq '[1,1,1,1,0,0]'", "moe-layer-freq"),
        ("--num-experts 4 --moe-layer-freq '[0,1]*9**9'", "moe-layer-freq"),
        ("--num-experts 4 --moe-layer-freq '[0,1]'", "lists 2 layers, and the model has 6"),
        ("--num-experts 4 --moe-shared-expert-intermediate-size 300", "moe-shared-expert-intermediate-size"),
        (GROUPS + SIGMOID + "--moe-router-topk 6", "moe-router-group-topk"),
        (GROUPS + "--moe-router-topk 4", "moe-router-group-topk"),
        ("--multi-latent-attention --kv-lora-rank 24", "multi-latent-attention"),
        ("--rotary-scaling-factor 4", "rotary-scaling-factor"),
        ("--softmax-type off-by-one", "softmax-type"),
    ],
)
def test_a_form_that_jaxlm_lacks_stops_the_import_by_name(flags, name, tmp_path):
    status, error, _ = of_text(tmp_path, SCRIPT + flags)
    assert status == 2
    assert name in error.replace("_", "-")


@pytest.mark.parametrize(("flag", "is_told"), [("", True), ("--disable-bias-linear", False)])
def test_a_recipe_with_biases_is_told_of_the_routers(flag, is_told, tmp_path):
    _, account, _ = of_text(tmp_path, f"{SCRIPT} --num-experts 4 {flag}")
    assert any("model.moe.router_bias" in warning for warning in account["warnings"]) == is_told


@pytest.mark.oracle
def test_imported_routing_and_yarn_compute_what_megatron_core_does(tmp_path):
    import numpy as np
    import torch
    from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding as yarn
    from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function

    from jaxlm.ops.routing import route

    flags = GROUPS + "--moe-router-topk 5 --moe-router-pre-softmax --moe-router-topk-scaling-factor 2.5 " + MLA + YARN
    model = of_text(tmp_path, SCRIPT + flags)[2].model
    logits = np.random.default_rng(0).normal(size=(50, 16)).astype(np.float32)
    expected, _ = topk_routing_with_score_function(torch.tensor(logits), 5, True, 4, 2, 2.5)
    routes = route(logits[None], None, model.moe)
    gates = np.zeros_like(logits)
    np.put_along_axis(gates, np.asarray(routes.experts[0]), routes.gates[0], axis=1)
    np.testing.assert_allclose(gates, expected.numpy(), atol=1e-6)
    assert model.rope_scaling.attention_factor == pytest.approx(yarn._yarn_get_concentration_factor(40, 1.0, 0.707))
    assert model.attention_scale == pytest.approx(yarn._yarn_get_mscale(40, 0.707) ** 2 / 192**0.5)
