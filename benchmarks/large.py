"""Large models and each parallel axis, as compiled for H100 on a machine without one.

    JAXLM_TEST_DATA=... python -m benchmarks.large [NAME ...]

The whole models take minutes each to compile. `make test-long` holds the other figures to their targets.
"""

import functools
import os
import re
import runpy
import sys
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.compiled import SPARSE_GPUS, Figure, Step, report, step
from jaxlm.plan.collectives import count_collectives
from jaxlm.plan.fit import FORMULA_HIGH, FORMULA_LOW
from jaxlm.plan.hardware import GIB, named_hardware

# A slice of Llama 3 8B on 8 GPUs. A step has two passes of one sequence for each replica.
LAYERS, LENGTH, WIDTH, MLP = 2, 8192, 4096, 14_336
STREAM = 2 * LENGTH * WIDTH  # bytes
LAYER = 2 * WIDTH * (2 * WIDTH + 2 * 1024 + 3 * MLP)
SCANNED = {"model.scan_layers": True, "train.remat": "full"}


def sliced(replicas: int, passes: int = 2, **changes: Any) -> Step:
    sizes = {"model.layers": LAYERS, "model.vocab_size": 1024, "train.global_batch": replicas * passes, "mesh.zero": 1}
    return step("llama3_8b", *(sizes | {key.replace("__", "."): x for key, x in changes.items()}).items())


def moved(name: str, compiled: Step, kind: str, needed: float) -> list[Figure]:
    """The bytes that a device puts into one kind of collective, over what the method needs; and the memory."""
    return [
        Figure(f"{name}: {kind} over the need", count_collectives(compiled.hlo)[kind]["bytes"] / needed, 0.85, 1.15),
        Figure(f"{name}: peak GiB", compiled.peak / GIB),
        Figure(f"{name}: formula over peak", compiled.formula / compiled.peak, FORMULA_LOW, FORMULA_HIGH),
    ]


def zero3() -> list[Figure]:
    compiled, weights = sliced(8, model__layers=6, mesh__zero=3), 6 * LAYER
    return [
        *moved("ZeRO-3", compiled, "all-gather", 2 * 2 * weights / 8),  # forward and backward, in each pass
        moved("ZeRO-3", compiled, "reduce-scatter", 2 * weights)[0],
    ]


def sequence() -> list[Figure]:
    compiled = sliced(1, mesh__tensor=8, mesh__sequence_parallel=True)
    return moved("sequence", compiled, "reduce-scatter", 2 * (4 * LAYERS + 2) * STREAM)


def context() -> list[Figure]:
    compiled = sliced(1, mesh__context=8)
    return moved("context", compiled, "all-to-all", 2 * 2 * LAYERS * 2.5 * STREAM / 8)  # Q, K, V and the output


def pipeline() -> list[Figure]:
    few, many = (sliced(2, passes, model__layers=4, mesh__pipeline=4) for passes in (8, 32))
    return [
        *moved("pipeline", few, "collective-permute", 2 * (8 + 2 * 3) * STREAM),  # both ways, in each turn
        Figure("pipeline: memory at 4 x the micro-batches", many.peak / few.peak, 0.98, 1.02),
    ]


def matrix_flops(compiled: Step) -> float:
    return runpy.run_path(os.environ["JAXLM_TEST_DATA"] + "/tools/hlo_cost.py")["Counter"](compiled.hlo).total["gemm"]


def sparse(experts: int, capacity: float | None) -> Step:
    return sliced(
        8, 1, model__layers=1, mesh__expert=8, model__moe__experts=experts, model__moe__capacity_factor=capacity
    )


def expert_flops(compiled: Step) -> float:
    """In passes of every token through one expert."""
    return (matrix_flops(compiled) - 6 * LENGTH * WIDTH * (2 * WIDTH + 3 * 1024)) / (6 * LENGTH * 3 * WIDTH * MLP)


def experts() -> list[Figure]:
    return [
        *moved("experts", sparse(8, 1.25), "all-to-all", 4 * 2.5 * STREAM),
        *(
            Figure(f"{n} experts, k 2, capacity 1.25: FLOPs", expert_flops(sparse(n, 1.25)), 2.45, 2.55)
            for n in (8, 32)
        ),
    ]


def dropless() -> list[Figure]:
    """OLMoE's layers. Each pass sends a token's 8 rows there and back, and with recomputation there once more."""
    sizes = {"model.layers": 2, "model.vocab_size": 1024, "train.global_batch": 16, "mesh.expert": 8}
    figures = []
    for name, changes, trips in (("dropless", {}, 4), ("dropless, scanned", SCANNED, 5)):
        compiled = step("olmoe_1b_7b", *(sizes | changes).items())
        figures += moved(name, compiled, "ragged-all-to-all", 2 * trips * 8 * 2 * (2 * 4096 * 2048))
    return figures


def fp8() -> list[Figure]:
    hlo = step("d1536_L16", ("model.layers", 2), ("precision.fp8", True)).hlo
    return [Figure("FP8 calls for each layer's 7 products", hlo.count('target="__cublas$lt$matmul$f8"') / 2, 21, 21)]


def offload() -> list[Figure]:
    def saved(key: str, **common: Any) -> float:
        return sliced(8, **common).peak - sliced(8, **common, **{key: True}).peak

    moments, kept = 8 * sliced(8).parameters / 8, 8 * STREAM
    return [
        Figure("offload: memory saved over the optimizer's", saved("train__offload_optimizer") / moments, 0.8, 1.2),
        Figure(
            "offload: memory saved over the activations'",
            saved("train__offload_activations", train__remat="full", model__layers=8) / kept,
            0.55,
            1.2,
        ),
    ]


def whole(name: str, length: int) -> list[Figure]:
    """Where a width equals the length, only arrays with a batch and heads can be told from weights."""
    compiled = step(name)
    jax.clear_caches()
    return [
        Figure(f"{name} peak GiB", compiled.peak / GIB, high=named_hardware("h100").usable_bytes / GIB),
        Figure(f"{name} formula over peak", compiled.formula / compiled.peak, FORMULA_LOW, FORMULA_HIGH),
        Figure(f"{name} fused attention calls", compiled.hlo.count('target="__cudnn$fmha'), low=64),
        Figure(
            f"{name} arrays of sequence x sequence",
            len(re.findall(rf"\[(\d+,){{{2 * (length < 2**16)},}}{length},{length}\]", compiled.hlo)),
            high=0,
        ),
    ]


def whole_sparse(name: str) -> list[Figure]:
    compiled = step(name)
    jax.clear_caches()
    return [
        Figure(f"{name} peak GiB", compiled.peak / GIB, high=named_hardware("h100").usable_bytes / GIB),
        Figure(f"{name} formula over peak", compiled.formula / compiled.peak, 0.9, 1.1),
        Figure(f"{name} fused attention calls", compiled.hlo.count('target="__cudnn$fmha'), low=2),
    ]


def lora() -> list[Figure]:
    compiled = step("llama3_8b_lora", ("train.init_from", None))
    jax.clear_caches()
    return [
        Figure("llama3_8b_lora peak GiB", compiled.peak / GIB, high=30),
        Figure("llama3_8b_lora formula over peak", compiled.formula / compiled.peak, FORMULA_LOW, FORMULA_HIGH),
    ]


def bert(name: str) -> list[Figure]:
    compiled = step(name)
    jax.clear_caches()
    whole_logits = rf"\[({compiled.micro_batch},384|{compiled.micro_batch * 384}),305\d\d\]"
    return [
        Figure(f"{name} peak GiB", compiled.peak / GIB, high=named_hardware("h100").usable_bytes / GIB),
        Figure(f"{name} formula over peak", compiled.formula / compiled.peak, FORMULA_LOW, FORMULA_HIGH),
        Figure(f"{name} fused attention calls", compiled.hlo.count('target="__cudnn$fmha'), low=14),
        Figure(f"{name} logits of all positions", len(re.findall(whole_logits, compiled.hlo)), high=0),
    ]


# Four layers of a shipped config, changed so that each holds arrays of a kind that the others do not.
SMALL = {"model.layers": 4, "model.vocab_size": 8192}
SPARSE = SMALL | {"model.moe.experts": 16, "train.global_batch": 64, "train.micro_batch": 4}
MEMORY_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "fp32_norms": ("d1536_L16", SMALL | {"mesh.zero": 3}),
    "fp32_gelu": ("bert_large_phase2", {"model.layers": 4, "mesh.zero": 3}),
    "packed_statistics": ("d1536_L16", SMALL | {"data.isolate_documents": True, "model.documents_per_row": 1024}),
    "scanned_layers": ("d1536_L16", SMALL | {"model.scan_layers": True}),
    "expert_buffers": ("mixtral_8x7b", {"model.layers": 4}),
    "local_experts": ("d1152_L12", SPARSE),
    "expert_capacity": ("d1152_L12", SPARSE | {"model.moe.capacity_factor": 1.25, "mesh.expert": 4}),
    "multi_token": ("d1536_L16", {"model.layers": 4, "model.mtp.depth": 1, "mesh.zero": 3, "train.remat": "full"}),
    "adapters": ("llama3_8b_lora", {"model.layers": 4, "train.init_from": None, "train.remat": "none"}),
    "split_base": ("llama3_8b", {"model.layers": 4, "lora.rank": 16, "train.remat": "selective"}),
    "reference": ("d1536_L16", SMALL | {"objective": "dpo", "model.z_loss": 0, "data.isolate_documents": False}),
    "gathered_streams": ("llama3_70b", {"model.layers": 4}),
}


def formula(case: str) -> list[Figure]:
    name, changes = MEMORY_CASES[case]
    compiled = step(name, *changes.items())
    return [Figure(f"{case}: formula over peak", compiled.formula / compiled.peak, FORMULA_LOW, FORMULA_HIGH)]


AXES: dict[str, Callable[[], list[Figure]]] = {
    check.__name__: check for check in (zero3, sequence, context, pipeline, experts, dropless, fp8, offload, lora)
}
AXES |= {case: functools.partial(formula, case) for case in MEMORY_CASES}
LENGTHS = {"llama3_8b": 8192, "llama3_8b:128k": 131_072, "mixtral_8x7b": 4096, "llama3_70b": 8192}

if __name__ == "__main__":
    checks = AXES | {name: functools.partial(whole, name, n) for name, n in LENGTHS.items()}
    checks |= {name: functools.partial(bert, name) for name in ("bert_large_phase2", "bert_large_phase2:published")}
    checks |= {name: functools.partial(whole_sparse, name) for name in SPARSE_GPUS}
    report(checks, sys.argv[1:])
