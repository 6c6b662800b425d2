"""Turns results into Markdown. `python -m benchmarks.gpu.tables` rewrites their block in docs/performance.md."""

import collections
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.gpu import results
from benchmarks.gpu.job import ROOT
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.results import Result
from benchmarks.gpu.targets import TARGETS, judge

PAGE = ROOT / "docs/performance.md"
BEGIN = "<!-- Generated from benchmarks/gpu_results.json by `make docs`. -->"
END = "<!-- End of the generated block. -->"
LONGEST_CAUSE, WIDTH = 600, 120

# Each figure's heading and format, in the order shown. One is measured unless its heading says otherwise.
COLUMNS = {
    "tokens_per_second": ("Tokens/s", ",.0f"),
    "spread": ("Spread of the turns", ".1%"),
    "ratio": ("Speed ratio", ".3f"),
    "scaling": ("Speed of each GPU over one's", ".3f"),
    "tokens_per_second_with_saves": ("Tokens/s with that save's cost spread over 1,000 steps", ",.0f"),
    "bare_tokens_per_second": ("The bare step, tokens/s", ",.0f"),
    "over_bare": ("The loop with saves over the bare step", ".3f"),
    "tflops": ("TFLOP/s on each GPU", ",.0f"),
    "forward_tflops": ("Forward, TFLOP/s", ",.0f"),
    "input_gradient_tflops": ("Input gradient, TFLOP/s", ",.0f"),
    "weight_gradient_tflops": ("Weight gradient, TFLOP/s", ",.0f"),
    "fp8_forward_tflops": ("Forward in FP8, TFLOP/s", ",.0f"),
    "dense_tflops": ("One dense matmul, TFLOP/s", ",.0f"),
    "mfu": ("MFU", ".1%"),
    "steps": ("Steps", ","),
    "first_loss": ("First loss", ".3f"),
    "last_loss": ("Last loss", ".3f"),
    "loss_difference": ("Difference in loss", ".2%"),
    "error": ("Relative error", ".1e"),
    "proof_difference": ("Difference from the same toy weights", ".1e"),
    "resume_difference": ("Difference after the resume", ".1e"),
    "peak_gib": ("Peak, GiB", ".1f"),
    "compiled_gib": ("Compiled peak, GiB", ".1f"),
    "planned_gib": ("`plan`'s estimate, GiB", ".1f"),
    "first_step_seconds": ("To the first step, s", ".0f"),
    "compile_cache": ("Compile cache", ""),
    "save_pause_seconds": ("Pause for a save, s", ".1f"),
    "save_cost_seconds": ("That and the slower steps after it, s", ".1f"),
    "save_seconds": ("Until the checkpoint is whole, s", ".0f"),
    "resume_seconds": ("From a restart to its compiled step, s", ".0f"),
    "seconds": ("Seconds", ".1f"),
    "fused_attention_calls": ("cuDNN attention calls (compiled)", ","),
    "fp8_calls": ("FP8 calls (compiled)", ","),
    "parameters": ("Parameters", ","),
    "documents_per_row": ("`documents_per_row`", ","),
    "documents": ("Documents in a row", ".1f"),
    "rows_past_limit": ("Rows with more than the limit", ".1%"),
    "milliseconds": ("ms in a step", ",.1f"),
    "share": ("Share", ".1%"),
    "calls": ("Calls", ",.0f"),
    "passed": ("Passed", ","),
    "failed": ("Failed", ","),
    "skipped": ("Skipped", ","),
    "remark": ("Remark", ""),
}
MOST_COLUMNS = 7  # a table with more is turned on its side, if it has fewer rows than that


def table(lines: Sequence[Sequence[str]]) -> str:
    header, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


def paragraph(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False)


def cell(value: Any, column: str) -> str:
    """A list is a range."""
    values = [] if value is None else value if isinstance(value, list) else [value]
    return " to ".join(format(each, COLUMNS[column][1]) for each in values)


def figures_table(rows: dict[str, dict[str, Any]]) -> str:
    columns = sorted({column for figures in rows.values() for column in figures}, key=list(COLUMNS).index)
    lines = [["", *(COLUMNS[column][0] for column in columns)]]
    lines += [[name, *(cell(figures.get(column), column) for column in columns)] for name, figures in rows.items()]
    return table(list(zip(*lines, strict=True)) if len(rows) < MOST_COLUMNS < len(columns) else lines)


def origin(result: Result) -> str:
    where = "Measured on" if result["platform"] == "gpu" else "A rehearsal at toy size, on"
    said = f"{where} {result['devices']} x {result['card']} with JAX {result['versions']['jax']}, "
    said += f"at commit {result['commit']}."
    if "text" in result:
        said += f" Text, where it is used: {result['text']}. Tokenizer: {result['tokenizer']}."
    return " ".join(filter(None, [said, result.get("note")]))


def section(result: Result) -> str:
    blocks = [f"### {result['title']}" + (f" (`{result['part']}`)" if result["part"] in PARTS else "")]
    if result["status"] != "skipped":
        blocks.append(paragraph(origin(result)))
    if result["cause"]:
        cause = textwrap.shorten(result["cause"], LONGEST_CAUSE)
        blocks.append(paragraph(f"**{result['status'].capitalize()}.** {cause}"))
    if result["rows"]:
        blocks.append(figures_table(result["rows"]))
    return "\n\n".join(blocks)


def targets_table(found: Sequence[Result]) -> str:
    lines = [["On one H100, `d1536_L16` unless named", "Target", "Measured", "Verdict"]]
    for target in TARGETS:
        figure, verdict = judge(target, found)
        lines.append([target.work, f"{target.least:,}", cell(figure, target.column), verdict])
    return table(lines)


def parts_table(found: Iterable[Result] | None = None) -> str:
    """With the state of each, if results are given."""
    states = collections.defaultdict[str, list[str]](list)
    for result in found or ():
        if result["status"] != "skipped":
            states[result["part"]].append(f"{result['status']} on {result['devices']} x {result['card']}")
    lines = [["Part", "What it runs", "GPUs", "Minutes (estimated)", "Result"]]
    for part in PARTS.values():
        state = "; ".join(states[part.name]) or "not run"
        lines.append([f"`{part.name}`", part.title, part.gpus, f"{part.minutes:g}", state])
    return table([line[:-1] for line in lines] if found is None else lines)


def tally(ended: Sequence[Result], asked: int) -> str:
    failed = [result["part"] for result in ended if result["status"] == "failed"]
    counts = collections.Counter(result["status"] for result in ended)
    counts["left out"] = asked - len(ended)
    said = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    return f"Parts: {said}." + (f" Failed: {', '.join(failed)}." if failed else "")


def render(found: Sequence[Result]) -> str:
    order = {name: place for place, name in enumerate(PARTS)}
    shown = sorted((r for r in found if r["status"] != "skipped"), key=lambda r: order.get(r["part"], len(order)))
    return "\n\n".join([targets_table(found), parts_table(found), *map(section, shown)]) + "\n"


def with_tables(page: str, found: Sequence[Result]) -> str:
    """The page gets the figures of each part that has run. Targets and verdicts stay with the benchmark's output."""
    before, rest = page.split(BEGIN)
    _, after = rest.split(END)
    shown = [result for part in PARTS for result in found if result["part"] == part and result["status"] != "skipped"]
    block = "\n\n".join(map(section, shown)) or "`make gpu` has recorded no result yet."
    return f"{before}{BEGIN}\n\n{block}\n\n{END}{after}"


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(), results.read(results.FILE)))
