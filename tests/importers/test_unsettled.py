"""`jaxlm import` on what a recipe leaves to other files, leaves blank, or names like something harmless."""

import pytest

from tests.importers.samples import imported, of_text

LAUNCH = (
    "python pretrain_gpt.py --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 "
    "--global-batch-size 8 --train-iters 10 --lr 0.01"
)
NEMO = """trainer: {max_steps: 10, val_check_interval: 5, limit_val_batches: 0.0}
model:
  num_layers: 2
  hidden_size: 32
  num_attention_heads: 4
  encoder_seq_length: 16
  global_batch_size: 8
"""


def result(folder, text, *flags):
    """The config, and the warnings as one text."""
    status, account, config = of_text(folder, text, *flags)
    assert status == 0, account
    return config, " ".join(account["warnings"])


def blend_of(config):
    return [(source.weight, source.path) for source in config.data.mixture]


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--data-args-path", "1 d/poems\n3 d/news\n"),
        ("--data-file-list", "1 d/poems.bin verse\n\n3 d/news prose\n"),
        ("--per-split-data-args-path", '{"train": "1 d/poems 3 d/news", "valid": ["d/held"], "test": null}'),
        ("--train-weighted-split-paths-path", '"all: 1 0:1 d/poems, 3 0:1 d/news"\n'),
    ],
)
def test_a_list_of_the_data_is_read_from_the_scripts_folder_and_asked_for_elsewhere(flag, text, tmp_path):
    (tmp_path / "list").write_text(text)
    config, _ = result(tmp_path, f"{LAUNCH} {flag} list")
    assert blend_of(config) == [(1, "d/poems"), (3, "d/news")]
    assert config.data.eval == ("d/held" if "valid" in text else None)
    (tmp_path / "own").mkdir()
    config, warnings = result(tmp_path / "own", f"{LAUNCH} {flag} ../list")
    assert not config.data.mixture and "is not read" in warnings and "--config.data.train" in warnings


def test_bigsciences_ranges_become_the_split_if_all_sources_share_them(tmp_path):
    script = f'{LAUNCH} --train-weighted-split-paths "all: 1 0:0.9 a, 3 0:0.9 b"'
    config, _ = result(tmp_path, f'{script} --valid-weighted-split-paths "A: 1 0.9:0.98 a" "B: 1 0.9:0.98 b"')
    assert blend_of(config) == [(1, "a"), (3, "b")] and config.data.split == "0.9,0.08,0.02"
    assert "the same share of each source" in of_text(tmp_path, script.replace("0:0.9 b", "0:0.5 b"))[1]


@pytest.mark.parametrize(
    "text",
    [
        f"P=\n{LAUNCH} --data-path 1.0 $P",
        f'P=\n{LAUNCH} --data-path 1.0 "$P"',
        f"P=\n{LAUNCH} --data-path $P",
        NEMO + "  data: {data_prefix: [0.5, '???', 0.5, '']}",
    ],
    ids=range(4),
)
def test_a_blend_whose_paths_are_blank_is_asked_for(text, tmp_path):
    config, warnings = result(tmp_path, text)
    assert (config.data.train, config.data.mixture) == ("builtin", ()) and "--config.data.train" in warnings


def test_deepspeed_clips_and_scales_by_its_own_config_or_its_defaults(tmp_path):
    script = f"{LAUNCH} --fp16 --clip-grad 0.25 --loss-scale 12 --deepspeed --deepspeed_config /elsewhere/ds.json"
    script += " --log-interval 5"
    config, warnings = result(tmp_path, script)
    assert config.optimizer.clip_norm == 0.25 and "as a second source" in warnings
    (tmp_path / "own.json").write_text('{"train_batch_size": 8, "steps_per_print": 2000, "fp16": {"enabled": true}}')
    _, account, config = imported(tmp_path, tmp_path / "recipe", tmp_path / "own.json")
    assert (config.optimizer.clip_norm, config.precision.loss_scale.initial) == (1.0, 2**16)
    assert config.train.log_every == 5
    assert "has no effect under DeepSpeed" in " ".join(account["warnings"])


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (f"{LAUNCH} --vocab-size 1000 --tensor-model-parallel-size $TP", "padded as if it were 1"),
        (f"{LAUNCH} --load /base --save /tuned", "set train.init_from"),
        (NEMO + "  resume_from_checkpoint: /base.ckpt", "set train.init_from"),
        (f'[ -d /logs ] && MORE="--my-mlflow-tag a"\n{LAUNCH} $MORE', "--my-mlflow-tag"),
    ],
    ids=range(4),
)
def test_what_is_left_out_without_stopping_the_import_is_told(text, warning, tmp_path):
    assert warning in result(tmp_path, text)[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{LAUNCH} --flash-attn-dropout 0.1", "--flash-attn-dropout"),
        (f"{LAUNCH} --init-checkpoint /base", "--init-checkpoint"),
        (f"{LAUNCH} --error-injection-rate 10", "--error-injection-rate"),
        (f'[ "$1" = new ] && MORE=--own-loss\n{LAUNCH} $MORE', "--env 1="),
        (NEMO + "exp_manager: {ema: {enable: true}}", "optimizer.ema_decay"),
        ('{"train_batch_size": 8, "steps_per_print": 1, "max_norm": 3}', "max_norm"),
    ],
    ids=range(6),
)
def test_a_key_that_may_change_the_training_is_not_taken_for_a_harmless_one(text, message, tmp_path):
    status, error, _ = of_text(tmp_path, text)
    assert status == 2 and message in error


@pytest.mark.parametrize("name", ["in_a_branch.--swiglu", "in_a_branch"])
def test_a_flag_in_a_branch_is_still_waived_by_its_released_name(tmp_path, name):
    config, _ = result(tmp_path, f"[ -d /x ] && MORE=--swiglu\n{LAUNCH} $MORE", f"--waive={name}")
    assert not config.model.gated_mlp


def test_a_model_whose_shape_is_in_its_checkpoint_starts_from_it(tmp_path):
    flags = (
        "--seq_length 16 --use_rms_norm --no_tie_embed_logits --model_name llama2 --use_checkpoint_args --load /base"
    )
    config, _ = result(tmp_path, f"python finetune.py {flags} --error-injection-type transient_error")
    assert (config.train.init_from, config.model.norm, config.model.tie_embeddings) == ("/base", "rms", False)


def test_a_key_that_only_fills_in_others_does_not_block(tmp_path):
    config, _ = result(tmp_path, NEMO + "  data: {data_prefix: [1, '${root}/web']}\nroot: /corpus")
    assert config.data.train == "/corpus/web"


def test_nemo_saves_at_its_interval_even_without_evaluation(tmp_path):
    config, _ = result(tmp_path, NEMO)
    assert (config.eval.every, config.checkpoint.every) == (0, 5)


def test_neurons_layout_of_nemo_gives_the_precision_and_the_mesh(tmp_path):
    more = "precision: {type: mixed_precision, master_weights: false}\n"
    more += "distributed_strategy: {tensor_model_parallel_size: 2}"
    config, _ = result(tmp_path, NEMO + more)
    assert (config.precision.compute, config.mesh.tensor) == ("bfloat16", 2)
