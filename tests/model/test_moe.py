"""The sparse layer against a loop over tokens, written from the definitions."""

import math

import jax
import numpy as np
import pytest

from jaxlm.config.load import parse_config
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.model.layers import Context
from jaxlm.model.moe import SparseMLP
from jaxlm.model.params import bind, name_parameters, param_specs
from tests.families import random_model
from tests.helpers import assert_close, long_but_for, moment, random_batch, take_steps, tiny


def by_hand(params, x, moe):
    """The output, the balance loss and the share that overflows."""

    def mlp(name, token, pick):
        gate, up, down = (pick(params[f"{name}.{part}.weight"]) for part in ("gate", "up", "down"))
        return (token @ gate / (1 + np.exp(-token @ gate)) * (token @ up)) @ down

    out, losses, dropped = np.zeros_like(x), [], 0
    for row, sequence in enumerate(x):
        odds = np.exp(sequence @ params["router.weight"])
        chances = odds / odds.sum(-1, keepdims=True)
        chosen = [(t, e) for t in range(len(sequence)) for e in np.argsort(-chances[t])[: moe.top_k]]
        shares = np.bincount([e for _, e in chosen], minlength=moe.experts) / len(chosen)
        losses.append(moe.aux_weight * moe.experts * (shares * chances.mean(0)).sum())
        room = [math.ceil(len(chosen) / moe.experts * (moe.capacity_factor or 99))] * moe.experts
        for t, e in sorted(chosen, key=lambda pair: -chances[pair]) if moe.overflow == "priority" else chosen:
            gate = chances[t, e] / (np.sort(chances[t])[-moe.top_k :].sum() if moe.top_k > 1 else 1)
            room[e] -= 1
            dropped += room[e] < 0
            if room[e] >= 0:
                out[row, t] += gate * mlp("experts", sequence[t], lambda w, e=e: w[e])
            elif moe.reserved_expert:
                out[row, t] += gate * mlp("reserve", sequence[t], lambda w: w)
    return out, np.mean(losses), dropped / len(chosen) / len(x)


@pytest.mark.parametrize(
    "moe",
    [
        dict(top_k=2),
        dict(top_k=1),
        dict(capacity_factor=0.9),
        dict(capacity_factor=0.7, overflow="priority", reserved_expert=True),
    ],
)
def test_the_layer_and_its_balance_loss_match_a_loop_over_tokens(moe):
    config, rng = (
        parse_config(tiny(model=dict(moe=dict(experts=5, aux_weight=0.3, **moe)))).model,
        np.random.default_rng(0),
    )
    layer, x = SparseMLP(config), rng.normal(size=(3, 23, 32))
    name_parameters(layer)
    params = {name: rng.normal(0, 0.3, spec.shape) for name, spec in param_specs(layer).items()}

    def run(params, x):
        context = Context(kernel=None, dtype="float32", row_weights=np.full(3, 1 / 3), routings=[])
        return bind(layer, params)(x, context), *context.routings

    y, routing = jax.jit(run)(params, x)
    expected = by_hand(params, x, config.moe)
    assert_close((y, routing.balance_loss, routing.shares[-1]), expected, 1e-5)
    assert (expected[2] > 0) == ("capacity_factor" in moe)


@pytest.mark.parametrize(
    ("overflow", "leaks"), long_but_for([("causal", False), ("priority", True), ("uniform", True)], 0)
)
def test_only_the_causal_rule_keeps_later_tokens_from_earlier_logits(overflow, leaks):
    moe = dict(experts=3, capacity_factor=0.6, overflow=overflow)
    saved, tokens = random_model("mixtral", moe=moe), np.random.default_rng(0).integers(256, size=(4, 24))
    config = parse_config(tiny())
    logits = jax.jit(ModelWithLoss(type(config)(**vars(config) | dict(model=saved.model)), "cpu").logits)
    first, second = (
        logits(dict(saved.weights()), {"inputs": x}) for x in (tokens, np.c_[tokens[:, :12], tokens[::-1, 12:]])
    )
    assert np.array_equal(first[:, :12], second[:, :12]) != leaks


@pytest.mark.long
def test_dropless_gradients_equal_those_of_a_capacity_that_drops_nothing_and_the_balance_loss_moves_the_router():
    def gradients(**moe):
        config = tiny(model=dict(moe=dict(experts=4, every=2, **moe)), optimizer=dict(clip_norm=None))
        return moment(take_steps(config, [random_batch(config)])[0], "mu")

    dropless, router = gradients(), "layers.1.mlp.router.weight"
    assert "layers.0.mlp.up.weight" in dropless
    assert_close(gradients(capacity_factor=2), dropless, 1e-5)
    assert np.abs(gradients(aux_weight=0)[router] - dropless[router]).max() > 0.1 * np.abs(dropless[router]).max()
