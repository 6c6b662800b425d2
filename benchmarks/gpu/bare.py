"""The step as the loop compiles it, with no loop around it."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import jax

from benchmarks.gpu.job import GIB, HEADLINE, Job, Settings
from jaxlm.cluster.process import all_devices, own_process, use_compile_cache
from jaxlm.config.load import load_config, parse_config
from jaxlm.config.schema import Config
from jaxlm.data.sampling.batches import HostBatch, TrainingBatches
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.sources import open_sources
from jaxlm.parallel.mesh import batch_sharding
from jaxlm.plan.hardware import hardware_of
from jaxlm.step.compile import compile_train_step, compiled_memory, with_hyperparameters
from jaxlm.step.state import StepPlan, TrainState

BATCHES = 12
TURNS, STEPS_IN_A_TURN = 3, 2
FUSED_ATTENTION, FP8_MATMUL = "__cudnn$fmha", "__cublas$lt$matmul$f8"


def open_devices() -> list[jax.Device]:
    """With the settings that the command line gives its process."""
    own_process()
    use_compile_cache()
    return all_devices()


def headline(settings: Settings) -> Config:
    return complete_config(parse_config(load_config(HEADLINE, settings)))


def first_batches(config: Config, count: int = BATCHES) -> list[HostBatch]:
    batches = TrainingBatches(open_sources(config))
    return [batches.batch(step) for step in range(count)]


def count_calls(compiled: jax.stages.Compiled, target: str) -> int:
    """Of the library's functions whose names begin so."""
    return (compiled.as_text() or "").count(f'custom_call_target="{target}')


class BareStep:
    """It goes round its batches, which lie on the devices already."""

    def __init__(self, config: Config, devices: Sequence[jax.Device], batches: Sequence[HostBatch] = ()) -> None:
        self.plan = StepPlan(config, devices)
        self.batches = jax.device_put(list(batches or first_batches(config)), batch_sharding(self.plan.mesh))
        began = time.monotonic()
        self.compiled = compile_train_step(self.plan, self.batches[0].keys())
        self.step = with_hyperparameters(self.plan, self.compiled)
        print(f"Compiled in {time.monotonic() - began:.0f} s.")
        self.peak_bytes = sum(compiled_memory(self.compiled).values())
        self.fits = self.peak_bytes <= hardware_of(devices).usable_bytes
        self.tokens = config.train.global_batch * config.data.seq_len
        self.history: list[dict[str, float]] = []

    def take(self, state: TrainState, steps: int) -> tuple[TrainState, float]:
        """The state after that many steps, and their tokens/s."""
        metrics = []
        jax.block_until_ready(state)
        began = time.perf_counter()
        for number in range(len(self.history), len(self.history) + steps):
            state, of_step = self.step(state, self.batches[number % len(self.batches)])
            metrics.append(of_step)
        jax.block_until_ready((state, metrics))
        seconds = time.perf_counter() - began
        self.history += [{name: float(each[name]) for name in ("loss", "grad_norm")} for each in metrics]
        return state, steps * self.tokens / seconds

    @property
    def losses(self) -> list[float]:
        return [metrics["loss"] for metrics in self.history]

    def is_finite(self) -> bool:
        return all(math.isfinite(value) for metrics in self.history for value in metrics.values())


def spread(speeds: Sequence[float]) -> float:
    return (max(speeds) - min(speeds)) / statistics.median(speeds)


def compare_in_turns(job: Job, name: str, base: BareStep, variants: Mapping[str, Callable[[], BareStep]]) -> None:
    """Compiles each variant, then times it in turns with `base`. They all train one state, which saves its memory."""
    state, _ = base.take(base.plan.init_state(), 2)
    job.record(name, compiled_gib=base.peak_bytes / GIB)
    all_base_speeds = []
    for row, make_variant in variants.items():
        with job.trial(row):
            variant = make_variant()
            job.record(row, compiled_gib=variant.peak_bytes / GIB)
            if not variant.fits:
                job.record(row, remark="It does not fit.")
                continue
            state, _ = variant.take(state, 1)
            base_speeds, speeds = [], []
            for _ in range(TURNS):
                state, speed = base.take(state, STEPS_IN_A_TURN)
                base_speeds.append(speed)
                state, speed = variant.take(state, STEPS_IN_A_TURN)
                speeds.append(speed)
            all_base_speeds += base_speeds
            job.record(name, tokens_per_second=statistics.median(all_base_speeds), spread=spread(all_base_speeds))
            job.record(row, tokens_per_second=statistics.median(speeds), spread=spread(speeds))
            job.record(row, ratio=statistics.median(speeds) / statistics.median(base_speeds))
            job.check(f"losses and gradients are finite with {row}", variant.is_finite())
