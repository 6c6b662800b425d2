"""Records that hold token ids."""

import csv
import json
import uuid

import fsspec
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import jaxlm
from jaxlm.main import run_command
from tests.helpers import prepared, stream, text_config, tiny

TEXTS = [f"Document {i} says {'la ' * i}" for i in range(20)]
ROWS = [stream([text]).tolist() for text in TEXTS]


def saved(file, records):
    if file.suffix == ".jsonl":
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif file.suffix == ".csv":
        with file.open("w", newline="") as out:
            csv.writer(out).writerows([records[0], *(record.values() for record in records)])
    else:
        write = pyarrow.parquet.write_table if file.suffix == ".parquet" else pyarrow.feather.write_feather
        write(pyarrow.Table.from_pylist(records), file)
    return file


def padded(ids):
    """On the left, and with the end token, as transformers pads for GPT-2."""
    gap = 80 - len(ids)
    return {"input_ids": [256] * gap + ids, "attention_mask": [0] * gap + [1] * len(ids), "labels": [-100] * gap + ids}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow", ".csv"])
def test_ids_are_taken_as_they_are_and_without_padding(tmp_path, suffix):
    forms = [
        ([padded(ids) for ids in ROWS], None),
        ([{"id": 1, "Tokens": ids, "labels": 3} for ids in [*ROWS, []]], None),
        ([padded(ids) | {"text": "other"} for ids in ROWS], "input_ids"),
    ]
    for i, (records, field) in enumerate(forms):
        shard = prepared(saved(tmp_path / f"{i}{suffix}", records), text_field=field)
        np.testing.assert_array_equal(shard.tokens[:], stream(TEXTS))
        assert (shard.lengths[:].tolist(), shard.mask, shard.manifest["notices"]) == (list(map(len, ROWS)), None, {})


def test_text_comes_before_ids_and_a_count_is_not_ids(tmp_path):
    both = saved(tmp_path / "a.parquet", [{"text": "a", "input_ids": [1, 2]}])
    assert prepared(both).tokens[:].tolist() == [97, 256]
    with pytest.raises(jaxlm.DataError, match=r"no obvious text field\. Its fields are 'story', 'tokens'"):
        prepared(saved(tmp_path / "b.parquet", [{"story": "a", "tokens": 1}]))


def test_a_missing_end_token_is_reported_and_not_added(tmp_path):
    shard = prepared(saved(tmp_path / "a.jsonl", [[1, 256], [2, 3]]))
    assert shard.tokens[:].tolist() == [1, 256, 2, 3]
    assert shard.manifest["notices"] == {"no_end_token": [1, f"{tmp_path}/a.jsonl, line 2"]}


@pytest.mark.parametrize("tokenizer", ["bytes", None])
def test_labels_and_masks_say_what_is_learnt(tmp_path, tokenizer):
    records = [
        {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]},
        {"input_ids": [9, 9], "labels": [-100, -100]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
        {"input_ids": [8, 9]},
    ]
    config = text_config(saved(tmp_path / "a.jsonl", records), tokenizer=tokenizer)
    row = {name: values[0, :7].tolist() for name, values in jaxlm.get_batch(config, 0).items()}
    assert (row["targets"], row["weights"]) == ([2, 3, 4, 6, 7, 9, 0], [0, 1, 1, 0, 1, 1, 0])
    assert row["segment_ids"][:6] == [0, 0, 0, 1, 1, 2]


def test_with_no_tokenizer_ids_give_the_batches_of_their_text(tmp_path):
    options = dict(isolate_documents=True, reset_positions=True, mask_eod_loss=True, split="9,1")
    ids = text_config(saved(tmp_path / "a.parquet", [{"ids": ids} for ids in ROWS]), tokenizer=None, **options)
    text = text_config(saved(tmp_path / "a.jsonl", TEXTS), **options)
    np.testing.assert_equal(jaxlm.get_batch(ids, 1), jaxlm.get_batch(text, 1))


def test_tables_and_flat_files_are_read_from_a_store(tmp_path):
    for name in ("a.csv", "a.arrow"):
        saved(tmp_path / name, [{"input_ids": ids} for ids in ROWS])
    stream(TEXTS).astype("<u4").tofile(tmp_path / "a.npy")
    root = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(f"{tmp_path}/", root, recursive=True)
    for name in ("a.csv", "a.arrow", "a.npy"):
        inputs = jaxlm.get_batch(text_config(f"{root}/{name}", tokenizer=None, shuffle=False), 0)["inputs"].ravel()
        np.testing.assert_array_equal(inputs, stream(TEXTS)[: len(inputs)])


@pytest.mark.parametrize("record", ["text", {"prompt": "a", "completion": "b"}])
def test_text_after_ids_still_needs_a_tokenizer(tmp_path, record):
    saved(tmp_path / "a.jsonl", [{"input_ids": [1, 2], "loss_mask": [1, record == "text"]}])
    saved(tmp_path / "b.jsonl", [record])
    with pytest.raises(jaxlm.ConfigError, match=r"data\.tokenizer is not set"):
        jaxlm.get_batch(text_config(tmp_path, tokenizer=None), 0)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 257]}, "the token id 257, outside the 257 tokens of bytes"),
        ({"input_ids": [1, -100]}, "the token id -100"),
        ({"input_ids": [1, None]}, "other than a list of integers"),
        ({"input_ids": [1.5]}, "other than a list of integers"),
        ({"input_ids": [2**63]}, "too large"),
        ({"input_ids": "[1 2 ... 9]"}, "other than a list of integers"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "2 ids in 'input_ids' and 1 in 'attention_mask'"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "unshifted"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, record, message):
    file = saved(tmp_path / "a.jsonl", [{"input_ids": [7]}, record])
    with pytest.raises(jaxlm.DataError, match=f"a.jsonl, line 2 has .*{message}"):
        prepared(file)
    shard = prepared(file, skip_bad_lines=True)
    assert (shard.tokens[:].tolist(), shard.manifest["skipped"]) == ([7], 1)


def test_a_file_of_bad_records_is_skipped_with_no_tokenizer(tmp_path):
    saved(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "b.jsonl").write_text("[1, 2")
    config = text_config(tmp_path, tokenizer=None, skip_bad_lines=True, shuffle=False)
    assert jaxlm.get_batch(config, 0)["inputs"][0, :12].tolist() == ROWS[0][:12]


def test_a_mask_is_never_dropped(tmp_path):
    file = saved(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 2], "loss_mask": [1, 0]}])
    with pytest.raises(jaxlm.DataError, match="line 2 leaves some tokens out of the loss"):
        prepared(file, skip_bad_lines=True)


@pytest.mark.long
def test_a_run_with_no_tokenizer_trains_and_is_scored_alike_on_each_form(tmp_path, capsys):
    column = saved(tmp_path / "a.parquet", [{"input_ids": ids} for ids in ROWS])
    stream(TEXTS).astype("<u2").tofile(tmp_path / "val.bin")
    jaxlm.train(tiny(data=dict(train=str(column), eval=f"{tmp_path}/val.bin")), tmp_path / "run")
    capsys.readouterr()
    assert run_command(["inspect", f"--workdir={tmp_path}/run", "--step=1"]) == 0
    assert " 108 97 32 " in capsys.readouterr().out
    scores = []
    for file in (column, tmp_path / "val.bin"):
        assert run_command(["eval", f"--model={tmp_path}/run", f"--data={file}"]) == 0
        scores.append(capsys.readouterr().out.replace(str(file), ""))
    assert "loss" in scores[0]
    assert scores[0] == scores[1]
