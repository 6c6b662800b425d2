"""The core stays small, and knows nothing of what is plugged into it."""

import json
import re

import pytest

from tests.helpers import ROOT, python

SOURCES = sorted((ROOT / "jaxlm").rglob("*.py"))
OUTSIDE_THE_CORE = r"jaxlm\.(importers|inference|pretrained|hf|monitor\.report|objectives\.(?!causal_lm)\w+)"
TRAIN = """
import json, sys
from jaxlm import main
from jaxlm.training import announce
announce.report_on = lambda workdir: None  # it comes once the run has ended
flags = ["--config.train.steps=1", "--config.eval.every=0", "--config.model.layers=1", "--config.data.train=synthetic"]
assert main.run_command(["train", "--config=quickstart", "--workdir=run", *flags]) == 0
print(json.dumps(list(sys.modules)))
"""


def files_with(pattern):
    return {str(file.relative_to(ROOT / "jaxlm")) for file in SOURCES if re.search(pattern, file.read_text())}


@pytest.mark.slow
def test_training_a_decoder_imports_nothing_of_encoders_importers_inference_or_reports(tmp_path):
    modules = json.loads(python("-c", TRAIN, cwd=tmp_path).stdout.splitlines()[-1])
    assert "jaxlm.step.update" in modules
    assert [name for name in modules if re.match(OUTSIDE_THE_CORE, name)] == []


def test_only_an_objectives_own_folder_and_the_importers_ask_which_objective_it_is():
    asking = files_with(r"objective (==|!=|in|not in) \(?(CAUSAL|MASKED|SPANS|RETRIEVAL|IMAGES|TEXT_ENC|\")")
    assert asking and all(name.startswith(("objectives/", "importers/", "config/bert.py")) for name in asking)


def test_the_step_and_the_optimizers_never_tell_a_parameters_kind_by_its_name():
    by_an_end = files_with(r'(endswith|startswith)\(\(?f?"[\w.]*(weight|bias|layers\.|head\.)')
    testing = by_an_end | files_with(r'"embedding" (not )?in name')
    assert testing and all(name.startswith(("hf/", "checkpoint/saved.py")) for name in testing)


def test_the_product_has_no_mocks():
    assert not files_with(r'unittest|\bmock\b(?!":)')  # but for the value of NeMo's data_impl
