"""Attention's options and MLA: against transformers' own layers, on many devices, and in inference."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.devices import on_devices
from jaxlm.config.load import parse_config
from jaxlm.forward.build import specs_of
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.plan.compile import compile_for_h100
from jaxlm.plan.hardware import H100
from jaxlm.plan.summary import attention_paths, summarise
from jaxlm.plan.text import as_text
from tests.helpers import assert_close, long_but_for, moment, random_batch, take_steps, tiny
from tests.model.test_options import random_params

SCORES = dict(attention_scale=0.6, attention_softcap=1.5, attention_sinks=True)
MLA = dict(qk_norm=False, kv_heads=4, head_dim=10, mla=dict(kv_rank=7, query_rank=9, rope_dim=4, value_dim=5))
BIASES = dict(qkv_bias=True, attention_out_bias=True)
MODELS = {
    "grouped": dict(SCORES, qk_norm_across_heads=True, sliding_window=5),
    "latent": dict(MLA, **SCORES, **BIASES, attention_norms="P", sliding_window=5),
    "latent_alibi": dict(MLA, **SCORES, positions="alibi", mla=dict(kv_rank=7, rope_dim=4)),
}

LATENT_NAMES = dict(
    query_down="q_a_proj", query_latent_norm="q_a_layernorm", kv_down="kv_a_proj_with_mqa", kv_up="kv_b_proj"
) | dict(kv_latent_norm="kv_a_layernorm")
NAMES = dict(query="q_proj", key="k_proj", value="v_proj", out="o_proj", query_norm="q_norm", key_norm="k_norm")
DEEPSEEK = dict(kv_lora_rank=7, qk_rope_head_dim=4, qk_nope_head_dim=6, rope_interleave=False)
# Our keys, transformers' family, and its keys.
LAYERS = {
    "olmo2": (dict(qk_norm_across_heads=True), "Olmo2", dict(rms_norm_eps=1e-5)),
    "gemma2": (
        dict(qk_norm=False, attention_scale=3**-0.5, attention_softcap=1.5),
        "Gemma2",
        dict(head_dim=8, query_pre_attn_scalar=3, attn_logit_softcapping=1.5),
    ),
    "gpt_oss": (dict(BIASES, qk_norm=False, attention_sinks=True), "GptOss", dict(head_dim=8)),
    "deepseek_v3": (MLA | BIASES, "DeepseekV3", dict(DEEPSEEK, q_lora_rank=9, v_head_dim=5, attention_bias=True)),
    "deepseek_v3-one_query_matrix": (
        MLA | BIASES | dict(mla=dict(kv_rank=7, rope_dim=4)),
        "DeepseekV3",
        dict(DEEPSEEK, q_lora_rank=None, v_head_dim=6, attention_bias=True),
    ),
}


@pytest.mark.oracle
@pytest.mark.parametrize("case", LAYERS)
def test_a_layers_values_and_gradients_match_transformers(case):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    ours, family, theirs = LAYERS[case]
    config = parse_config(tiny(model=dict(ours, layers=1)))
    settings = getattr(transformers, f"{family}Config")(
        hidden_size=32,
        num_attention_heads=4,
        num_key_value_heads=config.model.kv_heads,
        rope_parameters=dict(rope_type="default", rope_theta=10_000.0),
        attn_implementation="eager",
        **theirs,
    )
    module = pytest.importorskip(getattr(transformers, f"{family}Model").__module__)
    layer = getattr(module, f"{family}Attention")(settings, 0)
    names = NAMES | LATENT_NAMES | (dict(query="q_b_proj") if config.model.mla.query_rank else {})

    def renamed(params):
        parts = {tuple(name.split(".")[3:]): x for name, x in params.items() if ".attention." in name}
        return {
            "sinks" if owner == "sinks" else f"{names[owner]}.{kind.replace('gain', 'weight')}": np.array(x).T
            for (owner, kind), x in parts.items()
        }

    params = random_params(config.model)
    layer.load_state_dict({name: torch.tensor(x) for name, x in renamed(params).items()})
    x, grad = np.random.default_rng(1).normal(size=(2, 2, 11, 32)).astype(np.float32)
    positions = np.arange(11)[None]
    inputs = torch.tensor(x, requires_grad=True)
    turn = getattr(module, f"{family}RotaryEmbedding")(settings)(inputs, torch.tensor(positions))
    expected = layer(inputs, position_embeddings=turn, attention_mask=torch.full((1, 1, 11, 11), -1e30).triu(1))[0]
    expected.backward(torch.tensor(grad))

    @jax.jit
    def with_gradients(params, x):
        def run(params, x):
            model = ModelWithLoss(config, "cpu").bind(params)
            return model.layers[0].attention(x, model.context(positions))

        out, pull_back = jax.vjp(run, params, x)
        return out, *pull_back(grad)

    out, d_params, d_x = with_gradients(params, x)
    wanted = {name: weight.grad.numpy() for name, weight in layer.named_parameters()}
    assert_close((out, renamed(d_params), d_x), (expected.detach().numpy(), wanted, inputs.grad.numpy()), 1e-5)


@pytest.mark.slow
@pytest.mark.long  # test_layer_kinds.py has a case with MLA
@pytest.mark.parametrize(
    ("name", "mesh", "train", "optimizer"),
    [
        ("latent", dict(tensor=2, sequence_parallel=True, context=2, zero=3), dict(remat="selective"), "adamw"),
        ("grouped", dict(tensor=2, context=2, pipeline=2), dict(remat="full"), "adamw"),
        ("latent", dict(tensor=2, pipeline=2), dict(remat="full"), "muon"),
        ("grouped", dict(tensor=2, sequence_parallel=True, zero=3), dict(remat="selective"), "adamw"),
        ("grouped", dict(context=4), {}, "adamw"),  # more devices than key heads
        ("latent_alibi", dict(tensor=2, sequence_parallel=True, context=2), {}, "adamw"),
        ("latent", dict(tensor=2, expert=2), {}, "adamw"),
        ("grouped", dict(tensor=2, expert=2), {}, "adamw"),
    ],
)
def test_eight_devices_match_one(name, mesh, train, optimizer):
    model = dict(MODELS[name], attention_dropout=0.1, layers=mesh.get("pipeline", 1))
    model |= dict(moe=dict(experts=4)) if "expert" in mesh else {}
    common = dict(model=model, optimizer=dict(name=optimizer, lr=1e-3, eps=1e-4))
    documents = np.sort(np.random.default_rng(0).integers(3, size=(16, 16)))
    batches = [random_batch(tiny(), seed) | {"segment_ids": documents} for seed in range(3)]
    expected, wanted = take_steps(tiny(**common), batches)
    state, history = take_steps(tiny(**common, mesh=mesh, train=dict(train, micro_batch=1)), batches, 8)
    for key in ("loss", "grad_norm"):
        assert [float(x[key]) for x in history] == pytest.approx([float(x[key]) for x in wanted], abs=1e-5)
    for key, value in state.params.items():
        np.testing.assert_allclose(value, expected.params[key], rtol=0, atol=5e-6, err_msg=key)
    assert np.abs(state.params["layers.0.attention.sinks.bias"]).min() > 1e-5


def test_sinks_are_fp32_split_by_heads_and_no_matrix_to_decay():
    spec = specs_of(parse_config(tiny(model=SCORES)))["layers.1.attention.sinks.bias"]
    assert (spec.shape, spec.axes, spec.computes_in_fp32, spec.is_matrix) == ((4,), ("heads",), True, False)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dict(qk_norm=False, qk_norm_across_heads=True), "does nothing without model.qk_norm"),
        (dict(attention_scale=0.5, mup=dict(base_width=8, base_head_dim=2)), "both set the scale"),
        (dict(mla=dict(query_rank=8)), "does nothing without model.mla.kv_rank"),
        (dict(MLA, mla=dict(kv_rank=8)), r"rope_dim \(64\) must be even, and less than model.head_dim \(10\)"),
        (dict(MLA, mla=dict(kv_rank=8, rope_dim=3)), r"rope_dim \(3\) must be even"),
        (dict(MLA, kv_heads=2), r"model.kv_heads \(2\) must be model.heads \(4\)"),
        (dict(MLA, qk_norm=True), "model.mla with model.qk_norm"),
        (dict(MLA, attention_norms="KP"), r"model.mla with model.attention_norms \(KP\)"),
        (dict(MLA, positions="relative_one_q"), "model.mla with model.positions"),
        (dict(MLA, rotary_fraction=0.4), "model.mla with model.rotary_fraction"),
        (dict(MLA, mup=dict(base_width=8)), "model.mla with model.mup"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        parse_config(tiny(model=model))


@pytest.mark.parametrize("key", ["attention_softcap", "attention_sinks"])
def test_a_variant_that_would_skip_the_cap_or_the_sinks_is_refused(key):
    config = parse_config(tiny(model={key: SCORES[key]}))
    config = replace(config, components=jaxlm.Components(attention=lambda *_: lambda q, k, v, attend: q))
    with pytest.raises(jaxlm.ConfigError, match=f"never calls attend, which is what applies model.{key}"):
        jax.eval_shape(ModelWithLoss(config, "cpu").logits, random_params(config), {"inputs": np.zeros((1, 4), int)})


@pytest.mark.long
def test_mla_in_fp8_follows_fp32():
    def gradients(**precision):
        config = tiny(model=dict(MODELS["latent"], layers=1), precision=precision, mesh=dict(tensor=2))
        return moment(take_steps(config, [random_batch(config)], devices=2)[0], "mu")

    rounded, exact = gradients(fp8=True), gradients()
    for name in exact:
        assert 1e-3 < np.linalg.norm(rounded[name] - exact[name]) / np.linalg.norm(exact[name]) < 0.3, name


@pytest.mark.parametrize(
    ("model", "kernel", "reason"),
    [
        (dict(attention_sinks=True), "cudnn", None),
        (dict(head_dim=256), "cudnn", None),
        (dict(MLA, head_dim=192, mla=dict(kv_rank=512)), "cudnn", None),
        (dict(MLA, head_dim=72, mla=dict(kv_rank=512, value_dim=128)), "blocked", "model.mla.value_dim (128)"),
        (dict(attention_softcap=50.0), "blocked", "model.attention_softcap (50.0)"),
        (dict(attention="reference"), "reference", "model.attention is reference"),
    ],
)
def test_a_plan_gives_each_layers_path(model, kernel, reason):
    model = dict(model, layers=3, sliding_window=4, window_pattern="LG")
    paths = attention_paths(parse_config(tiny(model=model, precision=dict(compute="bfloat16"))), H100)
    assert [(path["layers"], path["window"], path["kernel"]) for path in paths] == [
        ([0, 2], 4, kernel),
        ([1], None, kernel),
    ]
    assert reason in paths[0]["not_fused_because"] if reason else paths[0]["not_fused_because"] is None


def test_a_plans_text_gives_the_paths_too():
    model = dict(layers=5, sliding_window=4, window_pattern="LLG", attention_softcap=50.0)
    config = parse_config(tiny(model=model, precision=dict(compute="bfloat16")))
    text = as_text(summarise(config, 1, H100, compiled=False, searched=False, hlo=None))
    assert re.search(r"window of 4 +blocked in layers 0-1, 3-4 \(no cuDNN: .*model.attention_softcap", text)
    assert re.search(r"no window +blocked in layers 2 ", text)


@pytest.mark.h100
@pytest.mark.long
def test_the_memory_of_an_h100_step_with_gemma_2s_cap_grows_linearly():
    def working_memory(length):
        config = tiny(
            model=dict(head_dim=64, attention_softcap=50.0, sliding_window=4096, window_pattern="LG"),
            data=dict(seq_len=length),
            precision=dict(compute="bfloat16"),
            train=dict(global_batch=1, micro_batch=1),
        )
        return compile_for_h100(on_devices(parse_config(config), 1), 1).memory_analysis().temp_size_in_bytes

    assert working_memory(32_768) <= 4.2 * working_memory(8192)


@pytest.mark.h100
@pytest.mark.parametrize(
    ("model", "isolated", "values"),
    long_but_for(
        [
            (dict(MLA, head_dim=192, mla=dict(kv_rank=64), attention_sinks=True), False, 128),
            (dict(MLA, head_dim=192, mla=dict(kv_rank=64)), False, 128),
            (dict(MLA, head_dim=192, mla=dict(kv_rank=64)), True, 192),
            (dict(head_dim=64, attention_sinks=True, sliding_window=128), True, 64),
            (dict(head_dim=256, sliding_window=128), False, 256),
        ],
        0,
    ),
)
def test_an_h100_step_calls_cudnn_once_in_each_pass_and_holds_no_scores(model, isolated, values):
    config = tiny(
        model=dict(model, layers=1),
        data=dict(seq_len=1536, isolate_documents=isolated),
        precision=dict(compute="bfloat16"),
        train=dict(global_batch=1, micro_batch=1, remat="selective"),
    )
    hlo = compile_for_h100(on_devices(parse_config(config), 1), 1).as_text()
    (forward,) = [line for line in hlo.splitlines() if '"__cudnn$fmhaSoftmax"' in line]
    assert f"= (bf16[1,4,1536,{values}]" in forward
    assert hlo.count('"__cudnn$fmhaSoftmaxBackward"') == 1
    assert "1536,1536]" not in hlo
