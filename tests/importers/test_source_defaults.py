"""What GPT-NeoX, DeepSpeed, Graphcore and transformers take a file to mean. Each value is read from their code."""

import json
from operator import attrgetter

import pytest

from jaxlm.hf.families import FAMILIES
from tests.importers.samples import of_text

NEOX = {"num_layers": 2, "hidden_size": 768, "num_attention_heads": 4, "seq_length": 16, "train_iters": 1000}
NEOX |= {"train_micro_batch_size_per_gpu": 2}
DEEPSPEED = {"train_batch_size": 8, "zero_optimization": {"stage": 1}}
GRAPHCORE = {"hidden_size": 32, "num_attention_heads": 4, "layers_per_ipu": [12], "sequence_length": 256}
GRAPHCORE |= {"optimizer": "AdamW", "learning_rate": 0.01, "lr_warmup": 0.25}


def optimizer(kind="Adam", **params):
    return DEEPSPEED | {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return optimizer(lr=3e-5) | {"scheduler": {"type": kind, "params": params}}


MEANINGS = {
    "NeoX: defaults": (  # neox_args.py
        NEOX,
        {"train.seed": 1234, "optimizer.weight_decay": 0.1, "optimizer.clip_norm": 1.0, "optimizer.lr": 1e-3}
        | {"optimizer.beta2": 0.999, "schedule.warmup_steps": 10, "eval.batches": 100, "model.tie_embeddings": True}
        | {"model.mlp_bias": True, "model.positions": "learned", "precision.compute": "float32", "mesh.zero": 0},
    ),
    "NeoX: z_loss is for reward models": (NEOX | {"z_loss": 1e-4}, {"model.z_loss": 0}),  # training.py
    "NeoX: no evaluation": (NEOX | {"eval_iters": 0, "eval_interval": 50}, {"eval.every": 0}),  # data_utils.py
    "NeoX: derived keys are overwritten": (  # calculate_derived
        NEOX | {"gas": 4, "clip_grad": 0.3, "lr": 0.5},
        {"train.global_batch": 2, "optimizer.clip_norm": 1.0, "optimizer.lr": 1e-3},
    ),
    "NeoX: a logarithmic scale is no interval": (
        NEOX | {"checkpoint_scale": "log", "checkpoint_factor": 2},
        {"checkpoint.every": 1000},
    ),
    "NeoX: Llama's MLP": (  # LLaMAParallelMLP
        NEOX | {"mlp_type": "llama", "activation": "silu", "hidden_size": 4096},
        {"model.gated_mlp": True, "model.mlp_width": 11_008, "model.mlp_bias": False},
    ),
    "NeoX: its stated width": (NEOX | {"mlp_type": "llama", "intermediate_size": 1000}, {"model.mlp_width": 1000}),
    "NeoX: the early bf16": (NEOX | {"fp16": {"enabled": True, "type": "bfloat16"}}, {"precision.compute": "bfloat16"}),
    "NeoX: Llemma's schedule": (
        NEOX | {"lr_decay_style": "cosine", "decay_lr_to": 0.5, "warmup_iters": 7},
        {"schedule.min_lr": 5e-4, "schedule.warmup_steps": 7},
    ),
    "NeoX: keys of features that are off": (NEOX | {"dpo_beta": 0.2, "mup_init_scale": 2}, {"objective": "causal_lm"}),
    "DeepSpeed: defaults": (  # constants.py and FusedAdam
        optimizer(),
        {"optimizer.clip_norm": 1.0, "optimizer.lr": 1e-3, "optimizer.weight_decay": 0, "optimizer.name": "adamw"},
    ),
    "DeepSpeed: no clipping": (DEEPSPEED | {"gradient_clipping": 0}, {"optimizer.clip_norm": None}),
    "DeepSpeed: the early clip": (optimizer(max_grad_norm=0.5), {"optimizer.clip_norm": 0.5}),
    "DeepSpeed: WarmupDecayLR has its own peak": (  # lr_schedules.py
        scheduler("WarmupDecayLR", total_num_steps=5000),
        {"optimizer.lr": 1e-3, "schedule.warmup_steps": 1000},
    ),
    "DeepSpeed: unless it is auto": (scheduler("WarmupDecayLR", warmup_max_lr="auto"), {"optimizer.lr": 3e-5}),
    "DeepSpeed: WarmupLR has the optimizer's": (scheduler("WarmupLR"), {"optimizer.lr": 3e-5}),
    "DeepSpeed: PyTorch's decay": (optimizer(torch_adam=True), {"optimizer.weight_decay": 0.01}),  # engine.py
    "DeepSpeed: L2": (optimizer(adam_w_mode=False, weight_decay=0.1), {"optimizer.name": "adam"}),
    "DeepSpeed: AdamW is never L2": (optimizer("AdamW", adam_w_mode=False), {"optimizer.name": "adamw"}),
    "DeepSpeed: autocast": (
        DEEPSPEED | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
        {"precision.compute": "bfloat16"},
    ),
    "DeepSpeed: a scale with no floor": (
        DEEPSPEED | {"fp16": {"enabled": True, "min_loss_scale": 0}},
        {"precision.loss_scale.initial": 2**16, "precision.loss_scale.floor": 1e-30},
    ),
    "Graphcore: the MLP is 4 times as wide": (GRAPHCORE | {"intermediate_size": 40}, {"model.mlp_width": 128}),
    "Graphcore: SQuAD is linear": (  # run_squad.py
        GRAPHCORE | {"dataset": "squad", "lr_schedule": "constant", "training_steps": 100},
        {"schedule.kind": "linear", "schedule.warmup_steps": 25},
    ),
    "Graphcore: starting weights": (GRAPHCORE | {"checkpoint_input_dir": "./a"}, {"train.init_from": "./a"}),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_a_file_means_what_its_framework_takes_it_for(name, tmp_path):
    source, expected = MEANINGS[name]
    status, account, config = of_text(tmp_path, json.dumps(source), "--devices=1")
    assert status == 0, account
    assert {key: attrgetter(key)(config) for key in expected} == expected


@pytest.mark.oracle
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_familys_defaults_are_those_of_transformers(kind):
    import transformers

    switch = {"use_sliding_window": True} if kind.startswith("qwen") else {}
    theirs = transformers.AutoConfig.for_model(kind, **switch).to_dict()
    theirs |= {FAMILIES[kind].aliases.get(key, key): value for key, value in theirs.items()}
    rope = theirs.get("rope_parameters") or {}
    theirs |= rope.get("full_attention", rope) | {"use_sliding_window": False}
    if kind == "gemma3_text":
        theirs["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        theirs["sliding_window_pattern"] = theirs["layer_types"].index("full_attention") + 1
    ours = {key: default for key, (default, *_) in FAMILIES[kind].all_keys.items() if default is not None}
    assert ours == {key: theirs[key] for key in ours}
