"""Work that jaxlm 0.1 began goes on with the data that it had, and new work gets today's."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

import jaxlm
from jaxlm.checkpoint.integrity import read_manifest, write_manifest
from jaxlm.checkpoint.run_folder import write_record
from jaxlm.config.load import parse_config
from jaxlm.data.format_1.files import find_files
from jaxlm.data.reading import reading_of
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.sources import open_sources
from jaxlm.data.store import prepare
from jaxlm.data.store.indexed import read_shard
from jaxlm.data.tokenize import encoding
from jaxlm.main import run_command
from tests.helpers import rows, text_config
from tests.promises.released_corpora import write_corpora

# As the release gave them: the identity that a checkpoint holds, and the start of the cache's key.
RECORDED = {
    "hub": ("c5bae3ed422a50567cdc64b6771c0d5b.0", "d466884e64c0"),
    "mixed": ("819774eec92a67fd51a6d41913f250f7.0", "640d0d98f9f5"),
    "mixed/*.txt": ("3be88cec66a02dcd1151e955bf0347d8.0", "c4cbc3d5ce17"),
    "framed.jsonl": ("6978662d9ddddb71dd8f7ee4b7f15f47.0", "35a6405ff1dc"),
    "chat.jsonl": ("742a74d59a760e1fde68246647cde575.0", "c71cfc5d7f4a"),
}
RECORDED_MASK = 737732497  # its CRC-32
RELEASED = reading_of({})


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    write_corpora(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))


def config_of(path):
    return parse_config(text_config(path, tokenizer="tok", seq_len=32))


@pytest.mark.parametrize("path", RECORDED)
def test_the_released_rules_give_what_the_release_gave_and_share_no_cache_entry_with_todays(path):
    sources = open_sources(config_of(path), reading=RELEASED)
    identity = TrainingBatches(sources).identities["train"]
    ((shard,),) = (corpus.shards for corpus in sources.corpora.values())
    assert (identity, shard.prefix.name[:12]) == RECORDED[path]
    assert shard.manifest["vocab_size"] == 99
    assert path != "chat.jsonl" or zlib.crc32(shard.mask[:]) == RECORDED_MASK
    todays = open_sources(config_of(path))
    TrainingBatches(todays)
    assert [corpus.shards[0].prefix for corpus in todays.corpora.values()] != [shard.prefix]


def test_inspect_follows_the_rules_that_the_run_recorded(tmp_path, capsys):
    record = {"data": {"train": RECORDED["hub"][0]}, "history": {"detours": [], "earlier": []}}
    for reading, status, words in (({}, 0, "row 3"), ({"reading": 2}, 2, "changed"), ({"reading": 3}, 2, "Upgrade")):
        write_record(tmp_path, config_of("hub"), record | reading)
        assert run_command(["inspect", "--workdir=.", "--step=1"]) == status
        assert words in "".join(capsys.readouterr())


@pytest.mark.parametrize("is_whole", [True, False])
def test_the_same_prepare_finishes_or_keeps_what_the_release_made(is_whole, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    encoder = RELEASED.encoder(RELEASED.load_tokenizer("bytes", None))
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "GROUP_CHARACTERS", 100)
        patch.setattr(prepare, "SAVE_SECONDS", 0)
        if is_whole:
            prepare.prepare(find_files("hub"), encoder, Path("out"), "hub", False)
        else:
            patch.setattr(prepare, "write_index", interrupt)
            with pytest.raises(KeyboardInterrupt):
                prepare.prepare(find_files("hub"), encoder, Path("out"), "hub", False)
    (file,) = (*Path().glob("out.jaxlm.json"), *Path().glob(".out.partial/*/progress.json"))
    file.write_text(json.dumps({key: x for key, x in json.loads(file.read_text()).items() if key != "reading"}))
    Path("out.jaxlm.sums").unlink(missing_ok=True)

    command = ["prepare", "hub", "--tokenizer=bytes", "--out=out"]
    assert run_command(command) == 0
    assert read_shard(Path("out")).documents == 24
    assert run_command([*command, "--overwrite"]) == 0
    assert read_shard(Path("out")).documents == 8


@pytest.mark.long
def test_a_run_with_no_record_of_its_rules_keeps_the_released_ones_over_two_resumes(tmp_path):
    def train(workdir, **settings):
        jaxlm.train(text_config("hub", train=dict(steps=6, global_batch=8, log_every=1, **settings)), workdir)

    held_out = sorted(Path("hub").glob("[tv][ea]*"))
    for file, name in zip(held_out, ("a.jsonl", "z.jsonl"), strict=True):  # in the same order, and all for training
        file.rename(Path("hub", name))
    train("unbroken")
    train("run", stop_at=2)
    assert json.loads(Path("run/run.json").read_text())["files"][0]["count"] == 3
    for file, name in zip(held_out, ("a.jsonl", "z.jsonl"), strict=True):
        Path("hub", name).rename(file)
    manifest = read_manifest(Path("run/checkpoints/2"))
    write_manifest(Path("run/checkpoints/2"), {key: manifest[key] for key in manifest.keys() - {"reading", "checksum"}})
    for stop in (4, None):
        shutil.rmtree(tmp_path / "cache/tokens")
        train("run", stop_at=stop)
    assert [row["loss"] for row in rows("run")] == [row["loss"] for row in rows("unbroken")]
    assert json.loads(Path("run/run.json").read_text())["reading"] == 1
