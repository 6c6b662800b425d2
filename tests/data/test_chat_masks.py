"""Tokens and masks on generated conversations: for our own templates, and for real ones against transformers."""

import importlib.util
import json
import re
import time
from pathlib import Path

import jinja2
import numpy as np
import pytest

from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.tokenize.masks import encode_with_masks
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from tests.data.chat_templates import TEMPLATES, unmarked
from tests.data.conversations import MERGES, encode, generated, shown, shown_or_refused, write_tokenizer
from tests.helpers import long_but_for

RECORDS = [generated(seed) for seed in range(12)]
FAMILIES = [
    *("llama3_1", "qwen2_5", "qwen3", "mistral", "gemma3", "deepseekv3", "phi4_mini", "smollm2", "gptoss"),
    *("llama3", "llama3_2", "qwen3_instruct_2507", "mistral_v3", "gemma", "phi3", "phi3_5", "phi4", "glm4moe"),
]


def expected_text(template, record):
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
    return [environment.from_string(template).render(**each, bos_token="<s>").replace("»«", "") for each in record]


def with_newlines_kept(template):
    """Jinja drops a newline that follows a tag, so one that follows a tag and a » must not come to."""
    return template.replace("%}»\n", "%}»{{ '\\n' }}")


@pytest.mark.parametrize("records", long_but_for([RECORDS[3:5], RECORDS], 0), ids=["few", "all"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_mask_is_what_the_template_writes_for_the_assistant(tmp_path, name, records):
    template = with_newlines_kept(TEMPLATES[name])
    folder = write_tokenizer(tmp_path, unmarked(template))
    assert [shown_or_refused(folder, each) for each in encode(folder, records)] == expected_text(template, records)


def test_a_turn_that_cannot_be_told_from_the_others_is_refused(tmp_path):
    folder = write_tokenizer(tmp_path, "{{ messages | reverse | map(attribute='content') | join('|') }}")
    [result] = encode(folder, [generated(1, tools=False)])
    assert isinstance(result, BadRecord) and "what to learn cannot be told" in str(result)


@pytest.mark.parametrize("name", long_but_for(["plain", "drops_earlier_reasoning"], 1))
def test_the_cost_is_linear_in_the_turns(tmp_path, name):
    folder = write_tokenizer(tmp_path, unmarked(TEMPLATES[name]))
    exchange = [{"role": "user", "content": "Name a tree."}, {"role": "assistant", "content": "Oak."}]
    start = time.monotonic()
    [result] = encode(folder, [{"messages": exchange * 1000}])
    assert result.mask.sum() == 1000 * len("Oak.$")
    assert time.monotonic() - start < 10  # a render for each turn takes longer than that


def test_a_token_that_overlaps_a_span_is_learnt_whatever_came_before_it(tmp_path):
    """In a long run, whether a pair of letters is one token depends on where the run began."""
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, "", [("a", "a"), ("b", "c"), ("a", "b")]))
    rng = np.random.default_rng(0)
    for _ in range(40):
        text = "".join(rng.choice(["a" * 101, "a", "b", "c", "é", "</s>"], 12))
        ids = tokenizer.encode([text])[0]
        ends = np.cumsum([len(tokenizer.decode(ids[i : i + 1], special=True).encode()) for i in range(len(ids))])
        places = [found.start() for found in re.finditer("</s>|.|$", text)]
        spans = np.sort(rng.choice(places, 6, replace=False)).reshape(3, 2).tolist()
        if "é" in text:  # each of its two bytes decodes to a replacement character of three
            ends -= 2 * np.cumsum(np.isin(ids, list("é".encode())))
        starts = np.array([0, *ends[:-1]])
        overlaps = [(starts < len(text[:b].encode())) & (ends > len(text[:a].encode())) for a, b in spans]
        [(_, mask)] = encode_with_masks(tokenizer, [(text, spans)])
        assert mask.tolist() == np.any(overlaps, axis=0).tolist(), (text, spans)


def from_transformers(folder, records, **options):
    """None for each record that it refuses."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    for record in records:
        try:
            yield tokenizer.apply_chat_template(record["messages"], record.get("tools"), return_dict=True, **options)
        except (jinja2.TemplateError, TypeError):
            yield None


@pytest.mark.oracle
@pytest.mark.parametrize("name", long_but_for(TEMPLATES, 1, 5, 9, 13, 14))
def test_our_templates_give_the_tokens_and_the_mask_of_transformers(tmp_path, name):
    template = with_newlines_kept(TEMPLATES[name])
    folder = write_tokenizer(tmp_path, unmarked(template), MERGES)
    tagged = template.replace("«", "{%+ generation +%}").replace("»", "{%+ endgeneration +%}")
    can_tag = not re.search(r"macro|endset|'«", template)  # transformers loses its place in captured text
    options = dict(chat_template=tagged, return_assistant_tokens_mask=True) if can_tag else {}
    for ours, theirs in zip(encode(folder, RECORDS), from_transformers(folder, RECORDS, **options), strict=True):
        assert ours.ids.tolist() == theirs["input_ids"]
        assert not can_tag or ours.mask.tolist() == theirs["assistant_masks"]


def real_template(name):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return re.sub(r"strftime_now\([^)]*\)", "'today'", (folder / f"{name}.jinja").read_text())


def without_last_spaces(text):
    """TRL's tags take in the newline after an end marker, which no model is asked for."""
    return re.sub(r"(\s+)»", r"»\1", text)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "count"), long_but_for([*((x, 8) for x in FAMILIES[:9]), *((x, 300) for x in FAMILIES)], 2, 3)
)
def test_real_templates_give_the_tokens_of_transformers_and_the_mask_of_trl(tmp_path, name, count):
    records = [generated(seed, tools=seed % 4 > 0, system=seed % 4 > 0) for seed in range(count)]
    source, training = real_template(name), real_template(f"{name}_training")
    folder = write_tokenizer(tmp_path / "original", source, MERGES)
    pairs = [pair for pair in zip(encode(folder, records), from_transformers(folder, records), strict=True) if pair[1]]
    assert len(pairs) >= count / 4
    assert [ours.ids.tolist() for ours, _ in pairs] == [theirs["input_ids"] for _, theirs in pairs]

    # TRL's variant says by its tags what to learn. With them we follow it, and without them we find the same.
    folder = write_tokenizer(tmp_path / "training", training)
    bare = tmp_path / "bare.jinja"
    bare.write_text(re.sub(r"(\{%-?\s*)generation", r"\1if true", training).replace("endgeneration", "endif"))
    oracle = from_transformers(folder, records, return_assistant_tokens_mask=True)
    for ours, untagged, theirs in zip(encode(folder, records), encode(folder, records, str(bare)), oracle, strict=True):
        if theirs and "calls" not in ours.notices:
            expected = shown(folder, theirs["input_ids"], theirs["assistant_masks"])
            assert shown_or_refused(folder, ours) == expected
            assert without_last_spaces(shown_or_refused(folder, untagged)) == without_last_spaces(expected)
