"""DPO: its reference, its loss and its runs. test_pairs.py has the data."""

import functools
import math

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.monitor.console import RunConsole
from jaxlm.pretrained.open import open_model
from jaxlm.step.state import StepPlan
from tests.adapting.helpers import (
    EXPERTS,
    LAYOUTS,
    assert_same_on,
    loss_and_gradients,
    losses,
    random_pairs,
    starting_from,
    train_in_two_goes,
    write_pairs,
)
from tests.helpers import long_but_for, rows, stored_arrays, tiny

BATCH = random_pairs(tiny())


def frozen_sizes(**changes):
    state = StepPlan(parse_config(tiny(**changes)), jax.devices()[:1]).abstract_state()
    return sum(x.size for x in state.frozen.values()), sum(x.size for x in state.params.values())


def test_the_reference_is_one_copy_and_under_lora_none():
    size = frozen_sizes()[1]
    assert frozen_sizes(objective="dpo") == (size, size)
    assert frozen_sizes(objective="dpo", lora=dict(rank=2)) == frozen_sizes(lora=dict(rank=2))


@functools.cache
def on_one_device(kind):
    changes = dict(objective="dpo", model=dict(init_std=0.2) | (EXPERTS if kind == "experts" else {}))
    changes |= dict(lora=dict(rank=4)) if kind == "lora" else {}
    return changes, loss_and_gradients(tiny(**changes), BATCH)


CASES = [(kind, *layout) for kind in ("lora", "whole") for layout in LAYOUTS] + [
    ("experts", 4, dict(mesh=dict(expert=2)))
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "devices", "layout"), long_but_for(CASES, 1))
def test_each_layout_matches_one_device(kind, devices, layout):
    changes, expected = on_one_device(kind)
    assert_same_on(devices, layout, expected, BATCH, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("lora", long_but_for([{}, dict(rank=4)], 0))
def test_a_run_starts_at_its_reference_learns_and_resumes_exactly(base, lora, tmp_path):
    def config():
        data = dict(train=write_pairs(tmp_path / "pairs.jsonl"), split="8,2")
        return starting_from(
            base, objective="dpo", lora=lora, data=data, train=dict(global_batch=4), eval=dict(every=6)
        )

    latest = jaxlm.train(config(), tmp_path / "whole")
    first = rows(tmp_path / "whole")[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5) and first["margin"] == pytest.approx(0, abs=1e-5)
    assert latest["eval_accuracy"] == 1 and latest["eval_margin"] > 0.1
    assert latest["margin"] == pytest.approx(latest["chosen_reward"] - latest["rejected_reward"], rel=1e-5)
    train_in_two_goes(config(), tmp_path / "resumed")
    assert losses(tmp_path / "resumed") == losses(tmp_path / "whole")
    assert not [name for name in stored_arrays(tmp_path / "whole", 6) if "reference" in name]
    assert open_model(str(tmp_path / "whole")).model.objective == "causal_lm"


def test_it_needs_a_reference(tmp_path):
    config = tiny(objective="dpo", data=dict(train=write_pairs(tmp_path / "pairs.jsonl"), tokenizer="bytes"))
    with pytest.raises(jaxlm.ConfigError, match=r"objective=dpo takes as its reference the model of train\.init_from"):
        jaxlm.train(config, tmp_path / "run")
    with pytest.raises(jaxlm.ConfigError, match="dpo belongs to dpo"):
        parse_config(tiny(dpo=dict(beta=0.5)))


@pytest.mark.oracle
@pytest.mark.parametrize("form", long_but_for(["turns", "text"], 0))
def test_loss_metrics_and_gradients_are_trls(form, tmp_path):
    """From the raw records on, so the tokens and the masks are compared too."""
    import datasets
    import transformers
    import trl

    from tests.families import exported, model_holding, theirs
    from tests.helpers import assert_close, write_jsonl

    answers = [("Sky?", " Blue", " Green, I think"), ("Two and two", " is four.", " is 5"), ("Hi", " Hello", " Go")]
    records = [dict(prompt=prompt, chosen=chosen, rejected=rejected) for prompt, chosen, rejected in answers]
    if form == "turns":
        turns = {prompt: [dict(role="user", content=prompt)] for prompt, *_ in answers}
        records = [
            {side: [*turns[x["prompt"]], dict(role="assistant", content=x[side])] for side in ("chosen", "rejected")}
            for x in records
        ]
    source = exported("mistral", tmp_path / "source", sliding_window=64)
    data = dict(train=str(write_jsonl(tmp_path / "pairs.jsonl", records)), seq_len=64, shuffle=False)
    config = starting_from(source, objective="dpo", dpo=dict(beta=0.3), data=data, train=dict(global_batch=3))
    metrics, grads, state = loss_and_gradients(config, jaxlm.get_batch(config, 0))

    policy = model_holding(source, state.params, tmp_path / "policy").requires_grad_(True)
    options = dict(beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    trainer = trl.DPOTrainer(
        policy,
        theirs(source),
        trl.DPOConfig(str(tmp_path / "trl"), **options),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(source),
    )
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()

    names = dict(margin="margins", accuracy="accuracies", chosen_reward="chosen", rejected_reward="rejected")
    expected = {ours: trainer._metrics["train"][f"rewards/{name}"][0] for ours, name in names.items()}
    assert_close(metrics, expected | {"loss": loss.item()}, 1e-4)
    ours = {name: x.numpy() for name, x in model_holding(source, grads, tmp_path / "gradients").named_parameters()}
    assert_close(ours, {name: x.grad.numpy() for name, x in policy.named_parameters()}, 1e-4)
    assert np.abs(metrics["margin"]) > 0.01


def test_the_console_shows_the_margin_and_the_accuracy(monkeypatch):
    lines = []
    monkeypatch.setattr("jaxlm.monitor.console.log.info", lines.append)
    console = RunConsole(2)
    row = dict(step=1, loss=0.5, lr=1, grad_norm=1, tokens_per_second=1, step_time=1, margin=0.25, accuracy=0.75)
    console.show_step(row, is_logged=True)
    console.show_evaluation(1, dict(eval_loss=0.5, eval_accuracy=0.75, eval_margin=0.25, eval_ema_accuracy=1.0))
    assert "margin 0.250  accuracy 0.750" in lines[0]
    assert lines[1] == "step 1: held-out loss 0.5000, accuracy 0.750, margin 0.250"
