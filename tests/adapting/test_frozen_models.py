"""A run outlives the checkpoint that its frozen weights came from."""

import errno
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from benchmarks.processes import Trainers
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.hf.peft.export import export_adapter
from jaxlm.pretrained.open import open_model
from tests.adapting.helpers import losses, starting_from, write_pairs
from tests.families import weights_of
from tests.helpers import assert_close, rows, stored_arrays
from tests.hf.test_hub import NEW, OLD, Hub, start_another_process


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


@pytest.mark.long
@pytest.mark.parametrize("every", [0, 2])
def test_a_rollback_reads_the_frozen_weights_again_even_from_a_pruned_base(every, base, tmp_path, monkeypatch):
    def batch(self, step, rows=None, plain=TrainingBatches.batch):
        result = plain(self, step, rows)
        if step != 2 or (tmp_path / "gone").exists():
            return result
        shutil.rmtree((tmp_path / "live").rename(tmp_path / "gone") / "checkpoints")
        return result | {"weights": result["weights"] * np.nan}

    pretrain(base, tmp_path / "live", 1)
    config = config_for(tmp_path / "live", 4, lora=dict(rank=2), guards=dict(rollback_after=1))
    config.checkpoint.update(every=every, extra_steps=(4,))
    jaxlm.train(config, tmp_path / "whole")
    monkeypatch.setattr(TrainingBatches, "batch", batch)
    jaxlm.train(config, tmp_path / "run")
    assert [row["step"] for row in rows(tmp_path / "run", "from_step")] == [every]
    assert losses(tmp_path / "run")[:every] == losses(tmp_path / "whole")[:every]
    frozen = ["embedding.weight", "final_norm.gain"]
    ours, theirs = weights_of(tmp_path / "run"), weights_of(tmp_path / "whole")
    assert_close([ours[name] for name in frozen], [theirs[name] for name in frozen], 0)


@pytest.mark.long
def test_two_processes_match_one_and_go_on_from_their_links(base, tmp_path):
    pretrain(base, tmp_path / "live", 1)
    config = config_for(tmp_path / "live", 4, lora=dict(rank=2), objective="dpo")
    config.data.train = write_pairs(tmp_path / "pairs.jsonl")
    config.data.seq_len = 16
    jaxlm.train(config, tmp_path / "one")
    command = [f"--config={tmp_path}/one/config.json", "--config.mesh.data=2", "--config.train.micro_batch=1"]
    run = Trainers(tmp_path / "two", [*command, "--config.train.stop_at=2"], 2)
    assert run.wait() == [0, 0], run.said()
    shutil.rmtree(tmp_path / "live")
    run = Trainers(tmp_path / "two", command, 2)
    assert run.wait() == [0, 0], run.said()
    assert_close(losses(tmp_path / "two"), losses(tmp_path / "one"), 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_adapter_on_the_hub_is_a_base_at_its_commit(is_mirror, base, tmp_path, serve_as_hub):
    jaxlm.train(config_for(base, lora=dict(rank=2)), tmp_path / "first")
    export_adapter(open_model(str(tmp_path / "first")), tmp_path / "adapter", "float32")
    server = serve_as_hub(Hub)
    server.commits = {OLD: {file.name: file.read_bytes() for file in (tmp_path / "adapter").iterdir()}, NEW: {}}
    server.refs = {"main": OLD}
    server.is_mirror = is_mirror
    assert_close(weights_of("me/adapter"), weights_of(tmp_path / "first"), 1e-6)

    jaxlm.train(config_for("me/adapter", lora=dict(rank=2)), tmp_path / "second")
    before = weights_of(tmp_path / "second")
    server.refs = {"main": NEW}
    start_another_process()
    assert_close(weights_of(tmp_path / "second"), before, 0)
    assert jaxlm.train(config_for("me/adapter", 3, lora=dict(rank=2)), tmp_path / "second")["step"] == 3
