"""A tiny model of each family, with odd sizes and every option that the family has."""

import copy
import dataclasses
import json

import jax
import numpy as np

import jaxlm
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.load import parse_config
from jaxlm.config.schema import DataConfig
from jaxlm.forward.build import specs_of
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.hf.export import export
from jaxlm.pretrained.open import open_model
from tests.helpers import tiny

BIASES = dict(qkv_bias=True, attention_out_bias=True, mlp_bias=True)
CLASSIC = dict(norm="layer", gated_mlp=False, kv_heads=4, **BIASES)
OPTIONS = {
    "llama": dict(tie_embeddings=True, rope_scaling=dict(factor=8, original_length=16), head_dim=6, **BIASES),
    "mistral": dict(sliding_window=5),
    "mixtral": dict(moe=dict(experts=3, top_k=2)),
    "qwen2": dict(qkv_bias=True, sliding_window=7, full_attention_layers=1),
    "qwen3": dict(qk_norm=True, head_dim=12, rope_theta=5e5),
    "gpt_neox": dict(activation="gelu", parallel_residual=True, rotary_fraction=0.4, **CLASSIC),
    "gpt2": dict(activation="gelu_tanh", positions="learned", tie_embeddings=True, **CLASSIC),
}
YARN = dict(kind="yarn", factor=4, original_length=16)
OLMO = dict(qk_norm=True, qk_norm_across_heads=True)
GEMMA = dict(activation="gelu_tanh", branch_norm=True, embedding_multiplier=40**0.5, attention_scale=7**-0.5)
WINDOWS = dict(sliding_window=5, window_pattern="LG")
LONGROPE = dict(kind="longrope", factor=3, original_length=16, short_factors=(1, 2), long_factors=(3, 5))
ROUTING = dict(experts=6, scores="sigmoid", balance_bias=True, groups=3, top_groups=2, gate_scale=1.7, shared_experts=1)
NEWER = {
    "qwen3_moe": dict(qk_norm=True, moe=dict(experts=3, mlp_width=14, every=2, normalize=False)),
    "olmoe": dict(moe=dict(experts=3, mlp_width=14), **OLMO),
    "olmo2": dict(pre_norm=False, branch_norm=True, **OLMO),
    "olmo3": dict(pre_norm=False, branch_norm=True, rope_scaling=YARN, window_rope_theta=70, **OLMO, **WINDOWS),
    "gemma2": dict(attention_softcap=2, logit_softcap=3, **GEMMA),
    "gemma3_text": dict(qk_norm=True, rope_scaling=dict(kind="linear", factor=2), **GEMMA, **WINDOWS),
    "phi3": dict(rotary_fraction=0.4, rope_scaling=LONGROPE),
    "granite": dict(embedding_multiplier=3, residual_multiplier=0.22, logit_multiplier=0.19),
    "smollm3": dict(rope_pattern="NR", **WINDOWS),
    "deepseek_v3": dict(kv_heads=4, mla=dict(kv_rank=7, query_rank=9, rope_dim=4), moe=ROUTING | dict(dense_layers=1))
    | dict(rope_scaling=YARN, attention_scale=0.4),
    "gpt_oss": dict(activation="clamped_swiglu", attention_sinks=True, moe=dict(experts=3, router_bias=True)) | BIASES,
}
EAGER = dict(attn_implementation="eager", experts_implementation="eager")


def config_of(kind, **changes):
    model = dict(qk_norm=False, width=40, mlp_width=52, norm_eps=1e-3, max_positions=64) | (OPTIONS | NEWER)[kind]
    return tiny(model=model | changes.pop("model", {}), **changes)


class InMemory(dict):
    def read(self, names):
        return ((name, self[name]) for name in names)


def random_model(kind, **model):
    """Gains and biases are random too, so that a swapped pair shows."""
    settings, rng = parse_config(config_of(kind, model=model)).model, np.random.default_rng(0)
    specs = specs_of(settings).items()
    weights = InMemory(
        {name: rng.normal(float(spec.role == "gain"), 0.2, spec.shape).astype(np.float32) for name, spec in specs}
    )
    return SavedModel(kind, settings, DataConfig(tokenizer="bytes", seq_len=16), lambda: weights)


def exported(kind, folder, **model):
    export(random_model(kind, **model), folder, "float32")
    return str(folder)


def weights_of(saved):
    saved = open_model(str(saved)) if not isinstance(saved, SavedModel) else saved
    return dict(saved.weights().read(specs_of(saved.model)))


def logits_of(name, tokens):
    """By the training path, with no cache and no packing."""
    config = tiny(train=dict(init_from=str(name)), model=dict(vocab_size=None))
    params = jaxlm.init_state(config, jax.devices()[:1]).params
    objective = ModelWithLoss(
        parse_config(
            tiny(
                model=vars(model := open_model(str(name)).model)
                | dict(rope_scaling=vars(model.rope_scaling), moe=vars(model.moe))
            )
        ),
        "cpu",
    )
    return np.asarray(jax.jit(objective.logits)(params, {"inputs": np.asarray(tokens, np.int32)}))


def their_random_model(kind, **settings):
    """Made by transformers. Gains, biases, sinks and balance biases are random too."""
    import torch
    import transformers

    sizes = dict(vocab_size=300, hidden_size=48, intermediate_size=56, num_hidden_layers=3, num_attention_heads=6)
    sizes |= dict(num_key_value_heads=2, max_position_embeddings=64, initializer_range=0.2)
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    for name, x in model.state_dict().items():
        if x.ndim == 1 or name.endswith("bias"):
            x += 0.2 * torch.randn_like(x)
    return model.eval()


def theirs(name, **options):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **EAGER, **options
    )
    assert not any(report[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")), report
    return model.eval().requires_grad_(False)


def model_holding(source, params, folder):
    """The model of `source` in transformers, with these arrays as its weights."""
    saved = dataclasses.replace(open_model(source), weights=lambda: InMemory(jax.device_get(params)))
    export(saved, folder, "float32")
    return theirs(str(folder))


def their_logits(model, tokens):
    import torch

    return model(torch.tensor(tokens)).logits.detach().numpy()


def their_greedy(model, ids, count, **options):
    import torch

    found = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count, **options)
    return found[0, len(ids) :].tolist()


def write_task(folder, name, records, **settings):
    """An lm-eval task that reads a local file. JSON is YAML."""
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = dict(data_files=dict(test=str(folder / f"{name}.jsonl")), cache_dir=str(folder / "cache"))
    task = dict(task=name, dataset_path="json", dataset_kwargs=data, test_split="test")
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))


def write_tasks(folder):
    """One of each kind of request."""
    sums = [dict(q=f"{i} + {i} =", choices=[str(2 * i), str(i), "none"], gold=i % 3, answer=" 1") for i in range(12)]
    choice = dict(output_type="multiple_choice", doc_to_text="q", doc_to_choice="choices", doc_to_target="gold")
    write_task(folder, "choose", sums, **choice, metric_list=[dict(metric="acc"), dict(metric="acc_norm")])
    cloze = dict(output_type="loglikelihood", doc_to_text="q", doc_to_target="answer")
    write_task(folder, "cloze", sums, **cloze, metric_list=[dict(metric="perplexity"), dict(metric="acc")])
    texts = [dict(text="The heron counts jars. " * count) for count in (1, 7)]
    rolling = dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text")
    write_task(folder, "roll", texts, **rolling, metric_list=[dict(metric="bits_per_byte")])
    written = dict(output_type="generate_until", doc_to_text="q", doc_to_target="answer")
    options = dict(generation_kwargs=dict(until=["e"], max_gen_toks=9), metric_list=[dict(metric="exact_match")])
    write_task(folder, "write", sums, **written, **options)
    return str(folder)
