"""Attention and whole steps on a real GPU. `make gpu` runs them, and `make rehearse` runs them on a CPU's kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.inference.engine import Engine
from jaxlm.inference.generation import Generator
from jaxlm.inference.scoring import Scorer
from jaxlm.ops.attention.kernels import make_kernel, reference_attention
from jaxlm.parallel.mesh import compute_capability
from tests.encoders import encoder
from tests.families import random_model
from tests.helpers import assert_close, moment, random_batch, stored_arrays, tiny

pytestmark = pytest.mark.gpu

HEADS, DOCUMENTS_PER_ROW = 8, 8
# The length, key heads, window, head size, and the documents in each row.
ATTENTION_CASES = {
    "causal": (1024, 8, None, 128, None),
    "windowed": (1024, 8, 130, 128, None),
    "grouped": (512, 2, None, 64, None),
    "one_key_head": (512, 1, None, 128, None),
    "odd": (601, 8, None, 64, None),
    "odd_windowed_grouped": (333, 2, 3, 64, None),
    "packed": (512, 8, None, 128, [5]),
    "packed_rows": (512, 8, None, 128, [3, 1, DOCUMENTS_PER_ROW]),
    "packed_rows_grouped": (512, 2, None, 128, [3, 1, DOCUMENTS_PER_ROW]),
    "packed_rows_grouped_windowed_odd": (601, 2, 50, 64, [2, 7, 4]),
    "one_row_past_the_limit": (512, 2, None, 64, [2, 2 * DOCUMENTS_PER_ROW, 1]),
    "every_row_past_the_limit": (512, 2, None, 64, [60, 40]),
}


def chosen_kernel(config):
    capability = compute_capability(jax.sharding.Mesh(jax.devices()[:1], "device"))
    return make_kernel(parse_config(config), jax.default_backend(), capability)


def random_segments(rng, length, documents):
    """The last row begins with a document of one token, unless it has only one document."""
    starts = np.zeros((len(documents), length), np.int32)
    for row, count in enumerate(documents):
        places = rng.choice(np.arange(2, length), count - 1, replace=False)
        places[: int(row == len(documents) - 1)] = 1
        starts[row, places] = 1
    return starts.cumsum(axis=1, dtype=np.int32)


def assert_equals_reference(kernel, reference, shapes, segments):
    """In values and gradients, with cuDNN in both passes on a GPU. Each row is judged apart, so none can hide."""
    rng = np.random.default_rng(0)
    *qkv, grad = (jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in (*shapes, shapes[0]))

    def with_gradients(function, dtype):
        def run(qkv, segments, grad):
            out, pull_back = jax.vjp(lambda *qkv: function(*qkv, segments), *(x.astype(dtype) for x in qkv))
            return dict(zip(("out", "dq", "dk", "dv"), (out, *pull_back(grad.astype(out.dtype))), strict=True))

        return jax.jit(run).lower(qkv, segments, grad).compile()

    fast = with_gradients(kernel, jnp.bfloat16)
    assert (fast.as_text().count("__cudnn$fmha") >= 2) == (jax.default_backend() == "gpu")
    with jax.default_matmul_precision("highest"):
        exact = with_gradients(reference, jnp.float32)
    got, expected = (each(qkv, segments, grad) for each in (fast, exact))
    for name in expected:
        for row, (ours, right) in enumerate(zip(np.float64(got[name]), np.float64(expected[name]), strict=True)):
            assert np.linalg.norm(ours - right) < 2e-2 * np.linalg.norm(right), f"{name}, row {row}"
    assert_close(got, expected, 3e-2)


@pytest.mark.parametrize(
    ("case", "deterministic"),
    [*((case, False) for case in ATTENTION_CASES), ("packed_rows_grouped_windowed_odd", True)],
)
def test_attention_equals_its_reference(case, deterministic):
    """For a deterministic run, documents are kept apart by a mask."""
    length, kv_heads, window, dim, documents = ATTENTION_CASES[case]
    model = dict(heads=HEADS, kv_heads=kv_heads, head_dim=dim, documents_per_row=DOCUMENTS_PER_ROW)
    how = dict(precision=dict(compute="bfloat16"), compiler=dict(deterministic=deterministic))
    kernel = chosen_kernel(tiny(model=model, data=dict(seq_len=length), **how))
    segments = random_segments(np.random.default_rng(0), length, documents) if documents else None
    rows = len(documents) if documents else 2
    assert_equals_reference(
        lambda *args: kernel(*args, window, None),
        lambda *args: reference_attention(*args, window),
        [(rows, length, heads, dim) for heads in (HEADS, kv_heads, kv_heads)],
        segments,
    )


@pytest.mark.parametrize("lengths", [(197, 197), (130, 77, 8)], ids=["odd", "padded"])
def test_bidirectional_attention_equals_its_reference(lengths):
    kernel = chosen_kernel(encoder("masked_lm", model=dict(head_dim=64), precision=dict(compute="bfloat16")))
    is_padding = np.arange(lengths[0]) >= np.array(lengths)[:, None]

    def of_tokens(out):  # nothing is promised of the padding's rows
        return jnp.where(is_padding[..., None, None], 0, out)

    assert_equals_reference(
        lambda *args: of_tokens(kernel(*args, None, None)),
        lambda *args: of_tokens(reference_attention(*args, causal=False)),
        [(len(lengths), lengths[0], 4, 64)] * 3,
        is_padding.astype(np.int32) if is_padding.any() else None,
    )


def small(model=(), **changes):
    layers, length = (2, 256) if jax.default_backend() == "gpu" else (1, 64)  # a rehearsal has little time
    return tiny(model=dict(model, width=256, mlp_width=512, layers=layers), data=dict(seq_len=length), **changes)


def first_moments(config, devices, batch):
    step = jax.jit(jaxlm.make_train_step(config, devices))
    return moment(step(jaxlm.init_state(config, devices), batch)[0], "mu")


@pytest.mark.parametrize(("compute", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_the_gpus_gradients_match_a_cpus(compute, tolerance):
    on_gpu = first_moments(small(precision=dict(compute=compute)), jax.devices(), random_batch(small()))
    assert_close(on_gpu, first_moments(small(), jax.devices("cpu")[:1], random_batch(small())), tolerance)


@pytest.mark.parametrize("offload", [False, True], ids=["plain", "offload"])
def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, offload):
    """The whole run takes step 4 while step 3 is being saved, which must not change what is saved."""
    for folder, stop in (("whole", None), ("broken", 3), ("broken", None)):
        config = small(precision=dict(compute="bfloat16"), compiler=dict(deterministic=True), checkpoint=dict(every=3))
        config.train.update(stop_at=stop, offload_optimizer=offload)
        jaxlm.train(config, tmp_path / folder)
    for step in (3, 6):
        np.testing.assert_equal(stored_arrays(tmp_path / "broken", step), stored_arrays(tmp_path / "whole", step))


@pytest.mark.parametrize("documents", [5, 60])
def test_isolated_documents_match_a_cpus_below_and_past_cudnns_limit(documents):
    config = small(precision=dict(compute="bfloat16"))
    batch = random_batch(config)
    batch["segment_ids"] = np.sort(np.random.default_rng(0).integers(documents, size=batch["inputs"].shape))
    assert_close(
        first_moments(config, jax.devices(), batch), first_moments(small(), jax.devices("cpu")[:1], batch), 3e-2
    )


def test_scores_and_continuations_match_a_cpus():
    def results(devices):
        saved = random_model("mistral")
        engine = Engine(saved.config, "float32", devices[:1], tensor=1)
        engine.load(saved.weights().items())
        continuations = Generator(engine).generate([[1, 2, 3], [4] * 20], [12, 12], lambda *_: False)
        return Scorer(engine).score([([1, 2, 3], ids) for ids in continuations]), continuations

    assert_close(results(jax.devices()), results(jax.devices("cpu")), 1e-5)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        (dict(train=dict(remat="selective", offload_activations=True, offload_optimizer=True)), 3e-2),
        # Every expert, so that rounding changes no route.
        (dict(model=dict(moe=dict(experts=4, top_k=4, capacity_factor=0.5, overflow="causal"))), 3e-2),
        (dict(precision=dict(fp8=True)), 0.3),
    ],
    ids=["offload", "capacity", "fp8"],
)
def test_offload_experts_and_fp8_match_a_cpus_fp32(changes, tolerance):
    exact = small(model=changes.get("model", {}))
    config = small(**changes)
    config.precision.compute = "bfloat16"
    on_gpu, batch = jax.devices()[:1], random_batch(config)
    assert_close(first_moments(config, on_gpu, batch), first_moments(exact, jax.devices("cpu")[:1], batch), tolerance)


@pytest.mark.parametrize("objective", ["masked_lm", "image_classification"])
def test_an_encoders_gradients_match_a_cpus(objective):
    batch = jaxlm.get_batch(encoder(objective), 0)
    if "lengths" in batch:
        batch["lengths"][:], batch["masked_positions"] = np.arange(48, 16, -2), batch["masked_positions"] % 16
    on_gpu = first_moments(encoder(objective, precision=dict(compute="bfloat16")), jax.devices(), batch)
    exact = first_moments(encoder(objective), jax.devices("cpu")[:1], batch)
    names = [name for name in exact if not name.endswith("key.bias")]  # whose gradient is rounding alone
    assert_close([on_gpu[name] for name in names], [exact[name] for name in names], 6e-2)
