"""The three products of the experts' grouped matmul, each checked and timed by itself; and a stack of sparse layers."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.gpu.bare import STEPS_IN_A_TURN, TURNS, BareStep, count_calls, open_devices, spread
from benchmarks.gpu.job import GIB, Job, Settings
from benchmarks.gpu.recipes import SYNTHETIC
from benchmarks.gpu.targets import OLMOE_STACK
from jaxlm.config.load import load_config, parse_config
from jaxlm.config.schema import CompilerConfig
from jaxlm.data.sampling.completion import complete_config
from jaxlm.ops.grouped.products import GroupedMatmul
from jaxlm.ops.grouped.reference import reference_grouped_matmul
from jaxlm.ops.grouped.tiles import Tiling
from jaxlm.parallel.compiler import compiler_options
from jaxlm.plan.size import flops_per_token

TOLERANCE = 4e-3  # of the error's norm over the result's; rounding to bf16 gives about 1.7e-3
TIMED_TURNS, CALLS_IN_A_TURN = 5, 10
MOSAIC = "mosaic_gpu"


class Shape(NamedTuple):
    name: str
    experts: int
    rows: int  # tokens, times the experts of each
    inputs: int
    outputs: int


class Operands(NamedTuple):
    rows: Array
    weights: Array
    grad: Array  # of the result
    sizes: Array


SHAPES = (
    Shape("OLMoE, up", 64, 65_536, 2048, 1024),
    Shape("OLMoE, down", 64, 65_536, 1024, 2048),
    Shape("Qwen3-30B-A3B", 128, 131_072, 2048, 768),
    Shape("Moonlight", 64, 98_304, 2048, 1408),
    Shape("Mixtral", 8, 16_384, 4096, 14_336),
    Shape("gpt-oss", 32, 32_768, 2880, 2880),
)
TOY_SHAPES = (Shape("toy", 4, 200, 32, 16),)
SWEEP = {  # on the first shape
    "tiles 128 wide": Tiling(width=128),
    "3 stages": Tiling(stages=3),
    "bands of 1": Tiling(band=1),
    "bands of 16": Tiling(band=16),
}
PRODUCTS: dict[str, Callable[[GroupedMatmul, Operands], Array]] = {  # by their columns in the table
    "forward_tflops": lambda kernel, x: kernel.forward(x.rows, x.weights, x.sizes),
    "input_gradient_tflops": lambda kernel, x: kernel.input_gradient(x.grad, x.weights, x.sizes),
    "weight_gradient_tflops": lambda kernel, x: kernel.weight_gradient(x.rows, x.grad, x.sizes),
}
# A quarter of the layers fits one GPU. The vocabulary is small and the passes many, so that the layers take the time.
STACK: Settings = {"model.layers": 4, "model.vocab_size": 512, "train.global_batch": 64, "train.micro_batch": 4}
TOY_STACK: Settings = {"model.moe.experts": 4, "model.moe.top_k": 2, "train.global_batch": 4}


def draw(shape: Shape) -> Operands:
    """Loads vary by about a fifth, as under a trained router."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(shape.rows, rng.dirichlet(np.full(shape.experts, 20.0)))
    shapes = (shape.rows, shape.inputs), (shape.experts, shape.inputs, shape.outputs), (shape.rows, shape.outputs)
    arrays = (jax.random.normal(jax.random.key(seed), each, jnp.bfloat16) for seed, each in enumerate(shapes))
    return Operands(*arrays, jnp.asarray(sizes, jnp.int32))


def compiled(function: Callable[..., Array]) -> Callable[..., Array]:
    return jax.jit(function, compiler_options=compiler_options(CompilerConfig(), jax.default_backend()))


def tflops(function: Callable[[Operands], Array], x: Operands) -> float:
    """Rows that only fill a tile earn nothing."""
    turns = []
    for _ in range(1 + TIMED_TURNS):
        began = time.perf_counter()
        jax.block_until_ready([function(x) for _ in range(CALLS_IN_A_TURN)])
        turns.append((time.perf_counter() - began) / CALLS_IN_A_TURN)
    return 2 * x.rows.size * x.grad.shape[1] / statistics.median(turns[1:]) / 1e12


@jax.jit
def exact_products(x: Operands) -> dict[str, Array]:
    wide = Operands(*(each.astype(jnp.float32) for each in x[:3]), x.sizes)
    with jax.default_matmul_precision("highest"):
        return {column: product(reference_grouped_matmul, wide) for column, product in PRODUCTS.items()}


@jax.jit
def relative_error(found: Array, exact: Array) -> Array:
    return jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact)


def measure(job: Job, row: str, kernel: GroupedMatmul, x: Operands, exact: dict[str, Array]) -> None:
    errors = []
    for column, product in PRODUCTS.items():
        function = compiled(functools.partial(product, kernel))
        first = function(x)
        errors.append(float(relative_error(first, exact[column])))
        job.record(row, **{column: tflops(function, x)}, error=float(np.max(errors)))
        if kernel is not reference_grouped_matmul:  # whose sums are atomic
            job.check(f"{row} gives the same bits each time", jnp.array_equal(first, function(x)))
    job.check(f"the products of {row} equal fp32's", np.max(errors) < TOLERANCE)


def measure_fp8(job: Job, row: str, kernel: GroupedMatmul, x: Operands) -> None:
    """With the transposition of the weights, and without the rounding to FP8."""
    if kernel.fp8_forward:
        rounded = x._replace(rows=x.rows.astype(jnp.float8_e4m3fn), weights=x.weights.astype(jnp.float8_e4m3fn))
        function = compiled(lambda x: kernel.fp8_forward(x.rows, x.weights, x.sizes, jnp.float32(1), jnp.bfloat16))
        job.record(row, fp8_forward_tflops=tflops(function, rounded))


def kernel_for(job: Job, tiling: Tiling) -> GroupedMatmul:
    if job.is_rehearsal:
        return reference_grouped_matmul
    from jaxlm.ops.grouped.mosaic import with_tiling

    return with_tiling(tiling)


def measure_shape(job: Job, shape: Shape, sweep: dict[str, Tiling]) -> None:
    x = draw(shape)
    exact = exact_products(x)
    row = f"{shape.name}: {shape.experts} of {shape.inputs:,} x {shape.outputs:,} on {shape.rows:,} rows"
    job.record(row, dense_tflops=tflops(compiled(lambda x: x.rows @ x.weights[0]), x))
    kernels = {row: kernel_for(job, Tiling())}
    if not job.is_rehearsal:  # where these would all be the same
        kernels |= {f"{shape.name}, {name}": kernel_for(job, tiling) for name, tiling in sweep.items()}
        kernels[f"{shape.name}, the reference"] = reference_grouped_matmul
    for name, kernel in kernels.items():
        with job.trial(name):
            measure(job, name, kernel, x, exact)
    measure_fp8(job, row, kernels[row], x)


def products(job: Job) -> None:
    open_devices()
    for shape in TOY_SHAPES if job.is_rehearsal else SHAPES:
        with job.trial(shape.name):
            measure_shape(job, shape, SWEEP if shape == SHAPES[0] else {})


def stack(job: Job) -> None:
    """The whole bare step, with attention, routing and the optimizer. Only the FLOPs that a token needs count."""
    devices = open_devices()
    config = complete_config(parse_config(load_config("olmoe_1b_7b", job.settings(SYNTHETIC | STACK, TOY_STACK))))
    step = BareStep(config, devices)
    job.record(OLMOE_STACK, compiled_gib=step.peak_bytes / GIB)
    job.check("the step has the mosaic kernel", job.is_rehearsal or count_calls(step.compiled, MOSAIC))
    state, _ = step.take(step.plan.init_state(), 2)
    speeds = []
    for _ in range(TURNS):
        state, speed = step.take(state, STEPS_IN_A_TURN)
        speeds.append(speed)
    speed = statistics.median(speeds)
    job.record(OLMOE_STACK, tokens_per_second=speed, spread=spread(speeds))
    job.record(OLMOE_STACK, tflops=speed * flops_per_token(config) / 1e12)
    job.check("losses and gradients are finite", step.is_finite())
