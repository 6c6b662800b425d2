import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxlm
from jaxlm.config.schema import CompilerConfig, Fp8Scaling
from jaxlm.ops.fp8 import fp8_matmul
from jaxlm.parallel.compiler import compiler_options
from jaxlm.plan.compile import described_devices
from jaxlm.step.fp8_scales import Scaling, update_scaling
from tests.helpers import assert_close, random_batch, stored_arrays, take_steps, tiny


@pytest.mark.parametrize("config", [Fp8Scaling(), Fp8Scaling(format="e4m3", weight_gradients=False)])
def test_the_product_and_its_gradients_are_those_of_rounded_operands(config):
    def rounded(x, scale, dtype):
        limit = float(ml_dtypes.finfo(dtype).max)
        return np.clip(x * scale, -limit, limit).astype(dtype).astype(np.float32) / scale

    rng, scales = np.random.default_rng(0), np.float32([256, 8, 32])  # the first saturates
    x, w, g = (rng.normal(size=shape).astype(np.float32) for shape in ((9, 16), (16, 5), (9, 5)))
    x8, w8 = rounded(x, 256, ml_dtypes.float8_e4m3fn), rounded(w, 8, ml_dtypes.float8_e4m3fn)
    g8 = rounded(g, 32, ml_dtypes.float8_e5m2 if config.format == "hybrid" else ml_dtypes.float8_e4m3fn)

    @jax.jit
    def results(*args):
        y, pull_back = jax.vjp(lambda *args: fp8_matmul(*args, config), *args)
        return y, *pull_back(g)

    d_w, maxima = x8.T @ g8 if config.weight_gradients else x.T @ g, np.float32([np.abs(a).max() for a in (x, w, g)])
    with jax.default_matmul_precision("highest"):
        assert_close(results(x, w, scales), (x8 @ w8, g8 @ w8.T, d_w, maxima), 1e-5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (dict(), [64, 64, 256, 256, 1024]),  # 448 / 7 is 64, and 448 / 1 lies between 256 and 512
        (dict(amax="most_recent"), [64, 256, 256, 256, 1024]),
        (dict(amax="most_recent", margin=1, interval=2), [32, 32, 128, 128, 512]),
    ],
)
def test_the_scales_follow_a_sequence_worked_by_hand(changes, expected):
    state, found = Scaling(jnp.ones((1, 3)), jnp.zeros((2, 1, 3))), []
    for step, largest in enumerate([7, 1, 1, 0, 0.25]):
        state = update_scaling(Fp8Scaling(history=2, **changes), state, jnp.full((1, 3), largest), step)
        found.append(state.scales[0].tolist())
    assert found == [[scale, scale, scale * 128] for scale in expected]  # E5M2 reaches 57,344


@pytest.mark.oldest_jax
@pytest.mark.parametrize("mesh", [dict(zero=3), pytest.param(dict(pipeline=2, tensor=2), marks=pytest.mark.long)])
@pytest.mark.slow
def test_the_scales_are_the_same_under_any_layout_and_outlast_a_skipped_step(mesh):
    batch = random_batch(tiny())
    steps = [batch, batch | {"weights": batch["weights"] * np.nan}]
    one, (metrics,) = take_steps(tiny(precision=dict(fp8=True)), steps[:1])
    many, history = take_steps(tiny(precision=dict(fp8=True), mesh=mesh, train=dict(micro_batch=1)), steps, devices=8)
    assert (history[0]["loss"], history[1]["overflow_count"]) == (pytest.approx(metrics["loss"], abs=1e-4), 1)
    np.testing.assert_allclose(many.fp8.history, one.fp8.history, rtol=0.02)
    assert (one.fp8.history[0] > 0).all()
    assert len({shard.data.tobytes() for shard in many.fp8.scales.addressable_shards}) == 1


@pytest.mark.usefixtures("two_devices")
@pytest.mark.slow
def test_the_scales_are_saved_emulation_is_announced_and_a_run_may_leave_fp8(tmp_path, capsys):
    def config(stop, fp8=True):
        return tiny(
            model=dict(layers=1),
            precision=dict(fp8=fp8),
            train=dict(stop_at=stop),
            eval=dict(every=0),
            resume=dict(accept="precision"),
        )

    for name, stop in (("whole", 4), ("broken", 2), ("broken", 4)):
        jaxlm.train(config(stop), tmp_path / name)
    assert "FP8 is emulated on the CPU" in capsys.readouterr().err
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 4), stored_arrays(tmp_path / "whole", 4))
    jaxlm.train(config(5, fp8=False), tmp_path / "broken")
    assert stored_arrays(tmp_path / "broken", 4).keys() - stored_arrays(tmp_path / "broken", 5).keys() == {
        "fp8.scales",
        "fp8.history",
    }


@pytest.mark.h100
def test_only_the_forward_products_ask_cublas_for_fast_accumulation():
    (device,) = described_devices(1)
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((512, 256), (256, 128)))

    def both_passes(*args):
        y, pull_back = jax.vjp(lambda *args: fp8_matmul(*args, Fp8Scaling()), *args)
        return y, pull_back(y)

    placed = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    traced = jax.jit(both_passes, in_shardings=placed).trace(x, w, jax.ShapeDtypeStruct((3,), jnp.float32))
    text = traced.lower(lowering_platforms=("cuda",)).compile(compiler_options(CompilerConfig(), "gpu")).as_text()
    calls = re.findall(r'__cublas\$lt\$matmul\$f8.*"operand_precision": ?\["(\w+)"', text)
    assert calls == ["DEFAULT", "HIGHEST", "HIGHEST"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("moe", "mesh", "train"),
    [
        (dict(), dict(expert=4, context=2, zero=3), dict(remat="selective")),
        (dict(shared_experts=1), dict(expert=4, pipeline=2), dict()),
        (dict(capacity_factor=0.8), dict(expert=2, context=2, tensor=2), dict(remat="full")),
    ],
)
def test_experts_have_the_scales_and_the_loss_of_one_device(moe, mesh, train):
    common = dict(model=dict(moe=dict(experts=8, **moe)), precision=dict(fp8=True))
    batches = [random_batch(tiny())]
    one, (alone,) = take_steps(tiny(**common), batches)
    many, (spread,) = take_steps(tiny(**common, mesh=mesh, train=dict(micro_batch=1) | train), batches, devices=8)
    assert spread["loss"] == pytest.approx(alone["loss"], abs=1e-4)
    assert spread["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.01)
    np.testing.assert_allclose(many.fp8.history, one.fp8.history, rtol=0.02)
    assert one.fp8.history[0].shape == (2 * (4 + 3 + 3 * moe.get("shared_experts", 0)), 3)
    assert (one.fp8.history[0] > 0).all()
