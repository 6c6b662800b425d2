"""Finds the settings under which a run fits in memory."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

import jax

from jaxlm.base.errors import DoesNotFit
from jaxlm.cluster.peers import Peers
from jaxlm.config.devices import accumulation_steps, micro_batch
from jaxlm.config.layouts import device_count, replicas
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config
from jaxlm.plan.hardware import GIB, Hardware
from jaxlm.plan.layouts import layout_flags, layouts, micro_batches
from jaxlm.plan.memory import estimated_peak, memory_on_host, memory_parts
from jaxlm.plan.speed import step_seconds
from jaxlm.step.compile import compile_train_step, compiled_memory
from jaxlm.step.state import StepPlan

CompiledPeak = Callable[[Config], int]

# The formula over a GPU's compiled peak lies between these, offloading aside. `benchmarks/large.py` holds it to them.
FORMULA_LOW = 0.9
FORMULA_HIGH = 1.3
NEAR_SPEED = 1.02  # the estimate of time cannot tell layouts this close apart
AMPLE_ROOM = 0.75  # of the usable memory; below it, needing less is no merit


def fits(config: Config, hardware: Hardware) -> bool:
    """Even if the formula is as far too low as it has been seen to be."""
    margin = FORMULA_LOW if hardware.platform == "gpu" else 1
    return estimated_peak(config, hardware) <= hardware.usable_bytes * margin


def may_fit(config: Config, hardware: Hardware) -> bool:
    """A run near the limit is left for the compiler to judge."""
    offloaded = memory_on_host(config, hardware.platform)["activations"]  # the formula does not count on that saving
    return estimated_peak(config, hardware) - offloaded <= hardware.usable_bytes * FORMULA_HIGH


def with_micro_batch(config: Config, hardware: Hardware) -> Config:
    """An unset micro-batch becomes the largest that fits and feeds any pipeline, or else the nearest to fitting."""
    if config.train.micro_batch:
        return config
    options = micro_batches(config)
    if config.mesh.pipeline > 1:  # few micro-batches leave it idle
        options = [option for option in options if accumulation_steps(option) >= 4 * config.mesh.pipeline] or options[
            -1:
        ]
    fitting = (option for option in options if fits(option, hardware))
    return next(fitting, None) or min(options, key=lambda option: estimated_peak(option, hardware))


def smaller_micro_batches(config: Config) -> list[Config]:
    return [option for option in micro_batches(config) if micro_batch(option) < micro_batch(config)]


def ranked(options: list[Config], hardware: Hardware) -> list[Config]:
    """The fastest first, leaving out any that gives up headroom for a gain too small to trust."""
    if not hardware.peak_flops:
        return options
    seconds = {option: step_seconds(option, hardware) for option in options}
    memory = {option: estimated_peak(option, hardware) for option in options}
    by_speed = sorted(options, key=lambda option: (seconds[option], memory[option]))
    nearly_fastest = (option for option in by_speed if seconds[option] <= NEAR_SPEED * seconds[by_speed[0]])
    best = min(nearly_fastest, key=lambda option: max(memory[option], AMPLE_ROOM * hardware.usable_bytes))
    return by_speed[by_speed.index(best) :]


def formula_limit(config: Config, hardware: Hardware, needed: float) -> float:
    """The most that a layout may take by the formula, if that is as wrong as for `config`, which needed `needed`."""
    return estimated_peak(config, hardware) * hardware.usable_bytes / needed


def search(options: Iterable[Config], hardware: Hardware, compiled_peak: CompiledPeak | None = None) -> list[Config]:
    """Those that fit, the best first. Given `compiled_peak`, the compiler agrees that the first one does."""
    fitting = [option for option in options if fits(option, hardware)]
    while fitting:
        ranking = ranked(fitting, hardware)
        if compiled_peak is None or compiled_peak(ranking[0]) <= hardware.usable_bytes:
            return ranking
        limit = formula_limit(ranking[0], hardware, compiled_peak(ranking[0]))
        fitting = [option for option in fitting if estimated_peak(option, hardware) <= limit]
    return []


def advice(
    config: Config,
    hardware: Hardware,
    needed: float,
    compiled_peak: CompiledPeak | None = None,
    asked: Config | None = None,
) -> str:
    """What to do about a run that needs more than a device has. The flags are to be added to those of `asked`."""
    asked = asked or config
    limit = formula_limit(config, hardware, needed)

    def is_smaller(option: Config) -> bool:
        return estimated_peak(option, hardware) <= limit

    options = filter(is_smaller, layouts(config, device_count(config.mesh), hardware))
    ranking = search(options, hardware, compiled_peak)
    if ranking:
        return f"It should fit with {layout_flags(ranking[0], asked)}"
    for shorter in filter(is_smaller, on_less_data(config)):
        if search([shorter], hardware, compiled_peak):
            return (
                "No layout of this training fits on these devices with a margin. Use more of them, or try the model on "
                f"less data with --config.train.global_batch={shorter.train.global_batch} "
                f"--config.data.seq_len={shorter.data.seq_len} {layout_flags(shorter, asked)}"
            ).strip()
    return (
        "No micro-batch, recomputation or mesh makes it fit on these devices. Use more of them "
        "(jaxlm plan --devices=N tells how many), or lower --config.model.layers or --config.model.width."
    )


def on_less_data(config: Config) -> Iterator[Config]:
    """One sequence for each replica, of half the length each time."""
    train = replace(config.train, remat="full", global_batch=replicas(config.mesh), micro_batch=1)
    shorter = replace(config, train=train)
    yield shorter
    while shorter.data.seq_len >= 32 and not objective_spec(config).reads_images:
        shorter = replace(shorter, data=replace(shorter.data, seq_len=shorter.data.seq_len // 2))
        yield shorter


def too_big(config: Config, hardware: Hardware, parts: dict[str, int], label: str) -> DoesNotFit:
    listed = ", ".join(f"{name.replace('_', ' ')} {size / GIB:.1f}" for name, size in parts.items() if size)
    return DoesNotFit(
        f"This run does not fit in memory: with train.micro_batch {micro_batch(config)} it needs {label} "
        f"{sum(parts.values()) / GIB:.1f} GiB on each device ({listed}), and each {hardware.name} device has "
        f"{hardware.usable_bytes / GIB:.1f} GiB. {advice(config, hardware, sum(parts.values()))}"
    )


def require_fit(config: Config, hardware: Hardware) -> None:
    if not may_fit(config, hardware):
        raise too_big(config, hardware, memory_parts(config, hardware.platform, hardware.capability), "an estimated")


def compile_to_fit(
    step_plan: StepPlan, hardware: Hardware, may_shrink: bool, fields: Collection[str], peers: Peers
) -> tuple[StepPlan, jax.stages.Compiled]:
    """The compiler has the last word on memory. If the micro-batch was ours to choose, smaller ones are tried."""
    config = step_plan.config
    devices = list(step_plan.mesh.devices.flat)
    smaller = smaller_micro_batches(config) if may_shrink else []
    for each in itertools.chain([step_plan], (StepPlan(option, devices) for option in smaller)):
        step = compile_train_step(each, fields)
        parts = compiled_memory(step)
        if all(peers.all_gather(sum(parts.values()) <= hardware.usable_bytes)):
            return each, step
    raise too_big(each.config, hardware, parts, "a compiled")


def can_step_while_saving(parts: dict[str, int], hardware: Hardware) -> bool:
    """On a CPU a save holds the state's own memory, so the next step makes a second state."""
    needed = sum(parts.values()) + parts["state_and_batch"]
    return hardware.platform != "cpu" or needed <= AMPLE_ROOM * hardware.usable_bytes


def advice_after_running_out(config: Config, hardware: Hardware) -> str:
    """How much was missing is not known, so this looks for a layout that takes a tenth less."""
    return advice(config, hardware, 1.1 * hardware.usable_bytes)
