"""A new run stays out of folders that hold a saved model."""

import shutil

import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.main import run_command
from jaxlm.pretrained.average import average
from jaxlm.training.workdir import check_workdir
from tests.helpers import ROOT, flags, tiny

RELEASED = ROOT / "tests/promises/format_1/run"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    average([str(RELEASED)], folder / "mean")
    assert run_command(["export", f"--model={RELEASED}", f"--out={folder}/export"]) == 0
    shutil.copytree(next(RELEASED.glob("checkpoints/[0-9]*")), folder / "checkpoint")
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("mean", "is a checkpoint or an average"),
        ("checkpoint", "is a checkpoint or an average"),
        ("checkpoint/state/new", "lies in .*checkpoint, a checkpoint"),
        ("export", "holds a Hugging Face model"),
    ],
)
def test_a_run_is_refused_there_and_the_model_stays_as_it_is(name, said, models):
    before = contents(models)
    with pytest.raises(jaxlm.DataError, match=said):
        jaxlm.train(tiny(), models / name)
    assert run_command(["train", *flags(), f"--workdir={models / name}"]) == 2
    assert contents(models) == before


def test_a_sweep_is_refused_in_a_checkpoint(models, capsys):
    before = contents(models)
    assert run_command(["sweep", *flags(), "--over=train.seed=1,2", f"--workdir={models}/checkpoint"]) == 2
    assert "a checkpoint or an average" in capsys.readouterr().err
    assert contents(models) == before


def test_other_tools_files_of_the_same_names_are_no_obstacle(tmp_path):
    for name in ("sweep.json", "checkpoint.json", "config.json"):
        (tmp_path / name).write_text('{"method": "grid"}')
    assert check_workdir(parse_config(tiny()), tmp_path) is None
