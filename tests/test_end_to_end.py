"""Whole runs, as a user starts them."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.held_out import held_out_batches
from jaxlm.data.sampling.sources import open_sources
from tests.helpers import ROOT, environment, long_but_for, prepared, python, rows, stored_arrays

pytestmark = pytest.mark.slow


def bits_by_counting_pairs(workdir, config):
    """What a table of how often each byte follows another reaches, on the very bytes that the run is evaluated on.

    It counts the held-out text too, which only helps it, and leaves no pair unseen.
    """
    texts = (json.loads(line)["text"] for line in (workdir / "builtin.jsonl").read_text().splitlines())
    tokens = np.concatenate([np.append(np.frombuffer(text.encode(), np.uint8), 256) for text in texts])
    counts = np.bincount(257 * tokens[:-1] + tokens[1:], minlength=257**2).reshape(257, 257)
    (batches,) = held_out_batches(open_sources(complete_config(parse_config(config)))).values()
    pairs = [(batch["inputs"][batch["weights"] > 0], batch["targets"][batch["weights"] > 0]) for batch in batches]
    inputs, targets = np.concatenate(pairs, axis=1)
    return -np.log2(counts[inputs, targets] / counts.sum(axis=1)[inputs]).mean()


SHORTENED = {"train.steps": 200, "train.global_batch": 8, "data.seq_len": 64, "optimizer.lr": 2e-3}


@pytest.mark.parametrize("changes", long_but_for([SHORTENED, {}], 0), ids=["shortened", "whole"])
def test_quickstart_from_a_wheel_learns_more_than_pairs_of_bytes_tell(changes, tmp_path):
    python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/jaxlm/configs/d1536_L16.py").is_file()
    command = [sys.executable, "-m", "jaxlm.main", "--config=quickstart"]
    command += [f"--config.{key}={value}" for key, value in changes.items()]
    subprocess.run(command, cwd=tmp_path, env=environment() | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    workdir = tmp_path / "runs/quickstart"
    bits = rows(workdir, "eval_loss")[-1]["eval_bits_per_byte"]
    assert bits < bits_by_counting_pairs(workdir, jaxlm.load_config("quickstart", changes))
    assert bits > 1, "a model this small does so well only if it sees its targets"
    assert changes or bits <= 2.3


@pytest.mark.long
def test_prose_is_learnt_through_the_gpt2_tokenizer(shared, tmp_path):
    data = [f"--config.data.train={shared}/data/prose", "--config.data.tokenizer=openai-community/gpt2"]
    sizes = ["--config.train.steps=250", "--config.train.global_batch=4", "--config.eval.batches=None"]
    python("-m", "jaxlm.main", "--config=quickstart", *data, *sizes, f"--workdir={tmp_path}")
    # To have learnt from context, it must beat the best guess from the frequencies in the training text alone.
    tokens = prepared(shared / "data/prose", "openai-community/gpt2").tokens[:]
    training, held_out = np.split(tokens, [round(0.98 * len(tokens))])
    counts = np.bincount(training, minlength=50_257) + 1
    by_frequency = -np.log(counts[held_out] / counts.sum()).mean()
    assert rows(tmp_path, "eval_loss")[-1]["eval_loss"] < by_frequency - 0.2


@pytest.mark.long
def test_staged_adamw_learns_prose_then_maths_then_chat_and_resumes_at_each_edge(shared, tmp_path):
    sources = dict(pretraining="prose", domain_adaptation="maths", instruction_tuning="instruct/gsm8k_messages.jsonl")
    sizes = {"model.width": 64, "model.heads": 2, "model.layers": 2, "model.vocab_size": None, "data.seq_len": 512}
    sizes |= {"train.global_batch": 4, "train.micro_batch": 2, "train.log_every": 1, "eval.batches": 4}
    sizes |= {"data.tokenizer": "bytes", "data.split": "98,2", "optimizer.lr": 3e-3, "schedule.warmup_steps": 5}
    sizes |= {"stages.1.lr": 1e-3, "stages.2.lr": 1e-3, "stages.2.schedule.warmup_steps": 5}
    for i, path in enumerate(sources.values()):
        sizes |= {f"stages.{i}.steps": 40, f"stages.{i}.data.train": shared / "data" / path}
    command = [
        "-m",
        "jaxlm.main",
        "--config=staged_adamw",
        *(f"--config.{key}={value}" for key, value in sizes.items()),
    ]
    assert "conversations are cut" in python(*command, f"--workdir={tmp_path}/whole").stdout
    before = {f"eval_loss/{name}": rows(tmp_path / "whole")[0]["loss"] for name in sources}
    for name, after in zip(sources, rows(tmp_path / "whole", "eval_loss"), strict=True):
        assert after[f"eval_loss/{name}"] < before[f"eval_loss/{name}"] - 0.02
        before = after
    for stop in (40, 80, None):
        python(*command, f"--workdir={tmp_path}/broken", f"--config.train.stop_at={stop}")
    assert [row["loss"] for row in rows(tmp_path / "broken")] == [row["loss"] for row in rows(tmp_path / "whole")]
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 120), stored_arrays(tmp_path / "whole", 120))


def test_the_worked_example_runs_as_it_is_written(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/example.md").read_text(), re.DOTALL))
    variables = environment() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "exit status 75" in result.stdout and "Time so far" in result.stdout
    log = rows(tmp_path / "runs/example")
    assert log[-1]["step"] == 200 and log[-1]["loss"] < log[0]["loss"] - 2
    best = json.loads((tmp_path / "rates.json").read_text())["runs"][0]
    assert log[-1]["lr"] == pytest.approx(best["overrides"]["optimizer.lr"])
    constant, cooled = (rows(tmp_path / "runs" / name, "eval_loss")[-1] for name in ("example", "cool"))
    assert cooled["step"] == 250 and cooled["eval_loss"] < constant["eval_loss"]
    assert rows(tmp_path / "runs/dpo", "eval_loss")[-1]["eval_accuracy"] == 1 and "\nGladly!\n" in result.stdout
    assert [row["event"] for row in rows(tmp_path / "runs/example", "event")] == ["stop", "resume"]
    assert all(
        (tmp_path / name).stat().st_size > 10**5
        for name in ("example.html", "runs/example/report.html", "exports/example/model.safetensors")
    )
