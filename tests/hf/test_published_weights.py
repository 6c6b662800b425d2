"""A published model on real text. In fp32 it is 12 GB, so each side widens one layer at a time."""

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import override
from jaxlm.config.resolve import resolve
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.hf.files import weight_files
from jaxlm.pretrained.open import open_model
from tests.helpers import assert_close

pytestmark = [pytest.mark.oracle, pytest.mark.slow, pytest.mark.long]

NAME = "HuggingFaceTB/SmolLM3-3B"
LENGTH = 512


def their_losses(ids):
    import torch
    import transformers

    def widen(layer, inputs):
        layer.float()

    def release(layer, inputs, output):
        layer.to("meta")

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16, attn_implementation="eager")
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(release)
    with torch.no_grad():
        logits = model(torch.tensor(ids[None, :-1]), use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none").numpy()


def our_losses(saved, ids):
    settings = {"precision.compute": "float32", "data.seq_len": LENGTH, "data.train": "synthetic"}
    whole = ModelWithLoss(resolve(override(saved.config, settings)), "cpu")
    weights = saved.weights()
    batch = {"inputs": ids[None, :-1].astype(np.int32)}

    def params_of(layer):
        names = [name for name, spec in whole.specs.items() if spec.layer == layer]
        return {name: jax.numpy.asarray(x, np.float32) for name, x in weights.read(names)}

    outer = params_of(None)
    x = whole.embed(outer, batch)
    for layer in range(saved.model.layers):
        x = whole.bind(params_of(layer)).layers[layer](x, whole.context(batch)).block_until_ready()
    model = whole.bind(outer)
    return -np.asarray(jax.nn.log_softmax(model.logits(model.finish(x))[0]))[np.arange(LENGTH), ids[1:]]


def test_smollm3_gives_their_loss_on_real_text(shared):
    import transformers

    try:
        weight_files(NAME)
    except jaxlm.DataError as error:
        pytest.skip(str(error))
    text = (shared / "data/prose/war_and_peace.txt").read_text()[500_000:504_000]
    saved = open_model(NAME)
    ids = saved.tokenizer().encode([text])[0].astype(np.int64)[: LENGTH + 1]
    assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(NAME)(text).input_ids[: LENGTH + 1]
    expected = their_losses(ids)
    losses = our_losses(saved, ids)
    assert_close(losses, expected, 1e-4)
