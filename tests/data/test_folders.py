"""A folder gives the documents that its owner means, and says what it left out."""

import gzip
import json
import logging
import lzma
import os

import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.config.sources import training_sources
from jaxlm.data.format_1.reading import RELEASED
from jaxlm.data.formats.files import find_files
from jaxlm.data.sampling.sources import open_sources
from jaxlm.data.store.indexed import read_shard
from jaxlm.main import run_command
from jaxlm.objectives.vit.images import class_files
from tests.helpers import stream, text_config

# The training, validation and test files of each, as `datasets` finds them too.
LAYOUTS = [
    ["data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"],
    ["train.jsonl train_2.jsonl", "valid.jsonl", "test.jsonl"],
    ["train/a.txt train/test_pilot.txt", "dev/a.txt", "test/night_train.txt"],
    ["en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", ""],
    ["wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"],
    ["stories-train.txt", "stories-val.txt", ""],
    ["train/00.jsonl.zst train/blood_test.jsonl.zst", "val/00.jsonl.zst", "testing/00.jsonl.zst"],
    ["alpaca_training.json", "", "my_eval.json"],
]
CARD = """---
configs:
- config_name: small
  data_files: sample.jsonl
- config_name: whole
  default: true
  data_files:
  - {split: train, path: ["a/**", "test_tubes.jsonl"]}
  - {split: validation, path: "b/*.jsonl"}
---
"""


def make(folder, names):
    """Each file holds its own name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if ".json" in name else name)


def found(folder, pattern="", held_out=False):
    return " ".join(str(file.relative_to(folder)) for file in find_files(str(folder / pattern), held_out))


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jaxlm"), "propagate", True)
    return caplog


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", [str, str.upper])
def test_training_gets_the_training_split_and_evaluation_the_validation_split(tmp_path, layout, case):
    train, validation, test = map(case, layout)
    make(tmp_path, f"{train} {validation} {test} README.md")
    assert (found(tmp_path), found(tmp_path, held_out=True)) == (train, validation or test)


def test_the_layouts_have_the_splits_that_datasets_finds(tmp_path):
    data_files = pytest.importorskip("datasets.data_files")
    for number, layout in enumerate(LAYOUTS):
        folder = tmp_path / str(number)
        make(folder, " ".join(layout))
        theirs = data_files.DataFilesDict.from_patterns(data_files.get_data_patterns(str(folder)), str(folder))
        for split, held_out in (("train", False), ("validation" if "validation" in theirs else "test", True)):
            assert sorted(theirs[split]) == list(map(str, find_files(str(folder), held_out)))


@pytest.mark.parametrize(
    ("kept", "left"),
    [
        ("blood_test.txt contest.txt night_train.txt test.txt test_pilot.txt", ""),
        ("dev/setup.md evaluation.md testing.md training.md", ""),
        ("turing_test.jsonl wiki.jsonl", ""),
        ("latest.jsonl train-0.jsonl turing_test.txt", "test-0.jsonl"),
        ("corpus.jsonl", "test.jsonl validation-00000-of-00001.txt"),
        ("training_data/train.jsonl", "training_data/test.jsonl"),
        ("dev_corpus_train.jsonl", "dev_corpus_test.jsonl"),
        ("train/a.md", "test/b.md"),
        ("evaluation/a.md training/b.md", ""),
        ("part-0.jsonl", "wiki_test.jsonl wiki_valid.jsonl"),
        ("NOTICE_OF_APPEAL.txt", "NOTICE.txt CODE_OF_CONDUCT.md README.txt.gz requirements.txt croissant.json"),
        ("test-0.jsonl test-1.jsonl", ""),
        ("license_plates.txt manifesto.txt notice.txt readmes.jsonl state.txt", "LICENSE-APACHE.txt license-mit.txt"),
        ("a.txt", "checksums.txt SHA256SUMS.txt a.md5.txt state.json dataset_dict.json README_zh.md manifest.txt"),
        ("a.txt", "tokens.npy tokens.npy.gz a.tar.gz data-00000-of-00001.arrow .hidden.txt .git/a.txt"),
    ],
)
def test_a_document_is_not_taken_for_a_split_or_a_side_file(tmp_path, kept, left):
    make(tmp_path, f"{kept} {left}")
    assert found(tmp_path) == kept


def test_a_readmes_data_files_come_before_the_names(tmp_path):
    make(tmp_path, "a/x/0.jsonl b/0.jsonl sample.jsonl test_tubes.jsonl train.jsonl")
    (tmp_path / "README.md").write_text(CARD)
    assert (found(tmp_path), found(tmp_path, held_out=True)) == ("a/x/0.jsonl test_tubes.jsonl", "b/0.jsonl")
    (tmp_path / "README.md").write_text("---\nconfigs: [\n---\n")
    assert found(tmp_path) == "a/x/0.jsonl b/0.jsonl sample.jsonl train.jsonl"


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (dict(train="a*", holdout="b*"), "a.jsonl"),
        (dict(english="a*", german="b*", test="t*"), "a.jsonl b.jsonl"),
        (dict(train="../**", test="t*"), "a.jsonl b.jsonl"),  # the names decide instead
        (dict(train="/*", test="t*"), "a.jsonl b.jsonl"),
    ],
)
def test_a_readme_may_name_other_splits_but_no_other_folder(tmp_path, splits, expected):
    make(tmp_path, "in/a.jsonl in/b.jsonl in/test.jsonl")
    config = dict(config_name="default", data_files=[dict(split=split, path=path) for split, path in splits.items()])
    (tmp_path / "in/README.md").write_text(f"---\nconfigs: [{json.dumps(config)}]\n---\n")
    assert found(tmp_path / "in") == expected


def test_evaluating_on_training_files_gets_a_warning(tmp_path, said):
    make(tmp_path, "plain/a.jsonl split/train.jsonl split/valid.jsonl")
    for folder in (tmp_path / "split", tmp_path / "plain"):
        assert "not held out" not in said.text
        open_sources(parse_config(text_config(folder, eval=str(folder)))).check_names()
    assert f"training also reads {tmp_path}/plain/a.jsonl" in said.text


def test_images_come_from_one_split_and_once_unless_the_release_began_the_run(tmp_path):
    def classes(folder, *args):
        return {name: len(files) for name, files in class_files(str(folder), *args).items()}

    make(tmp_path, "train/cat/v1/a.png train/train/a.png train/train/b.png val/cat/a.png val/cat/b.png")
    (tmp_path / "train/cat/latest").symlink_to("v1")
    assert classes(tmp_path) == classes(tmp_path / "train") == {"cat": 1, "train": 2}
    assert classes(tmp_path, True) == {"cat": 2}
    assert classes(tmp_path, False, RELEASED) == {"train": 4, "val": 2}


def test_a_run_that_the_release_began_on_a_token_array_is_told_to_start_anew(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100, dtype=np.uint16))
    config = parse_config(text_config(tmp_path / "a.npy"))
    with pytest.raises(jaxlm.DataError, match="start anew"):
        open_sources(config, reading=RELEASED).corpus(training_sources(config)[0])


def test_a_name_or_a_glob_gets_what_it_asks_for(tmp_path, said):
    make(tmp_path, "a.txt manifest.txt README.md train.jsonl test.jsonl")
    assert found(tmp_path, "*.txt") == "a.txt manifest.txt"
    assert found(tmp_path, "README.md") == "README.md"
    assert not said.messages
    assert found(tmp_path, "*.jsonl") == "test.jsonl train.jsonl"
    assert "look held out: test.jsonl." in said.text
    assert found(tmp_path, "*") == "a.txt test.jsonl train.jsonl"


@pytest.mark.parametrize("pattern", ["", "**/*.txt", "**", "*"])
def test_links_add_nothing_even_when_they_loop(tmp_path, pattern):
    make(tmp_path, "in/v1/a.txt in/v2/b.txt")
    folder = tmp_path / "in"
    for name, target in {"latest": "v2", "v1/other": "../v2", "v2/other": "../v1", "v1/here": "."}.items():
        (folder / name).symlink_to(target)
    (folder / "first.txt").symlink_to("v1/a.txt")
    os.link(folder / "v2/b.txt", folder / "v2/c.txt")
    assert found(folder, pattern) == "v1/a.txt v2/b.txt"


def test_a_link_does_not_bring_a_held_out_file_into_training(tmp_path):
    make(tmp_path, "in/train.jsonl in/test.jsonl elsewhere/a.jsonl")
    (tmp_path / "in/latest.jsonl").symlink_to("test.jsonl")
    (tmp_path / "in/more").symlink_to("../elsewhere")
    (tmp_path / "in/up").symlink_to("..")
    assert found(tmp_path / "in") == "more/a.jsonl train.jsonl"


def test_two_pairs_that_share_an_index_are_both_read(tmp_path):
    make(tmp_path, "a.bin b.bin a.idx")
    os.link(tmp_path / "a.idx", tmp_path / "b.idx")
    assert found(tmp_path) == "a.idx b.idx"


def test_an_archive_is_left_out_only_beside_the_same_text(tmp_path, said):
    text = b"word " * 100_000
    for name, content in {"a.txt": text, "b.txt": text + b"1", "a.txt.xz": lzma.compress(text)}.items():
        (tmp_path / name).write_bytes(content)
    for name in ("a.txt.gz", "b.txt.gz"):
        (tmp_path / name).write_bytes(gzip.compress(text))
    assert found(tmp_path) == "a.txt b.txt b.txt.gz"
    assert f"Archives of {tmp_path}/b.txt hold other text" in said.text
    inputs = [str(tmp_path / name) for name in ("a.txt", "a.txt.gz")]
    assert run_command(["prepare", *inputs, "--tokenizer=bytes", f"--out={tmp_path}/out"]) == 0
    assert read_shard(tmp_path / "out").documents == 1


def test_one_folder_serves_for_training_and_evaluation_and_says_once_what_it_left(tmp_path, said):
    make(tmp_path, "train.jsonl valid.jsonl test.jsonl state.json")
    config = parse_config(text_config(tmp_path, eval=str(tmp_path), seq_len=8))
    for _ in range(2):
        sources = open_sources(config)
        sources.check_names()
    np.testing.assert_equal(sources.held_out()["eval"][0]["inputs"], stream(["valid.jsonl"])[:8])
    np.testing.assert_equal(jaxlm.get_batch(config, 0)["inputs"][0], stream(["train.jsonl"])[:8])
    assert [message for message in said.messages if ": train.jsonl." in message] == [
        f"Took from {tmp_path}: train.jsonl. Left out side files, such as state.json. Left out the test split, such as "
        "test.jsonl. Left out the validation split, such as valid.jsonl. To read one of those, name it or give a glob."
    ]
