"""What `jaxlm plan` answers."""

import dataclasses
from typing import Any

from jaxlm.config.devices import on_devices, passes
from jaxlm.config.errors import ConfigError
from jaxlm.config.schema import Config
from jaxlm.optim.groups import multipliers
from jaxlm.plan.fit import advice, fits, with_micro_batch
from jaxlm.plan.hardware import GIB, HOST_DEVICES, Hardware
from jaxlm.plan.memory import memory_parts
from jaxlm.plan.size import count_parameters, flops_per_token, specs_of


def default_devices(config: Config) -> int:
    """The mesh's own size if it states one; otherwise as much of one host as the batch can use."""
    if config.mesh.data > 0:
        return config.mesh.data * config.mesh.tensor
    for replicas in range(HOST_DEVICES // config.mesh.tensor, 1, -1):
        if config.train.global_batch % (replicas * (config.train.micro_batch or 1)) == 0:
            return replicas * config.mesh.tensor
    return config.mesh.tensor


def summarise(config: Config, devices: int | None, hardware: Hardware) -> dict[str, Any]:
    if devices is not None and devices < 1:
        raise ConfigError(f"--devices must be at least 1, not {devices}.")
    devices = devices or default_devices(config)
    config = with_micro_batch(on_devices(config, devices), hardware)
    # Only for its check of the groups, which would otherwise first fail on the cluster.
    multipliers(config.optimizer, {n: spec.shape for n, spec in specs_of(config.model).items()}, config.model.layers)
    parts = memory_parts(config, hardware.platform)
    return {
        "parameters": count_parameters(config.model),
        "flops_per_token": flops_per_token(config.model, config.data.seq_len),
        "steps": config.train.steps,
        "tokens": config.train.steps * config.train.global_batch * config.data.seq_len,
        "devices": devices,
        "hardware": hardware.name,
        "passes": passes(config),
        "memory_bytes": sum(parts.values()),
        "memory_parts": parts,
        "memory_limit_bytes": hardware.usable_bytes,
        "fits": fits(config, hardware),
        "advice": None if fits(config, hardware) else advice(config, hardware),
        "config": dataclasses.asdict(config),
    }


def as_text(plan: dict[str, Any]) -> str:
    mesh, train = plan["config"]["mesh"], plan["config"]["train"]
    layout = f"data {mesh['data']} x tensor {mesh['tensor']}, ZeRO-{mesh['zero']}"
    batch = f"micro-batch {train['micro_batch']} x passes {plan['passes']} x replicas {mesh['data']}"
    memory = f"{plan['memory_bytes'] / GIB:.1f} of {plan['memory_limit_bytes'] / GIB:.1f} GiB"
    parts = {name.replace("_", " "): size for name, size in plan["memory_parts"].items() if size}
    rows = [
        ("Parameters", f"{plan['parameters']:,}"),
        ("FLOPs per token", f"{plan['flops_per_token'] / 1e9:,.3f} G"),
        ("Steps", f"{plan['steps']:,}"),
        ("Tokens", f"{plan['tokens']:,}"),
        ("Devices", f"{plan['devices']} {plan['hardware']}: {layout}"),
        ("Batch", f"{train['global_batch']} = {batch}"),
        ("Memory per device", f"{memory} (estimated)"),
        *((f"  {name}", f"{size / GIB:.1f} GiB") for name, size in parts.items()),
        ("Fits", "yes" if plan["fits"] else f"no. {plan['advice']}"),
    ]
    return "\n".join(f"{name:<30}{value}" for name, value in rows)
