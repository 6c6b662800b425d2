"""What a record holds beside its turns, the forms it comes in, and what is said when some of it is lost."""

import json
import logging

import pytest

import jaxlm
from jaxlm.base.log import warn_once
from jaxlm.data.chat.encoder import ChatEncoder
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.data.tokenize.tokenizer_files import tokenizer_files
from jaxlm.main import run_command
from tests.data.chat_templates import TEMPLATES, loop, turn, unmarked
from tests.data.conversations import TOOLS, encode, shown, write_tokenizer
from tests.data.test_readers import as_parquet
from tests.helpers import long_but_for, prepared, text_config, write_jsonl

PLAIN = unmarked(TEMPLATES["plain"])
TEXT_ONLY = unmarked(loop(turn("{{ m.content }}<|done|>")).replace("if tools", "if false"))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return say("assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


QUESTION, ANSWER = say("user", "When?"), say("assistant", "At six.")
TIDE = [QUESTION, call("tide", {"port": "é"}), say("tool", "6"), ANSWER]


def read(tmp_path, records, template=PLAIN, kind="jsonl", **options):
    """The text with what is learnt in «», and the notices."""
    folder = write_tokenizer(tmp_path / "tokenizer", template)
    file = tmp_path / f"a.{kind}"
    file.write_bytes(as_parquet(records)) if kind == "parquet" else write_jsonl(file, records)
    shard = prepared(file, folder, **options)
    return shown(folder, shard.tokens[:], shard.mask[:]), shard.manifest["notices"]


def learnt(text):
    return [part.partition("»")[0] for part in text.split("«")[1:]]


SHAREGPT = [
    {"from": "human", "value": "When?"},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "\\u00e9"}}'},
    {"from": "observation", "value": "6"},
    {"from": "gpt", "value": "At six."},
]
TAGGED = SHAREGPT[1] | {"value": '<tool_call>\n{"name": "tide", "parameters": {"port": "é"}}\n</tool_call>\n'}
LEGACY = say("assistant", None, function_call={"name": "tide", "arguments": '{"port": "é"}'})
FUNCTIONS = [tool["function"] for tool in TOOLS]
BARE = say("assistant", None, tool_calls=[{"name": "tide", "arguments": {"port": "é"}}])
SAME_AS_TIDE = {
    "objects": {"messages": TIDE, "tools": TOOLS},
    "strings": {"messages": [QUESTION, call("tide", '{"port":"é"}'), *TIDE[2:]], "tools": json.dumps(TOOLS)},
    "sharegpt": {"conversations": SHAREGPT, "tools": json.dumps(FUNCTIONS)},
    "tagged": {"conversations": [SHAREGPT[0], TAGGED, *SHAREGPT[2:]], "tools": json.dumps(FUNCTIONS)},
    "turns_as_text": {"messages": json.dumps(TIDE), "tools": json.dumps(TOOLS)},
    "turns_and_completion": {"messages": TIDE[:1], "completion": TIDE[1:], "tools": TOOLS},
    "legacy": {"messages": [QUESTION, LEGACY, say("function", "6"), ANSWER], "functions": FUNCTIONS},
    "bare": {"messages": [QUESTION, BARE, say("tool", 6), ANSWER | {"tool_calls": []}], "tools": TOOLS},
    "pair": {"prompt": TIDE[:1], "completion": TIDE[1:], "tools": TOOLS},
}


@pytest.mark.parametrize("kind", long_but_for(["jsonl", "parquet"], 0))
@pytest.mark.parametrize("form", SAME_AS_TIDE)
def test_each_way_to_write_a_call_gives_the_same_tokens(tmp_path, form, kind):
    record = SAME_AS_TIDE["objects" if (form, kind) == ("bare", "parquet") else form]  # a column has one type
    assert read(tmp_path, [record], kind=kind) == (
        f"<s><|turn|>tools\n{json.dumps(TOOLS, indent=1)}<|done|>\n<|turn|>user\nWhen?<|done|>\n"
        '<|turn|>assistant\n«<|call|>tide {"port": "é"}<|done|>»\n'
        "<|turn|>tool\n6<|done|>\n<|turn|>assistant\n«At six.<|done|>»\n",
        {},
    )


def test_nulls_are_dropped_where_a_table_padded_them_and_kept_where_they_are_meant(tmp_path):
    import pyarrow

    records = [{"messages": TIDE, "tools": TOOLS}, {"messages": [QUESTION, call("prime", {"number": 7})], "tools": []}]
    expected = read(tmp_path, records)
    assert read(tmp_path, records, kind="parquet") == expected
    assert read(tmp_path, pyarrow.Table.from_pylist(records).to_pylist()) == expected
    tools = [{"name": "tide", "parameters": {"properties": {"port": {"default": None}}}}]
    text, _ = read(tmp_path, [{"messages": [QUESTION, call("tide", {"port": None})], "tools": tools}])
    assert '"default": null' in text and learnt(text) == ['<|call|>tide {"port": null}<|done|>']


def test_tools_in_a_string_keep_their_nulls(tmp_path):
    text, _ = read(tmp_path, [{"messages": TIDE, "tools": '[{"name": "tide", "strict": null}]'}])
    assert '"strict": null' in text


def test_an_integer_that_parquet_made_a_float_is_restored_by_the_tools_schema(tmp_path):
    calls = [call("prime", {"number": 7}), call("tide", {"number": 2.0})]
    text, _ = read(tmp_path, [{"messages": [QUESTION, each], "tools": TOOLS} for each in calls], kind="parquet")
    assert learnt(text) == ['<|call|>prime {"number": 7}<|done|>', '<|call|>tide {"number": 2.0}<|done|>']


def test_a_sharegpt_turn_may_reason_and_make_several_calls(tmp_path):
    calls = SHAREGPT[1] | {"value": '<think>Both.</think>\n{"name": "a", "arguments": {}}\n{"name": "b"}'}
    text, _ = read(tmp_path, [{"conversations": [SHAREGPT[0], calls]}])
    assert learnt(text) == ["<think>Both.</think><|call|>a {}<|call|>b {}<|done|>"]


def test_a_false_label_keeps_a_turn_or_a_record_from_being_learnt(tmp_path):
    wrong = say("assistant", "No.")
    records = [{"messages": [QUESTION, wrong | {name: False}, QUESTION, ANSWER]} for name in ("label", "train", "loss")]
    text, _ = read(tmp_path, [*records, {"messages": [QUESTION, wrong], "label": 0.0}])
    assert learnt(text) == ["At six.<|done|>"] * 3


def test_empty_reasoning_under_one_name_does_not_hide_that_under_another(tmp_path):
    text, _ = read(tmp_path, [{"messages": [QUESTION, say("assistant", None, reasoning_content="", reasoning="Hm.")]}])
    assert learnt(text) == ["<think>Hm.</think><|done|>"]


def test_tools_in_a_turn_are_counted_if_the_template_leaves_them_out(tmp_path):
    system = say("system", "Be brief.", functions=json.dumps(FUNCTIONS))
    assert list(read(tmp_path, [{"messages": [system, QUESTION, ANSWER]}])[1]) == ["tools"]


@pytest.mark.parametrize("arguments", long_but_for([{"port": "é"}, '{"port": "é"}'], 1))
@pytest.mark.parametrize(
    "writes",
    [
        "{{ a | tojson }}",
        "{{ '' + a }}",
        "{{ a }}",
        "{{ a if a is string else a | tojson }}",
        "{% if a is mapping %}{{ a | tojson }}{% endif %}",
        "{% if m.content is none %}{{ a | tojson }}{% endif %}",
    ],
)
def test_arguments_reach_a_template_in_the_form_that_it_takes(tmp_path, writes, arguments):
    said = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}{{ c.function.name }}" + writes
    template = unmarked(loop(turn(said + "{% else %}{{ m.content }}{% endfor %}<|done|>")))
    text, notices = read(tmp_path, [{"messages": [QUESTION, call("tide", arguments)]}], template)
    assert (learnt(text), notices) == (['tide{"port": "é"}<|done|>'], {})


@pytest.mark.parametrize(
    "template", [PLAIN, TEMPLATES["plain"].replace("«", "{% generation %}").replace("»\n", "{% endgeneration %}")]
)
def test_of_a_prompt_and_a_completion_only_the_completion_is_learnt(tmp_path, template):
    prompt = [QUESTION, say("assistant", "Where?"), say("user", "Here.")]
    records = [
        {"prompt": prompt, "completion": [ANSWER, QUESTION, say("assistant", "Soon.")], "system": "Be brief."},
        {"prompt": prompt, "completion": "Now."},
        {"prompt": "When?", "completion": [ANSWER]},
    ]
    text, _ = read(tmp_path, records, template)
    assert learnt(text) == [f"{answer}<|done|>" for answer in ("At six.", "Soon.", "Now.", "At six.")]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_records_system_prompt_options_and_documents_reach_the_template(tmp_path, kind):
    record = {"messages": [QUESTION, ANSWER], "system_prompt": "Be brief.", "chat_template_kwargs": {"mood": "calm"}}
    record["documents"] = [{"title": "Tides", "text": "High water is at six."}]
    text, notices = read(tmp_path, [record], "{{ mood }}|{{ documents[0].text }}|" + PLAIN, kind)
    assert text.startswith("calm|High water is at six.|<s><|turn|>system\nBe brief.<|done|>") and not notices


def test_the_template_named_tool_use_serves_records_with_tools_and_is_exported(tmp_path):
    templates = {"default": f"\nA{PLAIN} \n", "tool_use": f"B{PLAIN}\n"}
    records = [{"messages": TIDE}, {"messages": TIDE, "tools": TOOLS}]
    expected = "".join(read(tmp_path, [x], source)[0] for x, source in zip(records, templates.values(), strict=True))
    assert read(tmp_path, records, templates)[0] == expected
    exported = tokenizer_files(load_tokenizer(str(tmp_path / "tokenizer")), None)["chat_template.jinja"]
    assert read(tmp_path, records, exported)[0] == expected


def test_a_developer_is_the_system_unless_the_template_knows_the_role(tmp_path):
    record = {"messages": [say("developer", "Be brief."), QUESTION, ANSWER]}
    assert read(tmp_path, [record])[0].startswith("<s><|turn|>system\n")
    assert read(tmp_path, [record], "{% set known = ['developer'] %}" + PLAIN)[0].startswith("<s><|turn|>developer\n")


PICTURE = say("user", [{"type": "image", "url": "a.png"}, {"type": "text", "text": "When?"}])
LOSSES = {
    "system": {"messages": [say("system", "When?"), QUESTION, ANSWER]},  # its text is there, as the user's
    "reasoning": {"messages": [QUESTION, ANSWER | {"thinking": "At six."}]},
    "tools": {"messages": [QUESTION, ANSWER], "tools": TOOLS},
    "calls": {"messages": TIDE},
    "media": {"messages": [PICTURE, ANSWER]},
    "documents": {"messages": [QUESTION, ANSWER], "documents": [{"text": "Six."}]},
    "special_tokens": {"messages": [say("user", "What is <|done|>?"), ANSWER]},
}


@pytest.mark.parametrize("kind", LOSSES)
def test_what_does_not_reach_the_model_is_counted_with_its_first_line(tmp_path, kind):
    template = TEXT_ONLY.replace("m in messages", "m in messages if m.role != 'system'")
    text, notices = read(tmp_path, [{"messages": [QUESTION, ANSWER]}, LOSSES[kind], LOSSES[kind]], template)
    assert notices == {kind: [2, f"{tmp_path}/a.jsonl, line 2"]}
    assert learnt(text) == ["At six.<|done|>"] * 3


@pytest.mark.parametrize("kind", long_but_for(["jsonl", "parquet"], 1))
def test_bad_examples_are_left_out_and_prepare_and_a_cached_start_both_say_so(tmp_path, capsys, caplog, kind):
    records = [{"prompt": "When?", "completion": text, "label": text == "Six."} for text in ("Six.", "No.", "Tea.")]
    assert learnt(read(tmp_path, records, kind=kind)[0]) == ["Six.<|done|>"]
    file, folder = tmp_path / f"a.{kind}", str(tmp_path / "tokenizer")
    said = f"A label of false marks 2 conversations as bad examples, which are left out. The first: {file}"
    assert run_command(["prepare", str(file), f"--tokenizer={folder}", f"--out={tmp_path}/out"]) == 0
    assert capsys.readouterr().out.count(said) == 1
    config = text_config(file, tokenizer=folder, seq_len=64)
    config.model.vocab_size = None
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "jaxlm"):
        jaxlm.get_batch(config, 0)
    assert caplog.text.count(said) == 1


def test_a_special_token_in_a_turn_is_that_token_or_text_as_the_key_says(tmp_path):
    records = [{"messages": [QUESTION, say("assistant", "Write <|done|> or </s>.")]}]
    text, _ = read(tmp_path, records)
    assert learnt(text) == ["Write <|done|> or </s>.<|done|>"]
    assert read(tmp_path, records, split_special_tokens=True) == (text, {})
    file, folder = tmp_path / "a.jsonl", str(tmp_path / "tokenizer")
    as_tokens, as_text = (prepared(file, folder, split_special_tokens=split) for split in (False, True))
    done = load_tokenizer(folder).special["<|done|>"]
    assert as_tokens.tokens[:][as_tokens.mask[:] > 0].tolist() == [*b"Write ", done, *b" or ", 257, *b".", done]
    assert as_text.tokens[:][as_text.mask[:] > 0].tolist() == [*b"Write <|done|> or </s>.", done]


@pytest.mark.parametrize(("marker", "is_token"), [("<|done|>", True), ("[over]", False)])
def test_generation_is_told_the_end_marker(tmp_path, marker, is_token):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, PLAIN.replace("<|done|>", marker)))
    encoder = ChatEncoder(tokenizer, None)
    assert encoder.end_marker() == marker
    assert encoder.end_of_turn() == ([tokenizer.special[marker]] if is_token else [])
    assert encoder.prompt([QUESTION]) == f"<s><|turn|>user\nWhen?{marker}\n<|turn|>assistant\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_file_may_have_any_encoding_and_line_ending(tmp_path, encoding):
    folder = write_tokenizer(tmp_path, PLAIN)
    (tmp_path / "t.jinja").write_text(PLAIN, encoding, newline="\r\n")
    [own], [other] = (encode(folder, [{"messages": TIDE}], file) for file in (None, str(tmp_path / "t.jinja")))
    assert own.ids.tolist() == other.ids.tolist()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": TIDE, "tools": "[{"}, "line 1 has text in 'tools' that is not valid JSON"),
        ({"messages": TIDE, "tools": [1]}, "line 1 has something other than a list of objects in 'tools'"),
        ({"conversations": [SHAREGPT[0], SHAREGPT[1] | {"value": "tide()"}]}, "function_call turn that is not valid"),
        ({"conversations": [SHAREGPT[0], SHAREGPT[1] | {"value": ""}]}, "other than calls in a function_call turn"),
        ({"prompt": TIDE, "completion": []}, "no assistant turn"),
        ({"prompt": "When?", "completion": "No.", "label": False}, "holds no text. A label of false marks 1 conv"),
    ],
)
def test_a_bad_record_has_its_own_message(tmp_path, record, message):
    with pytest.raises(jaxlm.DataError, match=message):
        read(tmp_path, [record])
