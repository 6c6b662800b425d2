"""Preference data in the forms that the hub has it."""

import csv
import json

import pyarrow
import pytest
from pyarrow import parquet

import jaxlm
from jaxlm.base import log
from tests.helpers import text_config, tiny, write_jsonl

END = "<|endoftext|>"
QUESTION = dict(role="user", content="Sky?")
BLUE, GREEN = (dict(role="assistant", content=text) for text in ("Blue", "Green"))
AS_CHAT = [("<|user|>\nSky?\n<|assistant|>\n", f"{answer}{END}") for answer in ("Blue", "Green")]
AS_TEXT = [("Sky is", f" {answer}{END}") for answer in ("blue", "green")]
PLAIN = dict(prompt="Sky is", chosen=" blue", rejected=" green")


def config_for(path, **data):
    data = dict(train=str(path), tokenizer="bytes", seq_len=64, shuffle=False) | data
    return tiny(objective="dpo", data=data, train=dict(global_batch=1))


def first_pair(path, **data):
    """For each side, the prompt and the answer."""

    def text(ids):
        return "".join(END if i == 256 else chr(i) for i in ids)

    batch = jaxlm.get_batch(config_for(path, **data), 0)
    sides = zip(batch["inputs"][0], batch["targets"][0], batch["in_answer"][0] > 0, strict=True)
    return [(text(inputs[: mask.argmax() + 1]), text(targets[mask])) for inputs, targets, mask in sides]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (PLAIN, AS_TEXT),
        (dict(chosen="Sky is blue", rejected="Sky is green"), AS_TEXT),
        (dict(Prompt="Sky is", CHOSEN=" blue", Rejected=" green"), AS_TEXT),
        (dict(prompt=[QUESTION], chosen=[BLUE], rejected=[GREEN]), AS_CHAT),
        (dict(chosen=[QUESTION, BLUE], rejected=[QUESTION, GREEN]), AS_CHAT),
        (dict(prompt="Sky?", chosen=[QUESTION, BLUE], rejected=[QUESTION, GREEN], messages=[QUESTION, BLUE]), AS_CHAT),
        (dict(prompt="Sky?", chosen=[BLUE], rejected=[GREEN]), AS_CHAT),
        (dict(prompt=[QUESTION], chosen="Blue", rejected="Green"), AS_CHAT),
        (dict(system="", question="Sky?", chosen="Blue", rejected="Green"), AS_CHAT),
        (dict(instruction="Sky?", input="", chosen="Blue", rejected="Green"), AS_CHAT),
        (
            dict(
                conversations=[{"from": "human", "value": "Sky?"}],
                chosen={"from": "gpt", "value": "Blue"},
                rejected=GREEN,
            ),
            AS_CHAT,
        ),
    ],
)
def test_each_form_gives_the_prompt_and_both_answers(record, expected, tmp_path):
    assert first_pair(write_jsonl(tmp_path / "pairs.jsonl", [record])) == expected


def test_only_the_last_answer_of_a_shared_history_counts(tmp_path):
    history = [QUESTION, dict(role="assistant", content="Hm"), QUESTION]
    file = write_jsonl(tmp_path / "pairs.jsonl", [dict(chosen=[*history, BLUE], rejected=[*history, GREEN])])
    (prompt, chosen), (_, rejected) = first_pair(file, seq_len=96)
    assert "Hm" in prompt and (chosen, rejected) == (f"Blue{END}", f"Green{END}")


def test_tables_read_like_jsonl(tmp_path):
    record = dict(chosen=[QUESTION, BLUE], rejected=[QUESTION, GREEN], score=1)
    parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "pairs.parquet")
    with (tmp_path / "pairs.csv").open("w", encoding="utf-16", newline="") as file:
        lines = [["Our pairs"], ["Chosen", "Rejected", "Score"], [], map(json.dumps, record.values())]
        csv.writer(file, delimiter=";").writerows(lines)
    assert first_pair(tmp_path / "pairs.parquet") == first_pair(tmp_path / "pairs.csv") == AS_CHAT


def test_equal_and_cut_answers_are_named(tmp_path, caplog):
    log.warn_once.cache_clear()
    records = [
        PLAIN | dict(rejected=" blue"),
        PLAIN | dict(prompt="x" * 30),
        PLAIN | dict(rejected=" green" * 9),
        PLAIN,
    ]
    file = write_jsonl(tmp_path / "pairs.jsonl", records)
    assert first_pair(file, seq_len=17) == [AS_TEXT[0], ("Sky is", " green green")]
    assert f"are equal in 1 pair, which teach nothing and are left out. The first: {file}, line 1" in caplog.text
    assert "cuts off an answer in 2 of the 3 pairs" in caplog.text and "1 of those have no difference" in caplog.text
    assert "Raise it to 60" in caplog.text
    with pytest.raises(jaxlm.DataError, match=r"no example to train on\. data\.seq_len \(4\) cuts off"):
        first_pair(file, seq_len=4)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (dict(prompt="a", good="b", bad="c"), "line 1 needs the fields 'chosen' and 'rejected'.*'good'"),
        (PLAIN | dict(chosen=None), "line 1 has null where 'chosen' should be text"),
        (PLAIN | dict(rejected=" blue"), "are equal in 1 pair"),
        (dict(chosen=[QUESTION, BLUE], rejected=[QUESTION | dict(content="Sea?"), GREEN]), "part before an answer"),
        (dict(chosen=str([QUESTION, BLUE]), rejected=str([QUESTION, GREEN])), "as Python prints them"),
    ],
)
def test_a_bad_record_is_named(record, message, tmp_path):
    with pytest.raises(jaxlm.DataError, match=message):
        first_pair(write_jsonl(tmp_path / "pairs.jsonl", [record]))


def test_bad_records_may_be_skipped_and_other_data_is_refused(tmp_path):
    file = write_jsonl(tmp_path / "pairs.jsonl", [dict(text="a"), PLAIN])
    assert first_pair(file, skip_bad_lines=True) == AS_TEXT
    (tmp_path / "book.txt").write_text("Once upon a time.")
    with pytest.raises(jaxlm.DataError, match="is plain text"):
        first_pair(tmp_path / "book.txt")
    with pytest.raises(jaxlm.DataError, match="Pairs are for training with objective=dpo"):
        jaxlm.get_batch(text_config(write_jsonl(tmp_path / "only.jsonl", [PLAIN])), 0)
    with pytest.raises(jaxlm.ConfigError, match="DPO needs pairs"):
        first_pair("builtin")
