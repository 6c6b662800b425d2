"""BERT, DistilBERT and ViT beside transformers: real weights in, and our own out."""

import json

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.api import _checked_plan
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.load import parse_config
from jaxlm.config.schema import DataConfig
from jaxlm.data.tokenize.offsets import encode_with_offsets
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.forward.build import specs_of
from jaxlm.hf.export import export
from jaxlm.hf.families import FAMILIES
from jaxlm.hf.naming import Naming
from jaxlm.pretrained.open import open_model
from jaxlm.step.accumulation import batch_gradients
from jaxlm.step.batch import prepare_batch
from tests.encoders import encoder
from tests.families import InMemory, weights_of
from tests.helpers import assert_close

pytestmark = pytest.mark.oracle
BERT, VIT = "google-bert/bert-base-uncased", "google/vit-base-patch16-224"
CLASSES = {"masked_lm": "PreTraining", "span_qa": "QuestionAnswering", "image_classification": "ImageClassification"}


def ours(name, objective, **settings):
    config = jaxlm.default_config()
    config.update(dict(objective=objective, **settings))
    config.train.update(init_from=str(name), global_batch=2)
    config.precision.compute = "float32"
    return config, _checked_plan(config, jax.devices()[:1], None), jaxlm.init_state(config, jax.devices()[:1]).params


def outputs_of(plan, params, batch):
    return jax.jit(lambda params: plan.model.objective.outputs(plan.model.bind(params), batch))(params)


def theirs(name, objective):
    import transformers

    kind = getattr(transformers, f"AutoModelFor{CLASSES[objective]}")
    model, report = kind.from_pretrained(name, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def text_inputs(batch):
    import torch

    mask = np.arange(batch["inputs"].shape[1]) < batch["lengths"][:, None]
    arrays = dict(input_ids=batch["inputs"], token_type_ids=batch["token_types"], attention_mask=mask)
    return {name: torch.tensor(x).long() for name, x in arrays.items()}


def test_berts_logits_loss_and_gradients_on_a_real_tfrecord(shared):
    import torch

    data = dict(train=str(shared / "data/binary/bert_sample_text.tfrecord"), seq_len=128, masking=dict(most=20))
    config, setup, params = ours(BERT, "masked_lm", data=data)
    batch, model = jaxlm.get_batch(config, 0), theirs(BERT, "masked_lm")
    labels, (row, mask) = np.full((2, 128), -100), batch["weights"].nonzero()
    labels[row, batch["masked_positions"][row, mask]] = batch["targets"][row, mask]
    answers = dict(labels=torch.tensor(labels), next_sentence_label=torch.tensor(batch["is_random"]).long())
    (result := model(**text_inputs(batch), **answers)).loss.backward()

    logits = result.prediction_logits.detach().numpy()[row, batch["masked_positions"][row, mask]]
    assert_close(outputs_of(setup, params, batch)[row, mask], logits, 1e-4)
    losses, grads = jax.jit(lambda p, b: batch_gradients(setup, p, prepare_batch(setup, b, 1.0)[0]))(params, batch)
    assert losses.minimised == pytest.approx(result.loss.item(), rel=1e-5)
    assert losses.metrics["masked_accuracy"].value == pytest.approx(
        np.mean(logits.argmax(1) == batch["targets"][row, mask])
    )
    naming, tensors = Naming(setup.config.model, FAMILIES["bert"]), dict(model.named_parameters())
    for name, (tensor,) in naming.tensors.items():
        if not name.endswith("key.bias"):  # whose gradient is rounding alone
            assert_close(naming.joined(tensor, [np.asarray(grads[name])]), tensors[tensor].grad.numpy(), 1e-3)


def test_vits_logits_on_an_image_file(tmp_path):
    import transformers
    from PIL import Image

    (tmp_path / "goldfish, Carassius auratus").mkdir()
    image = Image.effect_mandelbrot((300, 260), (-2, -1.2, 1, 1.2), 40).convert("RGB")
    image.save(tmp_path / "goldfish, Carassius auratus/a.png")
    labels = dict(image=dict(labels=open_model(VIT).model.image.labels))
    config, setup, params = ours(
        VIT, "image_classification", model=labels, data=dict(train=str(tmp_path), images=dict(min_crop=1.0, flip=False))
    )
    batch = jaxlm.get_batch(config, 0)
    pixels = transformers.ViTImageProcessorPil.from_pretrained(VIT)([image] * 2, return_tensors="pt")
    expected = theirs(VIT, "image_classification")(**pixels).logits.detach().numpy()
    assert_close(outputs_of(setup, params, batch), expected, 1e-4)
    assert batch["labels"].tolist() == [1, 1]


@pytest.mark.parametrize("objective", CLASSES)
def test_an_export_loads_whole_in_transformers_and_comes_back(objective, tmp_path):
    import torch

    config, rng = encoder(objective, model=dict(norm_eps=1e-3)), np.random.default_rng(0)
    model, batch = parse_config(config).model, jaxlm.get_batch(config, 0)
    weights = InMemory(
        {n: rng.normal(float(s.role == "gain"), 0.2, s.shape).astype(np.float32) for n, s in specs_of(model).items()}
    )
    export(SavedModel("random", model, DataConfig(), lambda: weights), tmp_path / "out", "float32")
    np.testing.assert_equal(weights_of(tmp_path / "out"), dict(weights))
    outputs, loaded = (
        outputs_of(_checked_plan(config, jax.devices()[:1], None), dict(weights), batch),
        theirs(tmp_path / "out", objective),
    )
    with torch.no_grad():
        if objective == "image_classification":
            expected = loaded(torch.tensor(batch["images"]).permute(0, 3, 1, 2) / 127.5 - 1).logits.numpy()
        elif objective == "span_qa":
            expected = np.stack(loaded(**text_inputs(batch))[:2], axis=-1)
        else:
            expected = np.take_along_axis(
                loaded(**text_inputs(batch))[0].numpy(), batch["masked_positions"][..., None], 1
            )
    assert_close(outputs, expected, 1e-4)


def test_distilberts_spans_and_our_offsets_are_those_of_transformers(shared):
    import transformers

    name, file = "distilbert/distilbert-base-cased-distilled-squad", shared / "data/squad/squad_v1.1_dev_xquad_en.json"
    config, setup, params = ours(name, "span_qa", data=dict(train=str(file), seq_len=256))
    inputs = text_inputs(batch := jaxlm.get_batch(config, 0))
    del inputs["token_type_ids"]
    expected = np.stack([x.detach() for x in theirs(name, "span_qa")(**inputs)[:2]], axis=-1)
    real = inputs["attention_mask"].numpy() > 0
    assert_close(outputs_of(setup, params, batch)[real], expected[real], 1e-4)

    contexts = [p["context"] for article in json.loads(file.read_text())["data"] for p in article["paragraphs"]]
    for each in (name, BERT):
        tokenizer = transformers.AutoTokenizer.from_pretrained(each)
        for context in contexts:
            wanted = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True)
            ids, offsets = encode_with_offsets(load_tokenizer(each), context)
            assert ids.tolist() == wanted["input_ids"]
            known = ids != tokenizer.unk_token_id
            np.testing.assert_equal(offsets[known], np.array(wanted["offset_mapping"])[known])
