"""ZeRO-3, sequence, context, pipeline and expert parallelism, alone and together, against one device."""

import functools
import itertools
import json

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.devices import on_devices
from jaxlm.config.load import parse_config
from jaxlm.main import run_command
from tests.helpers import long_but_for, random_batch, rows, stored_arrays, take_steps, tiny

BIASES = dict(mlp_bias=True, qkv_bias=True, attention_out_bias=True)
DROPOUT = dict(embedding_dropout=0.1, residual_dropout=0.1, attention_dropout=0.1)
MODELS = {
    "dense": dict(tie_embeddings=True, z_loss=1e-3, **BIASES, **DROPOUT),
    "deep": dict(layers=4, positions="learned", norm="layer", sliding_window=5, **DROPOUT),
    "dropless": dict(moe=dict(experts=4, aux_weight=0.1), **BIASES),
    "capacity": dict(
        moe=dict(experts=4, aux_weight=0.1, capacity_factor=0.8, overflow="uniform", reserved_expert=True), **BIASES
    ),
}
AXES = {
    "zero3": dict(zero=3),
    "tensor": dict(tensor=2),
    "sequence": dict(tensor=2, sequence_parallel=True),
    "context": dict(context=2),
    "pipeline": dict(pipeline=2),
    "expert": dict(expert=2),
}
PAIRS = [
    pair for pair in itertools.combinations(AXES, 2) if pair not in (("tensor", "sequence"), ("context", "expert"))
]
# Eight devices take three axes at once, and ZeRO-3 needs none of its own. So these few hold every pair, for CI.
COMBINATIONS = [
    ("zero3", "tensor", "context", "pipeline"),
    ("zero3", "sequence", "context"),
    ("zero3", "tensor", "expert"),
    ("sequence", "pipeline", "expert"),
]


def settings(model, mesh=(), train=()):
    # Adam divides by the gradient's size. A larger eps keeps it from magnifying the rounding of gradients near 0.
    optimizer = dict(lr=1e-3, clip_norm=0.5, eps=1e-5)
    return tiny(model=MODELS[model], optimizer=optimizer, mesh=dict(mesh), train=dict(train))


def batches(config):
    documents = np.sort(np.random.default_rng(0).integers(3, size=(16, 16)))
    result = [random_batch(config, seed) | {"segment_ids": documents} for seed in range(3)]
    result[0]["weights"][3] = 0  # a row that is only padding
    return result


@functools.cache
def alone(model):
    return take_steps(config := settings(model), batches(config))


def assert_matches_one_device(model, mesh, **train):
    config = settings(model, mesh, dict(micro_batch=1) | train)
    (state, history), (expected, expected_history) = take_steps(config, batches(config), devices=8), alone(model)
    assert history[0]["grad_norm"] > 0.5  # so it is clipped
    for metrics, wanted in zip(history, expected_history, strict=True):
        assert jax.tree.map(float, metrics) == pytest.approx(jax.tree.map(float, wanted), abs=1e-5)
    for name, value in state.params.items():
        np.testing.assert_allclose(value, expected.params[name], rtol=0, atol=2e-6, err_msg=name)
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mesh"),
    long_but_for(
        [
            ("dense", dict(zero=3)),
            ("dense", AXES["sequence"]),
            ("dense", dict(context=4)),  # more devices than key heads
            ("dense", dict(pipeline=2)),
            ("dropless", dict(expert=4)),
            ("capacity", dict(expert=2)),
        ],
        5,
    ),
)
def test_each_axis_matches_one_device_and_splits_the_state(model, mesh):
    params = assert_matches_one_device(model, mesh).params
    weight = params["layers.1.mlp.up.weight" if model == "dense" else "layers.1.mlp.experts.up.weight"]
    assert weight.addressable_shards[0].data.size * 8 == weight.size


def mesh_of(axes):
    return {key: value for axis in axes for key, value in AXES[axis].items()}


@pytest.mark.slow
@pytest.mark.parametrize("axes", long_but_for([(axes,) for axes in (*COMBINATIONS, *PAIRS)], 0, 1, 3), ids="-".join)
def test_axes_together_match_one_device(axes):
    model = "dense" if "expert" not in axes else "capacity" if "sequence" in axes else "dropless"
    assert_matches_one_device(model, mesh_of(axes))


def test_the_combinations_hold_every_pair_of_axes():
    assert {pair for axes in COMBINATIONS for pair in itertools.combinations(axes, 2)} == set(PAIRS)
    for axes in COMBINATIONS:
        mesh = on_devices(parse_config(settings("dropless" if "expert" in axes else "dense", mesh_of(axes))), 8).mesh
        assert mesh.data * mesh.context * mesh.expert > 1, f"ZeRO has nothing to split over in {axes}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "train"),
    long_but_for(
        [
            (dict(pipeline=2, virtual_stages=2, tensor=2, zero=2), dict(remat="selective")),
            (dict(pipeline=2, stage_layers=(1, 3), zero=0), dict(remat="full", remat_method="block", remat_layers=2)),
            (dict(pipeline=4), dict(remat="full")),  # eight micro-batches, so the rings go round
            (dict(zero=3, zero_group=2, **AXES["sequence"]), dict(remat="full", remat_layers=3)),
            (dict(zero=1, zero_group=4), dict(remat="selective", offload_activations=True, offload_optimizer=True)),
        ],
        0,
        4,
    ),
)
def test_stages_recomputation_and_offload_match_one_device(mesh, train):
    assert_matches_one_device("deep", mesh, **train)


@pytest.mark.long
def test_a_run_with_a_ramp_goes_on_from_each_layout_in_the_next(corpus, tmp_path):
    def config(mesh=(), **train):
        train |= dict(steps=8, micro_batch=1, ramp=dict(start=8, increment=8, samples=24))
        result = settings("dropless", mesh, train)
        result.data.update(train=corpus, tokenizer="bytes", split="9,1")
        result.eval.update(every=2, batches=1)
        return result

    jaxlm.train(config(), tmp_path / "plain")
    jaxlm.train(config(dict(pipeline=2, expert=2), stop_at=2), tmp_path / "mixed")
    jaxlm.train(config(dict(zero=3, **AXES["sequence"]), stop_at=4, offload_optimizer=True), tmp_path / "mixed")
    jaxlm.train(config(), tmp_path / "mixed")
    for key in ("loss", "eval_loss"):
        np.testing.assert_allclose(
            *([row[key] for row in rows(tmp_path / run, key)] for run in ("mixed", "plain")), atol=1e-5
        )
    mixed, plain = (stored_arrays(tmp_path / run, 8) for run in ("mixed", "plain"))
    assert mixed.keys() == plain.keys()
    assert max(np.abs(mixed[name] - x).max() for name, x in plain.items() if name.startswith("params.")) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model=dict(layers=5), mesh=dict(pipeline=2)), "Make that product 1 or 5, or mesh.stage_layers to 2,3"),
        (dict(mesh=dict(pipeline=2, stage_layers="1,2")), r"add up to model.layers \(2\)"),
        (dict(mesh=dict(context=8)), "Set mesh.context to 1, 2 or 4"),
        (dict(mesh=dict(context=4), data=dict(seq_len=18)), "Set it to 16 or 20"),
        (dict(mesh=dict(expert=4), model=dict(moe=dict(experts=6))), "mesh.expert to 1, 2, 3 or 6"),
        (dict(mesh=dict(zero_group=3)), "Set it to 1, 2, 4 or 8"),
        (dict(mesh=dict(pipeline=2), model=dict(scan_layers=True)), "scan_layers with mesh.pipeline is not supported"),
        (dict(mesh=dict(virtual_stages=2)), "needs a mesh.pipeline"),
        (dict(model=dict(moe=dict(top_k=1))), "does nothing without model.moe.experts"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_what_would(changes, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        on_devices(parse_config(tiny(**changes)), jax.device_count())


@pytest.mark.parametrize(("virtual", "bubble"), [(1, 3 / 11), (2, 3 / 19)])
def test_plan_gives_megatrons_bubble(virtual, bubble, capsys):
    mesh = ["--config.mesh.pipeline=4", f"--config.mesh.virtual_stages={virtual}", "--config.train.micro_batch=2"]
    assert run_command(["plan", "--config=d1536_L16", *mesh, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bubble"] == pytest.approx(bubble)
