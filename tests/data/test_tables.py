"""CSV, TSV and Arrow give the tokens of the same records in JSONL."""

import csv
import gzip
import io
import json
import random

import numpy as np
import pyarrow
import pyarrow.feather
import pytest

import jaxlm
from jaxlm.data.formats.files import find_files
from jaxlm.data.formats.readers import Reader
from tests.helpers import prepared, stream

TEXTS = ["First, with ü; and 日本.", '"Quoted" at the start,\r\nand\tmore\u2028lines\n', " 007 ", "NA"]
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]


def table(header=("id", "text"), rows=None, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows([header, *(rows or enumerate(TEXTS))])
    return out.getvalue()


def written(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def contents(file, field=None):
    return [content for _, content in Reader(file, field)]


def as_arrow(records):
    out = io.BytesIO()
    rows = pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(out, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)
    return out.getvalue()


FORMS = {
    "plain.csv": table(),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.CSV": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";", quoting=csv.QUOTE_ALL),
    "excel.csv": ("sep=;\r\n" + table((" ID", "Text "), delimiter=";") + ";\r\n;\r\n").encode("utf-8-sig"),
    "utf16.tsv": table(delimiter="\t").encode("utf-16"),
    "title.csv": "Stories,\nExported on 1 May, by hand\n,\n\n" + table(("id", "text", "n"), [(1, t, 2) for t in TEXTS]),
    "spaced.csv": "id, text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS),
    "joined.csv": table(rows=enumerate(TEXTS[:2])) + "\ufeff" + table(rows=enumerate(TEXTS[2:])),
    "pandas.csv": table(("", "story")),
    "one_column.csv": table(["story"], zip(TEXTS)),
    "packed.csv.gz": gzip.compress(table().encode()),
    "stream.arrow": as_arrow(RECORDS),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_gives_its_texts_however_it_was_saved(tmp_path, name):
    assert contents(written(tmp_path / name, FORMS[name])) == TEXTS


def test_any_cell_that_the_csv_module_writes_comes_back(tmp_path):
    rng = random.Random(0)
    texts = ["a" + "".join(rng.choices('ab ,;"\r\n', k=rng.randrange(30))) for _ in range(500)] + ["a\r\n" * 2**17]
    for name, separator in (("a.csv", ","), ("a.tsv", "\t")):
        assert contents(written(tmp_path / name, table(rows=enumerate(texts), delimiter=separator))) == texts


def test_in_a_tsv_that_quotes_nothing_a_quote_is_text(tmp_path):
    texts = ['"Yes," she said', '"Never closed', "plain", 'six feet 2"', '"Open again']
    assert contents(written(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))) == texts


def test_a_table_may_hold_conversations(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    expected = contents(written(tmp_path / "a.jsonl", json.dumps({"messages": turns})))
    assert contents(written(tmp_path / "a.csv", table(("prompt", "completion"), [("Hi", "Hello")]))) == expected
    assert contents(written(tmp_path / "b.csv", table(("id", "messages"), [(1, json.dumps(turns))]))) == expected
    assert contents(written(tmp_path / "a.arrow", as_arrow([{"messages": turns}]))) == expected


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.csv", table(), "txet", "a.csv, line 1 has no field 'txet'. Did you mean text"),
        ("a.csv", "Title\n" + table(("id", "story")), None, "line 2 has no obvious text field.* 'id', 'story'"),
        ("a.csv", "1,Once\n2,text\n3,Thrice\n", None, "If that line is no header"),
        ("a.csv", "Once upon a time\nThe end\n", None, "If that line is no header"),
        ("a.csv", "text,text\na,b\n", None, "names two columns 'text'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', None, "a.csv, line 4 has 3 cells, and the header in line 1 has 2"),
        ("a.csv", 'id,text\n1,a\n2,"cut\nshort', None, "a.csv, line 3 is not CSV"),
        ("a.csv", "id,text\n1,a\n2,é\n".encode("cp1252"), None, "a.csv, line 3 is not valid UTF-8"),
        ("a.csv", "id,text\n", None, "is empty"),
        ("a.arrow", as_arrow(RECORDS), "txet", "a.arrow has no field 'txet'"),
        ("a.arrow", as_arrow(RECORDS)[:-8], None, "a.arrow is truncated or damaged Arrow"),
        ("a.arrow", as_arrow([*RECORDS, {"id": 4}]), None, "a.arrow, row 5 has null"),
        ("a.arrow.gz", gzip.compress(as_arrow(RECORDS)), None, "Decompress it"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_each_fault_has_its_own_message(tmp_path, name, content, field, message):
    with pytest.raises(jaxlm.DataError, match=message):
        prepared(written(tmp_path / name, content), text_field=field)


def test_a_quote_that_is_never_closed_costs_one_row(tmp_path):
    file = written(tmp_path / "a.csv", 'id,text\n1,a\n2,"open\n3,b\n4,"c"\n5\n6,"open\n7,d\n')
    shard = prepared(file, skip_bad_lines=True)
    assert (shard.tokens[:].tolist(), shard.manifest["skipped"]) == (stream("abcd").tolist(), 3)
    assert "line 3" in shard.manifest["first_skipped"]


def test_a_folder_gives_its_tables_only_if_it_has_no_other_data(tmp_path):
    tables = [written(tmp_path / name, "") for name in ("labels.csv", "more.tsv.gz")]
    assert find_files(str(tmp_path)) == tables
    for name in ("a.arrow", "a.txt"):
        file = written(tmp_path / name, "")
        assert find_files(str(tmp_path)) == [file]


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_feather_is_told_by_its_content(tmp_path, compression):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a", compression, chunksize=3)
    assert contents(tmp_path / "a") == TEXTS


def test_damaged_arrow_gives_a_message_and_never_a_crash(tmp_path):
    whole = as_arrow(RECORDS)
    refused = 0
    for at in range(len(whole)):
        try:
            contents(written(tmp_path / "a.arrow", whole[:at] + bytes([whole[at] ^ 0x84]) + whole[at + 1 :]))
        except jaxlm.DataError:
            refused += 1
    assert refused > len(whole) / 3


@pytest.mark.long
def test_what_datasets_saves_and_caches_is_read_split_by_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": TEXTS, "test": ["held out"], "unsupervised": ["another split"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": x}) for name, x in splits.items()})
    saved.save_to_disk(tmp_path / "dict")
    saved.save_to_disk(tmp_path / "dict", num_shards={"train": 2, "test": 1, "unsupervised": 1})
    datasets.load_from_disk(tmp_path / "dict/train").map(lambda row: {"input_ids": [1, 2]}, remove_columns="text")
    files = {
        name: str(written(tmp_path / f"{name}.csv", table(rows=enumerate(splits[name])))) for name in list(splits)[:2]
    }
    datasets.load_dataset("csv", data_files=files, cache_dir=str(tmp_path / "cache"), keep_default_na=False)
    saved["train"].to_csv(tmp_path / "exported.csv")

    for name in ("dict", "dict/train", "cache", "exported.csv"):
        np.testing.assert_array_equal(prepared(tmp_path / name).tokens[:], stream(TEXTS))
    for name in ("dict", "cache"):
        assert contents(*find_files(str(tmp_path / name), held_out=True)) == splits["test"]
    assert prepared(tmp_path / "dict/train/cache-*.arrow").tokens[:].tolist() == [1, 2] * len(TEXTS)
    (tmp_path / "dict/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(jaxlm.DataError, match=r"data-00001-of-00002\.arrow is missing"):
        prepared(tmp_path / "dict")
