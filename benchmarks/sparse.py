"""Counts the FLOPs of dropless experts in a step that is compiled for H100.

XLA's matmuls are counted by the yardstick. A Mosaic GPU call's work depends on the routing, so each is priced by the
tiles that the kernel computes for given loads. Tests hold that price to the instructions that the interpreter runs.
"""

import os
import re
import runpy
from typing import Any, NamedTuple

import numpy as np

from jaxlm.ops.grouped.tiles import computed_flops

HOST_WAITS = re.compile(r" (while|conditional|infeed|outfeed)\(|is_host_transfer=true|callback|S\(5\)")


class Count(NamedTuple):
    calls: int
    grouped_flops: int
    other_flops: float


def loads(rows: int, experts: int, top_k: int) -> dict[str, np.ndarray]:
    """Even: each row's expert is drawn at random. Skewed: Zipf's law, short of sending a token to an expert twice."""
    rng = np.random.default_rng(0)
    tokens = rows // top_k
    scores = rng.gumbel(size=(tokens, experts)) - np.log(1 + rng.permutation(experts))
    skewed = np.bincount(np.argsort(-scores)[:, :top_k].ravel(), minlength=experts)
    return {"even": rng.multinomial(rows, np.full(experts, 1 / experts)), "skewed": skewed}


def count_flops(hlo: str, sizes: np.ndarray) -> Count:
    yardstick = runpy.run_path(os.environ["JAXLM_TEST_DATA"] + "/tools/hlo_cost.py")
    dims = yardstick["dims"]
    priced = []

    class Counter(yardstick["Counter"]):
        def walk(self, computation: str, times: int) -> None:
            ops = self.computations[computation]
            priced.extend(price(op, ops) for op in ops.values() if "mosaic_gpu" in op.rest for _ in range(times))
            super().walk(computation, times)

    def price(op: Any, ops: dict[str, Any]) -> int:
        result = dims(op.shape)
        inputs = dims(ops[op.operands[0]].shape)[1]
        return computed_flops(sizes, inputs, result[-1], is_weight_gradient=len(result) == 3)

    other_flops = Counter(hlo).total["gemm"]
    return Count(len(priced), sum(priced), other_flops)


def host_waits(hlo: str) -> int:
    """The loops, branches and transfers in the scope of an MLP."""
    return sum(bool(HOST_WAITS.search(line) and re.search(r'op_name="[^"]*\bmlp\b', line)) for line in hlo.splitlines())
