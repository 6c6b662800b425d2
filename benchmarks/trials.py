"""Does a run come through faults? Seeded trials on real processes and real files, and what the protection costs.

    python -m benchmarks.trials [--seed=N] [--count=50] [kills] [damage] [saving] [guards]

It exits with 1 if a trial fails. The mirror has its own, in mirror.py.
"""

import argparse
import collections
import json
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.processes import Trainers

SETTINGS = {
    "model": dict(width=32, layers=1, heads=2, residual_dropout=0.1),
    "data": dict(seq_len=32),
    "train": dict(global_batch=8, log_every=1),
    "guards": dict(window=5, spike_factor=1.05, plateau_patience=4, plateau_factor=0.9),  # they act, and have state
    "checkpoint": dict(every=3, keep=1),
    "eval": dict(every=0),
    "cluster": dict(start_timeout=10, peer_timeout=30),  # the longest that a survivor waits
}
STEPS_FOR_A_KILL = 5


def flags(steps: int) -> list[str]:
    keys = [f"--config.{section}.{key}={x}" for section, each in SETTINGS.items() for key, x in each.items()]
    return ["--config=quickstart", *keys, f"--config.train.steps={steps}"]


def result_of(workdir: Path) -> tuple[list[Any], dict[str, bytes]]:
    from jaxlm.forward.build import specs_of
    from jaxlm.pretrained.open import open_model

    rows, saved = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()), open_model(str(workdir))
    losses = [(row["step"], row["loss"], row["lr"]) for row in rows if "loss" in row]
    return losses, {name: x.tobytes() for name, x in saved.weights().read(specs_of(saved.model))}


def kills(folder: Path, rng: random.Random, count: int, processes: int) -> dict[str, Any]:
    """One in five comes while starting, two while a checkpoint is written or deleted, and two at any time after."""
    command, whole, broken = flags(STEPS_FOR_A_KILL * count + 10), folder / "whole", folder / "broken"
    unbroken = Trainers(whole, command, processes)
    if any(status != 0 for status in unbroken.wait(600)):
        sys.exit(unbroken.said())
    landed, faults = collections.Counter[str](), []
    while landed.total() < count:
        run, moment = Trainers(broken, command, processes), rng.choice(("start", "save", "save", "any", "any"))
        if moment == "start":
            time.sleep(rng.uniform(0, 2))
        else:
            run.until(lambda: "tokens/s" in run.said())  # noqa: B023
            if rng.random() < 0.5:  # or, where saves are slow, all the kills would fall on the same few steps
                before = set(broken.glob("checkpoints/*[0-9]"))
                run.until(lambda: set(broken.glob("checkpoints/*[0-9]")) - before)  # noqa: B023
            run.until(lambda: moment == "any" or any(broken.glob("checkpoints/*.partial")))  # noqa: B023
            time.sleep(rng.uniform(0, 0.6 if moment == "any" else 0.15))
        run.signal(rng.randrange(processes), signal.SIGKILL)
        statuses = run.wait(60)
        if -signal.SIGKILL in statuses:
            landed["saving" if any(broken.glob("checkpoints/*.partial")) and moment != "start" else "other"] += 1
            faults += ["a peer went on waiting"] * (None in statuses)
        elif set(statuses) == {0}:  # it ended first
            faults += ["another result"] * (result_of(broken) != result_of(whole))
            shutil.rmtree(broken)
        else:
            sys.exit(run.said())
    faults += ["the last start failed"] * (set(Trainers(broken, command, processes).wait(600)) != {0})
    faults += ["another result"] * (result_of(broken) != result_of(whole))
    return {"processes": processes, "kills": dict(landed), "faults": faults}


def spoil(checkpoint: Path, rng: random.Random) -> str:
    """Flips a bit of one file, cuts it or removes it, and says which."""
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    file = checkpoint / "checkpoint.json" if rng.random() < 0.2 else rng.choice(files)  # it alone vouches for itself
    content = bytearray(file.read_bytes())
    kind = rng.choice(("flip", "flip", "cut", "remove")) if content else "remove"
    if kind == "remove":
        file.unlink()
    else:
        place = rng.randrange(len(content))
        content[place] ^= 1 << rng.randrange(8)
        file.write_bytes(content[:place] if kind == "cut" else content)
    return f"{kind} {file.relative_to(checkpoint)}"


def damage(folder: Path, rng: random.Random, count: int) -> dict[str, Any]:
    """Each damaged checkpoint must be found, and the resume must restore the one before it, bit for bit."""
    import jax

    import jaxlm
    from jaxlm.checkpoint.recovery import Recovery
    from jaxlm.checkpoint.run_folder import read_record
    from jaxlm.checkpoint.store import CheckpointStore
    from jaxlm.step.state import StepPlan

    Trainers(folder / "saved", [*flags(6), "--config.checkpoint.keep=2"]).wait()
    config = read_record(folder / "saved")[0]
    abstract = StepPlan(config, jax.devices()[:1]).abstract_state()

    def resumed(workdir: Path) -> tuple[list[int], int, list[bytes]]:
        """The steps that were found damaged, the step that was taken, and its arrays."""
        store = CheckpointStore(workdir, config.checkpoint)
        recovery = Recovery(store, None)
        step = recovery.starting_point(None)["step"]
        return list(recovery.damaged), step, arrays_of(store, step)

    def arrays_of(store: CheckpointStore, step: int) -> list[bytes]:
        return [x.tobytes() for x in jax.device_get(jax.tree.leaves(store.restore(step, abstract)))]

    right = arrays_of(CheckpointStore(folder / "saved", config.checkpoint), 3)
    faults = [] if resumed(folder / "saved")[:2] == ([], 6) else ["a whole checkpoint was passed over"]
    found = restored = 0
    for _ in range(count):
        copy = shutil.copytree(folder / "saved", folder / "copy")
        what = spoil(copy / "checkpoints/6", rng)
        try:
            damaged, step, arrays = resumed(copy)
            found += damaged == [6]
            restored += step == 6
            if (damaged, step, arrays) != ([6], 3, right):
                faults.append(f"{what}: found {damaged} damaged, and restored step {step}")
        except jaxlm.DataError as error:
            faults.append(f"{what}: {error}")
        shutil.rmtree(copy)
    return {"damaged": count, "found": found, "restored": restored, "faults": faults}


def saving(folder: Path) -> dict[str, Any]:
    import jax

    import jaxlm
    from jaxlm.checkpoint.store import CheckpointStore
    from jaxlm.config.schema import CheckpointConfig

    config = jaxlm.default_config()
    config.model.update(vocab_size=16_384, width=768, layers=8, heads=6)
    state, store = jax.block_until_ready(jaxlm.init_state(config)), CheckpointStore(folder, CheckpointConfig(keep=1))
    blocked, whole = [], []
    for step in range(5):
        began = time.perf_counter()
        store.save(step, state, {})
        blocked.append(time.perf_counter() - began)
        store.wait()
        whole.append(time.perf_counter() - began)
    size, a, b = sum(x.nbytes for x in jax.tree.leaves(state)), statistics.median(blocked), statistics.median(whole)
    return {"gigabytes": size / 1e9, "blocked_seconds": a, "whole_seconds": b, "ratio": a / b, "target": 0.25}


def guards() -> dict[str, Any]:
    """Every guard of the step on, beside a step that takes each update unjudged."""
    import jax

    import jaxlm
    from benchmarks.throughput import MODEL, SHAPES
    from jaxlm.step import update

    config = jaxlm.default_config()
    config.model.update(MODEL)
    config.data.train, (config.train.global_batch, config.data.seq_len) = "synthetic", SHAPES[0]
    config.guards.update(spike_factor=2.0, plateau_patience=5000, plateau_factor=0.5)
    state, batch = jaxlm.init_state(config), jaxlm.get_batch(config, 0)

    def compiled() -> Any:
        return jax.jit(jaxlm.make_train_step(config), donate_argnums=0).lower(state, batch).compile()

    guarded = compiled()
    with mock.patch.object(update, "judge", lambda _config, guard, *_, **__: (True, guard)):
        bare = compiled()
    ratios = []
    for turn in range(25):
        seconds = {}
        for step in (guarded, bare) if turn % 2 else (bare, guarded):
            began = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, batch))
            seconds[step] = time.perf_counter() - began
        ratios.append(seconds[guarded] / seconds[bare])
    low, middle, high = statistics.quantiles(ratios[1:])
    return {"cost": middle - 1, "quartiles": [low - 1, high - 1], "target": 0.02}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["kills", "damage", "saving", "guards"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=50)
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"], rng, failed = "cpu", random.Random(args.seed), False
    from jaxlm.cluster.process import own_process

    own_process()
    parts = {
        "kills": [lambda f, n=n: kills(f, rng, (args.count + n - 1) // 2, n) for n in (1, 2)],
        "damage": [lambda folder: damage(folder, rng, args.count)],
        "saving": [saving],
        "guards": [lambda _: guards()],
    }
    for name, trial in [(part, trial) for part in args.parts for trial in parts[part]]:
        with tempfile.TemporaryDirectory() as folder:
            print(name, json.dumps(result := trial(Path(folder))), flush=True)
        failed = failed or bool(result.get("faults"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
