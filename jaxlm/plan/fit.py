"""Finds the settings under which a run fits in memory."""

from collections.abc import Iterator
from dataclasses import replace

from jaxlm.config.devices import micro_batch, usable_meshes
from jaxlm.config.errors import ConfigError
from jaxlm.config.resolve import divisors
from jaxlm.config.schema import Config
from jaxlm.plan.hardware import GIB, Hardware
from jaxlm.plan.memory import memory_bytes, memory_parts

LAYOUT_KEYS = ("train.micro_batch", "train.remat", "mesh.zero", "mesh.data", "mesh.tensor")


def fits(config: Config, hardware: Hardware) -> bool:
    return memory_bytes(config, hardware.platform) <= hardware.usable_bytes


def micro_batches(config: Config) -> list[Config]:
    """The config with each micro-batch that divides its batch, the largest first."""
    sizes = divisors(config.train.global_batch // config.mesh.data)
    return [replace(config, train=replace(config.train, micro_batch=size)) for size in reversed(sizes)]


def with_micro_batch(config: Config, hardware: Hardware) -> Config:
    """An unset micro-batch becomes the largest that fits; if none does, the one that comes nearest."""
    if config.train.micro_batch:
        return config
    options = micro_batches(config)
    fitting = (option for option in options if fits(option, hardware))
    return next(fitting, None) or min(options, key=lambda option: memory_bytes(option, hardware.platform))


def layouts(config: Config) -> Iterator[Config]:
    """Every way to run the same training on the same devices, roughly from the fastest to the most frugal."""
    for data, tensor in usable_meshes(config, config.mesh.data * config.mesh.tensor):
        for remat in ("none", "selective", "full"):
            for zero in dict.fromkeys((config.mesh.zero, 1, 2) if data > 1 else (config.mesh.zero,)):
                mesh = replace(config.mesh, data=data, tensor=tensor, zero=zero)
                yield from micro_batches(replace(config, mesh=mesh, train=replace(config.train, remat=remat)))


def flags_between(config: Config, other: Config) -> str:
    def value(of: Config, key: str) -> object:
        section, name = key.split(".")
        return getattr(getattr(of, section), name)

    return " ".join(
        f"--config.{key}={value(other, key)}" for key in LAYOUT_KEYS if value(other, key) != value(config, key)
    )


def advice(config: Config, hardware: Hardware) -> str:
    """What to do about a run that does not fit."""
    for option in layouts(config):
        if fits(option, hardware):
            return f"It would fit with {flags_between(config, option)}."
    shorter = replace(config, train=replace(config.train, remat="full", global_batch=config.mesh.data, micro_batch=1))
    while not fits(shorter, hardware) and shorter.data.seq_len >= 32:
        shorter = replace(shorter, data=replace(shorter.data, seq_len=shorter.data.seq_len // 2))
    if not fits(shorter, hardware):
        return (
            "No micro-batch, recomputation or mesh makes it fit on these devices. Use more of them "
            "(jaxlm plan --devices=N tells how many), or lower --config.model.layers or --config.model.width."
        )
    return (
        "No layout of this training fits on these devices. Use more of them, or try the model on less data with "
        f"--config.train.global_batch={shorter.train.global_batch} --config.data.seq_len={shorter.data.seq_len} "
        f"{flags_between(config, shorter)}"
    ).strip() + "."


def require_fit(config: Config, hardware: Hardware) -> None:
    if not fits(config, hardware):
        parts = memory_parts(config, hardware.platform)
        listed = ", ".join(f"{name.replace('_', ' ')} {size / GIB:.1f}" for name, size in parts.items() if size)
        raise ConfigError(
            f"This run does not fit in memory: with train.micro_batch {micro_batch(config)} it needs an estimated "
            f"{sum(parts.values()) / GIB:.1f} GiB on each device ({listed}), and each {hardware.name} device has "
            f"{hardware.usable_bytes / GIB:.1f} GiB. {advice(config, hardware)}"
        )
