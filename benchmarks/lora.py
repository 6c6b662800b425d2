"""Times LoRA's whole AdamW steps on SmolLM2-135M, in jaxlm and in PEFT, eager and under torch.compile.

    python -m benchmarks.lora [--fp32] [--json] [--peer_python=PATH]
    python -m benchmarks.lora --learn=conversations.jsonl

The method is that of throughput.py. Both sides adapt every matrix of the blocks at rank 16, keep the base in the
compute type and the adapters in fp32, clip, and have no dropout and no activation checkpointing.

With --learn, it trains on all but the last 100 lines of that file, and measures the loss on those before and after.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.throughput import KEEP_FREED_MEMORY, ROOT, TARGET, WARM_UP, compare, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M"
RANK, ALPHA, RATE = 16, 32, 2e-4
SHAPES = ((2, 512),)
HELD_OUT = 100


def jaxlm_step(tokens: np.ndarray, compute: str) -> tuple[Callable[[], float], str]:
    import jax

    import jaxlm
    from jaxlm.cluster.process import all_devices
    from jaxlm.config.schema import CompilerConfig
    from jaxlm.parallel.compiler import compiler_options

    config = jaxlm.default_config()
    config.train.update(init_from=MODEL, global_batch=len(tokens))
    config.data.seq_len = tokens.shape[1] - 1
    config.lora.update(rank=RANK, alpha=ALPHA)
    config.optimizer.update(lr=RATE, weight_decay=0.0)
    config.schedule.update(kind="constant", warmup_steps=0)
    config.precision.compute = compute
    devices = all_devices()[:1]
    options = compiler_options(CompilerConfig(), devices[0].platform)  # the loop's
    state = jaxlm.init_state(config, devices)
    step = jax.jit(jaxlm.make_train_step(config, devices), donate_argnums=0, compiler_options=options)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": np.ones(tokens[:, 1:].shape, np.float32)}

    def run() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(step(state, batch))
        return float(metrics["loss"])

    return run, f"jax {jax.__version__} on {devices[0].device_kind}"


def peft_step(tokens: np.ndarray, compute: str, compiled: bool) -> tuple[Callable[[], float], str]:
    import peft
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, compute), use_cache=False)
    model = peft.get_peft_model(base.to(device), peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
    trained = [x for x in model.train().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    inputs, targets = (torch.tensor(x, device=device).long() for x in (tokens[:, :-1], tokens[:, 1:]))

    def loss_of() -> "torch.Tensor":
        with torch.autocast(device, torch.bfloat16, enabled=compute == "bfloat16"):
            return torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())

    forward = torch.compile(loss_of) if compiled else loss_of

    def run() -> float:
        loss = forward()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run, f"torch {torch.__version__}, peft {peft.__version__} on {device}"


def serve(side: str, compute: str, batch: int, length: int) -> None:
    tokens = np.random.default_rng(0).integers(49_152, size=(batch, length + 1), dtype=np.int32)
    with contextlib.redirect_stdout(sys.stderr):
        run, version = (
            jaxlm_step(tokens, compute) if side == "jaxlm" else peft_step(tokens, compute, side == "compiled")
        )
        losses = [run() for _ in range(WARM_UP)]
    take_turns(side, run, version, losses, batch * length)


def held_out_losses(file: Path, compute: str, steps: int) -> dict[str, float]:
    def jaxlm(*words: object) -> str:
        command = [sys.executable, "-m", "jaxlm", *map(str, words)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    lines = file.read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as name:
        train, held_out, run = (Path(name, each) for each in ("train.jsonl", "held_out.jsonl", "run"))
        train.write_text("".join(lines[:-HELD_OUT]))
        held_out.write_text("".join(lines[-HELD_OUT:]))
        keys = {"data.train": train, "lora.rank": RANK, "lora.alpha": ALPHA, "optimizer.lr": RATE, "eval.every": 0}
        keys |= {"train.steps": steps, "train.global_batch": 2, "precision.compute": compute}
        jaxlm("train", "--config=finetune", f"--workdir={run}", *(f"--config.{key}={x}" for key, x in keys.items()))
        flags = (f"--data={held_out}", "--seq_len=512", f"--dtype={compute}", "--json")
        models = {"before": MODEL, "after": run}
        return {when: json.loads(jaxlm("eval", f"--model={model}", *flags))["loss"] for when, model in models.items()}


def main() -> None:
    oracle = ROOT / ".venv-oracle/bin/python"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fp32", dest="compute", action="store_const", const="float32", default="bfloat16")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--peer_python", default=str(oracle) if oracle.exists() else sys.executable)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--learn", type=Path, metavar="FILE")
    parser.add_argument("--steps", type=int, default=30, help="of --learn")
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.serve[:2], *map(int, args.serve[2:]))
    if args.learn:
        return print(json.dumps(held_out_losses(args.learn, args.compute, args.steps)))
    for shape in SHAPES:
        result = compare(*shape, args.compute, args.peer_python, args.turns, KEEP_FREED_MEMORY, __file__)
        speeds = ", ".join(f"{side} {speed:,.0f}" for side, speed in result["tokens_per_second"].items())
        text = f"{shape[0]} x {shape[1]}: {speeds} tokens/s; ratio {result['ratio']:.2f} (target {TARGET})"
        print(json.dumps(result) if args.json else text)


if __name__ == "__main__":
    main()
