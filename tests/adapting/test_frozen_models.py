"""A run outlives the checkpoint that its frozen weights came from."""

import errno
import re
import shutil
from pathlib import Path

import pytest

import jaxlm
from tests.adapting.helpers import losses, starting_from
from tests.families import weights_of
from tests.helpers import assert_close, stored_arrays


def config_for(source, steps=2, **changes):
    config = starting_from(source, data=dict(seq_len=8), train=dict(global_batch=2, steps=steps), **changes)
    config.checkpoint.keep = 1
    config.eval.every = 0
    return config


def pretrain(base, workdir, steps):
    jaxlm.train(config_for(base, steps, optimizer=dict(ema_decay=0.5)), workdir)


def test_a_lora_run_outlives_the_run_of_its_base(base, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("jaxlm.pretrained.recorded.warn_once", warnings.append)
    pretrain(base, tmp_path / "live", 1)
    jaxlm.train(config_for(tmp_path / "live", lora=dict(rank=2)), tmp_path / "lora")
    before = weights_of(tmp_path / "lora")
    files = [file for file in (tmp_path / "lora").glob("frozen/*/state/**/*") if file.is_file()]
    assert {file.stat().st_nlink for file in files} == {2}
    assert not any("optimizer" in file.parts for file in files)

    shutil.rmtree(tmp_path / "live")
    assert_close(weights_of(tmp_path / "lora"), before, 0)
    assert re.search("live/checkpoints/1 does not exist.*own links stand in for it", warnings[0])


@pytest.mark.long
def test_a_lora_run_resumes_after_its_base_is_pruned(base, tmp_path):
    pretrain(base, tmp_path / "live", 1)
    jaxlm.train(config_for(tmp_path / "live", lora=dict(rank=2)), tmp_path / "lora")
    pretrain(base, tmp_path / "live", 2)
    assert not (tmp_path / "live/checkpoints/1").exists()
    # Under another spelling the name now stands for step 2, which is not the base.
    assert jaxlm.train(config_for(f"{tmp_path}/./live", 3, lora=dict(rank=2)), tmp_path / "lora")["step"] == 3


@pytest.mark.long
@pytest.mark.parametrize("teacher", ["live/ema", "lora"])
def test_a_student_and_its_branch_outlive_the_teachers_folders(teacher, base, tmp_path):
    pretrain(base, tmp_path / "live", 2)
    jaxlm.train(config_for(tmp_path / "live", lora=dict(rank=2)), tmp_path / "lora")
    config = config_for(base, 4, distill=dict(teacher=str(tmp_path / teacher)))
    jaxlm.train(config, tmp_path / "whole")
    config.train.stop_at = 2
    jaxlm.train(config, tmp_path / "parent")
    for name in ("live", "lora"):
        shutil.rmtree(tmp_path / name)

    config.train.update(stop_at=3, branch_from=str(tmp_path / "parent"))
    jaxlm.train(config, tmp_path / "branch")
    shutil.rmtree(tmp_path / "parent")
    config.train.stop_at = None
    jaxlm.train(config, tmp_path / "branch")
    assert losses(tmp_path / "branch") == losses(tmp_path / "whole")[2:]
    assert_close(stored_arrays(tmp_path / "branch", 4), stored_arrays(tmp_path / "whole", 4), 0)


@pytest.mark.long
def test_a_run_that_cannot_link_says_so(base, tmp_path, monkeypatch):
    def across_file_systems(self, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    pretrain(base, tmp_path / "live", 1)
    monkeypatch.setattr(Path, "hardlink_to", across_file_systems)
    warnings = []
    monkeypatch.setattr("jaxlm.pretrained.linked.log.warning", warnings.append)
    jaxlm.train(config_for(tmp_path / "live", lora=dict(rank=2)), tmp_path / "lora")
    assert "cannot keep links to its files (Invalid cross-device link)" in "".join(warnings)
    assert not list((tmp_path / "lora").glob("frozen/*"))
