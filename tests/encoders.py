"""A tiny config for each encoder, and data for it."""

import json
import random
import struct

import numpy as np

from jaxlm.config.load import as_config_dict, override
from jaxlm.config.parse import parse_section
from jaxlm.config.schema import Config
from tests.helpers import sentences, tiny, write_jsonl

BLOCK = dict(
    dict.fromkeys(("qkv_bias", "attention_out_bias", "mlp_bias"), True),
    norm="layer", gated_mlp=False, activation="gelu", positions="learned", kv_heads=4, qk_norm=False,
)  # fmt: skip
TEXT = dict(model=dict(BLOCK, post_norm=True, token_types=2), data=dict(seq_len=48))
SETTINGS = {
    "masked_lm": [TEXT, dict(model=dict(tie_embeddings=True))],
    "span_qa": [TEXT, dict(data=dict(questions=dict(stride=12, question_length=12)))],
    "retrieval": [TEXT, dict(model=dict(retriever=dict(projection=8)), data=dict(cloze=dict(query_length=16)))],
    "image_classification": [
        dict(model=dict(BLOCK, vocab_size=None, image=dict(height=12, width=20, patch=4, classes=7))),
    ],
}


def encoder(objective, **changes):
    config = parse_section(Config, tiny())
    for each in (dict(objective=objective), *SETTINGS[objective], changes):
        config = override(config, each)
    return as_config_dict(config)


def write_squad(path, count=30):
    paragraphs = []
    for i in range(count):
        context = " ".join(sentences(3, seed=i))
        answer = context.split()[-2]
        answers = [dict(text=answer, answer_start=context.rindex(answer))]
        paragraphs.append(dict(context=context, qas=[dict(id=f"q{i}", question="How many?", answers=answers)]))
    path.write_text(json.dumps(dict(version="1.1", data=[dict(title="Counts", paragraphs=paragraphs)])))
    return path


def write_images(folder, count=8):
    from PIL import Image

    rng = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / name).mkdir(parents=True)
        for i in range(count):
            pixels = rng.integers(100, size=(15, 23, 3)) + 150 * (np.arange(3) == channel)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{i}.png")
    return folder


def data_for(objective, folder):
    """The settings of `data` for a few dozen examples."""
    if objective == "image_classification":
        return dict(train=str(write_images(folder / "images")), split="3,1")
    if objective == "span_qa":
        return dict(train=str(write_squad(folder / "squad.json")), tokenizer="bytes", split="3,1")
    documents = [dict(title=f"No. {i}", text=" ".join(sentences(random.Random(i).randint(2, 9), i))) for i in range(20)]
    return dict(train=str(write_jsonl(folder / "documents.jsonl", documents)), tokenizer="bytes", split="3,1")


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def write_tfrecord(path, records):
    """From the formats' descriptions, with no library."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def field(number, data):
        return varint(number << 3 | 2) + varint(len(data)) + data

    def feature(values):
        if isinstance(values[0], float):
            return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        return field(3, field(1, b"".join(map(varint, values))))

    def with_crc(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    entries = ([field(1, field(1, k.encode()) + field(2, feature(x))) for k, x in r.items()] for r in records)
    examples = [field(1, b"".join(each)) for each in entries]
    path.write_bytes(b"".join(with_crc(struct.pack("<Q", len(each))) + with_crc(each) for each in examples))
    return path


def bert_record(number, length=48):
    real = 9 + number
    return dict(
        input_ids=[200 + number] * real + [0] * (length - real),
        input_mask=[1] * real + [0] * (length - real),
        segment_ids=[0] * 4 + [1] * (real - 4) + [0] * (length - real),
        masked_lm_positions=[2, 5, 0],
        masked_lm_ids=[130, number, 0],
        masked_lm_weights=[1.0, 1.0, 0.0],
        next_sentence_labels=[number % 2],
    )
