"""Encoders' adapters, to PEFT and from it."""

import jax
import pytest

import jaxlm
from jaxlm import api
from jaxlm.checkpoint.merged import Merged
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.hf.export import export
from jaxlm.hf.peft.export import export_adapter
from jaxlm.pretrained.open import open_model
from tests.adapting.helpers import moved, starting_from
from tests.adapting.test_against_peft import Held
from tests.helpers import assert_close, long_but_for

pytestmark = pytest.mark.oracle
SIZES = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=48, initializer_range=0.2)
IMAGE = dict(height=12, width=12, patch=4, classes=2)
# The class, and our settings.
KINDS = {
    "masked_lm": ("BertForMaskedLM", {}),
    "span_qa": ("BertForQuestionAnswering", dict(data=dict(seq_len=48, questions=dict(stride=12, question_length=12)))),
    "image_classification": ("ViTForImageClassification", dict(data=dict(seq_len=10), model=dict(image=IMAGE))),
}


def their_base(name, folder, **sizes):
    import transformers

    kind = getattr(transformers, name)
    own = dict(image_size=12, patch_size=4) if "ViT" in name else dict(vocab_size=259, max_position_embeddings=64)
    kind(kind.config_class(**(sizes or SIZES), **own)).save_pretrained(folder)
    return kind


def outputs(model):
    import torch

    torch.manual_seed(0)
    inputs = torch.randn(2, 3, 12, 12) if model.config.model_type == "vit" else torch.randint(5, 250, (2, 9))
    return model.eval()(**{model.main_input_name: inputs})[0].detach().numpy()


@pytest.mark.parametrize("objective", long_but_for(KINDS, 0, 2))
def test_an_adapter_that_peft_made_loads_here(objective, tmp_path):
    import peft
    import torch

    kind = their_base(KINDS[objective][0], tmp_path / "base")
    targets = r".*(layer|layers)\.0\..*(query|value|dense|_proj|fc\d)"
    settings = peft.LoraConfig(r=2, target_modules=targets, alpha_pattern={"v_proj": 3, "value": 3})
    model = peft.get_peft_model(kind.from_pretrained(str(tmp_path / "base")), settings)
    for x in model.parameters():
        x.data += 0.1 * torch.randn_like(x) * x.requires_grad
    model.save_pretrained(str(tmp_path / "adapter"))
    export(open_model(str(tmp_path / "adapter")), tmp_path / "merged", "float32")
    assert_close(outputs(kind.from_pretrained(tmp_path / "merged")), outputs(model), 1e-5)


@pytest.mark.parametrize("objective", long_but_for(KINDS, 0))
def test_peft_loads_the_export(objective, tmp_path, monkeypatch):
    import peft

    name, changes = KINDS[objective]
    kind = their_base(name, tmp_path / "base")
    config = starting_from(tmp_path / "base", objective=objective, lora=dict(rank=2), **changes)
    settings = api._complete(config, None)
    base = open_model(str(tmp_path / "base"))
    params = jax.device_get(moved(jaxlm.init_state(config, jax.devices()[:1])).params)
    saved = SavedModel(
        "run", settings.model, base.data, lambda: Merged(settings.model, base, Held(params), settings.lora)
    )
    export(saved, tmp_path / "merged", "float32")
    warnings = []
    monkeypatch.setattr("jaxlm.hf.peft.export.log.warning", warnings.append)
    export_adapter(saved, tmp_path / "adapter", "float32")
    assert not warnings  # the run has another init_std than the base, which changes no logit

    model = peft.PeftModel.from_pretrained(kind.from_pretrained(tmp_path / "base"), str(tmp_path / "adapter"))
    assert_close(outputs(model), outputs(kind.from_pretrained(tmp_path / "merged")), 1e-5)


def test_a_model_with_no_token_types_is_not_exported_as_bert(tmp_path):
    their_base("DistilBertForQuestionAnswering", tmp_path / "base", dim=32, n_layers=1, n_heads=4, hidden_dim=48)
    with pytest.raises(jaxlm.ConfigError, match=r"BERT cannot have model\.token_types"):
        export(open_model(str(tmp_path / "base")), tmp_path / "out", "float32")
