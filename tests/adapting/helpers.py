"""What the tests of LoRA, DPO and distillation share."""

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import api
from jaxlm.config.load import as_config_dict, override
from jaxlm.config.schema import Config
from jaxlm.step.accumulation import batch_gradients
from jaxlm.step.batch import prepare_batch
from jaxlm.step.reference import with_reference
from tests.helpers import TINY, assert_close, random_batch, rows, tiny, write_jsonl

EXPERTS = dict(moe=dict(experts=4, top_k=2, shared_experts=1))
# The devices, and the changes to the config.
LAYOUTS = [
    (8, dict(mesh=dict(tensor=2, context=2, zero=3, sequence_parallel=True), train=dict(micro_batch=2, remat="full"))),
    (4, dict(mesh=dict(pipeline=2, tensor=2), train=dict(micro_batch=2))),
    (4, dict(mesh=dict(zero=1), train=dict(remat="selective"))),
    (2, dict(mesh=dict(zero=2), train=dict(micro_batch=1), model=dict(scan_layers=True))),
    (4, dict(mesh=dict(pipeline=2, zero=3), train=dict(micro_batch=1))),
    (2, dict(train=dict(micro_batch=1, ramp=dict(start=4, increment=4, samples=16)))),
]


def merged(*changes):
    result = {}
    for each in changes:
        result |= {key: result.get(key, {}) | x if isinstance(x, dict) else x for key, x in each.items()}
    return result


def starting_from(source, **changes):
    settings = {section: keys for section, keys in TINY.items() if section != "model"}
    return as_config_dict(override(Config(), merged(settings, changes, dict(train=dict(init_from=str(source))))))


def moved(state, size=0.05):
    """As after some training: no adapter is zero, and the model is not its reference."""
    rng = np.random.default_rng(1)
    noise = {name: rng.normal(0, size, x.shape).astype(np.float32) for name, x in sorted(state.params.items())}
    return state.replace(params={name: jax.device_put(x + noise[name], x.sharding) for name, x in state.params.items()})


def loss_and_gradients(config, batch, devices=1):
    """The metrics, the gradients, and the state that they are of."""
    devices = jax.devices()[:devices]
    plan = api._checked_plan(config, devices, None)
    state = moved(jaxlm.init_state(config, devices))

    @jax.jit
    def run(state):
        ready = with_reference(plan, state, prepare_batch(plan, batch, 1.0)[0])
        means, grads = batch_gradients(plan, plan.inputs_of(state), ready)
        return {name: mean.value for name, mean in means.by_name.items()}, grads

    metrics, grads = jax.device_get(run(state))
    return {name: float(x) for name, x in metrics.items()}, grads, state


def assert_same_on(devices, layout, expected, batch, **changes):
    found = loss_and_gradients(tiny(**merged(changes, layout)), batch, devices)
    assert found[0] == pytest.approx(expected[0], rel=1e-5, abs=1e-6)  # a reward is a small difference
    assert_close(found[1], expected[1], 1e-5)


def random_pairs(config):
    """The last is padding."""
    sides = [random_batch(config, seed) for seed in (0, 1)]
    batch = {name: np.stack([side[name] for side in sides], 1) for name in sides[0]}
    in_answer = batch.pop("weights").astype(np.int32)
    in_answer[..., :2] = 0
    in_answer[..., 2] = 1
    return batch | {"in_answer": in_answer, "weights": np.float32(np.arange(len(in_answer)) < len(in_answer) - 1)}


def write_pairs(path, count=40):
    pairs = [dict(prompt=f"{i}+1=", chosen=f"{i + 1}", rejected=f"no{i}") for i in range(count)]
    return str(write_jsonl(path, pairs))


def losses(workdir):
    return [row["loss"] for row in rows(workdir)]


def train_in_two_goes(config, workdir):
    config.train.stop_at = config.train.steps // 2
    jaxlm.train(config, workdir)
    config.train.stop_at = None
    return jaxlm.train(config, workdir)
