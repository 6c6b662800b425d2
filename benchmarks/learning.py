"""Do the models learn? Short real runs on public data, each with its target.

    JAXLM_TEST_DATA=... python -m benchmarks.learning [NAME ...]

Each takes minutes on a CPU. `squad` needs transformers and PyTorch, and `digits` needs scikit-learn.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxlm
from benchmarks.compiled import Figure, report
from jaxlm.inference.saved import config_for
from jaxlm.objectives.retrieval.scoring import file_ranks
from jaxlm.objectives.squad.answers import squad_scores
from jaxlm.objectives.squad.questions import read_questions
from jaxlm.objectives.squad.scoring import file_answers
from jaxlm.pretrained.open import open_model

SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(SCRATCH.name)
DATA = Path(os.environ.get("JAXLM_TEST_DATA", ""), "data")
SQUAD = DATA / "squad/squad_v1.1_dev_xquad_en.json"
FP32 = {"precision.compute": "float32"}  # few CPUs are quick in bf16
PROSE = {"data.train": str(DATA / "prose/war_and_peace.txt"), "data.seq_len": 128, "train.steps": 300}
PROSE |= {"model.width": 64, "model.layers": 2, "eval.every": 300}


def trained(config: str, settings: dict[str, Any], name: str = "") -> dict[str, Any]:
    return jaxlm.train(jaxlm.load_config(config, settings), FOLDER / (name or config))


def experts() -> list[Figure]:
    last = trained("quickstart", PROSE | FP32 | {"model.moe.experts": 4, "model.mlp_width": 128}, "experts")
    return [
        Figure("4 experts: held-out bits per byte", last["eval_bits_per_byte"], high=3.2),
        Figure("4 experts: the busiest one's load", last["moe_max_load"], 1, 1.5),
        Figure("4 experts: the idlest one's load", last["moe_min_load"], 0.5, 1),
    ]


def small_moe() -> list[Figure]:
    last = trained("small_moe", {})
    return [
        Figure("small_moe: held-out loss", last["eval_loss"], high=1.6),
        Figure("small_moe: the busiest expert's load", last["moe_max_load"], 1, 1.8),
        Figure("small_moe: the idlest expert's load", last["moe_min_load"], 0.5, 1),
    ]


def fp8() -> list[Figure]:
    plain, small = (trained("quickstart", PROSE | {"precision.fp8": x}, f"fp8_{x}")["eval_loss"] for x in (False, True))
    return [Figure("FP8's held-out loss from bf16's, in %", 100 * abs(small / plain - 1), 1e-4, 3)]


def transformers_answers(name: str) -> dict[str, str]:
    """Its tokenizer's windows and offsets, its model, and the best of all the valid spans."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, answers = transformers.AutoModelForQuestionAnswering.from_pretrained(name), {}
    options = dict(truncation="only_second", max_length=384, stride=128)
    for question in read_questions([SQUAD]):
        windows = tokenizer(
            question.text, question.context, **options, return_overflowing_tokens=True, return_offsets_mapping=True
        )
        spans = []
        for i, (ids, offsets) in enumerate(zip(windows["input_ids"], windows["offset_mapping"], strict=True)):
            with torch.no_grad():
                starts, ends = (x[0].numpy() for x in model(torch.tensor([ids]))[:2])
            inside = [at for at, part in enumerate(windows.sequence_ids(i)) if part == 1]
            pairs = ((a, b) for n, a in enumerate(inside) for b in inside[n : n + 30])
            spans += [(starts[a] + ends[b], offsets[a][0], offsets[b][1]) for a, b in pairs]
        answers[question.id] = question.context[slice(*max(spans)[1:])]
    return answers


def squad() -> list[Figure]:
    saved = open_model(name := "distilbert/distilbert-base-cased-distilled-squad")
    ours = file_answers(saved, config_for(saved, str(SQUAD), None, None, "float32"))[0]
    theirs = squad_scores(read_questions([SQUAD]), transformers_answers(name))
    return [
        Figure("DistilBERT's exact match", ours["exact_match"]),
        Figure("DistilBERT's F1", ours["f1"], theirs["f1"] - 0.5, theirs["f1"] + 0.5),
        Figure("DistilBERT's F1 in transformers", theirs["f1"]),
    ]


def span_head() -> list[Figure]:
    articles = json.loads(SQUAD.read_text())["data"]
    for part, chosen in (("train", articles[:42]), ("eval", articles[42:])):
        (FOLDER / f"{part}.json").write_text(json.dumps({"data": chosen}))
    last = trained("small_squad", FP32 | {f"data.{part}": str(FOLDER / f"{part}.json") for part in ("train", "eval")})
    return [Figure("F1 of a fresh span head, on other articles", last["eval_f1"], low=35)]


def retriever() -> list[Figure]:
    """The last twentieth of each book is held out, and 100 blocks of those are ranked."""
    parts: dict[str, list[dict[str, str]]] = {"train": [], "eval": []}
    for book in sorted((DATA / "prose").glob("*.txt")):
        words = book.read_text().split()
        edge, title = len(words) * 19 // 20, book.stem.replace("_", " ")
        parts["train"].append({"title": title, "text": " ".join(words[:edge])})
        starts = np.linspace(edge, len(words) - 90, 25, dtype=int)
        parts["eval"] += [{"title": title, "text": " ".join(words[start : start + 90])} for start in starts]
    for part, records in parts.items():
        (FOLDER / f"{part}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    trained("small_retriever", FP32 | {"data.train": str(FOLDER / "train.jsonl"), "checkpoint.extra_steps": (0,)})
    before, after = (
        file_ranks(saved, config_for(saved, str(FOLDER / "eval.jsonl"), None, None, "float32"))
        for saved in (open_model(f"{FOLDER}/small_retriever{path}") for path in ("/checkpoints/0", ""))
    )
    return [
        Figure("held-out blocks", after["blocks"], 100, 105),
        Figure("right block first, untrained", before["top1_accuracy"]),
        Figure("right block first", after["top1_accuracy"], low=max(0.05, before["top1_accuracy"] + 0.005)),
    ]


def digits() -> list[Figure]:
    from PIL import Image
    from sklearn.datasets import load_digits

    for i, (image, label) in enumerate(zip((data := load_digits()).images, data.target, strict=True)):
        (FOLDER / f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).save(FOLDER / f"digits/{label}/{i:04}.png")
    last = trained("small_vit", FP32 | {"data.train": str(FOLDER / "digits")})
    return [Figure("ViT's accuracy on held-out digits", last["eval_top1_accuracy"], low=0.9)]


def masked() -> list[Figure]:
    last = trained("small_bert", FP32)
    return [Figure("small_bert's held-out masked accuracy", last["eval_masked_accuracy"], low=0.4)]


CHECKS: dict[str, Callable[[], list[Figure]]] = {
    check.__name__: check for check in (experts, small_moe, fp8, masked, squad, span_head, retriever, digits)
}

if __name__ == "__main__":
    with SCRATCH:
        report(CHECKS, sys.argv[1:])
