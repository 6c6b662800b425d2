"""The experts' kernel and their steps on real GPUs. `make gpu` runs them."""

import jax
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.config.schema import CompilerConfig
from jaxlm.ops.grouped.check import PRODUCTS, SIZES, count_wrong
from jaxlm.ops.grouped.kernels import make_grouped_matmul
from jaxlm.parallel.compiler import compiler_options
from jaxlm.parallel.mesh import compute_capability
from tests.helpers import assert_close, moment, random_batch, tiny

pytestmark = pytest.mark.gpu

# The groups' sizes, the rows after them, and a matrix's shape.
CASES = {
    "olmoe": ((*range(0, 2016, 32), 1), 9, 2048, 1024),
    "qwen3_down": (tuple(range(1, 640, 5)), 0, 768, 2048),
    "moonlight": (SIZES, 151, 2048, 1408),
    "deepseek": (SIZES, 151, 7168, 2048),
    "gpt_oss": (SIZES, 151, 2880, 2880),
    "gpt_oss_split": (SIZES, 2, 2880, 360),
    "one_takes_all": ((0, 0, 20_000, 0), 0, 512, 256),
    "none_takes_any": ((0, 0, 0), 500, 256, 512),
    "generation": ((0, 1, 0, 0, 2, 0), 0, 2048, 768),
    "narrow": ((70, 3, 0, 200), 1, 40, 24),
}


def sparse(compute="bfloat16", experts=4, top_k=4, fp8=False, exchange="auto", **mesh):
    """With every expert chosen, rounding changes no route."""
    model = dict(width=256, mlp_width=192, layers=2, moe=dict(experts=experts, top_k=top_k, exchange=exchange))
    return tiny(model=model, data=dict(seq_len=256), precision=dict(compute=compute, fp8=fp8), mesh=mesh)


def first_moments(config, devices):
    is_ragged = config.model.moe.exchange == "ragged"
    options = compiler_options(CompilerConfig(), devices[0].platform) if is_ragged else None
    step = jax.jit(jaxlm.make_train_step(config, devices), compiler_options=options)
    return moment(step(jaxlm.init_state(config, devices), random_batch(config))[0], "mu")


@pytest.mark.parametrize(("case", "dtype"), [*((case, "bfloat16") for case in CASES), ("moonlight", "float16")])
def test_the_mosaic_kernel_equals_its_reference(case, dtype):
    config = parse_config(sparse(dtype))
    kernel = make_grouped_matmul(config, "gpu", compute_capability(jax.sharding.Mesh(jax.devices()[:1], "device")))
    sizes, spare_rows, inputs, outputs = CASES[case]
    assert count_wrong(kernel, PRODUCTS, inputs, outputs, dtype, sizes, spare_rows) == dict.fromkeys(PRODUCTS, 0)


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 3e-2), (True, 0.3)])
def test_a_sparse_step_matches_a_cpus_fp32(fp8, tolerance):
    exact = first_moments(sparse("float32"), jax.devices("cpu")[:1])
    assert_close(first_moments(sparse(fp8=fp8), jax.devices()[:1]), exact, tolerance)


def test_a_sparse_run_passes_its_check_and_trains(tmp_path, capsys):
    jaxlm.train(sparse(top_k=2), tmp_path)
    assert "Dropless experts use the mosaic kernel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        (dict(expert=2), 3e-2),
        (dict(expert=2, exchange="ragged"), 3e-2),
        (dict(tensor=2), 3e-2),
        (dict(expert=2, compute="float32", experts=8, top_k=2, exchange="ragged"), 1e-4),  # uneven runs, so in fp32
    ],
    ids=["all_gather", "ragged", "tensor", "ragged_uneven"],
)
def test_experts_on_two_gpus_match_one(changes, tolerance):
    if jax.device_count() < 2:
        pytest.skip("needs several GPUs")
    alone = {key: value for key, value in changes.items() if key not in ("expert", "tensor")}
    found = first_moments(sparse(**changes), jax.devices()[:2])
    assert_close(found, first_moments(sparse(**alone), jax.devices()[:1]), tolerance)
