"""Finds the settings under which a run fits in memory."""

import contextlib
import itertools
import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import replace

import jax

from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.devices import micro_batch, passes
from jaxlm.config.errors import ConfigError, divisors
from jaxlm.config.layouts import AXES, check_layout, device_count, replicas
from jaxlm.config.objectives import IMAGES, RETRIEVAL
from jaxlm.config.schema import Config, MeshConfig
from jaxlm.parallel.peers import Peers
from jaxlm.plan.hardware import GIB, HOST_DEVICES, Hardware
from jaxlm.plan.memory import memory_bytes, memory_parts
from jaxlm.plan.speed import step_seconds
from jaxlm.step.compile import compile_train_step, compiled_memory
from jaxlm.step.state import Setup

LAYOUT_KEYS = (
    *("train.micro_batch", "train.remat", "mesh.zero"),
    *(f"mesh.{key}" for key in (*AXES, "sequence_parallel", "virtual_stages", "stage_layers", "zero_group")),
)
MOST_VIRTUAL_STAGES = 4
FORMULA_ERROR = 1.2  # on a GPU, a run this near the limit is left for the compiler to judge


def fits(config: Config, hardware: Hardware) -> bool:
    return memory_bytes(config, hardware.platform) <= hardware.usable_bytes


def micro_batches(config: Config) -> list[Config]:
    """The config with each micro-batch that divides its batch at every size of a ramp, the largest first."""
    granule = batch_sizes(config.train).granule
    sizes = divisors(granule // math.gcd(granule, replicas(config.mesh)))
    return [
        replace(config, train=replace(config.train, micro_batch=size))
        for size in reversed(sizes[-1:] if config.objective == RETRIEVAL else sizes)
    ]


def with_micro_batch(config: Config, hardware: Hardware) -> Config:
    """An unset micro-batch becomes the largest that fits and feeds any pipeline, or else the nearest to fitting."""
    if config.train.micro_batch:
        return config
    options = micro_batches(config)
    if config.mesh.pipeline > 1:  # few passes leave it idle
        options = [option for option in options if passes(option) >= 4 * config.mesh.pipeline] or options[-1:]
    fitting = (option for option in options if fits(option, hardware))
    return next(fitting, None) or min(options, key=lambda option: memory_bytes(option, hardware.platform))


def meshes(config: Config, devices: int) -> Iterator[MeshConfig]:
    """The plainest first. Whether the model and the batch divide is not checked here."""
    for pipeline, context, expert, tensor in itertools.product(divisors(devices), repeat=4):
        data, unused = divmod(devices, pipeline * context * expert * tensor)
        if unused or tensor > max(HOST_DEVICES, config.mesh.tensor) or (config.model.moe.experts or 1) % expert:
            continue
        sizes = dict(data=data, tensor=tensor, context=context, pipeline=pipeline, expert=expert)
        in_host = HOST_DEVICES // (expert * context * tensor)
        # ZeRO-0 moves as many bytes as ZeRO-1 and holds more, so it is never the answer.
        for zero in dict.fromkeys(
            (config.mesh.zero or 1, 1, 2, 3) if data * expert * context > 1 else (config.mesh.zero,)
        ):
            groups = [None, *[in_host] * (zero == 3 and 1 < in_host < data and data % in_host == 0)]
            virtual = range(1, MOST_VIRTUAL_STAGES + 1) if pipeline > 1 else [1]
            for group, stages, split in itertools.product(groups, virtual, {False, tensor > 1}):
                yield MeshConfig(**sizes, zero=zero, zero_group=group, virtual_stages=stages, sequence_parallel=split)  # type: ignore[arg-type]


def layouts(config: Config, devices: int) -> Iterator[Config]:
    """Every way to run the same training on that many devices."""
    for mesh, remat in itertools.product(meshes(config, devices), ("none", "selective", "full")):
        option = replace(config, mesh=mesh, train=replace(config.train, remat=remat))  # type: ignore[arg-type]
        if config.train.global_batch % replicas(mesh) == 0 and suits(option):
            yield from micro_batches(option)


def suits(config: Config) -> bool:
    try:
        check_layout(config)
    except ConfigError:
        return False
    return config.objective != RETRIEVAL or config.mesh.pipeline == 1


def layout_flags(config: Config, unless_in: Config) -> str:
    values = ((key, operator.attrgetter(key)(config), operator.attrgetter(key)(unless_in)) for key in LAYOUT_KEYS)
    return " ".join(f"--config.{key}={'' if value == () else value}" for key, value, old in values if value != old)


def advice(config: Config, hardware: Hardware, needed: float) -> str:
    """What to do about a run that needs more than a device has. The formula is scaled to agree with `needed`."""
    room = hardware.usable_bytes * min(memory_bytes(config, hardware.platform) / needed, 1)
    hardware = replace(hardware, usable_bytes=int(room))
    fitting = [option for option in layouts(config, device_count(config.mesh)) if fits(option, hardware)]
    if fitting:
        best = min(fitting, key=lambda option: step_seconds(option, hardware)) if hardware.peak_flops else fitting[0]
        return f"It should fit with {layout_flags(best, config)}"
    shorter = replace(
        config, train=replace(config.train, remat="full", global_batch=replicas(config.mesh), micro_batch=1)
    )
    while not fits(shorter, hardware) and shorter.data.seq_len >= 32 and config.objective != IMAGES:
        shorter = replace(shorter, data=replace(shorter.data, seq_len=shorter.data.seq_len // 2))
    if not fits(shorter, hardware):
        return (
            "No micro-batch, recomputation or mesh makes it fit on these devices. Use more of them "
            "(jaxlm plan --devices=N tells how many), or lower --config.model.layers or --config.model.width."
        )
    return (
        "No layout of this training fits on these devices. Use more of them, or try the model on less data with "
        f"--config.train.global_batch={shorter.train.global_batch} --config.data.seq_len={shorter.data.seq_len} "
        f"{layout_flags(shorter, config)}"
    ).strip()


def too_big(config: Config, hardware: Hardware, parts: dict[str, int], label: str) -> ConfigError:
    listed = ", ".join(f"{name.replace('_', ' ')} {size / GIB:.1f}" for name, size in parts.items() if size)
    return ConfigError(
        f"This run does not fit in memory: with train.micro_batch {micro_batch(config)} it needs {label} "
        f"{sum(parts.values()) / GIB:.1f} GiB on each device ({listed}), and each {hardware.name} device has "
        f"{hardware.usable_bytes / GIB:.1f} GiB. {advice(config, hardware, sum(parts.values()))}"
    )


def may_fit(config: Config, hardware: Hardware) -> bool:
    return memory_bytes(config, hardware.platform) <= hardware.usable_bytes * (
        FORMULA_ERROR if hardware.platform == "gpu" else 1
    )


def require_fit(config: Config, hardware: Hardware) -> None:
    if not may_fit(config, hardware):
        raise too_big(config, hardware, memory_parts(config, hardware.platform), "an estimated")


def compile_to_fit(
    setup: Setup, hardware: Hardware, may_shrink: bool, fields: Collection[str], peers: Peers
) -> tuple[Setup, jax.stages.Compiled]:
    """The compiler has the last word on memory. If the micro-batch was ours to choose, smaller ones are tried."""
    config, devices = setup.config, list(setup.mesh.devices.flat)
    smaller = [option for option in micro_batches(config) if micro_batch(option) < micro_batch(config) and may_shrink]
    for each in itertools.chain([setup], (Setup(option, devices) for option in smaller)):
        step = compile_train_step(each, fields)
        parts = compiled_memory(step)
        if all(peers.gather(sum(parts.values()) <= hardware.usable_bytes)):
            return each, step
    raise too_big(each.config, hardware, parts, "a compiled")


@contextlib.contextmanager
def advice_if_out_of_memory(config: Config, hardware: Hardware) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        way_out = advice(config, hardware, 1.1 * hardware.usable_bytes)
        raise ConfigError(
            f"A device ran out of memory ({str(error).splitlines()[0][:200].rstrip('.')}). "
            f"If no other process is using it, the run needs more than was estimated. {way_out}"
        ) from error
