"""Everything that needs a GPU, in under 10 minutes and with no network.

    python benchmarks/on_gpu.py [--out=DIR] [CONFIG ...]

It runs the GPU tests, then trains each rung of the ladder on synthetic data at its own micro-batch, one pass a step, on
all the GPUs here. It reports tokens/s, MFU and peak memory against `jaxlm plan`'s formula, and keeps a trace of the
first. What does not end before the deadline is reported as such.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LADDER = ("d1536_L16", "d1152_L12", "d2048_L21", "d1408_L15", "d1792_L18")
DEADLINE, TEST_SECONDS = 570, 180
WARM_UP, TIMED, TRACED = 5, 20, 2


def measure(name: str, workdir: Path, traced: bool) -> dict[str, Any]:
    import jaxlm
    from jaxlm.config.load import checked
    from jaxlm.parallel.process import all_devices
    from jaxlm.plan.memory import memory_bytes

    devices, config = all_devices(), jaxlm.load_config(name)
    per_device = config.train.micro_batch or config.train.global_batch
    config.train.update(global_batch=per_device * len(devices), stop_at=None, log_every=1)
    config.train.steps = WARM_UP + TIMED + (TRACED + 1) * traced
    config.trace.update(start=WARM_UP + TIMED + 2 if traced else None, steps=TRACED)
    config.data.train = "synthetic"
    config.checkpoint.every = config.eval.every = 0
    with contextlib.redirect_stdout(sys.stderr):
        jaxlm.train(config, workdir)
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()][WARM_UP:][:TIMED]
    return {
        "devices": f"{len(devices)} {devices[0].device_kind}",
        "tokens_per_second_per_device": statistics.median(row["tokens_per_second"] for row in rows) / len(devices),
        "mfu": statistics.median(row["mfu"] for row in rows) if "mfu" in rows[0] else None,
        "skipped_updates": rows[-1]["overflow_count"],
        "peak_bytes": (devices[0].memory_stats() or {}).get("peak_bytes_in_use"),
        "planned_bytes": memory_bytes(checked(json.loads((workdir / "config.json").read_text())), devices[0].platform),
    }


def attempt(command: list[str], seconds: float, env: dict[str, str]) -> tuple[bool, str]:
    """Each part has a process of its own, which gives its memory back and starts the peak from 0."""
    if seconds < 1:
        return False, "no time was left"
    try:
        done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return False, "it ran out of time"
    return done.returncode == 0, done.stdout.strip() or f"it failed with status {done.returncode}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", default=LADDER)
    parser.add_argument("--out", type=Path, default=Path("runs/on_gpu"))
    parser.add_argument("--measure", choices=("plain", "traced"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.configs[0], args.out, args.measure == "traced")))
        return 0

    end = time.monotonic() + DEADLINE
    args.out.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M-"), dir=args.out)).resolve()
    env = {"JAX_PLATFORMS": "cuda,cpu", **os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
    passed, said = attempt([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], TEST_SECONDS, env)
    print(said, file=sys.stderr)
    results: dict[str, Any] = {"tests": said.splitlines()[-1], "folder": str(out)}
    for i, name in enumerate(args.configs):
        flags = [f"--out={out / Path(name).stem}", f"--measure={'plain' if i else 'traced'}"]
        ended, said = attempt([sys.executable, __file__, name, *flags], end - time.monotonic(), env)
        results[name], passed = json.loads(said) if ended else said, passed and ended
        (out / "results.json").write_text(json.dumps(results, indent=1))
    print(json.dumps(results, indent=1))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
