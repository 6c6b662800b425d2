"""LoRA's numbers and files, against PEFT."""

import jax
import numpy as np
import pytest

from jaxlm import api
from jaxlm.checkpoint.merged import Merged
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.hf.export import export
from jaxlm.hf.peft.export import export_adapter
from jaxlm.pretrained.open import open_model
from tests.adapting.helpers import loss_and_gradients, starting_from
from tests.families import NEWER, OPTIONS, InMemory, exported, their_logits, theirs
from tests.helpers import assert_close, long_but_for, random_batch, tiny

pytestmark = pytest.mark.oracle
BATCH = random_batch(tiny(train=dict(global_batch=2)))
KINDS = list(OPTIONS | NEWER)
SPARSE = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]


class Held(InMemory):
    def shapes(self):
        return {name: x.shape for name, x in self.items()}


def in_peft(config, params, out):
    """Our export of these adapters, as PEFT loads it."""
    import peft

    settings = api._complete(config, None)
    base = open_model(settings.train.init_from)
    weights = Merged(settings.model, base, Held(jax.device_get(params)), settings.lora)
    export_adapter(SavedModel("run", settings.model, base.data, lambda: weights), out, "float32")
    return peft.PeftModel.from_pretrained(theirs(base.name), str(out), is_trainable=True).eval()


def their_loss(model):
    import torch

    logits = model(torch.tensor(BATCH["inputs"])).logits.flatten(0, 1)
    each = torch.nn.functional.cross_entropy(logits, torch.tensor(BATCH["targets"]).flatten().long(), reduction="none")
    return (each * torch.tensor(BATCH["weights"]).flatten()).sum() / BATCH["weights"].sum()


def lora_on(source, **lora):
    config = starting_from(source, lora=dict(rank=3, alpha=5) | lora, train=dict(global_batch=2))
    if open_model(source).model.moe.experts:
        config.model.moe.aux_weight = 0
    return config


CASES = [(kind, {}) for kind in KINDS] + [(kind, dict(targets="experts,attention.out")) for kind in SPARSE]
CASES += [("gpt_neox", dict(targets="query,value")), ("llama", dict(targets=r"1\.mlp", unfrozen="embed_tokens,norm"))]


@pytest.mark.parametrize(("kind", "lora"), long_but_for(CASES, 0, KINDS.index("gpt_neox")))
def test_peft_loads_the_export_and_gives_our_loss_and_gradients(kind, lora, tmp_path):
    config = lora_on(exported(kind, tmp_path / "base"), **lora)
    metrics, grads, state = loss_and_gradients(config, BATCH)
    model = in_peft(config, state.params, tmp_path / "adapter")
    loss = their_loss(model)
    loss.backward()
    assert_close(metrics["loss"], loss.item(), 1e-5)
    if "unfrozen" in lora:  # PEFT unties the head, so its gradients are of another model
        return

    # Where they join matrices, their B has zeros in which ours has no parameter.
    ours = dict(in_peft(config, state.params | grads, tmp_path / "gradients").named_parameters())
    expected = {name: (x.grad * (x != 0)).numpy() for name, x in model.named_parameters() if x.requires_grad}
    assert len(expected) >= 4
    assert_close({name: ours[name].detach().numpy() for name in expected}, expected, 1e-4)


PEFT_CASES = [
    (
        "qwen3",
        dict(target_modules="all-linear", use_rslora=True, rank_pattern={"k_proj": 2}, alpha_pattern={"up_proj": 3}),
    ),
    ("gpt2", dict(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)),
    ("gpt_neox", dict(target_modules=["query_key_value"], bias="all")),
    ("phi3", dict(target_modules="all-linear", layers_to_transform=None)),
    ("llama", dict(target_modules=["q_proj"], layers_to_transform=[1], modules_to_save=["lm_head", "norm"])),
    ("mistral", dict(target_modules=["embed_tokens", "lm_head", "v_proj"])),
    ("gemma3_text", dict(target_modules=["embed_tokens", "v_proj"], modules_to_save=["q_norm"])),
    *((kind, dict(target_modules="all-linear")) for kind in SPARSE),
    ("gpt_oss", dict(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
]


@pytest.mark.parametrize(("kind", "options"), long_but_for(PEFT_CASES, 0, 1))
def test_an_adapter_that_peft_made_loads_here(kind, options, tmp_path):
    import peft
    import torch

    base = exported(kind, tmp_path / "base")
    model = peft.get_peft_model(theirs(base), peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    torch.manual_seed(0)
    for x in model.parameters():
        x.data += 0.1 * torch.randn_like(x) * x.requires_grad
    model.save_pretrained(str(tmp_path / "adapter"))

    export(open_model(str(tmp_path / "adapter")), tmp_path / "merged", "float32")
    expected = their_logits(model, BATCH["inputs"])
    assert_close(their_logits(theirs(str(tmp_path / "merged")), BATCH["inputs"]), expected, 1e-4)
    assert np.abs(their_logits(theirs(base), BATCH["inputs"]) - expected).max() > 0.01
