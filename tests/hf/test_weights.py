"""Loading and exporting, without transformers."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxlm
from jaxlm.base.errors import ConfigError, DataError, RunError
from jaxlm.config.files import shipped_names
from jaxlm.config.load import parse_config
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.hf import export as exporting
from jaxlm.hf.choice import exact_family
from jaxlm.hf.export import export
from jaxlm.pretrained.open import open_model
from tests.families import NEWER, OPTIONS, exported, random_model, weights_of
from tests.helpers import assert_close, word_tokenizer


@pytest.mark.parametrize("kind", OPTIONS | NEWER)
def test_a_model_comes_back_from_its_shards_as_it_was(kind, tmp_path):
    model = random_model(kind)
    export(model, tmp_path / "out", "float32", shard_bytes=30_000)
    back = open_model(str(tmp_path / "out"))
    assert (back.family, back.data.tokenizer, back.end_ids()) == (kind, "bytes", [256])
    assert len(list(tmp_path.glob("out/model-*.safetensors"))) > 2
    assert_close(weights_of(back), dict(model.weights()), 1e-7 if "gemma" in kind else 0)  # its gains are less 1


@pytest.mark.parametrize("name", [name for name in shipped_names() if re.match(r"d\d|hubble", name)])
def test_the_ladder_and_hubble_have_a_family(name):
    assert exact_family(parse_config(jaxlm.load_config(name)).model) == ("llama" if name == "hubble_1b" else "qwen3")


def test_an_option_that_no_family_has_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"Qwen3 cannot have model.mlp_bias \(True\)"):
        export(random_model("qwen3", mlp_bias=True), tmp_path / "out", "float32")
    assert not list(tmp_path.iterdir())


DOWN, NORM = "model.layers.1.mlp.down_proj.weight", "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(DOWN), f"missing are {DOWN}"),
        (lambda t: t.update({"score.weight": t[NORM]}), "no place for score.weight"),
        (lambda t: t.update({DOWN: t[DOWN].T.copy()}), rf"{DOWN} has the shape \(52, 40\), not \(40, 52\)"),
        (lambda t: t.update({DOWN: t[DOWN].astype(np.int8)}), "quantized to I8"),
        (lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 1}), "tie_word_embeddings should be"),
    ],
)
def test_a_tensor_that_does_not_match_is_named(change, message, tmp_path):
    folder = exported("llama", tmp_path / "m")
    change(tensors := load_file(f"{folder}/model.safetensors"))
    save_file(tensors, f"{folder}/model.safetensors")
    with pytest.raises(DataError, match=message):
        weights_of(folder)


def test_old_buffers_a_missing_prefix_and_a_repeated_tied_head_are_ordinary(tmp_path):
    folder = exported("gpt2", tmp_path / "m")
    tensors = {name.removeprefix("transformer."): x for name, x in load_file(f"{folder}/model.safetensors").items()}
    tensors |= {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "lm_head.weight": tensors["wte.weight"].copy()}
    save_file(tensors, f"{folder}/model.safetensors")
    np.testing.assert_equal(weights_of(folder), weights_of(random_model("gpt2")))


def test_pickles_cut_files_and_shards_outside_the_folder_are_refused(tmp_path):
    folder = tmp_path / "m"
    exported("mistral", folder)
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(DataError, match="not a whole safetensors file"):
        weights_of(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(DataError, match=r"never loaded.*save_pretrained"):
        weights_of(folder)
    for shard, message in (("../x.safetensors", "files beside it"), ("gone.safetensors", "lacks gone")):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: shard}}))
        with pytest.raises(DataError, match=message):
            weights_of(folder)


def test_an_export_replaces_its_own_folder_and_no_other(tmp_path):
    out = tmp_path / "out"
    export(random_model("qwen3"), out, "float32", shard_bytes=30_000)
    exported("gpt2", out)
    assert (open_model(str(out)).family, list(out.glob("model-*"))) == ("gpt2", [])
    (out / "README.md").write_text("mine")
    with pytest.raises(DataError, match=r"holds README\.md"):
        exported("llama", out)
    assert (out / "README.md").read_text() == "mine"
    (out / "README.md").unlink()
    weights = out / "model.safetensors"
    weights.write_bytes(tuned := weights.read_bytes()[:-4] + b"mine")
    with pytest.raises(DataError, match=r"holds model\.safetensors"):
        exported("llama", out)
    assert weights.read_bytes() == tuned


def test_a_failed_export_leaves_the_last_one_and_nothing_else(tmp_path, monkeypatch):
    out, model = exported("gpt2", tmp_path / "out"), random_model("llama")
    model.weights()["final_norm.gain"][0] = 1e6
    with pytest.raises(ConfigError, match=r"final_norm\.gain has values too large"):
        export(model, tmp_path / "out", "float16")

    def full(*args, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(exporting, "save_file", full)
    with pytest.raises(RunError, match="No space left"):
        export(model, tmp_path / "out", "float32")
    assert (open_model(out).family, len(list(tmp_path.iterdir()))) == ("gpt2", 1)


def test_bfloat16_is_rounded_to_nearest_and_a_model_may_lack_a_tokenizer(tmp_path):
    model = random_model("llama")
    export(replace(model, data=replace(model.data, tokenizer=None)), tmp_path / "out", "bfloat16")
    np.testing.assert_equal(weights_of(tmp_path / "out"), {n: x.astype("bfloat16") for n, x in model.weights().items()})
    with pytest.raises(ConfigError, match="--tokenizer"):
        open_model(str(tmp_path / "out")).tokenizer()


def test_a_sources_generation_settings_are_exported_and_a_stray_file_is_no_model(tmp_path):
    settings = dict(eos_token_id=[256, 7], pad_token_id=3, do_sample=True, top_p=0.9)
    export(replace(random_model("llama"), generation=settings), tmp_path, "float32")
    assert open_model(str(tmp_path)).generation == settings
    (tmp_path / "other.safetensors").touch()
    with pytest.raises(DataError, match="is one file"):
        open_model(str(tmp_path / "other.safetensors"))


def test_only_special_tokens_may_lie_past_the_models_rows(tmp_path):
    source = exported("llama", tmp_path / "m", vocab_size=257)
    fitting = word_tokenizer(tmp_path, [f"w{i}" for i in range(256)], ["[PAD]"])
    (tmp_path / "tokenizer/tokenizer_config.json").write_text('{"pad_token": "[PAD]"}')
    export(open_model(source, fitting), tmp_path / "out", "float32")
    assert json.loads((tmp_path / "out/config.json").read_text())["pad_token_id"] is None
    with pytest.raises(ConfigError, match="has 301 tokens"):
        open_model(source, word_tokenizer(tmp_path / "out", [f"w{i}" for i in range(300)])).tokenizer()


def test_the_exported_byte_tokenizer_gives_bytes(tmp_path):
    text = "".join(map(chr, range(0x250))) + " 日本 🙂\r\n"
    tokenizer = load_tokenizer(exported("llama", tmp_path / "out"))
    (ids,) = tokenizer.encode([text])
    assert (ids.tolist(), tokenizer.decode(ids), tokenizer.eod) == (list(text.encode()), text, 256)
