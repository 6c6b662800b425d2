"""Files as people save them give the tokens of a clean one. Damaged files give a message."""

import bz2
import gzip
import io
import json
import lzma
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from xopen import zstd

import jaxlm
from jaxlm.data.formats import decoding
from tests.helpers import prepared, stream

TEXTS = ["First, with ü and 日本.", "  spaces,\r\na Windows line end,\u2028and\x85other breaks\n", '{"text": ["] 🙂']
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
FORMS = {
    "lines": "\n".join(LINES) + "\n",
    "no_last_newline": "\n".join(LINES),
    "windows": "\r\n".join(LINES) + "\r\n",
    "old_mac": "\r".join(LINES),
    "blank_lines": "\n \n" + "\n\n".join(LINES) + "\n\t\n",
    "joined_files": "\n\ufeff".join(LINES),
    "escaped": "\n".join(map(json.dumps, RECORDS)),
    "array": json.dumps(RECORDS),
    "indented_array": json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "trailing_comma": "[\n" + "".join(f"{line},\n" for line in LINES) + "]",
    "indented_objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings": json.dumps(TEXTS),
    "only_field": "\n".join(json.dumps({"story": text}) for text in TEXTS),
    "conversation_id": "\n".join(json.dumps({"conversation": "c-1", "text": text}) for text in TEXTS),
    "capitals": "\n".join(json.dumps({"Text": text, "id": 1}) for text in TEXTS),
}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ARCHIVES = {".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def as_parquet(records, **options):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, **options)
    return out.getvalue()


@pytest.fixture
def tokens(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return prepared(tmp_path / name, **options).tokens[:].tolist()

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "odd [1] *'name' é.JSONL"])
def test_every_form_of_json_gives_the_same_tokens(tokens, form, name):
    assert tokens(name, FORMS[form]) == stream(TEXTS).tolist()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_reader_takes_every_encoding(tokens, encoding):
    for form in ("windows", "indented_array"):
        assert tokens("a.json", FORMS[form].encode(encoding)) == stream(TEXTS).tolist()
    assert tokens("a.TXT", TEXTS[1].encode(encoding)) == stream(TEXTS[1:2]).tolist()


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_archives_are_known_by_their_content_and_may_have_several_members(tokens, suffix):
    data, compress = FORMS["lines"].encode(), ARCHIVES[suffix]
    for name in (f"a.jsonl{suffix}", f"a.json{suffix.upper()}", f"shard_00{suffix}", "misnamed.jsonl"):
        assert tokens(name, compress(data[:30]) + compress(data[30:])) == stream(TEXTS).tolist()
    assert tokens(f"a.txt{suffix}", compress(TEXTS[0].encode("utf-16"))) == stream(TEXTS[:1]).tolist()
    with pytest.raises(jaxlm.DataError, match=rf"cut.jsonl{suffix} is a truncated or damaged archive"):
        tokens(f"cut.jsonl{suffix}", compress(data)[:-9])


@pytest.mark.parametrize("form", ["windows", "indented_array", "indented_objects"])
def test_records_may_straddle_any_read(tokens, monkeypatch, form):
    records = json.dumps(RECORDS[0], indent=1) if form != "windows" else LINES[0]
    read = decoding.TextFile.read
    for size in range(len(records), len(records) + 40):
        monkeypatch.setattr(
            decoding.TextFile,
            "read",
            lambda self, n=size, size=size, one_line=False: read(self, n if one_line else min(n, size), one_line),
        )
        assert tokens("a.json", FORMS[form] + " " * size) == stream(TEXTS).tolist()


def test_parquet_is_read_by_row_group_and_by_its_content(tokens):
    for name in ("a.parquet", "A.PARQUET", "train-00000"):
        assert tokens(name, as_parquet(RECORDS, row_group_size=2)) == stream(TEXTS).tolist()


def test_the_text_field_can_be_named_and_nested(tokens):
    records = [{"text": "no", "meta": {"body": "yes"}}]
    for name, content in (("a.json", json.dumps(records)), ("a.parquet", as_parquet(records))):
        assert tokens(name, content, text_field="meta.body") == stream(["yes"]).tolist()
        with pytest.raises(
            jaxlm.DataError, match=r"has no field 'txet'. Did you mean text\? Its fields are 'text', 'meta'"
        ):
            tokens(name, content, text_field="txet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\r\n\r\n{"text": "b\r\n{"text": "c"}', "a.jsonl, line 3 is not JSON.*skip_bad_lines"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', "line 2 has null where 'text' should be text"),
        ("a.jsonl", '{"text": "a"}\n17', "line 2 is not a JSON object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1 is not valid UTF-8"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 200_000, "line 2 is nested too deeply"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}\n]', "a.json, line 3 is not JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3.*cut short"),
        ("a.json", '{"data": [{"text": "a"}]}', "save them as a plain JSON array"),
        ("a.txt", b"\x89PNG\0\0\0\r\0\0\x01\0" * 9, "a.txt is binary"),
        ("a.txt", "é".encode("utf-16") + b"a", "a.txt is cut short"),
        ("a.jsonl", b"PK\x03\x04", "zip archive"),
        ("a.parquet", as_parquet(RECORDS)[:-20], "a.parquet is truncated or damaged Parquet"),
        ("a.parquet", as_parquet([{"a": 1, "b": "x"}]), "no obvious text field. Its fields are 'a', 'b'"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", '{"text": "a"}\n{"error": "rate limited"}', "line 2 has no field 'text'. Its fields are 'error'"),
        ("part-0", '# header\n{"text": "a"}', "line 1 is not JSON"),
        ("a.jsonl.gz", b"", "truncated"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_each_fault_has_its_own_message(tokens, name, content, message):
    with pytest.raises(jaxlm.DataError, match=message):
        tokens(name, content)


def test_skipped_lines_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(
        b'[INFO] exported\n{"text": "a"}\n{"text": "\xff"}\n{"id": 1, "x": 2}\n{"text": "b"}'
    )
    shard = prepared(tmp_path / "a.jsonl", skip_bad_lines=True)
    assert (shard.tokens[:].tolist(), shard.manifest["skipped"]) == (stream("ab").tolist(), 3)
    assert "line 1" in shard.manifest["first_skipped"]


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '{"text": "', "a"), ("a.json", '["', "a"), ("a.txt", "", "a"), ("a.jsonl", "", "\n")],
)
def test_a_bomb_is_refused_at_the_limit(tokens, name, start, filler):
    bomb = zstd.compress(start.encode()) + zstd.compress(filler.encode() * 2**26) * 1024  # 64 GiB
    with pytest.raises(jaxlm.DataError, match="limit of 134,217,728 characters"):
        tokens(f"{name}.zst", bomb)


def test_a_plain_record_past_the_limit_is_refused(tokens, monkeypatch):
    monkeypatch.setattr(decoding, "RECORD_LIMIT", 2**19)
    long = {"text": "a" * 2**21}
    for name, content in (
        ("a.jsonl", json.dumps(long)),
        ("a.json", json.dumps([long])),
        ("a.txt", "a" * 2**21),
        ("a.parquet", as_parquet([long])),
    ):
        with pytest.raises(jaxlm.DataError, match="limit of 524,288"):
            tokens(name, content)


CHAT = json.dumps([{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]}] * 2, indent=1)
SAMPLES = {
    "a.jsonl": FORMS["lines"].encode(),
    "a.json": FORMS["indented_array"].encode(),
    "chat.json": CHAT.encode(),
    "wide.jsonl": FORMS["lines"].encode("utf-16"),
    "a.txt": TEXTS[0].encode() * 9,
    "a.parquet": as_parquet(RECORDS),
    **{f"a.jsonl{suffix}": compress(FORMS["lines"].encode()) for suffix, compress in ARCHIVES.items()},
}


def damaged(data, rng):
    at, change = rng.randrange(len(data)), rng.randrange(4)
    middle = [bytes([data[at] ^ 1 << rng.randrange(8)]), b"", rng.randbytes(3), None][change]
    return data[:at] if middle is None else data[:at] + middle + data[at + 1 :]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_is_read_or_refused_by_name(tokens, name):
    rng, refused = random.Random(name), 0
    for _ in range(80):
        try:
            assert np.max(tokens(name, damaged(SAMPLES[name], rng))) <= 256
        except jaxlm.DataError as error:
            assert name in str(error)
            refused += 1
    assert refused > 10
