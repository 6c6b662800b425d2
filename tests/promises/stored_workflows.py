"""Stores what branches, sweeps, averages, LoRA, DPO and distillation leave on disk, with what it should give.

python -m tests.promises.stored_workflows tests/promises/workflows_N
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from tests.families import weights_of
from tests.promises.stored_runs import COMMON, compared_metrics, forget_paths, run, write_inputs

RUNS = {
    "base": {"optimizer.ema_decay": 0.5},
    "branch": {"optimizer.ema_decay": 0.5, "train.branch_from": "base/checkpoints/2", "optimizer.lr": 0.01},
    "lora": {"train.init_from": "mean", "lora.rank": 2, "lora.unfrozen": "final_norm"},
    "dpo": {"train.init_from": "mean", "objective": "dpo", "data.train": "pairs.jsonl"},
    "student": {"distill.teacher": "mean"},
}
STOPS = dict.fromkeys(RUNS, 2) | {"branch": 3}
MODELS = ("base/ema", "mean", "lora", "dpo")


def flags(keys):
    return ["--config=quickstart", *(f"--config.{key}={x}" for key, x in (COMMON | keys).items())]


SWEEP = ["sweep", *flags({}), "--workdir=sweep", "--over=optimizer.lr=0.01,0.02", "--json"]


def norm_of(model):
    return float(np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in weights_of(model).values())))


def store(out):
    expected = {}
    out.mkdir()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs()
        pairs = (json.dumps(dict(prompt=f"{i}?", chosen=f"{i * i}.", rejected="No.")) + "\n" for i in range(20))
        Path("pairs.jsonl").write_text("".join(pairs))
        for name, keys in RUNS.items():
            run("train", *flags(keys), "--workdir=whole")
            expected[name] = compared_metrics("whole")
            shutil.rmtree("whole")
            run("train", *flags(keys), f"--workdir={name}", f"--config.train.stop_at={STOPS[name]}")
            if name == "base":
                run("average", "base", "base/ema", "--out=mean")
        run(*SWEEP)
        for workdir in (*map(Path, RUNS), *Path("sweep").glob("lr=*")):
            for older in sorted(workdir.glob("checkpoints/*"), key=lambda path: int(path.name))[:-1]:
                shutil.rmtree(older)
            forget_paths(workdir)
        for unused in (*Path().glob("chat.*"), Path("squad.json"), Path("sweep/report.html")):
            unused.unlink()
        shutil.rmtree("images")
        norms = {model: norm_of(model) for model in MODELS}
        with tarfile.open(out / "stored.tar.xz", "w:xz") as archive:
            archive.add(".", filter=lambda member: member.replace(uname="", gname="", deep=False))
    (out / "values.json").write_text(json.dumps({"metrics": expected, "norms": norms}) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
