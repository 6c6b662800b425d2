"""Tokens that are declared outside tokenizer.json, and tokens that a text spells out."""

import json
from pathlib import Path

import pytest

import jaxlm
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.data.tokenize.tokenizer_files import tokenizer_files
from jaxlm.main import run_command
from tests.data.conversations import write_tokenizer
from tests.helpers import prepared, text_config, write_jsonl

START, END = 256, 257
TEXT = "a <new>b <pad> <old></s>"


def entry(content, **flags):
    return dict(content=content, lstrip=False, rstrip=False, normalized=False, single_word=False, special=True) | flags


DECLARATIONS = {
    "decoder": ({"added_tokens_decoder": {"258": entry("<new>", special=False, lstrip=True)}}, {}),
    "decoder_with_a_gap": ({"added_tokens_decoder": {"300": entry("<new>"), "259": entry("<old>")}}, {}),
    "other_flags": ({"added_tokens_decoder": {"257": entry("</s>", lstrip=True), "258": entry("<new>")}}, {}),
    "named": ({"pad_token": "<pad>", "additional_special_tokens": ["<new>"], "image_token": "<old>"}, {}),
    "old_files": ({}, {"special_tokens_map.json": {"pad_token": "<pad>"}, "added_tokens.json": {"<new>": 258}}),
}


def declaring(folder, settings, files):
    name = write_tokenizer(folder, "", **settings)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return name


def with_start_token(folder):
    name = write_tokenizer(folder, "")
    file = Path(name) / "tokenizer.json"
    single = [{"SpecialToken": dict(id="<s>", type_id=0)}, {"Sequence": dict(id="A", type_id=0)}]
    pair = [*single, {"Sequence": dict(id="B", type_id=0)}]
    start = {"<s>": dict(id="<s>", ids=[START], tokens=["<s>"])}
    frame = dict(type="TemplateProcessing", single=single, pair=pair, special_tokens=start)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": frame}))
    return name


@pytest.mark.oracle
@pytest.mark.parametrize("kind", DECLARATIONS)
def test_declared_tokens_get_the_ids_of_transformers(tmp_path, kind):
    from transformers import PreTrainedTokenizerFast

    name = declaring(tmp_path, *DECLARATIONS[kind])
    text = TEXT + " </s>"
    theirs = PreTrainedTokenizerFast.from_pretrained(name)
    assert load_tokenizer(name).encode([text])[0].tolist() == theirs.encode(text, add_special_tokens=False)
    assert load_tokenizer(name).vocab_size == len(theirs)


@pytest.mark.parametrize("kind", DECLARATIONS)
def test_a_declared_token_is_one_token_and_stays_so_in_an_export(tmp_path, kind):
    tokenizer = load_tokenizer(declaring(tmp_path / "a", *DECLARATIONS[kind]))
    assert len(tokenizer.encode(["<new>"])[0]) == 1
    (tmp_path / "b").mkdir()
    for file, text in tokenizer_files(tokenizer, None).items():
        (tmp_path / "b" / file).write_text(text)
    assert load_tokenizer(str(tmp_path / "b")).fingerprint == tokenizer.fingerprint


def test_a_tokenizer_that_declares_nothing_new_keeps_its_fingerprints(tmp_path):
    name = declaring(tmp_path, {"added_tokens_decoder": {"256": entry("<s>"), "257": entry("</s>")}}, {})
    now, released = load_tokenizer(name), load_tokenizer(name, json_alone=True)
    assert (now.fingerprint, now.vocab_fingerprint) == (released.fingerprint, released.vocab_fingerprint)


def test_data_that_was_prepared_without_the_declared_tokens_still_opens(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "b" * 100}])
    before = write_tokenizer(tmp_path / "before", "")
    assert run_command(["prepare", str(file), f"--tokenizer={before}", f"--out={tmp_path}/out"]) == 0
    name = declaring(tmp_path / "after", *DECLARATIONS["decoder"])
    assert jaxlm.get_batch(text_config(tmp_path / "out", tokenizer=name), 0)["inputs"][0, 0] == ord("b")


def test_a_malformed_declaration_is_named(tmp_path):
    with pytest.raises(jaxlm.DataError, match="added_tokens_decoder"):
        load_tokenizer(declaring(tmp_path, {"added_tokens_decoder": {"x": {}}}, {}))


@pytest.mark.parametrize("text", ["ab", "<s>ab", "ab</s>", "<s>ab</s>", "<s>ab</s>\r\n"])
def test_a_document_has_one_start_token_and_one_end_token(tmp_path, text):
    shard = prepared(write_jsonl(tmp_path / "a.jsonl", [{"text": text}] * 2), with_start_token(tmp_path / "t"))
    assert (shard.tokens[:].tolist(), shard.manifest["notices"]) == ([START, *b"ab", END] * 2, {})


def test_a_long_text_that_has_its_frame_keeps_just_that(tmp_path):
    (tmp_path / "a.txt").write_text("<s>" + "ab " * 200_000 + "</s>\n")
    tokens = prepared(tmp_path / "a.txt", with_start_token(tmp_path / "t")).tokens[:]
    assert tokens.tolist() == [START, *b"ab " * 200_000, END]


def test_a_special_token_in_plain_text_is_that_token_and_counted_or_else_text(tmp_path, capsys):
    name = with_start_token(tmp_path / "t")
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "<s>a<s>b</s>c"}])
    shard = prepared(file, name)
    assert shard.tokens[3:].tolist() == [START, *b"a", START, *b"b", END, *b"c", END]
    assert shard.manifest["notices"] == {"special_tokens": [2, f"{file}, line 2"]}
    command = ["prepare", str(file), f"--tokenizer={name}", f"--out={tmp_path}/out", "--split_special_tokens"]
    assert run_command(command) == 0
    assert "spells out" not in capsys.readouterr().out
    for data in (tmp_path / "out", file):
        batch = jaxlm.get_batch(text_config(data, tokenizer=name, seq_len=17, split_special_tokens=True), 0)
        assert batch["targets"][0].tolist() == [*b"a", END, START, *b"<s>a<s>b</s>c", END]
