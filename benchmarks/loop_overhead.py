"""The whole loop's speed over the bare step's, on real text, logging every 10 steps.

    python benchmarks/loop_overhead.py [--data=FILES] [--rounds=N]

The model is that of throughput.py. The loop and the bare step run in alternation, and each loop's speed is divided by
the mean of the bare runs before and after it.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
from throughput import MODEL

import jaxlm

STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="builtin")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    config = jaxlm.default_config()
    config.model.update(MODEL)
    config.data.update(train=args.data, tokenizer="bytes", seq_len=512)
    config.train.update(global_batch=4, steps=STEPS + 1, log_every=10)
    config.checkpoint.every = config.eval.every = 0
    state, batch = jaxlm.init_state(config), jax.device_put(jaxlm.get_batch(config, 0))
    step = jax.jit(jaxlm.make_train_step(config), donate_argnums=0)

    def bare() -> float:
        nonlocal state
        state, _ = jax.block_until_ready(step(state, batch))
        began = time.perf_counter()
        for _ in range(STEPS):
            state, _ = step(state, batch)
        jax.block_until_ready(state)
        return (time.perf_counter() - began) / STEPS

    def loop() -> float:
        with tempfile.TemporaryDirectory() as workdir, contextlib.redirect_stdout(sys.stderr):
            jaxlm.train(config, workdir)
            rows = [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]
        # As in the bare run, the first step is not timed. A row's time is the mean since the row before.
        return sum((b["step"] - a["step"]) * b["step_time"] for a, b in itertools.pairwise(rows)) / STEPS

    ratios, before = [], bare()
    for _ in range(args.rounds):
        whole, after = loop(), bare()
        ratios.append((before + after) / 2 / whole)
        before = after
    print(json.dumps({"ratio": statistics.median(ratios), "target": 0.97, "rounds": ratios}))


if __name__ == "__main__":
    main()
