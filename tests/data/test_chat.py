import json

import numpy as np
import pytest

import jaxlm
from jaxlm.data.sampling.packing import best_fit
from jaxlm.main import run_command
from tests.data.test_readers import as_parquet
from tests.helpers import prepared, text_config, training_batches, write_jsonl

TURNS = [("system", "Be brief."), ("user", "Add\n\n1 and 1"), ("assistant", "2"), ("user", "2"), ("assistant", "a")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SPEAKERS = {"user": "human", "assistant": "gpt"}
FORMS = {
    "messages": {"messages": MESSAGES},
    "bare_list": MESSAGES,
    "parts": {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]},
    "sharegpt": {"system": "Be brief.", "conversations": [{"from": SPEAKERS[r], "value": c} for r, c in TURNS[1:]]},
    "alpaca": {
        "system": "Be brief.",
        "history": [["Add\n\n1 and 1", "2"]],
        "instruction": "2",
        "input": "",
        "output": "a",
    },
}


def marked(shard, decode=lambda ids: "".join("$" if i == 256 else chr(i) for i in ids)):
    """The text, with what is learnt in brackets."""
    edges = np.flatnonzero(np.diff(shard.mask[:])) + 1
    return "".join(
        f"[{decode(part)}]" if i % 2 else decode(part) for i, part in enumerate(np.split(shard.tokens[:], edges))
    )


def chat(question, answer):
    return {"instruction": question, "output": answer}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_learns_the_assistants_turns_and_their_end_tokens_alone(tmp_path, form):
    expected = "<|system|>\nBe brief.\n<|user|>\nAdd\n\n1 and 1\n<|assistant|>\n[2$]<|user|>\n2\n<|assistant|>\n[a$]"
    (tmp_path / "a.parquet").write_bytes(as_parquet([FORMS["messages" if form == "bare_list" else form]]))
    (tmp_path / "a.JSON").write_bytes(json.dumps([FORMS[form]], indent=1).replace("\n", "\r\n").encode("utf-16"))
    for file in (write_jsonl(tmp_path / "a.jsonl", [FORMS[form]]), tmp_path / "a.parquet", tmp_path / "a.JSON"):
        assert marked(prepared(file)) == expected


def test_a_turn_of_weight_0_is_only_context(tmp_path):
    messages = [MESSAGES[3], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]
    assert marked(prepared(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]))).endswith(
        "2$<|user|>\n2\n<|assistant|>\n[a$]"
    )


def test_prepared_conversations_without_their_note_are_not_taken_for_text(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [FORMS["messages"]])
    assert run_command(["prepare", str(file), "--tokenizer=bytes", f"--out={tmp_path}/out"]) == 0
    (tmp_path / "out.jaxlm.json").unlink()
    with pytest.raises(jaxlm.DataError, match=r"out.jaxlm.json is missing"):
        jaxlm.get_batch(text_config(tmp_path / "out"), 0)


def test_alpacas_input_follows_its_instruction(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [chat("Add", "2") | {"input": "1 and 1", "text": "not this"}])
    assert marked(prepared(file)) == "<|user|>\nAdd\n\n1 and 1\n<|assistant|>\n[2$]"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # it leaves a turn out
            "{% for m in messages[3:] %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}",
            None,
        ),
        (  # no generation prompt, and an answer that also stands in its header
            "{% for m in messages[1:] %}{{ m.role }}: {% generation %}{{ m.content }}{% endgeneration %}"
            "{{ eos_token }}\n{% endfor %}",
            "user: Add\n\n1 and 1$\nassistant: [2$]\nuser: 2$\nassistant: [a$]\n",
        ),
        (  # the system prompt moves to the last question, so no rendering is the start of the next
            "{% for m in messages[1:] %}{% if m.role == 'user' %}({{ messages[0].content if loop.revindex <= 2 }}"
            "{{ m.content }}){% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
            "(Add\n\n1 and 1)[ 2$](Be brief.2)[ a$]",
        ),
    ],
)
def test_the_mask_follows_other_templates_or_the_record_is_refused(tmp_path, template, expected):
    (tmp_path / "t.jinja").write_text(template)
    file, options = (
        write_jsonl(tmp_path / "a.jsonl", [FORMS["messages"]]),
        dict(chat_template=str(tmp_path / "t.jinja")),
    )
    if expected:
        assert marked(prepared(file, **options)) == expected
    else:
        with pytest.raises(jaxlm.DataError, match="leaves out or rewrites"):
            prepared(file, **options)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "sandbox forbids"),
        ("{% for %}", "broken at line 1"),
        (
            "{{ raise_exception('No system turns') }}",
            "a.jsonl, line 1 is refused by the chat template.*No system turns",
        ),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_faults_are_reported(tmp_path, template, message):
    (tmp_path / "t.jinja").write_text(template)
    with pytest.raises(jaxlm.DataError, match=message):
        prepared(write_jsonl(tmp_path / "a.jsonl", [FORMS["messages"]]), chat_template=str(tmp_path / "t.jinja"))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "line 2 has the unknown role 'narrator'"),
        ({"messages": MESSAGES[:2]}, "line 2 is a conversation with no assistant turn"),
        (chat("q", None), "line 2 has null where the assistant turn should be text"),
        (MESSAGES[1], "line 2 is a single turn"),
        (
            {"messages": [MESSAGES[1], {"role": "assistant", "tool_calls": [{"id": 1}]}]},
            "line 2 .* leaves out its tool calls",
        ),
        ({"text": "plain"}, "line 2 is plain text among conversations"),
    ],
)
def test_a_bad_conversation_has_its_own_message(tmp_path, record, message):
    with pytest.raises(jaxlm.DataError, match=message):
        prepared(write_jsonl(tmp_path / "a.jsonl", [FORMS["messages"], record]))


def test_conversations_are_packed_whole_and_isolated_and_the_cut_ones_counted(tmp_path):
    answers = [letter * size for letter, size in zip("abcdefg", (3, 30, 9, 1, 12, 20, 200), strict=True)]
    file = write_jsonl(tmp_path / "a.jsonl", [*(chat("?", answer) for answer in answers), chat("?" * 200, "h")])
    batches = training_batches(text_config(file, seq_len=100, reset_positions=True))
    assert batches.usage()[0].items() >= dict(conversations=8, cut=2, dropped=1).items()
    learnt = []
    for row in batches.samples["train"]:
        for segment in np.unique(row["segment_ids"][row["weights"] > 0]):
            own = {name: values[row["segment_ids"] == segment] for name, values in row.items()}
            assert bytes(own["inputs"][:11].tolist()) == b"<|user|>\n?\n"
            assert own["positions"].tolist() == list(range(len(own["inputs"])))
            learnt.append(own["targets"][own["weights"] > 0].tolist())
    assert sorted(learnt) == [[*answer.encode(), 256][:76] for answer in answers]
    assert len(batches.samples["train"]) == 4


def test_best_fit_overfills_no_row_and_wastes_little():
    sizes = np.random.default_rng(0).integers(1, 300, size=5000)
    filled = np.bincount(best_fit(sizes, 512), sizes)
    assert filled.max() <= 512 < filled.mean() / 0.97


@pytest.mark.long
@pytest.mark.oracle
def test_smollm2_conversations_match_apply_chat_template(tmp_path, shared):
    # This class follows tokenizer.json. AutoTokenizer in transformers 5 drops the file's splitting of digits.
    from transformers import PreTrainedTokenizerFast

    name, file = "HuggingFaceTB/SmolLM2-135M-Instruct", shared / "data/instruct/mtbench_multiturn_messages.jsonl"
    theirs, shard = PreTrainedTokenizerFast.from_pretrained(name), prepared(file, name)
    conversations = [json.loads(line)["messages"] for line in file.read_text().splitlines()]
    edges = np.cumsum(shard.lengths[:])[:-1]
    for messages, ids, mask in zip(
        conversations, np.split(shard.tokens[:], edges), np.split(shard.mask[:], edges), strict=True
    ):
        assert ids.tolist() == theirs.apply_chat_template(messages, return_dict=False)
        answers = [m["content"] + "<|im_end|>" for m in messages if m["role"] == "assistant"]
        assert len(answers) > 1
        assert theirs.decode(ids[mask > 0]) == "".join(answers)
    assert marked(prepared(write_jsonl(tmp_path / "a.jsonl", [FORMS["sharegpt"]]), name), theirs.decode).endswith(
        "assistant\n[2<|im_end|>]\n<|im_start|>user\n2<|im_end|>\n<|im_start|>assistant\n[a<|im_end|>]\n"
    )
