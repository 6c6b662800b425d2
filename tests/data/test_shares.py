"""`jaxlm prepare --shard`, against the one pair that a single process writes."""

import json
import os
import resource
import shutil

import fsspec
import numpy as np
import psutil
import pytest

from jaxlm.base.errors import DataError
from jaxlm.data.formats.files import find_files
from jaxlm.data.store import shares
from jaxlm.data.store.indexed import read_shard
from jaxlm.data.tokenize.encoding import Encoder
from jaxlm.main import run_command
from tests.data.stores import open_batches, prepare, raw_corpus, some_batches
from tests.helpers import sentences, word_tokenizer, write_jsonl, write_pair


@pytest.fixture
def raw(tmp_path):
    return raw_corpus(tmp_path / "raw")


@pytest.fixture
def made(raw, tmp_path):
    assert prepare(raw, tmp_path / "out", "--shard=0/1") == 0
    return tmp_path / "out.shards"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def times(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("*.bin")}


def test_any_number_of_shares_and_workers_gives_the_same_files_and_one_pairs_batches(raw, tmp_path, capsys):
    (raw / "part 2b.jsonl").write_text('{"text": ""}\n')
    assert prepare(raw, tmp_path / "pair") == 0
    assert prepare(raw, tmp_path / "one", "--shard=0/1", "--workers=2") == 0
    for share in (2, 6, 0, 1, 5, 4, 3):
        assert prepare(raw, tmp_path / "seven", f"--shard={share}/7") == 0
    assert "seven, in 6 shards, holds" in capsys.readouterr().out
    assert contents(tmp_path / "one.shards") == contents(tmp_path / "seven.shards")

    pairs = [read_shard(file.with_suffix("")) for file in sorted(tmp_path.glob("one.shards/*.idx"))]
    assert b"".join(shard.tokens[:].tobytes() for shard in pairs) == (tmp_path / "pair.bin").read_bytes()
    shutil.copytree(tmp_path / "one.shards", tmp_path / "moved" / "corpus")
    for name in ("one", "one.shards", "one.shards/*", "one.shards/*.idx", "moved"):
        np.testing.assert_array_equal(some_batches(tmp_path / name), some_batches(tmp_path / "pair"), name)


def test_conversations_keep_their_masks_and_many_small_files_share_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "ONE_FOR_EACH_FILE", 3)
    (tmp_path / "raw").mkdir()
    for number in range(8):
        turns = [[dict(role="user", content="?"), dict(role="assistant", content=x)] for x in sentences(9, number)]
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [dict(messages=each) for each in turns])
    assert prepare(tmp_path / "raw", tmp_path / "pair") == prepare(tmp_path / "raw", tmp_path / "a", "--shard=0/1") == 0
    assert len(list(tmp_path.glob("a.shards/*.mask"))) == 3
    np.testing.assert_array_equal(*(some_batches(tmp_path / name, seq_len=128) for name in ("a", "pair")))


def test_unfinished_shares_are_named(raw, tmp_path):
    assert prepare(raw, tmp_path / "out", "--shard=1/3") == 0
    for name in ("out", "out.shards", "out.shards/*", "out.shards/*.idx"):
        with pytest.raises(DataError, match=r"lacks 3 of 5 shards. Finish .* with --shard=0/3, --shard=2/3"):
            open_batches(tmp_path / name)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bad_record_is_named_and_its_mending_costs_no_finished_shard(raw, tmp_path, capsys, workers):
    (raw / "part 0.jsonl").write_text('{"text": "a"}\n{"text": \n')
    assert prepare(raw, tmp_path / "out", "--shard=0/1", f"--workers={workers}") == 2
    assert "part 0.jsonl, line 2 is not JSON" in capsys.readouterr().err
    before = {name: time for name, time in times(tmp_path / "out.shards").items() if name < "000005"}
    finished = {name for name in before if (tmp_path / "out.shards" / name).with_suffix(".idx").exists()}
    assert len(finished) >= 3
    assert prepare(raw, tmp_path / "out", "--shard=0/1", "--skip_bad_lines") == 0
    assert "Skipped 1 bad records" in capsys.readouterr().out
    assert all(times(tmp_path / "out.shards")[name] == before[name] for name in finished)
    assert open_batches(tmp_path / "out").usage()[0]["skipped"] == 1


def test_the_work_on_a_file_that_was_then_mended_is_cleared_up(raw, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm.data.store.prepare.SAVE_SECONDS", 0)
    monkeypatch.setattr("jaxlm.data.tokenize.encoding.GROUP_PARTS", 1)
    (raw / "part 0.jsonl").write_text('{"text": "a"}\n' * 5 + '{"text": \n')
    assert prepare(raw, tmp_path / "out", "--shard=0/5") == 2
    assert list(tmp_path.glob("out.shards/.*"))
    (raw / "part 0.jsonl").write_text('{"text": "a"}\n')
    monkeypatch.undo()
    assert prepare(raw, tmp_path / "out", "--shard=0/1") == 0
    assert not list(tmp_path.glob("out.shards/.*"))


def test_new_files_become_shards_after_the_old_ones_wherever_their_names_sort(raw, made, tmp_path, caplog):
    before = times(made)
    expected = some_batches(made)
    for name in ("a", "z"):
        write_jsonl(raw / f"{name}.jsonl", sentences(30))
    assert prepare(raw, tmp_path / "out", "--shard=0/2") == 0
    np.testing.assert_array_equal(some_batches(made), expected)
    assert "Shards are being added" in caplog.text
    assert prepare(raw, tmp_path / "out", "--shard=1/2") == 0
    assert len(times(made)) == 7 and before.items() <= times(made).items()
    plan = json.loads((made / "jaxlm-plan.json").read_text())["shards"]
    assert [os.path.basename(file)[0] for (file,) in plan.values()] == [*"pppppaz"]  # noqa: PTH119


def test_other_input_or_another_tokenizer_replaces_nothing_unasked(raw, made, tmp_path, capsys):
    before = contents(made)
    assert prepare(raw, tmp_path / "out", "--shard=1/2", f"--tokenizer={word_tokenizer(tmp_path, ['The'])}") == 2
    assert "was begun with another tokenizer (bytes)" in capsys.readouterr().err
    (raw / "part 1.jsonl").unlink()
    assert prepare(raw, tmp_path / "out", "--shard=0/1") == 2
    assert "part 1.jsonl is changed or left out" in capsys.readouterr().err
    assert prepare(raw, tmp_path / "out") == 2
    assert contents(made) == before
    assert prepare(raw, tmp_path / "out", "--shard=0/1", "--overwrite") == 0
    assert prepare(raw, tmp_path / "fresh", "--shard=0/1") == 0
    assert contents(made) == contents(tmp_path / "fresh.shards")


def test_rows_of_ids_are_isolated_though_they_do_not_finish_with_the_end_token(tmp_path):
    write_jsonl(tmp_path / "ids.jsonl", [dict(input_ids=[1, 256, 2, 3, 4])] * 40)
    assert prepare(tmp_path / "ids.jsonl", tmp_path / "out", "--shard=0/1") == 0
    for name in ("ids.jsonl", "out"):
        batch = open_batches(tmp_path / name).batch(0)
        np.testing.assert_array_equal(np.diff(batch["segment_ids"]), np.isin(batch["inputs"][:, :-1], (256, 4)))


def test_a_shard_of_another_corpus_is_named_and_made_again(raw, made, tmp_path):
    before = contents(made)
    assert prepare(raw / "part 4.jsonl", tmp_path / "other", "--shard=0/1") == 0
    for flags in ([], ["--overwrite"]):
        for file in made.glob("000000-*"):
            shutil.copyfile(next(tmp_path.glob(f"other.shards/000000-*{''.join(file.suffixes)}")), file)
        with pytest.raises(DataError, match="000000-"):
            open_batches(made)
        assert prepare(raw, tmp_path / "out", "--shard=0/1", *flags) == 0
        assert contents(made) == before


def test_a_share_with_part_of_the_input_does_not_finish_a_smaller_corpus(raw, tmp_path, capsys):
    assert prepare(raw, tmp_path / "out", "--shard=0/2") == 0
    before = contents(tmp_path / "out.shards")
    assert prepare(raw / "part [01].jsonl", tmp_path / "out", "--shard=1/2") == 2
    assert "part 4.jsonl is left out now" in capsys.readouterr().err
    assert contents(tmp_path / "out.shards") == before


def test_the_output_may_lie_among_the_input_and_be_named_by_its_folder(raw, made):
    assert prepare(raw, raw / "out", "--shard=0/3") == prepare(raw / "*", raw / "out.shards", "--shard=1/3") == 0
    expanded = map(str, sorted(raw.iterdir()))
    assert run_command(["prepare", *expanded, "--tokenizer=bytes", f"--out={raw}/out", "--shard=2/3"]) == 0
    assert contents(raw / "out.shards") == contents(made)
    shutil.rmtree(raw / "out.shards")
    assert prepare(raw, raw / "pair") == prepare(raw, raw / "pair") == 0


def test_shards_named_for_validation_are_held_out_of_their_folder(made, tmp_path):
    for name in ("corpus", "val"):
        shutil.copytree(made, tmp_path / "all" / f"{name}.shards")
    for held_out, name in ((False, "corpus.shards"), (True, "val.shards")):
        assert [file.parent.name for file in find_files(str(tmp_path / "all"), held_out)] == [name]


def test_a_wrong_field_fails_at_once_even_if_bad_records_are_skipped(raw, tmp_path, capsys):
    assert prepare(raw, tmp_path / "out", "--shard=0/2", "--text_field=txt", "--skip_bad_lines") == 2
    assert "part 0.jsonl, line 1 has no field 'txt'" in capsys.readouterr().err
    assert not (tmp_path / "out.shards").exists()


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (dict(title="a", story="b"), "has no obvious text field"),
        (dict(prompt="a", completion="b"), "is a conversation among plain texts"),
    ],
)
def test_a_file_unlike_the_others_is_named_before_any_shard_is_made(raw, tmp_path, capsys, record, said):
    write_jsonl(raw / "z.jsonl", [record])
    assert prepare(raw, tmp_path / "out", "--shard=0/1") == 2
    assert f"z.jsonl, line 1 {said}" in capsys.readouterr().err
    assert not times(tmp_path / "out.shards")


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    os.utime(file, (2**32, 2**32))


FAULTS = {
    "is missing": (lambda file: file.unlink(), []),
    "so it was cut short or changed": (lambda file: file.write_bytes(file.read_bytes()[:-2]), []),
    "(is damaged|do not match their checksum)": (flip, ["--overwrite"]),
}


@pytest.mark.parametrize("suffix", [".bin", ".idx", ".sums"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_short_or_changed_shard_is_named_at_the_start_and_made_again(raw, made, tmp_path, fault, suffix):
    before = contents(made)
    damage, flags = FAULTS[fault]
    damage(next(made.glob(f"000003-*{suffix}")))
    with pytest.raises(DataError, match=f"000003-.*{fault}"):
        open_batches(made)
    assert prepare(raw, tmp_path / "out", "--shard=0/1", *flags) == 0
    assert contents(made) == before


def test_a_later_format_is_refused(made):
    (made / "jaxlm-shards.json").write_text('{"format": 2}')
    with pytest.raises(DataError, match=r"has format 2.*Upgrade jaxlm"):
        open_batches(made)


@pytest.mark.parametrize("flag", ["--shard=3/3", "--shard=1", "--workers=2"])
def test_flags_that_name_no_share_are_refused(raw, tmp_path, flag, capsys):
    try:
        status = prepare(raw, tmp_path / "out", flag)
    except SystemExit as refusal:
        status = refusal.code
    assert status == 2 and "--shard" in capsys.readouterr().err


def test_open_files_are_bounded_and_one_that_changes_while_closed_is_named(tmp_path, monkeypatch):
    for number in range(60):
        write_pair(tmp_path / f"{number:02}", [[number + 1] * 16] * 2)
    expected = some_batches(tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (40, 40))
    before = psutil.Process().num_fds()
    batches = open_batches(tmp_path)
    np.testing.assert_array_equal(some_batches(tmp_path), expected)
    assert psutil.Process().num_fds() <= before + 10
    write_pair(tmp_path / "00", [[9] * 16] * 3)
    with pytest.raises(DataError, match=r"00.bin has changed since the run began"):
        batches.samples["train"][0]


@pytest.mark.parametrize("flags", [["--shard=0/1"], []], ids=["share", "pair"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_input_that_changes_while_it_is_read_gives_no_output(flags, is_remote, tmp_path, monkeypatch, capsys):
    url = f"memory://{tmp_path.name}/a.txt" if is_remote else str(tmp_path / "a.txt")
    files, _ = fsspec.url_to_fs(url)
    files.pipe_file(url, b"old text")
    encode = Encoder.encode

    def encode_and_replace(*args):
        files.pipe_file(url, b"newer text")
        return encode(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "encode", encode_and_replace)
        assert prepare(url, tmp_path / "out", *flags) == 2
    assert "a.txt changed while it was read" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.idx"))
    assert prepare(url, tmp_path / "out", *flags) == 0
    (index,) = tmp_path.rglob("*.idx")
    assert read_shard(index.with_suffix("")).tokens[:].tolist() == [*b"newer text", 256]


def test_input_that_changes_between_the_plan_and_its_turn_gets_no_shard(tmp_path, monkeypatch, capsys):
    file = write_jsonl(tmp_path / "a.jsonl", ["old"])
    monkeypatch.setattr(shares, "check_first_records", lambda *args: write_jsonl(file, ["newer"]))
    assert prepare(file, tmp_path / "out", "--shard=0/1") == 2
    assert "a.jsonl changed" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.idx"))
