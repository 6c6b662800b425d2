"""The targets that are counts: the train step as compiled for H100, on a machine without one.

    JAXLM_TEST_DATA=... python -m benchmarks.compiled [NAME ...]

It needs the plan extra, and the yardstick `tools/hlo_cost.py` from the test data. `make test-h100` and
`make test-long` hold the same figures to their targets.
"""

import functools
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import jaxlm
from benchmarks import sparse
from jaxlm.config.devices import on_devices
from jaxlm.config.load import parse_config
from jaxlm.config.moe import expert_width
from jaxlm.plan.collectives import count_collectives
from jaxlm.plan.compile import compile_for_h100
from jaxlm.plan.fit import with_micro_batch
from jaxlm.plan.hardware import GIB, named_hardware
from jaxlm.plan.memory import memory_bytes, memory_parts
from jaxlm.plan.size import count_parameters
from jaxlm.step.compile import compiled_memory

GPUS = {
    "d1152_L12": 8,
    "d1408_L15": 8,
    "d1536_L16": 8,
    "d1792_L18": 8,
    "d2048_L21": 8,
    "d2048_L21_16gpu": 16,
    "hubble_1b": 32,
    "staged_adamw": 8,
    "quickstart": 8,
}
LARGE_GPUS = {"llama3_8b": 8, "llama3_8b:128k": 16, "mixtral_8x7b": 32, "llama3_70b": 64}
LARGE_GPUS |= {"llama3_8b_lora": 1}
LARGE_GPUS |= {"bert_large_phase2": 16, "bert_large_phase2:published": 16}
SPARSE_GPUS = {"olmoe_1b_7b": 8, "moonlight_16b_a3b": 8, "qwen3_30b_a3b": 16, "deepseek_v3": 1024}


class Figure(NamedTuple):
    name: str
    value: float
    low: float = 0
    high: float = float("inf")


class Step(NamedTuple):
    hlo: str
    peak: int
    formula: int
    parameters: int
    micro_batch: int


@functools.cache
def step(name: str, *overrides: tuple[str, Any]) -> Step:
    vocabulary = {"model.vocab_size": 257} if name == "quickstart" else {}
    gpus = (GPUS | LARGE_GPUS | SPARSE_GPUS)[name]
    config = on_devices(parse_config(jaxlm.load_config(name, vocabulary | dict(overrides))), gpus)
    config = with_micro_batch(config, named_hardware("h100"))
    compiled = compile_for_h100(config, gpus)
    peak = sum(compiled_memory(compiled).values())
    formula = memory_bytes(config, "gpu") - memory_parts(config, "gpu")["attention_workspace"]  # as the compile has it
    return Step(compiled.as_text(), peak, formula, count_parameters(config), config.train.micro_batch)


def yardstick() -> list[Figure]:
    cost = runpy.run_path(os.environ["JAXLM_TEST_DATA"] + "/tools/hlo_cost.py")["cost"]
    counted = cost(step("d1536_L16").hlo, 4 * 4096)
    return [
        Figure("d1536_L16 matrix GFLOP per token", counted["gemm_gflop_per_token"], 4.8, 4.85),
        Figure("d1536_L16 other MB per token", counted["other_mb_per_token"], high=4.85),
        Figure("d1536_L16 loops of unknown length", counted["loops_of_unknown_length"], high=0),
        Figure("d1536_L16 peak GiB", step("d1536_L16").peak / GIB, high=28),
        Figure("d1536_L16 yardstick tokens/s", counted["estimated_tokens_per_second"]),
    ]


def zero(stage: int) -> list[Figure]:
    """Bytes over what one bf16 copy of the weights takes: an eighth goes into a gather, the whole into a reduction."""
    compiled = step("d2048_L21") if stage == 2 else step("d2048_L21", ("mesh.zero", stage))
    moved = {kind: c["bytes"] / (2 * compiled.parameters) for kind, c in count_collectives(compiled.hlo).items()}
    reductions = 4 if stage == 2 else 1
    return [
        Figure(f"d2048_L21 ZeRO-{stage} gathers per step", 8 * moved.pop("all-gather"), 0.99, 1.1),
        Figure(
            f"d2048_L21 ZeRO-{stage} reductions per step",
            moved.pop("reduce-scatter"),
            0.99 * reductions,
            1.1 * reductions,
        ),
        Figure(f"d2048_L21 ZeRO-{stage} other collectives", sum(moved.values()), high=0.001),
    ]


def memory(name: str) -> list[Figure]:
    compiled = step(name)
    return [
        Figure(f"{name} peak GiB", compiled.peak / GIB, high=named_hardware("h100").usable_bytes / GIB),
        Figure(f"{name} formula over peak", compiled.formula / compiled.peak, 0.8, 1.2),
    ]


def scaling() -> list[Figure]:
    def peak(length: int, passes: int) -> int:
        sizes = {"data.seq_len": length, "train.global_batch": 8 * passes, "train.micro_batch": 1, "model.layers": 2}
        return step("d1536_L16", *sizes.items()).peak

    return [
        Figure("memory at 10 x the length", peak(40_960, 2) / peak(4096, 2), high=10),
        Figure("memory at 10 x the micro-batches", peak(4096, 20) / peak(4096, 2), 0.98, 1.02),
    ]


def dropless(name: str, sequences: int) -> list[Figure]:
    """One layer on one GPU. All matmuls but attention's count against the experts, even the small head's."""
    sizes = {
        "model.layers": 1,
        "model.vocab_size": 128,
        "train.global_batch": sequences,
        "train.micro_batch": sequences,
    }
    plain = {"mesh.expert": 1, "mesh.zero": 1, "train.remat": "none"}
    config = on_devices(parse_config(jaxlm.load_config(name, sizes | plain)), 1)
    model = config.model
    hlo = compile_for_h100(config, 1).as_text()
    tokens = sequences * config.data.seq_len
    rows = tokens * model.moe.top_k
    needed = 6 * rows * 3 * model.width * expert_width(model)
    in_attention = 6 * tokens * model.width * 2 * (model.heads + model.kv_heads) * model.head_dim
    title = f"{model.moe.experts} experts, {tokens:,} tokens"
    figures = [Figure(f"{title}: waits for the host", sparse.host_waits(hlo), high=0)]
    for routing, loads in sparse.loads(rows, model.moe.experts, model.moe.top_k).items():
        count = sparse.count_flops(hlo, loads)
        flops = count.grouped_flops + count.other_flops - in_attention
        figures.append(Figure(f"{title}, {routing}: FLOPs", flops / needed, 1, 1.1))
    return [*figures, Figure(f"{title}: kernel calls", count.calls, 9, 9)]


CHECKS: dict[str, Callable[[], list[Figure]]] = {
    "yardstick": yardstick,
    **{name: functools.partial(memory, name) for name in GPUS},
    "zero1": functools.partial(zero, 1),
    "zero2": functools.partial(zero, 2),
    "scaling": scaling,
}
DROPLESS: dict[str, Callable[[], list[Figure]]] = {
    "dropless_8": functools.partial(dropless, "mixtral_8x7b", 4),
    "dropless_64": functools.partial(dropless, "olmoe_1b_7b", 2),
    "dropless_128": functools.partial(dropless, "qwen3_30b_a3b", 4),
}


def report(checks: dict[str, Callable[[], list[Figure]]], names: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    for check in names or checks:
        for name, value, low, high in checks[check]():
            verdict = "ok" if low <= value <= high else "MISSED"
            print(f"{name:<48}{value:>12,.3f}  {verdict} ({low:g} to {high:g})", flush=True)


if __name__ == "__main__":
    report(CHECKS | DROPLESS, sys.argv[1:])
