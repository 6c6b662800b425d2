"""What GPT-NeoX and Megatron have in common."""

import re
from collections.abc import Sequence
from typing import Any

from jaxlm.importers.recipe import Recipe, is_blank
from jaxlm.importers.table import positive

BERT_LOWER = "google-bert/bert-base-uncased"
# A type of tokenizer: the usual one of that type on the hub, and its size.
TOKENIZERS = {
    **dict.fromkeys(("gpt2bpetokenizer", "gpt2", "hfgpt2tokenizer"), ("openai-community/gpt2", 50_257)),
    "bertwordpiecelowercase": (BERT_LOWER, 30_522),
    "bertwordpiececase": ("google-bert/bert-base-cased", 28_996),
}


def vocabulary(r: Recipe, kind: str, path_key: str, tensor_key: str) -> None:
    """Both pad it, and train the padding's rows too."""
    name, size = TOKENIZERS.get(kind.lower(), (None, None))
    is_named = "tokenizer_type" in r or "vocab_file" in r.notes
    if name and is_named:
        r.set("data.tokenizer", name, "tokenizer_type")
        r.ignore(f"{name} is taken in its place. If your files differ from that, set data.tokenizer.", "vocab_file")
    elif r[path_key] and re.search("^hf|huggingface|fromhf|fromfile", kind.lower()):
        r.set("data.tokenizer", r[path_key], path_key, "tokenizer_type")
    elif kind and not name:
        r.ignore("Tokenized data needs no tokenizer. For raw text, set data.tokenizer.", "tokenizer_type", path_key)
    multiple = r["make_vocab_size_divisible_by"] * max(r[tensor_key], 1)
    stated = positive(r.get("vocab_size", None))
    r.ignore("The recipe states no size that it pads.", "make_vocab_size_divisible_by")
    if "padded_vocab_size" in r:
        r.set("model.vocab_size", r["padded_vocab_size"], "padded_vocab_size")
    elif "model.vocab_size" in r.flags:
        given = str(r.flags["model.vocab_size"])
        if given.isdigit() and int(given) % multiple:
            r.warn(f"{r.framework.title} would pad model.vocab_size ({given}) to a multiple of {multiple}.")
    elif tokens := stated or (None if "data.tokenizer" in r.flags else size):
        padded = -(-tokens // multiple) * multiple
        remark = f"It is {name}'s, padded to a multiple of {multiple}."
        r.set("model.vocab_size", padded, "vocab_size", "make_vocab_size_divisible_by", remark=remark)
        if tensor_key in r.notes and tensor_key not in r:
            r.warn(f"{tensor_key} is not known, so the vocabulary is padded as if it were 1: to {padded:,}.")
        if not (stated or is_named):
            r.warn("The recipe names no tokenizer, so the vocabulary is GPT-2's. Or give --config.model.vocab_size.")
    elif "data.tokenizer" not in r.flags:
        r.warn(f"The recipe leaves the vocabulary open. Give --config.model.vocab_size, a multiple of {multiple}.")


def blend(r: Recipe, paths: Sequence[Any], weights: Sequence[Any] | None, *names: str, held_out: bool = False) -> None:
    totals = dict[str, float]()  # a path that comes twice gets both weights
    for path, weight in zip(paths, weights or [1] * len(paths), strict=True):
        if not is_blank(path):
            totals[str(path)] = totals.get(str(path), 0.0) + float(weight)
    single = "data.eval" if held_out else "data.train"
    if any(map(is_blank, paths)) and single not in r.flags:
        r.warn(f"{r.entries[names[0]]} has blank paths, which are left out. Fill them in, or give --config.{single}.")
    if len(totals) < 2:
        return r.set(single, next(iter(totals)), names[0]) if totals else None
    stems = {path: path.rstrip("/").rpartition("/")[2] for path in totals}
    labels = stems if len({*stems.values()}) == len(stems) else {path: f"source_{i}" for i, path in enumerate(stems)}
    sources = [dict(name=labels[path], path=path) | ({} if held_out else {"weight": x}) for path, x in totals.items()]
    r.set("data.eval_sets" if held_out else "data.mixture", tuple(sources), *names)


def starting_weights(r: Recipe, *names: str) -> None:
    """The path stays, so that a fine-tuning never starts from random weights unseen."""
    r.set("train.init_from", r[names[0]], *names)
    r.warn(f"train.init_from is {r[names[0]]}. Convert a checkpoint of {r.framework.title} to Hugging Face's format.")
