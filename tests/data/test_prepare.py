import json
import logging
import os

import numpy as np
import pytest

import jaxlm
from jaxlm.data.store import prepare
from jaxlm.data.store.indexed import read_shard
from jaxlm.data.tokenize import encoding, pieces
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.main import run_command
from tests.helpers import prepared, python, sentences, stream, text_config, word_tokenizer, write_jsonl


def command(*inputs, out):
    return ["prepare", *map(str, inputs), "--tokenizer=bytes", f"--out={out}"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_prepared_data_has_a_note_and_trains_as_the_raw_files_do(corpus, tmp_path, capsys):
    assert run_command(command(corpus, out=tmp_path / "new/a")) == 0
    assert "in 200 documents" in capsys.readouterr().out
    assert names(tmp_path / "new") == ["a.bin", "a.idx", "a.jaxlm.json", "a.jaxlm.sums"]
    manifest = json.loads((tmp_path / "new/a.jaxlm.json").read_text())
    assert (
        manifest.items() >= dict(format=1, tokenizer="bytes", documents=200, tokens=len(stream(sentences(200)))).items()
    )
    config = text_config(tmp_path / "new/a", tokenizer=None)
    config.model.vocab_size = None  # the note has it
    np.testing.assert_equal(jaxlm.get_batch(config, 3), jaxlm.get_batch(text_config(corpus), 3))


def test_an_output_is_kept_if_it_is_current_and_replaced_only_when_asked(corpus, tmp_path, capsys):
    other, out = write_jsonl(tmp_path / "other.jsonl", ["x"]), tmp_path / "a"
    assert run_command(command(corpus, out=out)) == 0
    written = (tmp_path / "a.bin").stat().st_mtime_ns
    assert (run_command(command(corpus, out=out)), run_command(command(other, out=out))) == (0, 2)
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "a.bin").stat().st_mtime_ns == written
    assert run_command([*command(other, out=out), "--overwrite"]) == 0
    assert read_shard(out).tokens[:].tolist() == [120, 256]


@pytest.mark.parametrize("stop", [1, 4, 7, 12])
def test_an_interrupted_run_goes_on_to_the_same_bytes_without_starting_over(tmp_path, monkeypatch, stop):
    long = " ".join(sentences(300))
    (tmp_path / "b.txt").write_text(long)
    inputs = (
        write_jsonl(tmp_path / "a.jsonl", sentences(100)),
        tmp_path / "b.txt",
        write_jsonl(tmp_path / "c.jsonl", sentences(90)),
    )
    monkeypatch.setattr(encoding, "GROUP_CHARACTERS", 700)
    monkeypatch.setattr(pieces, "PIECE", 500)
    monkeypatch.setattr(prepare, "SAVE_SECONDS", 0)
    append, written = prepare.append, []

    def interrupted_once(encoded, *args):
        append(encoded, *args)  # these bytes are on disk, and not yet in the record of progress
        written.append(len(encoded.ids))
        if len(written) == stop + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(prepare, "append", interrupted_once)
    assert run_command(command(*inputs, out=tmp_path / "out/a")) == 1
    assert names(tmp_path / "out") == [".a.partial"]
    assert run_command(command(*inputs, out=tmp_path / "out/a")) == 0
    shard, texts = read_shard(tmp_path / "out/a"), [*sentences(100), long, *sentences(90)]
    np.testing.assert_array_equal(shard.tokens[:], stream(texts))
    assert shard.lengths[:].tolist() == [len(text.encode()) + 1 for text in texts]
    assert sum(written) == len(shard.tokens[:]) + written[stop]
    assert names(tmp_path / "out") == ["a.bin", "a.idx", "a.jaxlm.json", "a.jaxlm.sums"]


def test_a_full_disk_or_a_broken_line_leaves_nothing(corpus, tmp_path):
    script = (
        "import resource, sys; from jaxlm.main import run_command;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)); sys.exit(run_command())"
    )
    result = python("-B", "-c", script, *command(corpus, out=tmp_path / "out/a"), check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "Cannot write" in result.stderr
    (tmp_path / "b.jsonl").write_text('{"text": "a"}\n{')
    assert run_command(command(corpus, tmp_path / "b.jsonl", out=tmp_path / "out/a")) == 2
    assert names(tmp_path / "out") == []


def test_the_cache_follows_the_content_and_the_tokenizer_and_not_the_name(tmp_path):
    a, b = (write_jsonl(tmp_path / name, ["a b"]) for name in ("a.jsonl", "b.jsonl"))
    assert prepared(a).prefix == prepared(b).prefix
    assert prepared(a, word_tokenizer(tmp_path, ["a", "b"])).tokens[:].tolist() == [1, 2, 0]


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_long_text_cut_into_pieces_gives_the_tokens_of_the_whole(tmp_path, monkeypatch, name):
    from transformers import AutoTokenizer

    monkeypatch.setattr(pieces, "PIECE", 400)
    text = "".join(
        line + end for line, end in zip(sentences(900), ["\r\n\r\n", "  ", "\n\t", " 日本語。"] * 225, strict=True)
    )
    (tmp_path / "a.txt").write_bytes(text.encode())
    expected, eod = AutoTokenizer.from_pretrained(name)(text).input_ids, load_tokenizer(name).eod
    assert prepared(tmp_path / "a.txt", name).tokens[:].tolist() == expected + [eod] * (expected[-1] != eod)


def test_an_output_named_like_its_folder_hides_nothing_and_a_pipe_is_refused(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jaxlm"), "propagate", True)
    folder = tmp_path / "corpus"
    folder.mkdir()
    for name in ("README.md", "part-0001"):
        (folder / name).write_text("not this")
    for text in ("old", "new"):
        (folder / "a.txt").write_text(text)
        assert run_command([*command(folder, out=folder), "--overwrite"]) == 0
        assert read_shard(folder).tokens[:].tolist() == stream([text]).tolist()
    assert "no known kind, such as part-0001" in caplog.text
    with pytest.raises(jaxlm.DataError, match="both a folder and the prefix"):
        prepared(folder)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(jaxlm.DataError, match="is a pipe"):
        prepared(tmp_path / "pipe")


def test_one_changed_letter_changes_the_identity_that_a_resume_compares(tmp_path):
    identities = set()
    for letter in "ab":
        (tmp_path / "a.txt").write_text("x" * 2000 + letter + "x" * 200_000)
        identities.add(prepared(tmp_path / "a.txt").identity())
    assert len(identities) == 2
