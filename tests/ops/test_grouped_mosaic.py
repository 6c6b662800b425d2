"""The Hopper kernel with no GPU: interpreted on a CPU, compiled for H100, chosen, and checked at a run's start."""

import dataclasses
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.base.errors import ConfigError
from jaxlm.config.load import parse_config
from jaxlm.config.schema import Fp8Scaling
from jaxlm.inference.saved import config_for, file_loss, load_engine
from jaxlm.ops.grouped import kernels
from jaxlm.ops.grouped.check import PRODUCTS, check_grouped_matmul, count_wrong
from jaxlm.ops.grouped.fp8 import fp8_grouped_matmul
from jaxlm.ops.grouped.kernels import describe_grouped_matmul, mosaic_obstacle
from jaxlm.ops.grouped.reference import reference_grouped_matmul as reference
from jaxlm.ops.grouped.tiles import ALIGNMENT, BLOCK, HEIGHT, Tiling, computed_flops, tile_spans
from jaxlm.plan.compile import WITHOUT_LIBRARIES, described_devices
from tests.families import random_model
from tests.helpers import assert_close, long_but_for, tiny

OBSTACLE = mosaic_obstacle("bfloat16", "gpu")
needs_mosaic = pytest.mark.skipif(OBSTACLE is not None, reason=str(OBSTACLE))


def sparse(compute="bfloat16", **moe):
    return parse_config(tiny(model=dict(moe=dict(experts=4, **moe)), precision=dict(compute=compute)))


@pytest.fixture
def interpreted(monkeypatch):
    """A race raises. Gives the FLOPs of each tensor-core instruction that runs."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params

    flops = []

    class CountingNumpy:
        def __getattr__(self, name):
            return getattr(np, name)

        def matmul(self, left, right, dtype):
            flops.append(2 * left.size * right.shape[1])
            return left.astype(dtype) @ right.astype(dtype)

    monkeypatch.setattr(gpu_callbacks, "np", CountingNumpy())
    with params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=True)):
        yield flops
    assert not gpu_callbacks.get_races().races_found


INTERPRETED = [  # the sizes, the rows after them, the matrices' shape, the dtype and the tiling
    ((3, 0, 139, 2), 5, 128, 72, "bfloat16", Tiling(cores=1, stages=2)),
    ((0, 300, 0), 0, 192, 192, "float16", Tiling(cores=2, stages=2, band=2)),
    ((0, 0, 0), 70, 64, 64, "bfloat16", Tiling(cores=2)),
    ((0, 1, 0, 1), 0, 40, 24, "bfloat16", Tiling(cores=3)),
    ((64, 128, 63, 65, 0), 200, 320, 448, "bfloat16", Tiling(cores=3, band=2)),
    ((1,) * 9 + (127,), 1, 64, 320, "float16", Tiling(cores=2, width=128, stages=3, band=3)),
]


@needs_mosaic
@pytest.mark.parametrize(("sizes", "spare", "inputs", "outputs", "dtype", "tiling"), long_but_for(INTERPRETED, 0))
def test_the_interpreted_kernel_equals_the_reference(interpreted, sizes, spare, inputs, outputs, dtype, tiling):
    """And it computes as much as `computed_flops` says."""
    from jaxlm.ops.grouped.mosaic import with_tiling

    assert not any(count_wrong(with_tiling(tiling), PRODUCTS[:3], inputs, outputs, dtype, sizes, spare).values())
    if tiling.width is None:
        shapes = (inputs, outputs), (outputs, inputs), (inputs, outputs, True)
        assert sum(interpreted) == sum(computed_flops(np.array(sizes), *shape) for shape in shapes)


@needs_mosaic
@pytest.mark.long
def test_the_interpreted_fp8_product_equals_the_reference(interpreted):
    from jaxlm.ops.grouped.mosaic import with_tiling

    wrong = count_wrong(with_tiling(Tiling(cores=2)), PRODUCTS[3:], 320, 136, "bfloat16", (70, 0, 135), 9)
    assert wrong == {"FP8 forward product": 0}


@needs_mosaic
@pytest.mark.long
def test_fp8_tensor_cores_give_what_rounding_to_fp8_does(interpreted):
    from jaxlm.ops.grouped.mosaic import with_tiling

    random = np.random.default_rng(0)
    x, weights = (random.normal(size=shape).astype(jnp.bfloat16) for shape in ((40, 64), (2, 64, 64)))
    operands = x, weights, np.array([9, 31]), jnp.array([64.0, 16.0, 1.0]), Fp8Scaling()
    found = fp8_grouped_matmul(with_tiling(Tiling(cores=1)), *operands)
    assert interpreted
    assert_close(found, fp8_grouped_matmul(reference, *operands), 4e-3)


def test_tiles_are_aligned_and_cover_each_row_once():
    """The interpreter would take a copy that begins anywhere, where a GPU would round down."""
    random = np.random.default_rng(0)
    cut = jax.jit(tile_spans, static_argnums=1)
    worst = [7] + [122, 6] * 3 + [609]
    for sizes in (worst, *(random.multinomial(1000, random.dirichlet([0.2] * 9))[:8] for _ in range(200))):
        spans, (count,) = jax.device_get(cut(np.array(sizes), 1000))
        assert count <= len(spans.top) and not (spans.top[:count] % ALIGNMENT).any()
        owners = []
        for group, top, start, end in list(zip(*spans, strict=True))[:count]:
            assert max(top, start) == len(owners) and start < top + BLOCK
            owners += [group] * (min(top + HEIGHT, end) - len(owners))
        np.testing.assert_array_equal(owners, np.repeat(np.arange(8), sizes))


REAL_SHAPES = [  # rows, experts, and a matrix
    (65_536, 64, 2048, 1024),  # OLMoE
    (65_536, 128, 2048, 768),  # Qwen3-30B-A3B
    (8, 128, 2048, 768 // 8),  # the same, generating under tensor parallelism
    (49_152, 64, 2048, 1408),  # Moonlight
    (49_152, 8, 1408 // 4, 2048),
    (32_768, 4, 7168, 2048),  # DeepSeek-V3
    (8192, 8, 4096, 14_336),  # Mixtral
    (16_384, 32, 2880, 2880),  # gpt-oss
    (16_383, 1, 2880, 2880 // 8),
]


@needs_mosaic
@pytest.mark.h100
@pytest.mark.parametrize(("rows", "groups", "inputs", "outputs"), long_but_for(REAL_SHAPES))
def test_real_shapes_compile_for_h100_with_no_spill(monkeypatch, capfd, rows, groups, inputs, outputs):
    from jaxlm.ops.grouped.mosaic import mosaic_grouped_matmul as kernel

    def products(x, weights, grad, sizes):
        results, pull_back = jax.vjp(lambda x, weights: kernel(x, weights, sizes), x, weights)
        in_fp8 = (each.astype(jnp.float8_e4m3fn) for each in (x, weights))
        return results, pull_back(grad), kernel.fp8_forward(*in_fp8, sizes, jnp.float32(2), x.dtype)

    where = jax.NamedSharding(jax.sharding.Mesh(described_devices(1), "device"), jax.P())
    dtype = jnp.float16 if groups == 8 else jnp.bfloat16
    shapes = (rows, inputs), (groups, inputs, outputs), (rows, outputs)
    operands = [jax.ShapeDtypeStruct(shape, dtype, sharding=where) for shape in shapes]
    sizes = jax.ShapeDtypeStruct((groups,), jnp.int32, sharding=where)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    jax.jit(products).trace(*operands, sizes).lower(lowering_platforms=("cuda",)).compile(WITHOUT_LIBRARIES)
    report = "".join(capfd.readouterr())
    spills = re.findall(r"(\d+) bytes spill stores", report)
    assert spills == ["0"] * 4 and "Performance Loss" not in report, report


@pytest.mark.oldest_jax
@pytest.mark.parametrize(
    ("config", "platform", "capability", "said"),
    [
        (dict(), "gpu", 9.0, "reference kernel, and not mosaic: it needs JAX" if OBSTACLE else "mosaic kernel"),
        (dict(kernel="reference"), "gpu", 9.0, "reference kernel, as model.moe.kernel asks"),
        (dict(), "cpu", 0.0, "reference kernel, and not mosaic: it needs a GPU"),
        (dict(), "gpu", 8.0, "reference kernel, and not mosaic: .* this one's is 8.0"),
        (dict(), "gpu", 10.0, "reference kernel, and not mosaic: .* this one's is 10.0"),
        (dict(compute="float32"), "gpu", 9.0, "reference kernel, and not mosaic: it needs precision.compute"),
    ],
)
def test_the_choice_of_kernel_comes_with_its_reason(config, platform, capability, said):
    assert re.search(said, describe_grouped_matmul(sparse(**config), platform, capability))
    kernel = kernels.make_grouped_matmul(sparse(**config), platform, capability)
    assert (kernel is reference) == said.startswith("reference")


def test_mosaic_is_refused_by_name_where_it_cannot_run():
    with pytest.raises(ConfigError, match=r"model.moe.kernel is mosaic, but it needs a GPU.*to auto"):
        kernels.make_grouped_matmul(sparse(kernel="mosaic"), "cpu", 0.0)


def loses_a_row(rows, grad, sizes):
    return reference.weight_gradient(rows.at[5000].set(0), grad, sizes)


def lets_the_tail_in(rows, grad, sizes):
    return reference.weight_gradient(rows, grad, sizes) + 0 * grad[-1]


def moves_an_edge(rows, weights, sizes):
    return reference.forward(rows, weights, sizes.at[4].add(1).at[5].add(-1))


def cannot_compile(*operands):
    raise NotImplementedError("no such instruction")


def stand_in(monkeypatch, **faults):
    """For the kernel, on a CPU."""
    monkeypatch.setattr(kernels, "mosaic_obstacle", lambda *_: None)
    module = types.SimpleNamespace(mosaic_grouped_matmul=dataclasses.replace(reference, **faults))
    monkeypatch.setitem(sys.modules, "jaxlm.ops.grouped.mosaic", module)


FAULTS = [
    (dict(weight_gradient=loses_a_row), "values of its weight gradient are wrong"),
    (dict(weight_gradient=lets_the_tail_in), "values of its weight gradient are wrong"),
    (dict(forward=moves_an_edge), "values of its forward product are wrong"),
    (dict(input_gradient=lambda *operands: -reference.input_gradient(*operands)), "its input gradient are wrong"),
    (dict(forward=cannot_compile), "could not be compiled or run: .*no such instruction"),
]


@pytest.mark.parametrize(("faults", "said"), long_but_for(FAULTS, 0))
def test_a_faulty_kernel_stops_a_run_before_its_compile(monkeypatch, tmp_path, capsys, faults, said):
    stand_in(monkeypatch, **faults)
    monkeypatch.setattr("jaxlm.training.loop.compile_step", None)
    with pytest.raises(ConfigError, match=f"{said}.*model.moe.kernel=reference"):
        jaxlm.train(tiny(model=dict(moe=dict(experts=4)), precision=dict(compute="bfloat16")), tmp_path)
    assert "Dropless experts use the mosaic kernel" in capsys.readouterr().out


@pytest.mark.long
def test_a_sound_kernel_passes_unless_another_process_finds_a_fault(monkeypatch):
    class Pair:
        def all_gather(self, fault):
            assert fault is None
            return [fault, "it is wrong"]

    stand_in(monkeypatch)
    with pytest.raises(ConfigError, match="on process 1: it is wrong"):
        check_grouped_matmul(sparse(), jax.sharding.Mesh(jax.devices(), "device"), Pair())


@pytest.mark.parametrize("make_step", [jaxlm.make_train_step, jaxlm.make_eval_step])
def test_a_pure_step_is_not_made_with_a_faulty_kernel(monkeypatch, make_step):
    stand_in(monkeypatch, forward=cannot_compile)
    with pytest.raises(ConfigError, match="no such instruction"):
        make_step(tiny(model=dict(moe=dict(experts=4))))
    assert callable(make_step(tiny(model=dict(moe=dict(experts=4, capacity_factor=1.0)))))  # which does not use it


def kernel_of_engine(moe):
    engine = load_engine(random_model("mixtral", moe=dict(experts=4, **moe)), "bfloat16", most_replicas=1)
    return engine.model.model.options.grouped_matmul


def test_inference_takes_the_reference_in_place_of_a_faulty_kernel(monkeypatch, caplog):
    stand_in(monkeypatch, forward=cannot_compile)
    assert kernel_of_engine(dict(capacity_factor=1.0)) is reference
    assert "so the slower reference is used: it could not be compiled" in caplog.text


def test_a_model_that_was_trained_with_mosaic_runs_on_a_cpu():
    assert kernel_of_engine(dict(kernel="mosaic")) is reference


@pytest.mark.long
def test_inference_keeps_a_kernel_whose_forward_product_is_sound(monkeypatch):
    stand_in(monkeypatch, weight_gradient=cannot_compile)
    assert kernel_of_engine({}).weight_gradient is cannot_compile


@pytest.mark.long
def test_the_loss_on_a_file_is_the_references_where_the_kernel_is_faulty(monkeypatch):
    saved = random_model("mixtral", moe=dict(experts=4, kernel="mosaic"))
    config = config_for(saved, "synthetic", 16, None, "float32")
    config = dataclasses.replace(config, eval=dataclasses.replace(config.eval, batches=1))
    expected = file_loss(saved, config)
    stand_in(monkeypatch, forward=lambda *operands: -reference.forward(*operands))
    assert file_loss(saved, config) == expected
