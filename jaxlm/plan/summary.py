"""What `jaxlm plan` answers."""

import dataclasses
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.devices import on_devices, passes
from jaxlm.config.errors import ConfigError, DataError
from jaxlm.config.layouts import bubble, describe_mesh, device_count
from jaxlm.config.paths import write_whole
from jaxlm.config.schema import Config
from jaxlm.config.sources import training_sources
from jaxlm.data.batches import Schedule
from jaxlm.data.encoder_sources import open_sources
from jaxlm.data.usage import usage_of
from jaxlm.model.transformer import specs_of
from jaxlm.optim.groups import multipliers
from jaxlm.plan.collectives import count_collectives
from jaxlm.plan.compile import compile_for_h100
from jaxlm.plan.fit import advice, fits, layout_flags, layouts, with_micro_batch
from jaxlm.plan.hardware import HOST_DEVICES, Hardware
from jaxlm.plan.memory import memory_bytes, memory_on_host, memory_parts
from jaxlm.plan.size import active_sizes, count_parameters, flops_per_token
from jaxlm.plan.speed import speed_warnings, step_seconds, time_parts
from jaxlm.step.compile import compiled_memory

RANKED = 10
TOKENIZED_FOR_A_PLAN = 2**26  # bytes of raw files


def default_devices(config: Config) -> int:
    """The mesh's own size if it states one; otherwise as much of one host as the batch can use."""
    mesh, least = config.mesh, device_count(replace(config.mesh, data=1))
    rows = mesh.expert * (config.train.micro_batch or 1)
    sizes = (data for data in range(HOST_DEVICES // least, 1, -1) if config.train.global_batch % (data * rows) == 0)
    return least * (mesh.data if mesh.data > 0 else next(sizes, 1))


def samples(config: Config) -> int:
    return batch_sizes(config.train).samples_before(config.train.steps)


def source_usage(config: Config) -> list[dict[str, Any]]:
    """What the run takes of each source. The epochs are known only where the data is at hand and quick to count."""
    used, rows = Schedule(config).used(samples(config)), []
    # With isolation on, no source has to open the others to learn the kind of batch, so a missing one hides nothing.
    sources = open_sources(
        replace(config, data=replace(config.data, isolate_documents=True)), max_bytes=TOKENIZED_FOR_A_PLAN
    )
    for source in training_sources(config):
        try:
            rows.append(usage_of(source, sources.training(source), used[source.name]))
        except (ConfigError, DataError) as error:
            rows.append(usage_of(source, None, used[source.name]) | {"epochs": None, "unknown_because": str(error)})
    return rows


def estimate(config: Config, hardware: Hardware) -> dict[str, Any]:
    seconds, devices = step_seconds(config, hardware), device_count(config.mesh)
    speed = config.train.global_batch * config.data.seq_len / seconds / devices
    hours = samples(config) / config.train.global_batch * seconds / 3600
    return {
        "step_seconds": seconds,
        "step_parts": time_parts(config, hardware),
        "tokens_per_second_per_device": speed,
        "hours": hours,
        "gpu_hours": hours * devices,
    }


def search(config: Config, devices: int, hardware: Hardware) -> list[Config]:
    """The layouts that fit, the fastest first; if none does, the one that comes nearest."""
    options = list(layouts(config, devices)) or [on_devices(config, devices)]  # which raises, with what would work
    fitting = sorted((option for option in options if fits(option, hardware)), key=lambda o: step_seconds(o, hardware))
    return fitting[:RANKED] or [min(options, key=lambda option: memory_bytes(option, hardware.platform))]


def summarise(
    config: Config, devices: int | None, hardware: Hardware, *, compiled: bool, searched: bool, hlo: Path | None
) -> dict[str, Any]:
    devices = default_devices(config) if devices is None else devices
    if devices < 1:
        raise ConfigError(f"--devices must be at least 1, not {devices}.")
    # Only for its check of the groups, which would otherwise first fail on the cluster.
    multipliers(config.optimizer, specs_of(config.model), config.model)
    asked, ranking = config, search(config, devices, hardware) if searched else []
    config = ranking[0] if searched else with_micro_batch(on_devices(config, devices), hardware)
    plan: dict[str, Any] = {
        "parameters": count_parameters(config.model),
        "active_parameters": sum(active_sizes(config.model).values()),
        "flops_per_token": flops_per_token(config),
        "steps": config.train.steps,
        "tokens": samples(config) * config.data.seq_len,
        "sources": source_usage(config),
        "devices": devices,
        "hardware": hardware.name,
        "passes": passes(config),
        "layout": describe_mesh(config.mesh),
        "bubble": bubble(config, passes(config)),
        "host_memory_bytes": sum(memory_on_host(config, hardware.platform).values()),
        "compiled": compiled,
        "memory_parts": memory_parts(config, hardware.platform),
        "memory_bytes_by_formula": memory_bytes(config, hardware.platform),
        "memory_limit_bytes": hardware.usable_bytes,
        "estimate": estimate(config, hardware),
        "warnings": speed_warnings(config, hardware),
        "config": dataclasses.asdict(config),
    }
    if compiled:
        plan |= compiled_figures(config, devices, hlo)
    plan["memory_bytes"] = peak = sum(plan["memory_parts"].values())
    plan["fits"] = peak <= hardware.usable_bytes
    plan["advice"] = None if plan["fits"] else advice(config, hardware, peak)
    if searched:
        plan["search"] = [
            {
                "flags": layout_flags(o, asked),
                "memory_bytes": memory_bytes(o, hardware.platform),
                **estimate(o, hardware),
            }
            for o in ranking
            if fits(o, hardware)
        ]
    return plan


def compiled_figures(config: Config, devices: int, hlo: Path | None) -> dict[str, Any]:
    step = compile_for_h100(config, devices)
    text = step.as_text() or ""
    if hlo:
        try:
            write_whole(hlo, text)
        except OSError as error:
            raise DataError(f"Cannot write {hlo}: {error.strerror}. Give another --hlo.") from None
    working = compiled_memory(step)
    state = {name: size for name, size in memory_parts(config, "gpu").items() if name in ("weights", "optimizer")}
    parts = {**state, "working_memory": sum(working.values()) - sum(state.values())}
    return {"memory_parts": parts, "collectives": count_collectives(text)}
