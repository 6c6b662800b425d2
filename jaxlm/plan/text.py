"""A plan, for people to read."""

from typing import Any

from jaxlm.data.sampling.usage import describe
from jaxlm.plan.hardware import GIB


def part(name: str) -> str:
    return "  " + name.replace("_", " ")


def attention_row(path: dict[str, Any]) -> tuple[str, str]:
    window = f"window of {path['window']:,}" if path["window"] else "no window"
    reason = f" (no cuDNN: {path['not_fused_because']})" if path["not_fused_because"] else ""
    return f"  {window}", f"{path['kernel']} in layers {as_ranges(path['layers'])}{reason}"


def branch_rows(plan: dict[str, Any]) -> list[tuple[str, str]]:
    if "branch" not in plan:
        return []
    return [("Branch of", "{parent}; the tokens and times are those after step {step:,}".format(**plan["branch"]))]


def rate_row(stage: dict[str, Any]) -> tuple[str, str]:
    rates = "learning rate {first_lr:.4g} at step {first_step:,}, and {last_lr:.4g} at step {last_step:,}"
    return f"  {stage['name']}", rates.format(**stage)


def as_ranges(numbers: list[int]) -> str:
    """As in `0-4, 6`."""
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def as_text(plan: dict[str, Any]) -> str:
    mesh = plan["config"]["mesh"]
    train = plan["config"]["train"]
    estimate = plan["estimate"]
    layout = f"{plan['layout']}, recomputation {train['remat']}"
    replicas = mesh["data"] * mesh["expert"]
    batch = f"micro-batch {train['micro_batch']} x accumulation steps {plan['passes']} x replicas {replicas}"
    memory = f"{plan['memory_bytes'] / GIB:.1f} of {plan['memory_limit_bytes'] / GIB:.1f} GiB"
    speed = f"{estimate['step_seconds']:.3g} s, {estimate['tokens_per_second_per_device']:,.0f} tokens/s on each GPU"
    source = f"compiled for {plan['compiled_for']}" if plan["compiled"] else "estimated"
    card = "{memory_gib:.1f} GiB and {peak_tflops:,.0f} TFLOP/s; hosts of {gpus_per_host}, with {network_gbps:,g} Gb/s"
    rows = [
        ("Parameters", f"{plan['parameters']:,}"),
        *[("  frozen by LoRA", f"{plan['frozen_parameters']:,}")] * bool(plan["frozen_parameters"]),
        *[("  active for a token", f"{plan['active_parameters']:,}")]
        * (plan["active_parameters"] < plan["parameters"]),
        ("FLOPs per token", f"{plan['flops_per_token'] / 1e9:,.3f} G"),
        ("Attention", "the kernel of each layer" if plan["attention"] else "none"),
        *map(attention_row, plan["attention"]),
        *branch_rows(plan),
        ("Steps", f"{plan['steps']:,}"),
        *map(rate_row, plan["rates"]),
        ("Tokens", f"{plan['tokens']:,}"),
        *((f"  {usage['name']}", describe(usage)) for usage in plan["sources"]),
        ("Devices", f"{plan['devices']} {plan['hardware']}: {layout}"),
        ("  each", card.format(**plan["hardware_figures"])),
        ("Batch", f"{train['global_batch']} = {batch}"),
        *[("Pipeline bubble", f"{plan['bubble']:.1%} of a step")] * (mesh["pipeline"] > 1),
        *[("Host memory per device", f"{plan['host_memory_bytes'] / GIB:.1f} GiB")] * bool(plan["host_memory_bytes"]),
        ("Memory per device", f"{memory} ({source})"),
        *((part(name), f"{size / GIB:.1f} GiB") for name, size in plan["memory_parts"].items() if size > GIB / 20),
        ("Fits", "yes" if plan["fits"] else f"no. {plan['advice']}"),
    ]
    collectives = plan.get("collectives")
    if collectives:
        rows.append(("Collectives per step", "what one device puts in (compiled)"))
        rows += [(f"  {kind}", f"{c['bytes'] / 1e9:.3f} GB in {c['calls']:,} calls") for kind, c in collectives.items()]
    rows += [
        ("Step", f"{speed} (an estimate)"),
        *((part(name), f"{seconds:.3f} s") for name, seconds in estimate["step_parts"].items()),
        ("Training time", f"{estimate['hours']:,.1f} hours, {estimate['gpu_hours']:,.1f} GPU hours (an estimate)"),
    ]
    lines = [f"{name:<29} {value}" for name, value in rows]
    ranking = plan.get("search")
    if ranking:
        lines += ["", "Layouts that fit with a margin, by estimated speed and memory:", "tokens/s/GPU    GiB  flags"]
        lines += [
            f"{option['tokens_per_second_per_device']:>12,.0f} {option['memory_bytes'] / GIB:>6.1f}  {option['flags']}"
            for option in ranking
        ]
        lines += ["", f"Best: {ranking[0]['flags'] or 'the config as it is'}"]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in plan["warnings"])])
