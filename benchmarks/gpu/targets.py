"""The targets on one H100, for `d1536_L16` unless named. Each ratio's two sides come from one run of one part."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.gpu.results import Result

CARD = "H100"
OLMOE_STACK = "4 layers of OLMoE"


class Target(NamedTuple):
    work: str
    least: float
    part: str
    row: str
    column: str


TARGETS = (
    Target("The whole loop on real text, tokens/s", 100_000, "loop", "d1536_L16", "tokens_per_second_with_saves"),
    Target("The bare step over the PyTorch peer's", 1.15, "peer", "jaxlm", "ratio"),
    Target("The loop, with a save each 1,000 steps, over the bare step", 0.98, "loop", "d1536_L16", "over_bare"),
    Target("Isolated documents over none", 1.0, "isolation", "isolated, default documents_per_row", "ratio"),
    Target("FP8 over bf16", 1.25, "fp8", "FP8", "ratio"),
    Target("A stack of OLMoE's layers, TFLOP/s of active FLOPs", 400, "olmoe", OLMOE_STACK, "tflops"),
)


def judge(target: Target, results: Sequence[Result]) -> tuple[float | None, str]:
    """The figure and the verdict. A rehearsal's figure is shown, and a failed part's, but neither is judged."""
    of_part = [result for result in results if result["part"] == target.part and result["devices"] == 1]
    found = [result for result in of_part if CARD in result["card"] or result["platform"] != "gpu"]
    if not found:
        return None, "not run"
    result = max(found, key=lambda each: each["date"])
    figure = result["rows"].get(target.row, {}).get(target.column)
    if result["status"] != "passed":
        return figure, "its part failed"
    if figure is None:
        raise KeyError(f"{target.part} passed, but has no {target.column} in the row {target.row}.")
    if result["platform"] != "gpu":
        return figure, "rehearsed"
    return figure, "met" if figure >= target.least else "missed"
