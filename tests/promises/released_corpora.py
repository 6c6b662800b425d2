"""Corpora that jaxlm 0.1 read wrongly. It imports nothing of jaxlm, so that the release can be run on them too."""

import bz2
import json

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ '<end>' if m.role == 'assistant' }}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def texts(name):
    return lines(*({"text": f"Text {i} of {name}. " * 3} for i in range(8)))


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def tokenizer_files():
    """A token for each character. It adds <s>, and only its settings know of <extra>."""
    pieces = ["</s>", "<s>", "\n", *map(chr, range(32, 127)), "<end>"]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [dict(id=pieces.index(x), content=x, special=x != "<end>", **plain) for x in ("</s>", "<s>", "<end>")]
    frame = [{"SpecialToken": dict(id="<s>", type_id=0)}, {"Sequence": dict(id="A", type_id=0)}]
    pair = [*frame, {"Sequence": dict(id="B", type_id=0)}]
    start = {"<s>": dict(id="<s>", ids=[1], tokens=["<s>"])}
    definition = {
        "version": "1.0",
        "added_tokens": added,
        "post_processor": dict(type="TemplateProcessing", single=frame, pair=pair, special_tokens=start),
        "model": dict(type="BPE", vocab={piece: i for i, piece in enumerate(pieces)}, merges=[]),
    }
    declared = {str(len(pieces)): dict(content="<extra>", special=True, **plain)}
    settings = dict(bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE, added_tokens_decoder=declared)
    return {"tok/tokenizer.json": json.dumps(definition), "tok/tokenizer_config.json": json.dumps(settings)}


def write_corpora(folder):
    files = tokenizer_files() | {
        **{f"hub/{split}-00000-of-00001.jsonl": texts(split) for split in ("train", "validation", "test")},
        "mixed/v1/a.jsonl": texts("a"),
        "mixed/b.txt": texts("b"),
        "mixed/c.jsonl": texts("c"),
        "mixed/checksums.txt": "0123 c.jsonl\n",
        "mixed/manifest.txt": "A manifest.\n",
        "mixed/state.json": '{"split": "train"}',
        "framed.jsonl": lines(*[{"text": "<s>A text with its frame, and an <extra> token.</s>"}] * 8),
        "chat.jsonl": lines(
            {"system_prompt": "Be brief.", "instruction": "Add 1 and 2.", "output": "3"},
            {"messages": exchange("Time?", "Noon."), "tools": [{"name": "clock"}]},
            {"messages": exchange("Why?", "<think>So.</think>So.") + exchange("And?", "A </s> and an <extra>.")},
            {"prompt": "A bad example?", "completion": "Yes.", "label": False},
        ),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "mixed/c.jsonl.bz2").write_bytes(bz2.compress(texts("c").encode()))  # gzip's bytes vary with Python
    (folder / "mixed/latest").symlink_to("v1")
