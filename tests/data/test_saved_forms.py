"""Each reader gives one result however a file was saved, and takes no other kind of file for text."""

import gzip
import io
import json
import struct
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from xopen import zstd

import jaxlm
from jaxlm.objectives.retrieval.passage_files import read_passages
from jaxlm.objectives.squad.questions import Question, read_questions
from tests.helpers import prepared, stream

TEXTS = ["One, with ü.", "Two"]
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r"), ("utf-32-le", "\n")]


def written(file, content):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def tokens(file, content, **options):
    return prepared(written(file, content), **options).tokens[:].tolist()


def in_capitals(value):
    if isinstance(value, dict):
        return {name.upper(): in_capitals(item) for name, item in value.items()}
    return list(map(in_capitals, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("content", [JSONL, json.dumps(RECORDS), json.dumps(RECORDS, indent=1)])
def test_json_named_as_text_gives_its_records(tmp_path, content):
    for encoding, line_end in SAVED:
        assert tokens(tmp_path / "a.txt", content.replace("\n", line_end).encode(encoding)) == stream(TEXTS).tolist()


def test_prose_that_quotes_json_stays_text_and_broken_jsonl_does_not_become_it(tmp_path):
    for name, text in (("a.txt", '{"text": "a"}\nis a record.\n'), ("a.txt", "[1] A note [2]"), ("a.md", JSONL)):
        assert tokens(tmp_path / name, text) == stream([text]).tolist()
    book = '{"text": "a"}\n' + "Such a line is a record.\n" * 12_000
    assert tokens(tmp_path / "a.txt", book) == stream([book]).tolist()
    for text, line in ((JSONL + '{"text": "cu', 3), ('{"text": "a"}\n{"te', 2), ("# exported\n" + JSONL, 1)):
        with pytest.raises(jaxlm.DataError, match=f"a.txt, line {line} is not JSON"):
            tokens(tmp_path / "a.txt", text)


def test_an_archive_may_be_unpacked_misnamed_or_written_in_parallel(tmp_path):
    data = JSONL.encode()
    skippable_frame = struct.pack("<III", 0x184D2A50, 4, 0)  # pzstd writes one before each frame
    long = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    for name, content in (
        ("a.jsonl.gz", data),
        ("a.jsonl.gz", zstd.compress(data)),
        ("a.jsonl.zst", data),
        ("a.jsonl.zst", gzip.compress(data)),
        ("a.jsonl", skippable_frame + zstd.compress(data)),
        ("a.jsonl.zst", skippable_frame + zstd.compress(data)),
        ("a.jsonl.zst", long.compress(data) + long.flush()),
    ):
        assert tokens(tmp_path / name, content) == stream(TEXTS).tolist()


def test_portuguese_is_not_taken_for_a_torch_file(tmp_path):
    assert tokens(tmp_path / "train.pt", "Olá\n") == stream(["Olá\n"]).tolist()


def test_the_ids_of_a_small_vocabulary_are_not_taken_for_utf_16(tmp_path):
    with pytest.raises(jaxlm.DataError, match="binary"):
        tokens(tmp_path / "a.tokens", np.random.default_rng(0).integers(9, 120, 500).astype("<u2").tobytes())


def test_a_parquet_conversations_images_get_a_notice(tmp_path):
    record = {"prompt": "a", "completion": "b", "images": [{"bytes": b"\xff", "path": "a.png"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert prepared(tmp_path / "a.parquet").manifest["notices"] == {"media": [1, f"{tmp_path}/a.parquet, row 1"]}


@pytest.mark.parametrize("name", ["a.npy", "a.npy.gz", "a.pt", "a.ds", "a", "a.txt"])
@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_a_token_array_is_never_text(tmp_path, name, dtype):
    rng = np.random.default_rng(0)
    for ids in (rng.zipf(1.2, 500) % 50_000, rng.integers(256, 50_000, 500)):
        array = np.r_[40, ids].astype(dtype)  # a first id below 256 looks like a character of UTF-16
        with_header = io.BytesIO()
        np.save(with_header, array)
        for content in (array.tobytes(), with_header.getvalue()):
            written(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)
            with pytest.raises(jaxlm.DataError, match="binary"):
                prepared(tmp_path / "a*")


def test_a_tar_archive_and_a_pdf_are_never_text(tmp_path):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(written(tmp_path / "a.jsonl", JSONL), "a.jsonl")
    for file in (tmp_path / "a.tgz", written(tmp_path / "a.txt", "%PDF-1.4\n1 0 obj\n")):
        with pytest.raises(jaxlm.DataError, match="binary, not text"):
            prepared(file)


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"id": 1, "meta": {"body": "a"}}, "meta.body"),
        ({"id": 1, "story": "a"}, "story"),
        ({"instruction": "a", "input": "b", "output": "c", "system": "d"}, None),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, None),
        ({"talk": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "c"}, "talk"),
    ],
)
def test_fields_may_be_named_in_capitals(tmp_path, record, field):
    expected = tokens(tmp_path / "a.jsonl", json.dumps(record), text_field=field)
    assert tokens(tmp_path / "a.jsonl", json.dumps(in_capitals(record)), text_field=field) == expected
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([in_capitals(record)]), tmp_path / "a.parquet")
    assert prepared(tmp_path / "a.parquet", text_field=field).tokens[:].tolist() == expected


@pytest.mark.parametrize(("encoding", "line_end"), SAVED)
def test_questions_and_passages_are_the_same_however_they_were_saved(tmp_path, encoding, line_end):
    def saved(text):
        return written(tmp_path / "file", text.replace("\n", line_end).encode(encoding))

    question = {"id": "q", "question": "Who?", "answers": [{"text": "Zoë", "answer_start": 2}]}
    nested = {"data": [{"paragraphs": [{"context": "A Zoë", "qas": [question]}]}]}
    flat = question | {"context": "A Zoë", "answers": {"text": ["Zoë"], "answer_start": [2]}}
    for record in (nested, in_capitals(nested), in_capitals(flat)):
        expected = [Question("q", "Who?", "A Zoë", ["Zoë"], (2, 5))]
        assert read_questions([saved(json.dumps(record, indent=1))]) == expected

    passage = {"id": "7", "title": "Zoë", "text": 'A, "b"; c'}
    tables = [f'ID{s}Text{s}Title\n\n7{s}"A, ""b""; c"{s}Zoë\n' for s in "\t,;|"]
    for text in (*tables, json.dumps(in_capitals(passage)) + "\n"):
        assert list(read_passages(saved(text))) == [passage]
    assert [each["text"] for each in read_passages(saved('id,text\n1,"a\n\nb"\n'))] == [f"a{line_end * 2}b"]


@pytest.mark.parametrize(("text", "line"), [("Report\t\t\nid\ttext\ttitle\n1\ta\tb\n", 2), ("id\tbody\n1\ta\n", 1)])
def test_a_header_that_cannot_be_used_is_not_taken_for_a_passage(tmp_path, text, line):
    with pytest.raises(jaxlm.DataError, match=f"line {line} is a header"):
        list(read_passages(written(tmp_path / "a.tsv", text)))
