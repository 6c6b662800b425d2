"""The token files of nanoGPT, llm.c and OLMo, written here as those projects write them."""

import gzip
import io
import os

import numpy as np
import pytest

import jaxlm
from jaxlm.data.formats.files import find_files
from jaxlm.data.store.opening import open_shards
from jaxlm.main import run_command
from tests.helpers import stream, text_config, tiny, write_pair

RNG = np.random.default_rng(0)
TEXTS = [f"Document {i} says {'la ' * i}" for i in range(20)]


def ids_below(vocab_size, count=20_001):
    return np.r_[RNG.zipf(1.2, count - 1) % vocab_size, vocab_size - 1]


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.asarray(ids, dtype).tobytes()


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def opened(file, content, vocab_size=None):
    file.write_bytes(content)
    return open_shards(find_files(str(file)), vocab_size)[0]


def bare_config(source, **data):
    return tiny(model=dict(vocab_size=257), data=dict(train=str(source), shuffle=False) | data)


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "A.NPY"])
@pytest.mark.parametrize("vocab_size", [4, 65, 257, 50_257, 65_536, 100_278, 262_144])
def test_the_width_of_ids_with_no_header_is_told_whatever_the_vocabulary(tmp_path, name, vocab_size):
    ids = ids_below(vocab_size)
    for dtype in ("<u2", "<u4", "<i8")[vocab_size > 2**16 :]:
        for given in (vocab_size, None):
            np.testing.assert_array_equal(opened(tmp_path / name, ids.astype(dtype).tobytes(), given).tokens[:], ids)


def test_a_header_is_not_read_as_tokens(tmp_path):
    gpt2, llama = ids_below(50_257, 600), ids_below(128_256, 600)
    forms = [
        ("a.bin", llm_c(gpt2), gpt2),
        ("a.bin", llm_c(llama, 20240801, 7, "<u4"), llama),
        ("a.npy", npy(gpt2.astype("<u2")), gpt2),
        ("a.npy", npy(llama.astype(">i4").reshape(20, 30)), llama),
        ("a.npy", npy(llama.astype("<u8")), llama),
    ]
    for name, content, ids in forms:
        np.testing.assert_array_equal(opened(tmp_path / name, content).tokens[:], ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (llm_c(range(500))[:-2], "2,022 bytes, and its header describes 2,024"),
        (llm_c(range(500), 20240522), "magic number 20240522"),
        (npy(np.arange(9))[:-8], "its header describes"),
        (npy(np.arange(9)).replace(b"}", b" "), "damaged NumPy header"),
        (npy(np.ones(9)), "float64"),
        (npy(np.arange(6).reshape(2, 3).T), "by columns"),
        (ids_below(99_999).astype("<u4").tobytes()[:-2], "cut short"),
        (ids_below(50_257).astype("<u2").tobytes(), "16-bit ids, if any, and the vocabulary has 100,278"),
        (RNG.normal(size=999).astype("<f4").tobytes(), "16-bit ids, if any"),
        (ids_below(99_999).astype("<u4").tobytes() + bytes(2**15), "not finished"),
        (b"\0\1\1\0" * 99, "a mask"),
        (b"", "empty"),
        ("Plain téxt.\n".encode() * 9, "holds text"),
        (gzip.compress(bytes(range(99))), "an archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_tokens_or_not_whole_is_named(tmp_path, content, message):
    with pytest.raises(jaxlm.DataError, match=f"a.bin .*{message}"):
        opened(tmp_path / "a.bin", content, 100_278)


def test_a_terabyte_opens_at_once(tmp_path):
    ids = ids_below(50_257).astype("<u2")
    with (tmp_path / "a.bin").open("wb") as file:
        file.write(ids.tobytes())
        file.seek(2**40, os.SEEK_SET)
        file.write(ids.tobytes())
    shard = open_shards([tmp_path / "a.bin"])[0]
    assert len(shard.tokens) == 2**39 + len(ids)
    np.testing.assert_array_equal(shard.tokens[2**39 :], ids)


def test_flat_shards_give_the_batches_of_the_same_text(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in TEXTS))
    ids = stream(TEXTS)
    (tmp_path / "web").mkdir()
    (tmp_path / "web/web_val_000000.bin").write_bytes(llm_c(ids[::-1]))
    (tmp_path / "web/web_train_000001.bin").write_bytes(llm_c(ids[:100]))  # in the middle of a document
    (tmp_path / "web/web_train_000002.bin").write_bytes(llm_c(ids[100:]))
    options = dict(isolate_documents=True, reset_positions=True, mask_eod_loss=True, shuffle=False)
    for step in range(3):
        flat, text = (jaxlm.get_batch(text_config(tmp_path / name, **options), step) for name in ("web", "a.jsonl"))
        np.testing.assert_equal(flat, text)


def test_a_folder_gives_its_tokens_and_not_what_stands_beside_them(tmp_path):
    for name in ("nano/train.bin", "nano/val.bin", "nano/meta.pkl", "olmo/part-0.npy", "olmo/part-0.csv.gz"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_files(f"{tmp_path}/nano") == find_files(f"{tmp_path}/nano/train") == [tmp_path / "nano/train.bin"]
    assert find_files(f"{tmp_path}/nano", held_out=True) == [tmp_path / "nano/val.bin"]
    assert find_files(f"{tmp_path}/olmo") == [tmp_path / "olmo/part-0.npy"]


def test_no_tokenizer_is_needed_and_a_split_takes_runs_of_tokens(tmp_path):
    ids = stream(TEXTS)
    ids.astype("<u2").tofile(tmp_path / "train.bin")
    inputs = jaxlm.get_batch(bare_config(tmp_path, split="9,1"), 0)["inputs"].ravel()
    np.testing.assert_array_equal(inputs, ids[: len(inputs)])


@pytest.mark.parametrize(
    "option", [dict(isolate_documents=True), dict(reset_positions=True), dict(mask_eod_loss=True), dict(order="neox")]
)
def test_an_option_that_needs_documents_is_refused_by_name(tmp_path, option):
    stream(TEXTS).astype("<u2").tofile(tmp_path / "train.bin")
    with pytest.raises(jaxlm.ConfigError, match=f"data.{next(iter(option))} .*train.bin"):
        jaxlm.get_batch(bare_config(tmp_path, shuffle=True, **option), 0)


def test_a_file_whose_documents_end_with_another_token_is_reported(tmp_path, caplog):
    (tmp_path / "a.bin").write_bytes(llm_c(ids_below(256, 2**18)))
    jaxlm.get_batch(text_config(tmp_path / "a.bin", isolate_documents=True), 0)
    assert "name that with data.eod_token" in caplog.text


@pytest.mark.parametrize(
    ("name", "evidence"), [("a_text_document", None), ("a", "a.jaxlm.json"), ("a", "a.jaxlm.sums"), ("a", "b.idx")]
)
def test_a_pair_that_lost_its_index_is_not_taken_for_a_flat_file(tmp_path, name, evidence):
    write_pair(tmp_path / name, [stream(TEXTS)])
    (tmp_path / f"{name}.idx").unlink()
    if evidence:
        (tmp_path / evidence).touch()
    with pytest.raises(jaxlm.DataError, match=f"{name}.idx is missing"):
        jaxlm.get_batch(bare_config(tmp_path), 0)


def test_prepare_says_that_there_is_nothing_to_do(tmp_path, capsys):
    np.save(tmp_path / "a.npy", stream(TEXTS))
    assert run_command(["prepare", f"{tmp_path}/a.npy", "--tokenizer=bytes", f"--out={tmp_path}/out"]) == 2
    assert f"--config.data.train={tmp_path}/a.npy" in capsys.readouterr().err


def test_an_encoder_refuses_a_file_with_no_index(tmp_path):
    np.save(tmp_path / "a.npy", stream(TEXTS))
    config = tiny(objective="masked_lm", data=dict(train=f"{tmp_path}/a.npy", tokenizer="bytes"))
    with pytest.raises(jaxlm.DataError, match=r"a\.npy has tokens with no index, and masked_lm needs one"):
        jaxlm.get_batch(config, 0)
