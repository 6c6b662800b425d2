"""Routers against transformers' and Megatron Core's, and the cases at their edges."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.model.layers import Context
from jaxlm.model.moe import SparseMLP
from jaxlm.model.params import bind, name_parameters, param_specs
from jaxlm.ops.routing import places_in_line, route, summarize
from jaxlm.step.balance import towards_mean
from tests.helpers import assert_close, tiny

DEEPSEEK = dict(scores="sigmoid", groups=4, top_groups=2, gate_scale=2.5, balance_bias=True)
THEIR_DEEPSEEK = dict(n_routed_experts=12, n_group=4, topk_group=2, routed_scaling_factor=2.5)


def model_with(**moe):
    return parse_config(tiny(model=dict(moe=dict(experts=12, top_k=3) | moe))).model


def random_layer(**moe):
    """With parameters and an input. Most biased scores are negative, so a group masked with 0 would win."""
    rng = np.random.default_rng(0)
    layer = SparseMLP(model_with(**moe))
    name_parameters(layer)
    params = {name: rng.normal(0, 0.3, spec.shape).astype("f4") for name, spec in param_specs(layer).items()}
    if "balance.bias" in params:
        params["balance.bias"] -= 1
    return layer, params, rng.normal(size=(3, 23, 32)).astype("f4")


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "router", "theirs", "ours"),
    [
        ("deepseek_v3", "DeepseekV3TopkRouter", THEIR_DEEPSEEK, DEEPSEEK),
        (
            "deepseek_v3",
            "DeepseekV3TopkRouter",
            dict(n_routed_experts=12, n_group=1, topk_group=1, routed_scaling_factor=1.0, norm_topk_prob=False),
            dict(scores="sigmoid", balance_bias=True, normalize=False),
        ),
        ("qwen3_moe", "Qwen3MoeTopKRouter", dict(num_experts=12, norm_topk_prob=True), {}),
        ("olmoe", "OlmoeTopKRouter", dict(num_experts=12), dict(normalize=False)),
        ("gpt_oss", "GptOssTopKRouter", dict(num_local_experts=12), dict(router_bias=True)),
    ],
)
def test_gates_and_their_gradients_match_transformers(family, router, theirs, ours):
    import torch
    import transformers

    layer, params, x = random_layer(**ours)
    config = transformers.AutoConfig.for_model(family, hidden_size=32, num_experts_per_tok=3, **theirs)
    module = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), router)(config)
    names = {"router.weight": "weight", "router.bias": "bias", "balance.bias": "e_score_correction_bias"}
    module.load_state_dict({names[name]: torch.tensor(params[name].T) for name in names if name in params})
    probe = np.random.default_rng(1).normal(size=(69, 12)).astype("f4")

    _, gates, experts = module(torch.tensor(x).reshape(69, 32))
    expected = torch.zeros(69, 12).scatter(1, experts, gates)
    (expected * torch.tensor(probe)).sum().backward()

    def probed(params):
        routes = bind(layer, params).route(x)
        gates = (jax.nn.one_hot(routes.experts, 12) * routes.gates[..., None]).sum(2).reshape(69, 12)
        return (gates * probe).sum(), gates

    grads, found = jax.jit(jax.grad(probed, has_aux=True))(params)
    assert_close(found, expected.detach().numpy(), 1e-6)
    for name, weight in module.named_parameters():
        assert_close(grads[f"router.{name}"].T, weight.grad.numpy(), 1e-5)


@pytest.mark.oracle
@pytest.mark.parametrize("moe", [{}, DEEPSEEK])
def test_the_auxiliary_and_z_losses_and_their_gradients_match_megatron(moe):
    import torch
    from megatron.core.transformer.moe import moe_utils

    config = model_with(aux_weight=0.3, z_loss=0.02, **moe).moe
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(3, 23, 12)).astype("f4")
    bias = rng.normal(size=12).astype("f4") if moe else None

    def losses(logits):
        routing = summarize(route(logits, bias, config), jnp.zeros((3, 23, 3), bool), jnp.full(3, 1 / 3), config)
        return jnp.stack([routing.balance_loss, routing.z_loss, routing.loss])

    def their_losses(logits):
        balance = 0
        for row in logits:
            chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(row, 3, config.scores)
            balance += moe_utils.switch_load_balancing_loss_func(scores, chosen.sum(0), 23, 3, 12, 0.3) / 3
        z_loss = moe_utils.z_loss_func(logits, 0.02)
        return torch.stack([balance, z_loss, balance + z_loss])

    theirs = torch.tensor(logits)
    values, grads = jax.jit(lambda x: (losses(x), jax.jacrev(losses)(x)))(logits)
    np.testing.assert_allclose(values, their_losses(theirs), rtol=1e-6)
    assert_close(list(grads), list(torch.autograd.functional.jacobian(their_losses, theirs).numpy()), 1e-5)


@pytest.mark.oracle
def test_the_bias_moves_as_megatrons(monkeypatch):
    import torch
    from megatron.core.transformer.moe import moe_utils

    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: None)  # over one process
    monkeypatch.setattr(moe_utils.parallel_state, "get_tensor_and_data_parallel_group", lambda **_: None)
    loads = np.random.default_rng(0).integers(5, size=(50, 6)).astype("f4")
    expected = moe_utils.get_updated_expert_bias(torch.tensor(loads), torch.zeros(50, 6), 1.0)
    assert (expected == 0).any()
    np.testing.assert_array_equal(towards_mean(loads), expected)


def test_a_tie_with_the_mean_is_found_among_billions_of_assignments():
    loads = np.full((2, 384), 15_000_001, "f4")
    loads[:, 0] += 1
    loads[0, 1] -= 1
    np.testing.assert_array_equal(jax.jit(towards_mean)(loads), [[-1, 1] + [0] * 382, [-1] + [1] * 383])


def test_the_layer_with_every_option_matches_a_loop_over_tokens():
    layer, params, x = random_layer(**DEEPSEEK, router_bias=True, shared_experts=2, mlp_width=7)
    assert params["shared.down.weight"].shape == (14, 32)

    def mlp(name, token, *expert):
        gate, up, down = (params[f"{name}.{part}.weight"][expert] for part in ("gate", "up", "down"))
        return (token @ gate / (1 + np.exp(-token @ gate)) * (token @ up)) @ down

    def by_hand(token):
        scores = 1 / (1 + np.exp(-token @ params["router.weight"] - params["router.bias"]))
        ratings = scores + params["balance.bias"]
        groups = np.argsort(np.sort(ratings.reshape(4, 3))[:, 1:].sum(1))[2:]
        chosen = [e for e in np.argsort(-ratings) if e // 3 in groups][:3]
        routed = sum(scores[e] * mlp("experts", token, e) for e in chosen)
        return mlp("shared", token) + 2.5 * routed / scores[chosen].sum()

    y = jax.jit(lambda params, x: bind(layer, params)(x, Context(kernel=None, dtype="float32")))(params, x)
    assert_close(y, np.apply_along_axis(by_hand, -1, x), 1e-5)


def test_ties_go_to_the_first_experts_of_the_first_groups_and_vanishing_scores_give_finite_gradients():
    config = model_with(**DEEPSEEK, top_k=4).moe

    def first_gates(logits):
        routes = route(logits, jnp.full(12, -2.0), config)
        return routes.gates[..., 0].sum(), routes

    logits = np.float32([0, -50, -200])[None, :, None] * np.ones(12, "f4")
    grads, routes = jax.jit(jax.grad(first_gates, has_aux=True))(logits)
    np.testing.assert_array_equal(routes.experts[0], [[0, 1, 2, 3]] * 3)
    np.testing.assert_allclose(routes.gates[0, :, 0], [2.5 / 4, 2.5 / (4 + 1e-20 * np.exp(50)), 0], rtol=1e-5)
    assert np.isfinite(grads).all()


def test_places_in_line_follow_the_turns_and_then_the_positions():
    experts = np.array([[2, 0, 2, 2, 0, 3]])
    np.testing.assert_array_equal(jax.jit(places_in_line, static_argnums=1)(experts, 5), [[0, 0, 1, 2, 1, 0]])
    turns = np.array([[7, 1, 7, 4, 0, 9]])
    np.testing.assert_array_equal(jax.jit(places_in_line, static_argnums=1)(experts, 5, turns), [[1, 1, 2, 0, 0, 0]])


@pytest.mark.parametrize(
    ("moe", "message"),
    [
        (dict(dense_layers=2), r"dense_layers \(2\) leaves no sparse layer.*Set it below 2"),
        (dict(top_groups=2), r"top_groups \(2\) is more than model.moe.groups \(1\)"),
        (dict(groups=5), "equal groups of two or more.*Set it to 1, 2, 3, 4 or 6"),
        (dict(groups=12, top_groups=4), "equal groups of two or more"),
        (dict(groups=2, top_groups=2), "keeps them all"),
        (dict(groups=6), r"top_k \(3\) is more than the 2 experts"),
        (dict(balance_rate=0.1), "does nothing without model.moe.balance_bias"),
        (dict(balance_bias=True, top_k=12), "takes all of model.moe.experts"),
        (dict(experts=0, top_k=2, mlp_width=8), "mlp_width does nothing without model.moe.experts"),
    ],
)
def test_settings_that_make_no_sense_or_no_difference_are_refused(moe, message):
    with pytest.raises(jaxlm.ConfigError, match=message):
        model_with(**moe)
