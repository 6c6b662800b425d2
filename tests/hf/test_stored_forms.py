"""Files that hold a model's weights in some other form: quantised, beside a vision tower, or with MTP's."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.hf.export import export
from jaxlm.pretrained.open import open_model
from tests.families import exported, random_model, theirs, weights_of

UP = "model.layers.0.mlp.up_proj.weight"


def rewrite(folder, tensors=None, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    if tensors:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def with_fp8(folder, block, **changes):
    """Each matrix of the layers, but for routers, becomes random FP8 values and scales."""
    rng = np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
        shape = tensors[name].shape
        tensors[name] = rng.normal(0, 50, shape).astype(jnp.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = rng.uniform(1e-3, 1e-2, -(-np.array(shape) // block)).astype(np.float32)
    tensors = {name: x for name, x in (tensors | changes).items() if x is not None}
    rewrite(folder, tensors, quantization_config=dict(quant_method="fp8", weight_block_size=list(block)))
    return tensors


def test_fp8_blocks_at_the_edges_may_be_smaller(tmp_path):
    """As in DeepSeek-V3, whose 576 latent outputs are four and a half blocks."""
    exported("mistral", tmp_path)
    tensors = with_fp8(tmp_path, (16, 12))
    scales = np.kron(tensors[f"{UP}_scale_inv"], np.ones((16, 12), np.float32))[:52, :40]
    np.testing.assert_equal(weights_of(tmp_path)["layers.0.mlp.up.weight"].T, tensors[UP].astype(np.float32) * scales)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}_scale_inv": None}, f"{UP} is quantized to F8_E4M3"),
        ({f"{UP}_scale_inv": np.ones((1, 1), np.float32)}, r"has the shape \(1, 1\), not \(4, 4\)"),
        ({UP: np.ones((52, 40), np.float32)}, "is F32 with F32 scales"),
        ({UP: None}, f"no place for {UP}_scale_inv; missing are {UP}"),
    ],
)
def test_fp8_with_the_wrong_scales_is_refused(changes, message, tmp_path):
    exported("mistral", tmp_path)
    with_fp8(tmp_path, (16, 12), **changes)
    with pytest.raises(DataError, match=message):
        weights_of(tmp_path)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors", "modelopt"])
def test_other_quantisation_is_refused_by_name_before_any_weight_is_looked_for(method, tmp_path):
    settings = dict(model_type="llama", num_hidden_layers=1, quantization_config=dict(quant_method=method))
    (tmp_path / "config.json").write_text(json.dumps(settings))
    saved = open_model(str(tmp_path))
    with pytest.raises(ConfigError, match=f"sets quantization_config to {method}"):
        saved.weights()


@pytest.mark.oracle
def test_fp8_is_widened_as_transformers_widens_it(tmp_path):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    exported("deepseek_v3", tmp_path / "fp8", mla=dict(kv_rank=8, query_rank=12, rope_dim=4))
    exported("deepseek_v3", tmp_path / "wide", mla=dict(kv_rank=8, query_rank=12, rope_dim=4))
    tensors = with_fp8(tmp_path / "fp8", (4, 2))
    for name in [name for name in tensors if f"{name}_scale_inv" in tensors]:
        values = torch.tensor(tensors[name].view(np.uint8)).view(torch.float8_e4m3fn)
        stored = dict(weight=values, weight_scale_inv=torch.tensor(tensors.pop(f"{name}_scale_inv")))
        tensors[name] = Fp8Dequantize(None).convert(stored)["weight"].numpy()
    rewrite(tmp_path / "wide", tensors)
    np.testing.assert_equal(weights_of(tmp_path / "fp8"), weights_of(tmp_path / "wide"))


@pytest.mark.oracle
def test_mxfp4_is_widened_as_transformers_widens_it(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    for name in ("packed", "wide"):
        exported("gpt_oss", tmp_path / name, width=64, mlp_width=96)
    packed, wide = (load_file(tmp_path / "wide/model.safetensors") for _ in range(2))
    for name in [name for name in wide if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = packed[f"{name}_scales"] = rng.integers(110, 135, size=blocks.shape[:-1], dtype=np.uint8)
        wide[name] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    rewrite(tmp_path / "packed", packed, quantization_config=dict(quant_method="mxfp4"))
    rewrite(tmp_path / "wide", wide)
    np.testing.assert_equal(weights_of(tmp_path / "packed"), weights_of(tmp_path / "wide"))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_vision_tower_is_left_out_with_a_notice(prefix, tmp_path, caplog):
    exported("gemma3_text", tmp_path, tie_embeddings=True)
    expected = weights_of(tmp_path)
    tensors = {prefix + name.removeprefix("model."): x for name, x in load_file(tmp_path / "model.safetensors").items()}
    tensors[prefix.partition("language")[0] + "vision_tower.head.weight"] = np.ones(3, np.int8)
    save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type="gemma3", text_config=text, vision_config={})))
    np.testing.assert_equal(weights_of(tmp_path), expected)
    assert "vision tower, which is left out" in caplog.text


def test_a_narrow_export_keeps_the_balance_bias_whole_and_gemmas_small_gains(tmp_path):
    model = random_model("deepseek_v3")
    export(model, tmp_path, "bfloat16")
    name = "layers.1.mlp.balance.bias"
    np.testing.assert_equal(weights_of(tmp_path)[name], model.weights()[name])
    model = random_model("gemma2")
    model.weights()["final_norm.gain"][:] = 1 + 2**-12
    export(model, tmp_path, "bfloat16")
    np.testing.assert_equal(weights_of(tmp_path)["final_norm.gain"], 1 + 2**-12)


def test_an_export_leaves_out_mtp_and_a_load_goes_without_what_the_files_lack(tmp_path, caplog):
    exported("deepseek_v3", tmp_path, mtp=dict(depth=2))
    assert "leaves out multi-token prediction" in caplog.text
    assert json.loads((tmp_path / "config.json").read_text())["num_nextn_predict_layers"] == 0
    rewrite(tmp_path, num_nextn_predict_layers=1)
    assert weights_of(tmp_path).keys() == weights_of(random_model("deepseek_v3")).keys()
    assert "its files hold none" in caplog.text


@pytest.mark.long
@pytest.mark.oracle
def test_mtp_lies_where_transformers_finds_it_for_a_model_of_61_layers(tmp_path):
    import torch
    from transformers.modeling_layers import MtpModel

    moe = dict(experts=4, scores="sigmoid", balance_bias=True, shared_experts=1, dense_layers=60)
    model = random_model("deepseek_v3", layers=61, moe=moe, mtp=dict(depth=1))
    export(model, tmp_path, "float32")
    ours = dict(model.weights())
    np.testing.assert_equal(weights_of(tmp_path), ours)
    stored = load_file(tmp_path / "model.safetensors")
    np.testing.assert_equal(stored["model.layers.61.shared_head.head.weight"], ours["head.weight"])
    with torch.no_grad():
        (layer,) = MtpModel.from_pretrained(theirs(tmp_path)).layers
    pairs = {
        "embedding_norm.gain": layer.enorm.weight,
        "hidden_norm.gain": layer.hnorm.weight,
        "final_norm.gain": layer.post_norm.weight,
        "projection.weight": layer.eh_proj.weight.T,
        "block.attention.kv_up.weight": layer.mtp_block.self_attn.kv_b_proj.weight.T,
        "block.mlp.experts.down.weight": layer.mtp_block.mlp.experts.down_proj.mT,
    }
    for name, value in pairs.items():
        np.testing.assert_equal(value.detach().numpy(), ours[f"mtp.0.{name}"])
