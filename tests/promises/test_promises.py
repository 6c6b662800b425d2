"""Programs written against a release keep working, and what it stored keeps opening."""

import json
import shutil

import numpy as np
import pytest

from jaxlm.cli.commands import COMMANDS
from jaxlm.data.formats.files import find_files
from jaxlm.data.store.opening import open_shards
from jaxlm.main import run_command
from tests.helpers import long_but_for, rows
from tests.promises.record import HERE, TRAIN, surface
from tests.promises.stored_runs import RUNS, compared_metrics, train_flags

RESUMED_IN_CI = ("adamw_groups", "muon", "frozen", "fp8", "chat", "retrieval")


def test_nothing_public_has_gone_and_all_of_it_is_recorded():
    recorded, now = set((HERE / "surface.txt").read_text().splitlines()), set(surface())
    assert not recorded - now, "a release promised these"
    assert not now - recorded, "run python -m tests.promises.record"


@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("name", sorted(file.parent.name for file in HERE.glob("*/expected.json")))
def test_a_stored_run_resumes_on_its_stored_data_and_a_stored_index_answers(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(folder := shutil.copytree(HERE / name, tmp_path / name))
    expected = json.loads((folder / "expected.json").read_text())
    assert run_command(["verify", "run"]) == 0
    assert run_command([*TRAIN, "--workdir=run"]) == 0
    assert [row["step"] for row in rows("run", "event")] == [2, 2]  # it stopped there, and resumed there
    assert [row["loss"] for row in rows("run")] == pytest.approx(expected["losses"], abs=1e-5)
    capsys.readouterr()
    assert run_command(["search", "--index=index", "--query=Heron", "--top_k=20", "--json"]) == 0
    passages = json.loads(capsys.readouterr().out)["results"][0]["passages"]
    assert [passage["score"] for passage in passages] == pytest.approx(expected["scores"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("archive", HERE.glob("*/runs.tar.xz"), ids=lambda file: file.parent.name)
@pytest.mark.parametrize("name", long_but_for(RUNS, *map(list(RUNS).index, RESUMED_IN_CI)))
def test_a_stored_run_of_each_kind_goes_on_as_its_release_did(archive, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(archive, filter="data")
    shutil.move(name, "run")  # a folder named `chat` would clash with the corpus of that name
    assert run_command([*train_flags(name), "--workdir=run"]) == 0
    expected = json.loads(archive.with_name("runs.json").read_text())[name]
    # FP8 rounds its operands, so another order of sums may tip one over.
    np.testing.assert_allclose(compared_metrics("run"), expected, rtol=1e-3 if name == "fp8" else 1e-5)
    assert [row["step"] for row in rows("run", "event")] == [2, 2]
    assert rows("run")[0].keys() <= rows("run")[-1].keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        run_command([command, "--help"])
    assert f"Example:\n  jaxlm {command} " in capsys.readouterr().out


def test_stored_shards_give_their_tokens():
    shards = open_shards(find_files(str(HERE / "shards_1")))
    assert [shard.tokens[:].tolist() for shard in shards] == [[*b"one", 256, *b"two", 256], [*b"three", 256]]
