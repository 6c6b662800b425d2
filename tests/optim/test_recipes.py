"""The recipes' optimizers and schedules, against their formulas, PyTorch and Megatron Core."""

import json
import math

import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.model.params import ParamSpec
from jaxlm.optim.optimizer import Optimizer
from jaxlm.optim.schedule import decay_schedule
from tests.helpers import after_updates, assert_close, tiny

SPECS = {
    "layers.0.a.weight": ParamSpec((6, 4), (), "matrix", 0.0, stage="layer", layer=0),
    "layers.0.experts.kernel": ParamSpec((2, 3, 5), (), "matrix", 0.0, stage="layer", layer=0),
    "table": ParamSpec((5, 4), (), "embedding", 0.0, stage="embedding"),
    "n.gain": ParamSpec((4,), (), "gain", 1.0),
}
SHAPES = {name: spec.shape for name, spec in SPECS.items()}


def run(steps=4, schedule=(), **settings):
    """The first weights, each step's gradients, and our last weights."""
    config = parse_config(tiny(optimizer=dict(lr=0.01, clip_norm=None) | settings, schedule=dict(schedule)))
    rng = np.random.default_rng(0)
    start, *grads = (
        {n: np.float32(rng.normal(size=s) / (1 + 3 * i)) for n, s in SHAPES.items()} for i in range(steps + 1)
    )
    return start, grads, after_updates(Optimizer(config, SPECS), start, grads)


def by_matrix(function, *arrays):
    return (
        np.stack([function(*each) for each in zip(*arrays, strict=True)]) if arrays[0].ndim == 3 else function(*arrays)
    )


def adam_directions(grads, name):
    m = v = 0
    for t, each in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * each[name], 0.95 * v + 0.05 * each[name] ** 2
        yield m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)


def test_adamh_keeps_each_matrix_on_its_sphere_and_clips_two_groups_apart():
    weights, grads, ours = run(name="adamh", adam_lr=0.002, weight_decay=0, clip_norm=0.1)
    for each in grads:
        for names in (list(SHAPES)[:2], list(SHAPES)[2:]):
            size = math.hypot(*(np.linalg.norm(each[name]) for name in names))
            each.update({name: each[name] * min(1, 0.1 / size) for name in names})

    def turned(w, u):
        ahead = w - 0.01 * u * np.linalg.norm(w) / np.linalg.norm(u)
        return ahead * np.linalg.norm(w) / np.linalg.norm(ahead)

    for name in SHAPES:
        for u in adam_directions(grads, name):
            weights[name] = by_matrix(turned, weights[name], u) if "layers" in name else weights[name] - 0.002 * u
    assert_close(ours, weights, 1e-6)


def test_muon_maps_each_matrixs_singular_values_and_leaves_the_rest_to_adam():
    def flattened(x):
        left, values, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        return left * values @ right * 0.2 * math.sqrt(max(x.shape))

    weights, grads, ours = run(name="muon")
    for name in SHAPES:
        momentum = 0
        for each, u in zip(grads, adam_directions(grads, name), strict=True):
            momentum = 0.95 * momentum + each[name]
            u = by_matrix(flattened, each[name] + 0.95 * momentum) if "layers" in name else u
            weights[name] = weights[name] - 0.01 * (u + 0.1 * weights[name] * (name != "n.gain"))
    assert_close(ours, weights, 1e-6)


def test_without_bias_correction_the_first_step_is_the_moments_ratio():
    start, (grads,), ours = run(steps=1, bias_correction=False)
    assert_close(start["n.gain"] - ours["n.gain"], 0.01 * 0.1 / math.sqrt(0.05) * np.sign(grads["n.gain"]), 1e-4)


def test_a_group_may_have_a_floor_of_its_own():
    group = dict(name="gains", pattern="gain", lr_multiplier=2.0, min_lr=0.003)
    start, grads, ours = run(steps=2, name="sgd", groups=(group,), schedule=dict(kind="linear", decay_until=1))
    assert_close(start["n.gain"] - ours["n.gain"], 0.02 * grads[0]["n.gain"] + 0.003 * grads[1]["n.gain"], 1e-4)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("settings", "kind", "options", "tolerance"),
    [
        (dict(name="sgd", momentum=0.9), "SGD", dict(momentum=0.9), 1e-4),
        (dict(amsgrad=True, beta2=0.5), "AdamW", dict(amsgrad=True, betas=(0.9, 0.5)), 1e-4),
        (dict(name="muon"), "Muon", dict(adjust_lr_fn="match_rms_adamw"), 0.05),  # theirs works in bf16
    ],
)
def test_the_steps_are_pytorchs(settings, kind, options, tolerance):
    import torch

    (start, grads, ours), name = run(**settings), "layers.0.a.weight"
    optimizer = getattr(torch.optim, kind)([weight := torch.tensor(start[name])], lr=0.01, weight_decay=0.1, **options)
    for each in grads:
        weight.grad = torch.tensor(each[name])
        optimizer.step()
    assert_close(ours[name] - start[name], weight.numpy() - start[name], tolerance)


@pytest.mark.oracle
@pytest.mark.parametrize(("kind", "style"), [("inverse_sqrt", "inverse-square-root"), ("linear", "linear")])
def test_the_rates_are_megatrons(kind, style):
    import torch
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    optimizer = torch.optim.SGD([torch.zeros(1)])
    theirs = OptimizerParamScheduler(optimizer, 0.002, 0.01, 0.001, 10, 80, style, 0, 0, 100, "constant")
    schedule = dict(kind=kind, warmup_from=0.002, warmup_steps=10, min_lr=0.001, decay_until=80)
    for step, rate in enumerate(jaxlm.make_schedule(tiny(schedule=schedule, train=dict(steps=100)))(np.arange(100))):
        theirs.num_steps = step
        assert rate == pytest.approx(theirs.get_lr({}), abs=1e-8)


def test_a_held_peak_an_exponent_and_a_falling_weight_decay():
    schedule = dict(
        kind="cosine",
        warmup_steps=10,
        hold_share=0.4,
        exponent=2,
        min_lr=0.001,
        min_weight_decay=0.02,
        weight_decay_exponent=3,
    )
    config, steps = tiny(schedule=schedule, train=dict(steps=100)), np.array([5, 10, 40, 60, 100])
    factor = np.array([1, 1, 1, (1 + math.cos(math.pi / 3)) / 2, 0])
    assert_close(jaxlm.make_schedule(config)(steps), np.where(steps < 10, 0.005, 0.001 + 0.009 * factor**2), 1e-6)
    assert_close(decay_schedule(parse_config(config))(steps), 0.02 + 0.08 * factor**3, 1e-6)


def test_neoxs_line_heads_for_zero_and_stops_at_the_floor():
    config = tiny(schedule=dict(kind="linear_floored", min_lr=0.002), train=dict(steps=10))
    assert_close(jaxlm.make_schedule(config)(np.array([0, 5, 9])), np.array([0.01, 0.005, 0.002]), 1e-6)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_logarithmic_warm_up_of_no_length_is_finite(steps):
    rates = jaxlm.make_schedule(tiny(schedule=dict(warmup_shape="log", warmup_steps=steps)))(np.arange(3))
    assert rates[1:].tolist() == pytest.approx([0.01, 0.01]) and np.isfinite(rates[0])


def test_the_adamh_variant_has_the_published_rates(shared):
    optimizer = jaxlm.load_config("d1536_L16:adamh").optimizer
    assert (optimizer.lr, optimizer.adam_lr, optimizer.eps) == pytest.approx(
        (3.62218e-3, 3.28571e-4, 3.69357e-8), rel=1e-5
    )
    config = jaxlm.load_config("d1152_L12:adamh")
    for part, peak in (("matrices", config.optimizer.lr), ("rest", config.optimizer.adam_lr)):
        rates = json.loads((shared / "recipes/lr_reference.json").read_text())["schedules"][f"d1152_L12_adamh_{part}"][
            "lr_at"
        ]
        ours = jaxlm.make_schedule(config)(np.array(list(map(int, rates)))) * peak / config.optimizer.lr
        assert_close(ours, np.array(list(rates.values())), 1e-6)
