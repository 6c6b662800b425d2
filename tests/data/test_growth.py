"""Shards that are added to a source between restarts."""

import collections
import dataclasses
import json
import shutil
import uuid

import fsspec
import numpy as np
import pytest

import jaxlm
from benchmarks.processes import Trainers
from jaxlm.base.errors import DataError
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.run_folder import config_json, write_record
from jaxlm.config.load import parse_config
from jaxlm.data.sampling.ahead import is_remote
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.generations import Generations
from jaxlm.data.sampling.sources import open_sources
from jaxlm.main import run_command
from jaxlm.training.resume import Changes
from tests.data.stores import prepare, raw_corpus
from tests.helpers import assert_close, flags, rows, sentences, tiny, training_batches, write_jsonl, write_pair


def add(folder, name, numbers):
    """Each number fills one document and one window of 4 tokens. The last document's extra token is only a target."""
    folder.mkdir(exist_ok=True)
    documents = [[number] * 4 for number in numbers]
    documents[-1].append(numbers[-1])
    write_pair(folder / name, documents)


def remove(folder, name):
    for file in folder.glob(f"{name}.*"):
        file.unlink()


class Run:
    """A run's data alone: the starts of `prepare_run`, with batches of two and no model."""

    def __init__(self, folder):
        self.folder = folder
        self.saved = None
        self.seen = []

    def start(self, steps=0, train=(), data=(), **sections):
        """The numbers in the rows of that many more steps. It saves after them."""
        source = dict(train="builtin" if "mixture" in data else str(self.folder / "shards"), seq_len=4)
        train = dict(global_batch=2, steps=500) | dict(train)
        asked = parse_config(tiny(data=source | dict(data), train=train, **sections))
        config = complete_config(asked)
        self.sources = open_sources(config)
        self.changes = changes = self.saved and Changes(self.saved, config, self.folder)
        counts_epochs = asked.train.steps is None
        shards = changes.find_added_shards(self.sources, counts_epochs) if changes else Generations(self.sources, {})
        self.batches = batches = TrainingBatches(self.sources)
        history = changes.continued_history(batches) if changes else History("run")
        history.shards = shards.record(batches.identities)
        start = self.saved["step"] if self.saved else 0
        seen = [int(x) for step in range(start, start + steps) for x in batches.batch(step)["inputs"][:, 0]]
        self.seen += seen
        record = dict(data=batches.identities, history=dataclasses.asdict(history), reading=2)
        write_record(self.folder, config, record)
        saved = dict(step=start + steps, used=batches.used(start + steps), config=config_json(config))
        self.saved = json.loads(json.dumps(record | saved | dict(asked=saved["config"])))
        return seen


@pytest.fixture
def shards(tmp_path):
    add(tmp_path / "shards", "m", range(20))
    return tmp_path / "shards"


@pytest.fixture
def run(tmp_path, shards):
    return Run(tmp_path)


def inspected(workdir, step, capsys):
    capsys.readouterr()
    assert run_command(["inspect", f"--workdir={workdir}", f"--step={step}", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["rows"]


@pytest.mark.parametrize("steps", [0, 3, 10, 13])
def test_the_rest_of_the_epoch_is_its_unread_samples_and_the_new_ones_and_later_epochs_have_all(run, shards, steps):
    before = run.start(steps)
    add(shards, "a", range(20, 32))
    unread = set(range(20)) - set(before[20:] or before)
    rest = run.start(len(unread) // 2 + 6)
    assert sorted(rest) == sorted({*unread, *range(20, 32)}) != rest
    second, third = run.start(16), run.start(16)
    assert sorted(second) == sorted(third) == list(range(32))
    assert second != third


def test_growths_compose_whatever_the_names_and_restarts_between_them_change_nothing(run, shards, tmp_path):
    again = Run(tmp_path)
    for name, numbers in (("z", range(20, 30)), ("a", range(30, 34)), ("n", range(34, 50))):
        run.start(4)
        again.start(1), again.start(3)
        add(shards, name, numbers)
    run.start(38)
    again.start(2)
    shutil.move(shards, tmp_path / "moved")
    again.start(36, data=dict(train=str(tmp_path / "moved")))
    assert sorted(run.seen[:50]) == sorted(run.seen[50:]) == list(range(50))
    assert again.seen == run.seen


def test_a_source_that_does_not_grow_gives_the_batches_of_a_run_that_never_stopped(run, shards):
    add(shards, "a", range(20, 30))
    run.start(7), run.start(20)
    unbroken = training_batches(tiny(data=dict(train=str(shards), seq_len=4), train=dict(global_batch=2)))
    assert run.seen == [x for step in range(27) for x in unbroken.batch(step)["inputs"][:, 0]]
    assert run.changes.added == []


def test_without_a_shuffle_the_new_samples_follow_the_old(run, shards):
    run.start(2, data=dict(shuffle=False))
    add(shards, "a", range(20, 24))
    run.start(22, data=dict(shuffle=False))
    assert run.seen == [*range(24), *range(24)]


def test_a_shard_too_short_for_a_sample_changes_no_epoch(run, shards):
    run.start(10)
    write_pair(shards / "a", [[99, 99]])
    assert sorted(run.start(10)) == list(range(20))


def test_the_held_out_part_stays_what_it_was_and_is_never_trained_on(run, shards):
    data = dict(split="3,1")
    run.start(2, data=data)
    held_out = [sample["inputs"][0] for sample in map(run.sources.held_out()["train"].__getitem__, range(5))]
    add(shards, "a", range(20, 40))
    add(shards, "z", [40])
    run.start(50, data=data)
    after = run.sources.held_out()["train"]
    assert [after[i]["inputs"][0] for i in range(len(after))] == held_out == list(range(15, 20))
    assert set(run.seen) - {39, 40} == {*range(14), *range(20, 39)}  # the last window of each part lacks its target
    with pytest.raises(DataError, match=r"data\.split was '3,1'"):
        run.start(data=dict(split="1,1"))


def test_each_source_of_a_mixture_and_of_a_later_stage_grows_by_itself(run, shards, tmp_path):
    add(tmp_path / "other", "m", range(100, 110))
    add(tmp_path / "late", "m", range(200, 204))
    mixture = [dict(name=name, path=str(tmp_path / name), weight=1) for name in ("shards", "other")]
    late = [mixture[0], dict(name="late", path=str(tmp_path / "late"), weight=1)]
    stages = [dict(name="first", steps=16), dict(name="second", steps=10, data=dict(mixture=late))]
    settings = dict(data=dict(mixture=mixture), stages=stages, train=dict(steps=None))
    run.start(5, **settings)
    add(tmp_path / "other", "a", range(110, 116))
    add(tmp_path / "late", "a", range(204, 210))
    run.start(13, **settings)
    add(shards, "a", range(20, 26))
    run.start(8, **settings)
    assert sorted(run.seen) == [*range(26), *range(100, 116), *range(200, 210)]


def test_of_two_sources_with_the_same_tokens_one_may_grow(run, shards, tmp_path):
    shutil.copytree(shards, tmp_path / "twin")
    data = dict(mixture=[dict(name=name, path=str(tmp_path / name), weight=1) for name in ("shards", "twin")])
    run.start(5, data=data)
    add(shards, "a", range(20, 24))
    run.start(19, data=data)
    assert sorted(run.seen[::2]) == list(range(24))
    assert sorted(run.seen[1::2][:20]) == list(range(20))


def test_conversations_are_packed_by_generation_and_each_is_read_once(tmp_path):
    def add_chats(name, answers):
        file = write_jsonl(tmp_path / "chat.jsonl", [dict(prompt="q", completion=answer) for answer in answers])
        assert prepare(file, tmp_path / "shards" / name) == 0

    run = Run(tmp_path)
    add_chats("m", "ABCDEF")
    run.start(1, data=dict(seq_len=32))
    add_chats("a", "GHIJ")
    run.start(data=dict(seq_len=32))
    targets = np.concatenate([run.batches.batch(step)["targets"].ravel() for step in range(5)])
    counts = collections.Counter(chr(token) for token in targets)
    assert [counts[letter] for letter in "ABCDEFGHIJ"] == [1] * 10
    assert run.batches.usage()[0]["conversations"] == 10


def test_a_manifest_in_a_store_grows_as_a_local_one_does_and_is_still_read_ahead(tmp_path):
    raw = raw_corpus(tmp_path / "raw", files=2, records=5)
    url = f"memory://{uuid.uuid4().hex}"
    runs = {f"{tmp_path}/out/corpus": Run(tmp_path), f"{url}/corpus": Run(tmp_path)}
    for name in ("m", "a"):
        write_jsonl(raw / f"{name}.jsonl", [name * 50])
        assert prepare(raw, tmp_path / "out/corpus", "--shard=0/1") == 0
        fsspec.filesystem("memory").put(f"{tmp_path}/out/", url, recursive=True)
        for path, run in runs.items():
            run.start(30, data=dict(train=path))
    local, remote = runs.values()
    assert "has gained 1 shard, with 51 tokens" in remote.changes.added[0]
    assert remote.seen == local.seen
    assert is_remote(remote.batches.samples["train"])


def test_inspect_shows_every_earlier_step_through_growths_and_a_new_seed(run, shards, tmp_path, capsys):
    run.start(3)
    add(shards, "a", range(20, 24))
    run.start(10)
    add(shards, "z", range(24, 28))
    run.start(3, train=dict(seed=5))
    add(shards, "b", range(28, 32))  # which the run has not met
    shown = [row for step in range(1, 17) for row in inspected(tmp_path, step, capsys)]
    assert [row["inputs"][0] for row in shown] == run.seen
    assert [row["epoch"] for row in shown] == [0] * 24 + [1] * 8


@pytest.mark.parametrize("name", ["m", "a"])
def test_a_removed_or_changed_shard_is_refused_and_counted(run, shards, name):
    run.start(2)
    add(shards, "a", range(20, 24))
    run.start(2)
    assert run.changes.added == [f"{shards} has gained 1 shard, with 17 tokens: {shards}/a.bin"]
    remove(shards, name)
    with pytest.raises(DataError, match=r"other tokens.*cannot find 1 of its 2 shards unchanged\.$"):
        run.start()
    add(shards, name, range(50, 54))
    with pytest.raises(DataError, match=rf"cannot find 1 of its 2 shards unchanged\. It does not know .*/{name}\.bin"):
        run.start()
    remove(shards, name)
    left = range(20) if name == "a" else range(20, 24)
    assert sorted(run.start(len(left) // 2, resume=dict(accept=("data",)))) == list(left)


def test_an_order_that_is_replayed_cannot_grow(run, shards):
    run.start(2, data=dict(order="megatron"))
    add(shards, "a", range(20, 24))
    with pytest.raises(DataError, match=r"data\.order \(megatron\) shuffles the whole run"):
        run.start(data=dict(order="megatron"))


def test_a_length_in_epochs_must_become_one_in_samples(run, shards):
    run.start(2, train=dict(steps=None, epochs=2))
    add(shards, "a", range(20, 24))
    with pytest.raises(DataError, match=r"set train\.samples=40 in its place"):
        run.start(train=dict(steps=None, epochs=2))
    run.start(10, train=dict(steps=None, samples=40))
    assert sorted(run.seen) == list(range(24))


def test_a_checkpoint_that_lists_no_shards_resumes_and_can_grow_after_its_next_save(run, shards):
    run.start(2)
    del run.saved["history"]["shards"]
    add(shards, "a", range(20, 24))
    with pytest.raises(DataError, match="lists no shards"):
        run.start()
    remove(shards, "a")
    run.start(2)
    add(shards, "a", range(20, 24))
    run.start(8)
    assert sorted(run.seen) == list(range(24))


def test_raw_files_cannot_grow(tmp_path):
    run = Run(tmp_path)
    (tmp_path / "shards").mkdir()
    write_jsonl(tmp_path / "shards/a.jsonl", sentences(3))
    run.start(1, data=dict(tokenizer="bytes"))
    write_jsonl(tmp_path / "shards/b.jsonl", sentences(3, seed=1))
    with pytest.raises(DataError, match="Raw files cannot be added"):
        run.start(data=dict(tokenizer="bytes"))


@pytest.mark.long
@pytest.mark.usefixtures("two_devices")
def test_a_run_says_what_it_gained_and_rolls_back_past_a_growth(shards, tmp_path, monkeypatch, capsys):
    def train(stop_at):
        settings = dict(model=dict(layers=1), data=dict(train=str(shards), seq_len=4), eval=dict(every=0))
        train = dict(global_batch=2, steps=30, stop_at=stop_at)
        guards = dict(rollback_after=1)
        jaxlm.train(tiny(**settings, train=train, checkpoint=dict(every=2, keep=None), guards=guards), tmp_path / "run")

    def batch(self, step, rows=None, plain=TrainingBatches.batch):
        result = plain(self, step, rows)
        return result | {"weights": result["weights"] * np.nan} if self.schedule.rows(step)[0][1] == 8 else result

    train(4)
    add(shards, "a", range(20, 30))
    with monkeypatch.context() as patch:
        patch.setattr(TrainingBatches, "batch", batch)
        patch.setattr("jaxlm.training.rollback.choose_checkpoint", lambda recovery, *_: recovery.newest_whole([2]))
        train(6)
    add(shards, "z", range(30, 40))
    train(8)
    events = rows(tmp_path / "run", "event")
    (rollback,) = (row for row in events if row["event"] == "rollback")
    assert rollback["step"] == 2
    resume = rows(tmp_path / "run", "changes")[-1]
    assert f"{shards} has gained 1 shard, with 41 tokens: {shards}/z.bin" in resume["changes"]
    steps = 20 - rollback["passed_over"]
    shown = [row for step in range(1, steps + 2) for row in inspected(tmp_path / "run", step, capsys)]
    assert len({row["inputs"][0] for row in shown[:-2]}) == 2 * steps
    assert [row["epoch"] for row in shown[-3:]] == [0, 1, 1]


@pytest.mark.long
@pytest.mark.slow
def test_two_processes_grow_as_one_does(shards, tmp_path):
    data = dict(train=shards, seq_len=4, split="3,1")
    command = flags(model=dict(layers=1), data=data, train=dict(global_batch=4), eval=dict(every=2))
    assert Trainers(tmp_path / "one", [*command, "--config.train.stop_at=2"]).wait() == [0]
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    add(shards, "a", range(20, 30))
    for name, count in (("one", 1), ("two", 2)):
        run = Trainers(tmp_path / name, command, count)
        assert run.wait() == [0] * count, run.said()
        assert "has gained 1 shard" in run.said()
    for key in ("loss", "eval_loss"):
        assert_close(*([row[key] for row in rows(tmp_path / name, key)] for name in ("two", "one")), 1e-4)
