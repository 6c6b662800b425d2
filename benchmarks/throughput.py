"""Times whole AdamW steps of jaxlm and of transformers' Llama or BERT, eager and under torch.compile.

    python benchmarks/throughput.py [--bert] [--fp32] [--plain_malloc] [--json] [--peer_python=PATH]

Each side runs in a process of its own, with the same shape and precision: bf16 products over fp32 weights, gradient
clipping and AdamW. After warming up they take turns, so that a noisy machine slows all of them alike. Both use a
GPU if they find one. On a CPU without bf16 instructions PyTorch's bf16 is very slow, and only --fp32 is fair.

Every side gets the settings for glibc's allocator that `jaxlm train` makes on a CPU, or with --plain_malloc none does.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
MODEL = dict(vocab_size=16_384, width=384, layers=6, heads=6, kv_heads=2, mlp_width=1536)
SHAPES = ((4, 512), (1, 2048))
BERT, BERT_SHAPE, MASKS = dict(width=384, layers=6, heads=6), (16, 128), 20
BERT_VOCAB = 30_522
SIDES = ("jaxlm", "eager", "compiled")
WARM_UP, STEPS_PER_TURN = 3, 2
TARGET = 1.3
MALLOC = dict(arena_max=1, mmap_threshold=2**31 - 1, trim_threshold=2**31 - 1)
KEEP_FREED_MEMORY = ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC.items())


def masked(tokens: np.ndarray) -> dict[str, np.ndarray]:
    rows, length = tokens[:, 1:].shape
    places = np.tile(np.arange(MASKS) * (length // MASKS), (rows, 1))
    text = dict(inputs=tokens[:, :-1], token_types=tokens[:, :-1] % 2, lengths=np.full(rows, length))
    targets = dict(masked_positions=places, targets=tokens[:, :MASKS], weights=np.ones((rows, MASKS), np.float32))
    return text | targets | dict(is_random=np.arange(rows) % 2)


def jaxlm_step(tokens: np.ndarray, is_bert: bool, compute: str) -> tuple[Callable[[], float], str]:
    import jax

    import jaxlm
    from jaxlm.cluster.process import all_devices
    from jaxlm.config.bert import bert
    from jaxlm.config.schema import CompilerConfig
    from jaxlm.parallel.compiler import compiler_options

    config = bert("masked_lm", **BERT) if is_bert else jaxlm.default_config()
    config.model.update(dict(vocab_size=BERT_VOCAB, embedding_dropout=0.1, residual_dropout=0.1) if is_bert else MODEL)
    config.precision.compute = compute
    config.train.global_batch, config.data.seq_len = tokens[:, 1:].shape
    devices = all_devices()[:1]
    options = compiler_options(CompilerConfig(), devices[0].platform)  # the loop's
    state = jaxlm.init_state(config, devices)
    step = jax.jit(jaxlm.make_train_step(config, devices), donate_argnums=0, compiler_options=options)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": np.ones(tokens[:, 1:].shape, np.float32)}
    batch = masked(tokens) if is_bert else batch

    def run() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(step(state, batch))
        return float(metrics["loss"])

    return run, f"jax {jax.__version__} on {devices[0].device_kind}"


def torch_llama(tokens: np.ndarray, device: str) -> tuple[Any, Callable[[], Any]]:
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=MODEL["vocab_size"],
        hidden_size=MODEL["width"],
        num_hidden_layers=MODEL["layers"],
        num_attention_heads=MODEL["heads"],
        num_key_value_heads=MODEL["kv_heads"],
        intermediate_size=MODEL["mlp_width"],
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    inputs, targets = (torch.tensor(x, device=device).long() for x in (tokens[:, :-1], tokens[:, 1:]))
    return model, lambda: torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())


def torch_bert(tokens: np.ndarray, device: str) -> tuple[Any, Callable[[], Any]]:
    import torch
    import transformers

    config = transformers.BertConfig(
        vocab_size=BERT_VOCAB,
        hidden_size=BERT["width"],
        num_hidden_layers=BERT["layers"],
        num_attention_heads=BERT["heads"],
        intermediate_size=4 * BERT["width"],
        hidden_act="gelu_pytorch_tanh",
        attention_probs_dropout_prob=0.0,
    )
    model = transformers.BertForPreTraining(config).to(device)
    batch = {name: torch.tensor(x, device=device).long() for name, x in masked(tokens).items()}
    labels = torch.full_like(batch["inputs"], -100).scatter(1, batch["masked_positions"], batch["targets"])
    rest = dict(token_type_ids=batch["token_types"], labels=labels, next_sentence_label=batch["is_random"])
    return model, lambda: model(batch["inputs"], **rest).loss


def torch_step(tokens: np.ndarray, is_bert: bool, compute: str, compiled: bool) -> tuple[Callable[[], float], str]:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, plain_loss = (torch_bert if is_bert else torch_llama)(tokens, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def loss_of() -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=compute == "bfloat16"):
            return plain_loss()

    forward = torch.compile(loss_of) if compiled else loss_of

    def run() -> float:
        loss = forward()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # on a GPU this waits for the update too, which is ahead of it on the stream

    return run, f"torch {torch.__version__}, transformers {transformers.__version__} on {device}"


def serve(side: str, compute: str, batch: int, length: int) -> None:
    """Warms up, then times a turn for each line of standard input."""
    tokens = np.random.default_rng(0).integers(MODEL["vocab_size"], size=(batch, length + 1), dtype=np.int32)
    with contextlib.redirect_stdout(sys.stderr):
        work = (tokens, (batch, length) == BERT_SHAPE, compute)
        run, version = jaxlm_step(*work) if side == "jaxlm" else torch_step(*work, side == "compiled")
        losses = [run() for _ in range(WARM_UP)]
    take_turns(side, run, version, losses, batch * length)


def take_turns(side: str, run: Callable[[], float], version: str, losses: list[float], tokens: int) -> None:
    if not losses[-1] < losses[0]:
        sys.exit(f"{side} does not learn: {losses}")
    print(json.dumps(version), flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        for _ in range(STEPS_PER_TURN):
            run()
        print(tokens * STEPS_PER_TURN / (time.perf_counter() - began), flush=True)


def answer(side: str, worker: subprocess.Popen[str]) -> Any:
    line = worker.stdout.readline()
    if not line:
        sys.exit(f"The {side} side failed. PyTorch's needs torch and transformers: name their Python in --peer_python.")
    return json.loads(line)


def compare(
    batch: int, length: int, compute: str, peer_python: str, turns: int, malloc: str, script: str = __file__
) -> dict[str, Any]:
    # JAX would otherwise take most of a GPU's memory before PyTorch starts.
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": str(ROOT), "GLIBC_TUNABLES": malloc}
    workers, versions, speeds = {}, {}, {side: [] for side in SIDES}
    with contextlib.ExitStack() as stack:
        for side in SIDES:
            python = sys.executable if side == "jaxlm" else peer_python
            command = [python, script, "--serve", side, compute, str(batch), str(length)]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
            workers[side], versions[side] = stack.enter_context(worker), answer(side, worker)
        for _ in range(turns):
            for side, worker in workers.items():
                time.sleep(0.3)  # until the last side's threads have stopped spinning
                print(file=worker.stdin, flush=True)
                speeds[side].append(answer(side, worker))
    medians = {side: statistics.median(values) for side, values in speeds.items()}
    ratio = medians["jaxlm"] / max(medians["eager"], medians["compiled"])
    return {"batch": batch, "seq_len": length, "tokens_per_second": medians, "ratio": ratio, "versions": versions}


def main() -> None:
    oracle = ROOT / ".venv-oracle/bin/python"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bert", action="store_true", help="time BERT's pre-training step")
    parser.add_argument("--fp32", dest="compute", action="store_const", const="float32", default="bfloat16")
    parser.add_argument("--plain_malloc", dest="malloc", action="store_const", const="", default=KEEP_FREED_MEMORY)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--peer_python", default=str(oracle) if oracle.exists() else sys.executable)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.serve[:2], *map(int, args.serve[2:]))
    shapes = [BERT_SHAPE] if args.bert else SHAPES
    results = [compare(*shape, args.compute, args.peer_python, args.turns, args.malloc) for shape in shapes]
    if args.json:
        return print(json.dumps({"ratio": [result["ratio"] for result in results], "shapes": results}))
    for result in results:
        speeds = ", ".join(f"{side} {speed:,.0f}" for side, speed in result["tokens_per_second"].items())
        shape = f"{result['batch']} x {result['seq_len']}"
        print(f"{shape}: {speeds} tokens/s; ratio {result['ratio']:.2f} (target {TARGET})")


if __name__ == "__main__":
    main()
