"""The time of a sweep of 8 rates, over that of its steps and one compile.

    python benchmarks/sweep.py [--steps=N] [--config.KEY=VALUE ...]

It times the whole command on `quickstart`, with empty caches. The compile that counts is that of the first member's
train step. All else counts against the sweep: the imports, tokenizing, the programs that initialise and evaluate, each
member's evaluation and checkpoint, and the report. That cost is fixed, so the ratio falls as the members get longer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RATES = "1e-4,3e-4,6e-4,1e-3,2e-3,4e-3,8e-3,1.6e-2"
TARGET = 1.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=80, help="of each member")
    args, overrides = parser.parse_known_args()
    settings = {"train.steps": args.steps, "schedule.warmup_steps": args.steps // 10, "eval.batches": 2}
    command = [sys.executable, "-m", "jaxlm", "sweep", "--config=quickstart", f"--over=optimizer.lr={RATES}", "--json"]
    command += [f"--config.{key}={value}" for key, value in settings.items()] + overrides
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAXLM_CACHE": f"{folder}/cache"}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        began = time.monotonic()
        done = subprocess.run([*command, f"--workdir={folder}/sweep"], env=environment, capture_output=True, text=True)
        total = time.monotonic() - began
        if done.returncode:
            sys.exit(done.stderr)
        runs = sorted(json.loads(done.stdout)["runs"], key=lambda run: run["overrides"]["optimizer.lr"])
        first, *later = (json.loads(Path(run["workdir"], "time.json").read_text())["seconds"] for run in runs)
    steps = sum(member["steps"] for member in (first, *later))
    each_later = {part: sum(member[part] for member in later) / len(later) for part in first}
    figures = {
        "ratio": round(total / (steps + first["compile"]), 3),
        "target": TARGET,
        "seconds": round(total, 1),
        "steps": round(steps, 1),
        "one_compile": round(first["compile"], 1),
        "first_member": {part: round(x, 2) for part, x in first.items()},
        "each_later_member": {part: round(x, 2) for part, x in each_later.items()},
        "imports_checks_and_report": round(total - sum(sum(member.values()) for member in (first, *later)), 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
