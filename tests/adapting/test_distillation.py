"""Distillation from a teacher of another size."""

import functools

import jax
import numpy as np
import pytest

import jaxlm
from tests.adapting.helpers import LAYOUTS, assert_same_on, loss_and_gradients, losses, starting_from, train_in_two_goes
from tests.families import exported, model_holding, their_logits, theirs, weights_of
from tests.helpers import assert_close, long_but_for, random_batch, rows, stored_arrays, tiny, word_tokenizer

BATCH = random_batch(tiny(model=dict(vocab_size=257)))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another depth, width and family than the student, and with more spare rows."""
    return exported(
        "gemma2",
        tmp_path_factory.mktemp("teacher") / "model",
        layers=3,
        width=24,
        embedding_multiplier=24**0.5,
        vocab_size=400,
    )


def taught_by(teacher, **distill):
    distill = dict(teacher=teacher, weight=0.7, temperature=2.0) | distill
    return dict(distill=distill, data=dict(tokenizer="bytes"), train=dict(loss_chunk=50), model=dict(init_std=0.2))


@pytest.mark.oracle
def test_loss_and_gradients_are_those_of_the_formula_in_pytorch(teacher, tmp_path):
    import torch
    from torch.nn import functional

    student = exported("mistral", tmp_path / "student")
    changes = taught_by(teacher)
    metrics, grads, state = loss_and_gradients(starting_from(student, **changes), BATCH)

    model = model_holding(student, state.params, tmp_path / "moved").requires_grad_(True)
    weights = torch.tensor(BATCH["weights"]).flatten()
    logits = model(torch.tensor(BATCH["inputs"])).logits.flatten(0, 1)
    taught = torch.tensor(their_logits(theirs(teacher), BATCH["inputs"])).flatten(0, 1)[:, :259]
    own = functional.cross_entropy(logits, torch.tensor(BATCH["targets"]).flatten().long(), reduction="none")
    kl = functional.kl_div((logits / 2).log_softmax(-1), (taught / 2).softmax(-1), reduction="none").sum(-1)
    own, kl = ((weights * x).sum() / weights.sum() for x in (own, kl))
    loss = 0.3 * own + 0.7 * 4 * kl
    loss.backward()

    assert_close(metrics, dict(loss=loss.item(), cross_entropy=own.item(), teacher_kl=kl.item()), 1e-5)
    ours = {name: x.numpy() for name, x in model_holding(student, grads, tmp_path / "gradients").named_parameters()}
    assert_close(ours, {name: x.grad.numpy() for name, x in model.named_parameters()}, 1e-4)


@pytest.mark.long
def test_with_no_weight_on_the_teacher_it_is_the_usual_loss(teacher):
    changes = taught_by(teacher, weight=0.0) | dict(model=dict(z_loss=0.01, layers=1))
    metrics, grads, _ = loss_and_gradients(tiny(**changes), BATCH)
    plain = loss_and_gradients(tiny(**changes | dict(distill={})), BATCH)
    assert_close(({name: metrics[name] for name in ("loss", "z_loss")}, grads), plain[:2], 1e-5)


@functools.cache
def on_one_device(teacher):
    return loss_and_gradients(tiny(**taught_by(teacher)), BATCH)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "layout"), long_but_for(LAYOUTS, 0))
def test_each_layout_matches_one_device(teacher, devices, layout):
    assert_same_on(devices, layout, on_one_device(teacher), BATCH, **taught_by(teacher))


@pytest.mark.long
def test_a_teacher_with_experts_teaches_an_adapter(tmp_path):
    changes = taught_by(exported("mixtral", tmp_path / "teacher", moe=dict(experts=4))) | dict(lora=dict(rank=2))
    changes["model"] |= dict(moe=dict(experts=2))
    expected = loss_and_gradients(tiny(**changes), BATCH)
    assert_same_on(4, dict(mesh=dict(expert=2, tensor=2)), expected, BATCH, **changes)


def test_the_whole_logits_never_exist(teacher):
    config = tiny(**taught_by(teacher))
    devices = jax.devices()[:1]
    plan = jaxlm.api._checked_plan(config, devices, None)
    text = jax.jit(jaxlm.make_train_step(config, devices)).lower(plan.abstract_state(), BATCH).as_text()
    assert "<43x320x" in text  # 256 tokens in 6 chunks
    assert not any(f"<{tokens}x320x" in text for tokens in ("256", "16x16", "6x43"))


@pytest.mark.slow
def test_a_run_learns_from_its_teacher_resumes_exactly_and_does_not_store_it(base, corpus, tmp_path):
    def config():
        changes = dict(data=dict(train=corpus, tokenizer="bytes", split="9,1"), eval=dict(every=6, batches=1))
        return tiny(distill=dict(teacher=base, weight=1), model=dict(layers=1), train=dict(global_batch=4), **changes)

    latest = jaxlm.train(config(), tmp_path / "whole")
    train_in_two_goes(config(), tmp_path / "resumed")
    assert losses(tmp_path / "resumed") == losses(tmp_path / "whole")
    first = rows(tmp_path / "whole")[0]
    assert first["loss"] == first["teacher_kl"] > latest["eval_teacher_kl"]
    assert "eval_bits_per_byte" not in latest
    assert not [name for name in stored_arrays(tmp_path / "whole", 6) if "teacher" in name]
    assert np.isfinite(weights_of(tmp_path / "whole")["head.weight"]).all()


def test_a_teacher_that_cannot_serve_is_refused_before_any_work(base, corpus, tmp_path):
    words = dict(train=corpus, tokenizer=word_tokenizer(tmp_path, ["a", "b"]))
    cases = [
        (dict(data=words), "has another vocabulary.*257 tokens"),
        (dict(model=dict(vocab_size=300)), "vocabulary of 259 tokens, and the student one of 300"),
        (dict(model=dict(kv_heads=4), mesh=dict(tensor=4)), r"runs on this mesh too, and its model\.kv_heads \(2\)"),
        (dict(objective="dpo"), "distill belongs to causal_lm"),
        (dict(distill=dict(teacher=base, weight=1.5)), "at most 1"),
    ]
    for changes, message in cases:
        with pytest.raises(jaxlm.ConfigError, match=message):
            jaxlm.train(tiny(**dict(distill=dict(teacher=base)) | changes), tmp_path / "run")
    assert not (tmp_path / "run/config.json").exists()
