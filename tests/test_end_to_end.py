"""Whole runs, as a user starts them."""

import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, environment, python, rows

pytestmark = pytest.mark.slow


def test_quickstart_from_a_wheel_reaches_2_3_bits_per_byte(tmp_path):
    python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/jaxlm/configs/d1536_L16.py").is_file()
    command = [sys.executable, "-m", "jaxlm.main", "--config=quickstart"]
    subprocess.run(command, cwd=tmp_path, env=environment() | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert rows(tmp_path / "runs/quickstart", "eval_loss")[-1]["eval_bits_per_byte"] <= 2.3


def test_prose_is_learnt_through_the_gpt2_tokenizer(shared, tmp_path):
    data = [f"--config.data.train={shared}/data/prose", "--config.data.tokenizer=openai-community/gpt2"]
    sizes = ["--config.train.steps=100", "--config.train.global_batch=4", "--config.eval.batches=4"]
    python("-m", "jaxlm.main", "--config=quickstart", *data, *sizes, f"--workdir={tmp_path}")
    assert rows(tmp_path)[0]["loss"] > 10.5
    assert rows(tmp_path, "eval_loss")[-1]["eval_loss"] < 6.5
