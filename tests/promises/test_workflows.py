"""Stored branches, sweeps, averages and adapted runs keep opening. They were written in a folder that is gone."""

import json
import shutil

import numpy as np
import pytest

from jaxlm.main import run_command
from tests.promises.record import HERE
from tests.promises.stored_runs import compared_metrics
from tests.promises.stored_workflows import MODELS, RUNS, SWEEP, flags, norm_of

pytestmark = pytest.mark.usefixtures("two_devices")


@pytest.fixture(params=sorted(HERE.glob("workflows_*")), ids=lambda folder: folder.name)
def values(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(request.param / "stored.tar.xz", filter="data")
    return json.loads((request.param / "values.json").read_text())


def test_stored_models_give_their_weights_and_a_stored_sweep_its_ranking(values, capsys, tmp_path):
    assert {model: norm_of(model) for model in MODELS} == pytest.approx(values["norms"], rel=1e-6)
    logs = {file: file.read_bytes() for file in tmp_path.glob("sweep/*/metrics.jsonl")}
    assert run_command(SWEEP) == 0
    ranking = json.loads(capsys.readouterr().out)["runs"]
    assert [run["status"] for run in ranking] == ["finished"] * len(logs) == ["finished"] * 2
    assert logs == {file: file.read_bytes() for file in logs}


@pytest.mark.long
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_goes_on_as_its_release_did(values, name):
    assert run_command(["train", *flags(RUNS[name]), f"--workdir={name}"]) == 0
    np.testing.assert_allclose(compared_metrics(name), values["metrics"][name], rtol=1e-5)
