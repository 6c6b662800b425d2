"""Generated conversations, and a small tokenizer for any chat template."""

import json
import random
import re

import numpy as np

from jaxlm.data.chat.encoder import ChatEncoder
from jaxlm.data.chat.records import conversation_in
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.tokenize.tokenizer import byte_definition, load_tokenizer

WORDS = ["oak", "42", "assistant", "user", "é", "木", "<b>", "[1]", '"so"', "a\nb", "it's", "the end.", "{x}"]
MARKER = re.compile(r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c\w[\w\u2581]*\uff5c>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")
# These join a header's end to an answer's start, and an answer's end to what follows. U+010A is a newline.
MERGES = [("\u010a", "\u010a"), ("\u0120", "o"), ("\u0120", "4"), ("4", "2"), ("o", "a"), ("oa", "k"), ("]", "\u010a")]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Gives the {name}.",
            "parameters": {"type": "object", "properties": {key: {"type": kind, "description": "Which."}}},
        },
    }
    for name, key, kind in (("tide", "port", "string"), ("prime", "number", "integer"))
]


def write_tokenizer(folder, template, merges=(), **settings):
    """A byte-level BPE in which each marker of the template is a special token."""
    definition = byte_definition()
    vocab = definition["model"]["vocab"]
    vocab |= {first + second: len(vocab) + i for i, (first, second) in enumerate(merges)}
    definition["model"]["merges"] = [list(pair) for pair in merges]
    texts = template.values() if isinstance(template, dict) else [template]
    markers = dict.fromkeys(["<s>", "</s>", *MARKER.findall("".join(texts))])
    flags = definition["added_tokens"][0]
    definition["added_tokens"] = [flags | {"id": len(vocab) + i, "content": text} for i, text in enumerate(markers)]
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = dict(bos_token="<s>", eos_token="</s>", chat_template=template) | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def generated(seed, tools=True, reasoning=True, system=True):
    """A record in which each feature that is allowed may appear."""
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))

    def answer():
        content = text()
        thought = f"{text()} {content} {text()}"
        how = rng.choice(["none", "none", "field", "inline"]) if reasoning else "none"
        if how == "inline":
            return {"role": "assistant", "content": f"<think>\n{thought}\n</think>\n\n{content}"}
        return {"role": "assistant", "content": content} | ({"reasoning_content": thought} if how == "field" else {})

    has_tools = tools and rng.random() < 0.5
    messages = [{"role": "system", "content": text()}] if system and rng.random() < 0.5 else []
    for exchange in range(rng.randint(1, 4)):
        messages.append({"role": "user", "content": text()})
        if has_tools and rng.random() < 0.7:
            functions = [{"name": "tide", "arguments": {"port": text()}}, {"name": "prime", "arguments": {"number": 7}}]
            chosen = rng.sample(functions, rng.choice([1, 1, 2]))
            calls = [{"id": f"call{exchange}000{i}", "type": "function", "function": x} for i, x in enumerate(chosen)]
            messages.append({"role": "assistant", "content": rng.choice(["", "", text()]), "tool_calls": calls})
            for call in calls:
                name = call["function"]["name"]
                messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": text()})
        messages.append(answer())
    return {"messages": messages} | ({"tools": TOOLS} if has_tools else {})


def encode(folder, records, template_file=None):
    """For each record, its ids, mask and notices, or the reason why it is refused."""
    encoder = ChatEncoder(load_tokenizer(folder), template_file)
    return encoder.encode([conversation_in(record) for record in records], ["it"] * len(records))


def shown(folder, ids, mask):
    """The text, with what is learnt in «»."""
    decode = load_tokenizer(folder).decode
    edges = np.flatnonzero(np.diff(np.asarray(mask, int), prepend=0))
    parts = [decode(part, special=True) for part in np.split(np.asarray(ids), edges)]
    return "".join(f"«{part}»" if i % 2 else part for i, part in enumerate(parts))


def shown_or_refused(folder, result):
    return str(result) if isinstance(result, BadRecord) else shown(folder, result.ids, result.mask)
