"""`optimizer.ema_decay`: the moving average in the step, in a run, and as a model."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.devices import on_devices
from jaxlm.config.load import parse_config
from jaxlm.main import run_command
from jaxlm.plan.memory import memory_on_host, memory_parts
from tests.encoders import data_for, encoder
from tests.families import weights_of
from tests.helpers import assert_close, long_but_for, random_batch, rows, stored_arrays, tiny

DECAY = 0.75
FROZEN = "embedding.weight"


def config(corpus, decay=DECAY, **train):
    return tiny(
        model=dict(layers=1),
        data=dict(train=corpus, eval=corpus, tokenizer="bytes"),
        optimizer=dict(ema_decay=decay, groups=[dict(name="frozen", pattern="^embedding", lr_multiplier=0)]),
        train=dict(steps=3, global_batch=4) | train,
        checkpoint=dict(every=1, keep=9, extra_steps=[0]),
        eval=dict(every=3, batches=None),
        trackers=dict(tensorboard=False),
    )


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("ema") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlm.training.prepare.all_devices", lambda: jax.devices()[:2])
        patch.setattr("jaxlm.training.announce.report_on", lambda workdir: None)
        metrics = jaxlm.train(config(corpus), workdir)
    (workdir.parent / "returned.json").write_text(json.dumps(metrics))
    return workdir


def by_hand(history):
    """Of the weights at the start and after each update."""
    shares = [DECAY ** (len(history) - 1), *((1 - DECAY) * DECAY**age for age in reversed(range(len(history) - 1)))]
    return jax.tree.map(lambda *each: np.average(each, axis=0, weights=shares), *history)


def cut_back(run, folder, step):
    copy = shutil.copytree(run, folder / "run")
    for later in range(step + 1, 4):
        shutil.rmtree(copy / f"checkpoints/{later}")
    return copy


def test_a_runs_average_is_the_formulas_and_keeps_nothing_for_frozen_weights(run):
    history = [weights_of(run / f"checkpoints/{step}") for step in range(4)]
    assert_close(weights_of(run / "ema"), by_hand(history), 1e-6)
    assert_close(weights_of(run / "checkpoints/1/ema"), by_hand(history[:2]), 1e-6)
    kept = {name.removeprefix("ema.") for name in stored_arrays(run, 3) if name.startswith("ema.")}
    assert kept == history[0].keys() - {FROZEN}


@pytest.mark.oracle
def test_a_runs_average_is_pytorchs(run):
    import torch
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    history = [weights_of(run / f"checkpoints/{step}") for step in range(4)]
    models = [torch.nn.ParameterList(map(torch.tensor, weights.values())) for weights in history]
    averaged = AveragedModel(models[0], multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    for model in models:
        averaged.update_parameters(model)
    expected = {name: x.detach().numpy() for name, x in zip(history[0], averaged.module, strict=True)}
    assert_close(weights_of(run / "ema"), expected, 1e-6)


def test_the_run_logs_the_loss_that_eval_gives_for_its_average(run, corpus, capsys):
    (row,) = rows(run, "eval_ema_loss")
    assert run_command(["eval", f"--model={run}/ema", f"--data={corpus}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(row["eval_ema_loss"], abs=1e-5)
    assert row["eval_ema_loss"] > row["eval_loss"] + 0.1  # it lags


def test_the_average_is_exported_and_starts_a_run_without_the_optimizers_state(run, tmp_path, monkeypatch):
    expected = weights_of(run / "ema")
    CheckpointStore.drop_optimizer(cut_back(run, tmp_path, 3) / "checkpoints/3")
    monkeypatch.chdir(tmp_path)  # where run/ema is spelt like a hub name
    assert run_command(["export", "--model=run/checkpoints/best/ema", "--out=out"]) == 0
    assert_close(weights_of("out"), expected, 0)
    started = tiny(model=dict(vocab_size=None), train=dict(init_from="run/ema"))
    assert_close(jaxlm.init_state(started, jax.devices()[:1]).params, expected, 0)


@pytest.mark.usefixtures("two_devices")
def test_a_finished_run_returns_what_it_returned_when_it_finished(run, corpus):
    assert jaxlm.train(config(corpus), run) == json.loads((run.parent / "returned.json").read_text())


@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("offload", long_but_for([False, True], 0))
def test_a_resume_gives_the_same_bits(run, corpus, tmp_path, offload):
    copy = cut_back(run, tmp_path, 1)
    metrics = jaxlm.train(config(corpus, offload_optimizer=offload), copy)
    assert_close(stored_arrays(copy, 3), stored_arrays(run, 3), 1e-5 * offload)
    assert metrics["eval_ema_loss"] == pytest.approx(rows(run, "eval_ema_loss")[0]["eval_ema_loss"], rel=1e-6)


@pytest.mark.long
@pytest.mark.usefixtures("two_devices")
def test_a_resume_turns_it_off_and_on_and_trains_the_same(run, corpus, tmp_path):
    copy = cut_back(run, tmp_path, 1)
    jaxlm.train(config(corpus, None, stop_at=2), copy)
    with pytest.raises(jaxlm.DataError, match=r"holds no moving average.*optimizer\.ema_decay"):
        weights_of(copy / "ema")
    jaxlm.train(config(corpus), copy)
    history = [weights_of(copy / f"checkpoints/{step}") for step in (2, 3)]
    assert_close(history[-1], weights_of(run), 1e-6)
    assert_close(weights_of(copy / "ema"), by_hand(history), 1e-6)


def test_under_a_users_optimizer_it_is_sharded_like_the_weights_and_a_skipped_update_leaves_it():
    settings = tiny(model=dict(layers=1), optimizer=dict(ema_decay=DECAY))
    components = jaxlm.Components(optimizer=lambda learning_rate, decay_mask: optax.lion(learning_rate))
    devices = jax.devices()[:2]
    state = jaxlm.init_state(settings, devices, components)
    step = jax.jit(jaxlm.make_train_step(settings, devices, components), donate_argnums=0)
    batch = random_batch(settings)
    history = [jax.tree.map(np.array, state.params)]
    state, _ = step(state, batch)
    history.append(jax.tree.map(np.array, state.params))
    state, metrics = step(state, batch | {"weights": batch["weights"] * np.nan})
    assert metrics["overflow_count"] == 1
    assert_close(state.opt_state.ema, by_hand(history), 1e-6)
    assert all(x.sharding == state.params[name].sharding for name, x in state.opt_state.ema.items())
    assert not state.opt_state.ema[FROZEN].sharding.is_fully_replicated


def test_the_plan_counts_it_as_a_third_moment():
    def planned(decay, **train):
        return on_devices(parse_config(tiny(optimizer=dict(ema_decay=decay), train=train)), 2)

    adam = memory_parts(planned(None), "gpu")["optimizer"]
    assert memory_parts(planned(DECAY), "gpu")["optimizer"] == 1.5 * adam
    assert memory_on_host(planned(DECAY, offload_optimizer=True), "gpu")["optimizer"] == 1.5 * adam


@pytest.mark.long
@pytest.mark.usefixtures("two_devices")
def test_an_encoders_own_scores_are_measured_on_the_average_and_can_stop_the_run(tmp_path):
    data = data_for("span_qa", tmp_path)
    settings = encoder(
        "span_qa",
        data=data | dict(eval=data["train"]),
        optimizer=dict(ema_decay=DECAY),
        eval=dict(every=2),
        stop=dict(when="eval_ema_f1 >= 0"),
    )
    metrics = jaxlm.train(settings, tmp_path / "run")
    assert metrics["step"] == 2
    assert metrics["eval_ema_loss"] != metrics["eval_loss"]
