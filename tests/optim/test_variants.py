"""Adam with an L2 penalty, and the Muon of DeepSpeed and of Megatron."""

import numpy as np
import pytest

from jaxlm.config.load import parse_config
from jaxlm.model.params import ParamSpec
from jaxlm.optim.optimizer import Optimizer
from tests.helpers import after_updates, assert_close, tiny

GATE = "layers.0.mlp.gate.weight"
UP = "layers.0.mlp.up.weight"
DOWN = "layers.0.mlp.down.weight"
ROUTER = "layers.0.mlp.router.weight"
POSITIONS = "position_embedding.weight"
SPECS = {
    GATE: ParamSpec((4, 6), (), "matrix", 0.0, stage="layer", layer=0),
    UP: ParamSpec((4, 6), (), "matrix", 0.0, stage="layer", layer=0),
    DOWN: ParamSpec((6, 4), (), "matrix", 0.0, stage="layer", layer=0),
    ROUTER: ParamSpec((4, 6), (), "router", 0.0, stage="layer", layer=0),
    POSITIONS: ParamSpec((6, 4), ("position", "width"), "embedding", 0.0, stage="embedding"),
    "embedding.weight": ParamSpec((6, 4), ("vocab", "width"), "embedding", 0.0, stage="embedding"),
}
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def run(**settings):
    """The first weights, the gradients of three steps, and our last weights."""
    config = parse_config(tiny(optimizer=dict(lr=0.01, clip_norm=None) | settings, schedule={}))
    rng = np.random.default_rng(0)
    start, *grads = ({name: np.float32(rng.normal(size=spec.shape)) for name, spec in SPECS.items()} for _ in range(4))
    return start, grads, after_updates(Optimizer(config, SPECS), start, grads)


def torch_steps(make_optimizer, start, grads, names):
    """PyTorch stores a matrix as out by in."""
    import torch

    weights = {name: torch.tensor(start[name].T.copy(), requires_grad=True) for name in names}
    optimizer = make_optimizer(list(weights.values()))
    for each in grads:
        for name, weight in weights.items():
            weight.grad = torch.tensor(each[name].T.copy())
        optimizer.step()
    return {name: weight.detach().numpy().T for name, weight in weights.items()}


@pytest.mark.oracle
def test_adam_matches_pytorchs_with_its_l2_penalty():
    import torch

    start, grads, ours = run(name="adam", weight_decay=0.5)
    theirs = torch_steps(lambda x: torch.optim.Adam(x, 0.01, (0.9, 0.95), weight_decay=0.5), start, grads, SPECS)
    assert_close(ours, theirs, 1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_with_shape_scaling_matches_pytorchs(nesterov):
    import torch

    muon = dict(scale="shape_scaling", factor=1.0, matrices="with_routers", nesterov=nesterov)
    start, grads, ours = run(name="muon", muon=muon)
    theirs = torch_steps(lambda x: torch.optim.Muon(x, 0.01, nesterov=nesterov), start, grads, (UP, DOWN, ROUTER))
    for name, weight in theirs.items():  # it iterates in bf16
        assert np.linalg.norm(ours[name] - weight) < 0.04 * np.linalg.norm(weight - start[name])


def test_megatrons_muon_takes_gate_and_up_as_one_matrix_and_leaves_only_the_vocabulary_to_adam():
    def direction(x):
        left, values, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
        for a, b, c in QUINTIC:
            values = a * values + b * values**3 + c * values**5
        return left * values @ right * np.sqrt(max(x.shape))

    muon = dict(factor=1.0, nesterov=False, coefficients="quintic", matrices="megatron")
    start, grads, ours = run(name="muon", momentum=0.9, muon=muon)
    for names in ((GATE, UP), (DOWN,), (ROUTER,), (POSITIONS,)):
        weight = np.hstack([start[name] for name in names])
        momentum = 0
        for each in grads:
            momentum = 0.9 * momentum + np.hstack([each[name] for name in names])
            weight = weight - 0.01 * (direction(momentum) + 0.1 * weight)
        assert_close(np.hstack([ours[name] for name in names]), weight, 1e-5)
    assert_close(ours["embedding.weight"], run()[2]["embedding.weight"], 1e-7)
