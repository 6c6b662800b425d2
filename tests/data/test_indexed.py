import json
import random
import resource
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm.main import run_command
from tests.helpers import text_config, word_tokenizer, write_pair

DOCUMENTS = [list(range(1, 30)), [], list(range(30, 70))]


def first_tokens(source, **data):
    return (
        jaxlm.get_batch(text_config(source, shuffle=False, **{"tokenizer": None} | data), 0)["inputs"].ravel().tolist()
    )


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", "<u2", "<i4", "<i8"])
def test_every_integer_type_is_read_by_prefix_or_by_either_file(tmp_path, dtype):
    prefix = write_pair(tmp_path / "v1.2_text", DOCUMENTS, dtype)
    for source in (prefix, f"{prefix}.idx", f"{prefix}.bin", tmp_path, f"{tmp_path}/*"):
        assert first_tokens(source) == list(range(1, 65))


def test_more_shards_than_the_usual_limit_on_open_files(tmp_path):
    for shard in range(700):
        write_pair(tmp_path / f"{shard:04}", [[shard % 200]], "<u2" if shard % 2 else "<i8")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert first_tokens(tmp_path) == list(range(64))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_public_megatron_pair_is_read(shared):
    prefix = shared / "data/binary/ag_news_prompt_targets_document"
    config = text_config(prefix, tokenizer=None, shuffle=False)
    config.model.vocab_size = 2**18
    assert jaxlm.get_batch(config, 0)["inputs"].ravel().tolist() == np.fromfile(f"{prefix}.bin", "<i4")[:64].tolist()


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-4], r"a.bin has 272 bytes, and .*a.idx describes 276"),
        (".bin", lambda data: data * 2, "a.bin has 552 bytes"),
        (".bin", None, "a.bin is missing"),
        (".idx", lambda data: data[:-8], "a.idx is truncated"),
        (".idx", lambda data: b"TNTIDX\0\0" + data, "does not begin with MMIDIDX"),
        (".idx", lambda data: data[:17] + b"\x06" + data[18:], "integer token ids"),
        (".idx", lambda data: data[:34] + b"\x01" + data[35:], "a.idx is damaged"),
        (".bin", lambda data: b"\xff" * 4 + data[4:], "token id -1 at position 0"),
    ],
)
def test_a_pair_that_is_not_whole_is_refused(tmp_path, suffix, change, message):
    file = Path(write_pair(tmp_path / "a", DOCUMENTS) + suffix)
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(jaxlm.DataError, match=message):
        first_tokens(tmp_path / "a")


def test_a_damaged_index_is_refused_or_gives_the_same_tokens(tmp_path):
    index, rng, refused = Path(write_pair(tmp_path / "a", DOCUMENTS) + ".idx"), random.Random(0), 0
    whole = index.read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]):
            index.write_bytes(data)
            try:
                assert first_tokens(tmp_path / "a", isolate_documents=True) == list(range(1, 65))
            except jaxlm.DataError:
                refused += 1
    assert refused > 1.9 * len(whole)


def test_data_from_another_tokenizer_is_refused_with_or_without_a_note(tmp_path, corpus):
    other = word_tokenizer(tmp_path, [f"w{i}" for i in range(20)])
    assert run_command(["prepare", corpus, "--tokenizer=bytes", f"--out={tmp_path / 'a'}"]) == 0
    with pytest.raises(jaxlm.DataError, match=r"a.bin was made by another tokenizer \(bytes\)"):
        first_tokens(tmp_path / "a", tokenizer=other)
    with pytest.raises(jaxlm.DataError, match=r"has only 21 tokens. The data was made by another tokenizer"):
        first_tokens(write_pair(tmp_path / "b", DOCUMENTS), tokenizer=other)
    (tmp_path / "a.jaxlm.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(jaxlm.DataError, match=r"format 2.*Upgrade"):
        first_tokens(tmp_path / "a")


def test_raw_and_tokenized_files_in_one_folder_are_not_both_taken(tmp_path):
    write_pair(tmp_path / "a", DOCUMENTS)
    (tmp_path / "a.txt").write_text("the same text")
    with pytest.raises(jaxlm.DataError, match="both tokenized data"):
        first_tokens(tmp_path)


def test_what_megatron_and_neox_leave_beside_a_pair_is_not_data(tmp_path):
    prefix = write_pair(tmp_path / "a", DOCUMENTS)
    (tmp_path / "a/cache/GPTDataset_indices").mkdir(parents=True)
    for name in ("a/cache/GPTDataset_indices/1f-GPTDataset-train-description.txt", "a_train_indexmap_9ns_doc_idx.npy"):
        (tmp_path / name).write_text("theirs")
    for source in (prefix, tmp_path, f"{tmp_path}/*"):
        assert first_tokens(source) == list(range(1, 65))
