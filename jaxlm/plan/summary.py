"""What `jaxlm plan` answers."""

import collections
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.paths import write_whole
from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.devices import accumulation_steps, on_devices
from jaxlm.config.layer_kinds import block_count, has_attention, window_of
from jaxlm.config.layouts import bubble, describe_mesh, device_count
from jaxlm.config.schema import Config, as_dict
from jaxlm.config.sources import training_sources
from jaxlm.data.remote.retries import waiting_unless
from jaxlm.data.sampling.batches import Schedule
from jaxlm.data.sampling.sources import open_sources
from jaxlm.data.sampling.usage import usage_of
from jaxlm.forward.build import architecture_of, specs_of
from jaxlm.ops.attention.kernels import choose_kernel, cudnn_obstacle
from jaxlm.optim.groups import trainable_names
from jaxlm.optim.rates import first_and_last_rates, schedule_warnings
from jaxlm.plan.collectives import count_collectives
from jaxlm.plan.compile import CompiledStep, architecture, compile_step
from jaxlm.plan.fit import CompiledPeak, advice, fits, search, smaller_micro_batches, with_micro_batch
from jaxlm.plan.hardware import GIB, Hardware
from jaxlm.plan.layouts import layout_flags, layouts
from jaxlm.plan.memory import estimated_peak, memory_on_host, memory_parts
from jaxlm.plan.size import active_sizes, count_frozen, count_parameters, flops_per_token
from jaxlm.plan.speed import speed_warnings, step_seconds, time_parts
from jaxlm.step.component_checks import check_components_on_one_device

RANKED = 10
STATE_PARTS = ("weights", "frozen_weights", "optimizer")
TOKENIZED_FOR_A_PLAN = 2**26  # bytes of raw files


def default_devices(config: Config, hardware: Hardware) -> int:
    """The mesh's own size if it states one; otherwise as much of one host as the batch can use."""
    mesh = config.mesh
    least = device_count(replace(config.mesh, data=1))
    rows = mesh.expert * (config.train.micro_batch or 1)
    sizes = (
        data for data in range(hardware.gpus_per_host // least, 1, -1) if config.train.global_batch % (data * rows) == 0
    )
    return least * (mesh.data if mesh.data > 0 else next(sizes, 1))


def samples(config: Config, start: int = 0) -> int:
    """Here and below, the run's first `start` steps are left out: they are a branch's parent's."""
    sizes = batch_sizes(config.train)
    return sizes.samples_before(config.train.steps) - sizes.samples_before(start)


def source_usage(config: Config, start: int = 0) -> list[dict[str, Any]]:
    """What the run takes of each source. The epochs are known only where the data is at hand and quick to count."""
    used = Schedule(config, [(start, {})]).used(samples(config))
    rows = []
    sources = open_sources(config, max_bytes=TOKENIZED_FOR_A_PLAN)
    sources.has_segments = True  # no source then opens the others to learn that, so a missing one hides nothing
    for source in training_sources(config):
        try:
            with waiting_unless(lambda: True):  # a plan waits for no store
                rows.append(usage_of(source, sources.training(source), used[source.name]))
        except (ConfigError, DataError) as error:
            rows.append(usage_of(source, None, used[source.name]) | {"epochs": None, "unknown_because": str(error)})
    return rows


def attention_paths(config: Config, hardware: Hardware) -> list[dict[str, Any]]:
    """For each set of layers that attend alike: their window, their kernel, and why it is not the fused one."""
    model = config.model
    target = (config.precision.compute, hardware.platform, hardware.capability)
    kernel = choose_kernel(model, *target)
    reason = None
    if kernel != "cudnn":
        reason = cudnn_obstacle(model, *target) or f"model.attention is {model.attention}"
    by_window = collections.defaultdict(list)
    for layer in range(block_count(model)):
        if has_attention(model, layer):
            by_window[window_of(model, layer)].append(layer)
    return [
        {"layers": layers, "window": window, "kernel": kernel, "not_fused_because": reason}
        for window, layers in by_window.items()
    ]


def estimate(config: Config, hardware: Hardware, start: int) -> dict[str, Any]:
    seconds = step_seconds(config, hardware)
    devices = device_count(config.mesh)
    speed = config.train.global_batch * config.data.seq_len / seconds / devices
    hours = samples(config, start) / config.train.global_batch * seconds / 3600
    return {
        "step_seconds": seconds,
        "step_parts": time_parts(config, hardware),
        "tokens_per_second_per_device": speed,
        "hours": hours,
        "gpu_hours": hours * devices,
    }


def best_layouts(
    config: Config, devices: int, hardware: Hardware, compiled_peak: CompiledPeak | None
) -> tuple[Config, list[Config]]:
    """The layout to plan, and the ranking. If none is sure to fit, the one that comes nearest is planned."""
    options = list(layouts(config, devices, hardware))
    options = options or [on_devices(config, devices)]  # which raises, with what would work
    ranking = search(options, hardware, compiled_peak)
    if ranking:
        return ranking[0], ranking[:RANKED]
    nearest = min(options, key=lambda option: estimated_peak(option, hardware))
    return nearest, [nearest] if compiled_peak and compiled_peak(nearest) <= hardware.usable_bytes else []


def as_it_would_run(config: Config, devices: int, hardware: Hardware, compiled_peak: CompiledPeak | None) -> Config:
    """As in a run, an unset micro-batch is chosen by the formula, and lowered until the compiler agrees."""
    chosen = with_micro_batch(on_devices(config, devices), hardware)
    if config.train.micro_batch or compiled_peak is None:
        return chosen
    options = [chosen, *smaller_micro_batches(chosen)]
    return next((option for option in options if compiled_peak(option) <= hardware.usable_bytes), options[-1])


def summarise(
    config: Config,
    devices: int | None,
    hardware: Hardware,
    *,
    compiled: bool,
    searched: bool,
    hlo: Path | None,
    start: int = 0,
) -> dict[str, Any]:
    devices = default_devices(config, hardware) if devices is None else devices
    if devices < 1:
        raise ConfigError(f"--devices must be at least 1, not {devices}.")
    # Only for its check of the groups, which would otherwise first fail on the cluster.
    trainable_names(config, specs_of(config))
    check_components_on_one_device(config)
    step_of = functools.cache(lambda option: compile_step(option, hardware))
    compiled_peak = (lambda option: step_of(option).peak) if compiled else None
    asked = config
    if searched:
        config, ranking = best_layouts(asked, devices, hardware, compiled_peak)
    else:
        config = as_it_would_run(asked, devices, hardware, compiled_peak)
        ranking = []
    plan: dict[str, Any] = {
        "parameters": count_parameters(config),
        "frozen_parameters": count_frozen(config),
        "active_parameters": sum(active_sizes(architecture_of(config)).values()),
        "flops_per_token": flops_per_token(config),
        "attention": attention_paths(config, hardware),
        "steps": config.train.steps,
        "rates": first_and_last_rates(config, start),
        "tokens": samples(config, start) * config.data.seq_len,
        "sources": source_usage(config, start),
        "devices": devices,
        "hardware": hardware.name,
        "hardware_figures": {
            "memory_gib": hardware.total_bytes / GIB,
            "peak_tflops": (hardware.peak_flops or 0) / 1e12,
            "gpus_per_host": hardware.gpus_per_host,
            "network_gbps": hardware.network_gbps,
        },
        "passes": accumulation_steps(config),
        "layout": describe_mesh(config.mesh),
        "bubble": bubble(config, accumulation_steps(config)),
        "host_memory_bytes": sum(memory_on_host(config, hardware.platform).values()),
        "compiled": compiled,
        "memory_parts": memory_parts(config, hardware.platform, hardware.capability),
        "memory_bytes_by_formula": estimated_peak(config, hardware),
        "memory_limit_bytes": hardware.usable_bytes,
        "estimate": estimate(config, hardware, start),
        "warnings": [*schedule_warnings(config, start), *speed_warnings(config, hardware)],
        "config": as_dict(config),
    }
    if compiled:
        plan |= compiled_summary(config, step_of(config), hlo) | {"compiled_for": architecture(hardware)}
    plan["memory_bytes"] = peak = sum(plan["memory_parts"].values())
    plan["fits"] = peak <= hardware.usable_bytes
    plan["advice"] = (
        None if plan["fits"] else advice(config, hardware, peak, compiled_peak, asked if searched else None)
    )
    if searched and plan["fits"] and not ranking:
        nearest = layout_flags(config, asked) or "the config as it is"
        plan["warnings"].append(f"No layout fits with a margin. This is the one that needs the least: {nearest}")
    if plan["fits"] and not compiled and not fits(config, hardware):
        plan["warnings"].append("It fits by less than the formula's error. Check it with --compile.")
    if config.train.offload_activations and not compiled:
        plan["warnings"].append(
            "The formula counts offloaded activations on the device too, since XLA does not always move them in time. "
            "--compile shows what they save."
        )
    if searched:
        plan["search"] = [
            {
                "flags": layout_flags(o, asked),
                "memory_bytes": estimated_peak(o, hardware),
                **estimate(o, hardware, start),
            }
            for o in ranking
        ]
    return plan


def compiled_summary(config: Config, step: CompiledStep, hlo: Path | None) -> dict[str, Any]:
    if hlo:
        try:
            write_whole(hlo, step.hlo)
        except OSError as error:
            raise DataError(f"Cannot write {hlo}: {error.strerror}. Give another --hlo.") from None
    state = {name: size for name, size in memory_parts(config, "gpu").items() if name in STATE_PARTS}
    parts = {**state, "working_memory": step.allocated - sum(state.values()), "attention_workspace": step.workspace}
    return {"memory_parts": parts, "collectives": count_collectives(step.hlo)}
