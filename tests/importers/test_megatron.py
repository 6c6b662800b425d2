"""What Megatron's flags and NeMo's keys mean, and what holds where they are left out."""

import dataclasses
from operator import attrgetter

import numpy as np
import pytest

import jaxlm
from jaxlm.importers.frameworks.megatron import MEGATRON
from tests.importers.samples import of_text

SCRIPT = (
    "python pretrain_gpt.py --num-layers 4 --hidden-size 96 --num-attention-heads 4 --seq-length 16 "
    "--global-batch-size 8 --lr 0.01 --train-iters 100 "
)
NEMO = """trainer: {max_steps: 100, precision: bf16, %(trainer)s}
model: {num_layers: 2, hidden_size: 32, num_attention_heads: 4, encoder_seq_length: 16, global_batch_size: 8,
  share_embeddings_and_output_weights: true, optim: {lr: 0.01, %(optim)s}, %(model)s}
"""

FLAGS = {
    "": {"model.positions": "learned", "precision.compute": "float32", "train.seed": 1234, "eval.batches": 100},
    "--optimizer muon": {
        "optimizer.momentum": 0.9,
        "optimizer.muon.factor": 1.0,
        "optimizer.muon.nesterov": False,
        "optimizer.muon.coefficients": "quintic",
        "optimizer.muon.matrices": "megatron",
    },
    "--optimizer muon --muon-extra-scale-factor 0.2 --muon-nesterov": {
        "optimizer.muon.factor": 0.2,
        "optimizer.muon.nesterov": True,
    },
    "--eval-iters 0 --eval-interval 10 --exit-interval 0": {"eval.every": 0, "stop.every": None},
    "--data-path /elsewhere/web --vocab-file v.json": {"data.split": "969,30,1", "model.vocab_size": 50304},
    "--tokenizer-type GPT2BPETokenizer --pad-vocab-size-to 51200": {"model.vocab_size": 51200},
    "--position-embedding-type absolute": {"model.positions": "learned"},
    "--no-position-embedding": {"model.positions": "none"},
    "--no-position-embedding --use-rotary-position-embeddings": {"model.positions": "rope"},
    "--window-size 7,0": {"model.sliding_window": 8},
    "--window-size=-1,0": {"model.sliding_window": None},
    "--glu-activation swiglu": {"model.gated_mlp": True, "model.mlp_width": 384},
    "--batch-size 2 --warmup .05 --model-parallel-size 2": {"schedule.warmup_steps": 5, "mesh.tensor": 2},
    "--num-experts 4 --moe-expert-capacity-factor 1": {"model.moe.overflow": "priority", "model.moe.top_k": 2},
    "--num-experts 4 --moe-token-drop-policy probs --moe-ffn-hidden-size 32": {
        "model.moe.capacity_factor": None,
        "model.mlp_width": 32,
    },
    "--num-experts 4 --deepspeed": {
        "model.moe.top_k": 1,
        "model.moe.every": 2,
        "model.moe.capacity_factor": 1.0,
        "model.moe.overflow": "uniform",
        "model.moe.aux_weight": 0.1,
    },
    "--num-experts 1 --deepspeed --topk 2 --moe-loss-coeff 0.01": {"model.moe.experts": None},
    "--moe-num-experts 4 --moe-loss-weight 0.1": {"model.moe.top_k": 1, "model.moe.aux_weight": 0.025},
    "--train-tokens 6400": {"train.steps": 50, "schedule.decay_until": 100},
    "--train-tokens 64000 --lr-warmup-tokens 640 --lr-decay-tokens 3200": {
        "train.steps": 100,
        "schedule.unit": "samples",
        "schedule.warmup_steps": 40,
        "schedule.decay_until": 200,
    },
    "--train-weighted-split-paths-path /elsewhere/list.txt --load '' --save ''": {"train.init_from": None},
}
KEYS = [
    ({}, {"optimizer.clip_norm": None, "precision.reduce": "float32", "eval.batches": None}),
    ({"optim": "name: fused_adam"}, {"optimizer.name": "adamw", "optimizer.weight_decay": 0.0}),
    ({"optim": "name: adamw"}, {"optimizer.weight_decay": 0.01}),
    ({"optim": "name: adam, weight_decay: 0.1"}, {"optimizer.name": "adam"}),
    ({"optim": "name: sgd"}, {"optimizer.momentum": 0.0}),
    ({"model": "override_vocab_size: 1000, tokenizer: {type: GPT2BPETokenizer}"}, {"model.vocab_size": 1000}),
    ({"model": "qkv_bias: false"}, {"model.qkv_bias": True}),
    ({"model": "mcore_gpt: true"}, {"optimizer.decay_vectors": True}),
    ({"model": "mcore_gpt: true", "optim": "name: mcore_distributed_optim"}, {"optimizer.decay_vectors": False}),
    ({"model": "data: {data_impl: mock, data_prefix: []}"}, {"data.train": "synthetic"}),
    ({"trainer": "limit_val_batches: 0.0"}, {"eval.every": 0}),
    ({"trainer": "val_check_interval: 1.0"}, {"eval.every": 1000}),
]


def nemo(**parts):
    return NEMO % (dict(trainer="", optim="", model="") | parts)


def check(folder, text, expected):
    status, account, config = of_text(folder, text)
    assert status == 0, account
    assert {key: attrgetter(key)(config) for key in expected} == expected


@pytest.mark.parametrize("flags", FLAGS)
def test_flags_mean_what_they_mean_to_megatron(flags, tmp_path):
    check(tmp_path, SCRIPT + flags, FLAGS[flags])


@pytest.mark.parametrize(("parts", "expected"), KEYS)
def test_keys_mean_what_they_mean_to_nemo(parts, expected, tmp_path):
    check(tmp_path, nemo(**parts), expected)


def test_nemos_warm_up_starts_above_0_and_its_linear_decay_aims_at_the_floor(tmp_path):
    of_text(tmp_path, nemo(optim="sched: {name: WarmupAnnealing, warmup_steps: 4, min_lr: 0.002}"))
    rates = jaxlm.make_schedule(jaxlm.load_config(tmp_path / "out.py"))(np.array([0, 2, 4, 52, 100]))
    np.testing.assert_allclose(rates, [0.002, 0.006, 0.01, 0.006, 0.002], rtol=1e-5)


def test_nemos_fine_tuning_data_stops_the_import_unless_it_is_switched_off(tmp_path):
    data = "data: {%s train_ds: {file_names: [a.jsonl]}}"
    assert of_text(tmp_path, nemo(model=data % ""))[0] == 2
    assert of_text(tmp_path, nemo(model=data % "fine_tuning: false,"))[0] == 0


def test_a_path_that_a_blend_names_twice_gets_both_weights(tmp_path):
    config = of_text(tmp_path, SCRIPT + "--data-path 1 a/web 2 a/books 3 a/web")[2]
    assert [(source.path, source.weight) for source in config.data.mixture] == [("a/web", 4), ("a/books", 2)]


def test_urls_are_carried_over_as_they_are_and_one_with_a_password_is_refused(tmp_path):
    urls = ["s3://bucket/web", "gs://bucket/a/books", "hf://datasets/org/name@v1?subset=a&split=b"]
    variables = f"ROOT=s3://bucket\nBOOKS=$(dirname gs://bucket/a/b)/books\nHUB='{urls[2]}'\n"
    recipes = [
        variables + SCRIPT + '--data-path 1 ${ROOT}/web 2 $BOOKS 3 "$HUB"',
        nemo(model=f"data: {{data_prefix: [1, '{urls[0]}', 2, '{urls[1]}', 3, '{urls[2]}']}}"),
    ]
    for recipe in recipes:
        _, account, config = of_text(tmp_path, recipe)
        assert [source.path for source in config.data.mixture] == urls
        assert "not on this machine" not in str(account)
    status, error, _ = of_text(tmp_path, SCRIPT + "--data-path s3://id:hunter2@bucket/web")
    assert status == 2 and "plain URL" in error and "hunter2" not in error


def test_flags_for_speed_logs_and_checkpoints_leave_the_config_as_it_is(tmp_path):
    flags = (
        "--no-rope-fusion --overlap-moe-expert-parallel-comm --disable-tp-comm-bulk-wgrad --log-energy --use-sharp "
        "--ckpt-format torch --non-persistent-save-interval 5 --inprocess-restart --pp-partition-method uniform "
        "--kill-switch-path /tmp/stop --use-precision-aware-optimizer --zero-reduce-bucket-size 5 --codecarbon-dir x"
    )
    assert of_text(tmp_path, SCRIPT + flags)[2] == of_text(tmp_path, SCRIPT)[2] is not None


def test_no_pattern_takes_a_flag_that_changes_the_mathematics():
    names = (
        "relative_attention_num_buckets moe_router_quantile_balancing_ema logits_load_kd_loss_alpha qk_clip fim_rate "
        "embedding_init_method_std apply_wd_to_qk_layernorm moe_router_num_groups no_rope_freq iterations_to_skip "
        "muon_no_split_qkv no_pad_vocab_size moe_use_upcycling fp4_format pretrained_checkpoint_path no_load_optim "
        "disable_bias_linear no_position_embedding moe_shared_expert_gate loss_on_targets_only use_mup sft"
    )
    rows = {name: MEGATRON.row(MEGATRON.rename(name)) for name in names.split()}
    assert [name for name, row in rows.items() if row and row.status == "no_effect"] == []


@pytest.mark.oracle
def test_our_defaults_for_megatron_are_megatron_cores(tmp_path):
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

    # Its command line has 0.9 for Muon's momentum, and only its classes have 0.95.
    fields = [field for kind in (TransformerConfig, OptimizerConfig) for field in dataclasses.fields(kind)]
    theirs = {field.name: field.default for field in fields if field.name != "muon_momentum"}
    ours = {name: row.default for name, row in MEGATRON.rows.items() if row.default is not None}
    shared = [name for name in ours if theirs.get(name) is not None]
    assert len(shared) >= 20
    for name in shared:
        assert ours[name] == theirs[name] or ours[name] == str(theirs[name]).lower(), name
    unstated = {
        "model.moe.top_k": "moe_router_topk",
        "model.moe.aux_weight": "moe_aux_loss_coeff",
        "model.residual_after_norm": "apply_residual_connection_post_layernorm",
        "model.fp32_residual": "fp32_residual_connection",
        "model.gated_mlp": "gated_linear_unit",
        "precision.loss_scale.hysteresis": "hysteresis",
        "precision.loss_scale.floor": "min_loss_scale",
        "precision.fp8_scaling.margin": "fp8_margin",
        "precision.fp8_scaling.interval": "fp8_interval",
        "precision.fp8_scaling.weight_gradients": "fp8_wgrad",
    }
    check(tmp_path, SCRIPT + "--num-experts 4", {key: theirs[name] for key, name in unstated.items()})
