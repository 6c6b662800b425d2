"""Multi-token prediction, against transformers' own module for it."""

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.step.accumulation import batch_gradients
from jaxlm.step.batch import prepare_batch
from jaxlm.step.state import StepPlan
from tests.helpers import assert_close, random_batch, tiny
from tests.model.test_against_transformers import their_loss, their_name, twin
from tests.model.test_options import random_params

THEIR_PARTS = dict(embedding_norm="enorm", hidden_norm="hnorm", projection="eh_proj", final_norm="post_norm")


def their_mtp_name(name):
    _, depth, part, rest = name.split(".", 3)
    if part == "block":
        return f"layers.{depth}.mtp_block.{their_name(rest).removeprefix('model.')}"
    return f"layers.{depth}.{THEIR_PARTS[part]}.weight"


@pytest.mark.oracle
def test_the_loss_and_gradients_of_two_depths_match_transformers():
    import torch
    from transformers.modeling_layers import MtpModel

    config = tiny(model=dict(qk_norm=False, mtp=dict(depth=2, weight=0.4)), train=dict(global_batch=3))
    plan = StepPlan(parse_config(config), jax.devices()[:1])
    params = random_params(plan.config.model)
    batch = random_batch(config)
    main = twin(config, {name: x for name, x in params.items() if not name.startswith("mtp")})
    main.config.num_mtp_layers = 2
    ahead = MtpModel(main, 2)

    def theirs(name):
        """The parameter, and whether it is transposed."""
        found = ahead.get_parameter(their_mtp_name(name)) if name.startswith("mtp") else None
        return main.get_parameter(their_name(name)) if found is None else found, name.startswith(("mtp", "layers"))

    for name in filter(lambda name: name.startswith("mtp"), params):
        theirs(name)[0].data.copy_(torch.tensor(params[name].T))
    inputs, targets = (torch.tensor(batch[name]).long() for name in ("inputs", "targets"))
    weights = torch.tensor(batch["weights"])
    hidden = main.model(inputs).last_hidden_state
    term = 0
    for k in (1, 2):
        hidden = ahead.forward_layer(k - 1, hidden[:, :-1], torch.arange(k, 16)[None], None, input_ids=inputs[:, k:])
        each = torch.nn.functional.cross_entropy(main.lm_head(hidden).mT, targets[:, k:], reduction="none")
        term += 0.4 / 2 * (each * weights[:, k:]).sum() / weights.sum()
    loss = their_loss(main, batch)[0]
    (loss + term).backward()

    means, grads = jax.jit(lambda: batch_gradients(plan, params, prepare_batch(plan, batch, 1.0)[0]))()
    assert means.loss.value == pytest.approx(loss.item(), rel=1e-5)
    assert means.terms["mtp_loss"].value == pytest.approx(term.item(), rel=1e-5)
    expected = {name: theirs(name)[0].grad.numpy() for name in params}
    assert_close(grads, {name: x.T if theirs(name)[1] else x for name, x in expected.items()}, 1e-4)


def test_isolated_documents_in_one_row_give_the_loss_that_they_give_apart():
    config = tiny(model=dict(layers=1, mtp=dict(depth=1)))
    devices = jax.devices()[:1]
    state = jaxlm.init_state(config, devices)
    state = state.replace(params=random_params(parse_config(config).model))
    evaluate = jax.jit(jaxlm.make_eval_step(config, devices))
    tokens = np.random.default_rng(0).integers(259, size=(2, 2, 8))
    apart = dict(inputs=tokens[0], targets=tokens[1], weights=np.ones((2, 8)), segment_ids=np.zeros((2, 8), int))
    packed = {name: x.reshape(1, 16) for name, x in apart.items()} | dict(segment_ids=np.arange(16)[None] // 8)
    np.testing.assert_allclose(evaluate(state, packed)["mtp_loss"], evaluate(state, apart)["mtp_loss"], rtol=1e-5)
