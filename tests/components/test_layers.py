"""Users' layers and objectives: their values, and what the commands make of a run that has them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.forward.model_with_loss import ModelWithLoss
from jaxlm.inference.engine import Engine
from jaxlm.inference.generation import Generator
from jaxlm.main import run_command
from tests.helpers import ROOT, assert_close, random_batch, rows, tiny

ONE = jax.devices()[:1]


def logits_with(components, batch, **changes):
    config = tiny(**changes)
    params = jaxlm.init_state(config, ONE, components=components).params
    return jax.jit(ModelWithLoss(parse_config(config, components), "cpu").logits)(params, batch), params


def test_a_stock_linear_computes_with_the_weights_that_flax_draws_for_it():
    class Stock(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(32, 32, bias_init=nnx.initializers.ones, rngs=rngs)

        def __call__(self, x, context):
            return self.linear(x)

    def replace_mlp(model, config, rngs):
        model.layers[0].mlp = Stock(rngs)

    tokens = np.arange(16)[None]
    model = dict(layers=1, attention_pattern="none", qk_norm=False)
    logits, params = logits_with(jaxlm.Components(transform_model=replace_mlp), {"inputs": tokens}, model=model)
    theirs = Stock(nnx.Rngs(0)).linear
    np.testing.assert_allclose(params["layers.0.mlp.linear.kernel"], theirs.kernel[...], rtol=1e-6)

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    x = np.asarray(params["embedding.weight"])[tokens]
    assert_close(logits, norm(x + theirs(norm(x))) @ params["head.weight"].T, 1e-5)


def test_a_variant_that_makes_its_own_scores_under_the_mask_equals_the_usual_attention():
    def by_hand(q, k, v, attend):
        k, v = (jnp.repeat(x, 2, axis=2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=attend.mask), v)

    batch = {"inputs": np.arange(32).reshape(2, 16), "segment_ids": np.arange(32).reshape(2, 16) // 9}
    model = dict(sliding_window=5, init_std=0.2)
    own, _ = logits_with(jaxlm.Components(attention=lambda config, layer, rngs: by_hand), batch, model=model)
    assert_close(own, logits_with(jaxlm.Components(), batch, model=model)[0], 1e-5)


@pytest.mark.slow
def test_generation_caches_each_call_of_a_variant_that_attends_twice():
    def difference(q, k, v, attend):
        return attend(q, k, v) - 0.5 * attend(q[..., :4], k[..., :4], v)

    components = jaxlm.Components(attention=jaxlm.per_token(lambda config, layer, rngs: difference))
    model = dict(init_std=0.3, attention="reference")
    params = jaxlm.init_state(tiny(model=model), ONE, components=components).params
    engine = Engine(parse_config(tiny(model=model), components), "float32", jax.devices()[:2], tensor=2)
    engine.load(params.items())
    (ids,) = Generator(engine).generate([[5, 9, 2]], [6], lambda *_: False)
    logits, _ = logits_with(components, {"inputs": np.array([[5, 9, 2, *ids]])}, model=model)
    assert ids == logits[0, 2:-1].argmax(1).tolist()


def test_log_probs_are_the_softmax_of_the_logits_and_a_row_counts_once_in_its_mean():
    class Probe(jaxlm.CausalLM):
        def loss(self, model, hidden, batch):
            log_probs = model.log_probs(hidden, batch["targets"])
            whole = jnp.take_along_axis(jax.nn.log_softmax(model.logits(hidden)), batch["targets"][..., None], -1)
            metrics = {"from_logits": -whole[..., 0], "usual": super().loss(model, hidden, batch).loss}
            return jaxlm.LossOutput(-log_probs, metrics=metrics | {"length": batch["weights"].sum(1)})

    config = tiny(model=dict(init_std=0.3), mesh=dict(tensor=2), train=dict(loss_chunk=50, micro_batch=4))
    components, devices, batch = jaxlm.Components(objective=Probe), jax.devices()[:4], random_batch(config)
    batch["weights"][3] = 0
    state = jaxlm.init_state(config, devices, components=components)
    metrics = jax.jit(jaxlm.make_eval_step(config, devices, components=components))(state, batch)
    metrics = jax.tree.map(float, metrics)
    assert (metrics["loss"], metrics["from_logits"]) == pytest.approx((metrics["usual"],) * 2, abs=1e-5)
    assert metrics["length"] == pytest.approx(batch["weights"].sum() / 15)


class Classifier(jaxlm.Objective):
    """Whether a number is odd, from its last digit's state."""

    def fields(self):
        label, weight = jaxlm.Field((), limit=2), jaxlm.Field((), "float32")
        return {"inputs": jaxlm.Field((self.config.data.seq_len,)), "label": label, "weights": weight}

    def examples(self, path, encode):
        return [dict(inputs=encode(f"{n:03}"), label=n % 2, weights=1) for n in range(int(path))]

    def extend_model(self, model, rngs):
        model.classifier = nnx.Linear(self.config.model.width, 2, rngs=rngs)

    def loss(self, model, hidden, batch):
        log_probs = jax.nn.log_softmax(model.classifier(hidden[:, 2]))
        loss = -jnp.take_along_axis(log_probs, batch["label"][:, None], 1)[:, 0]
        return jaxlm.LossOutput(loss, metrics={"accuracy": log_probs.argmax(1) == batch["label"]})


@pytest.mark.slow
def test_an_objective_with_no_language_head_learns_and_stops_on_its_own_metric(tmp_path, two_devices):
    config = tiny(
        data=dict(train="200", split="8,2", tokenizer="bytes", seq_len=4),
        train=dict(steps=60),
        eval=dict(every=10),
        stop=dict(when="eval_accuracy > 0.99"),
    )
    components = jaxlm.Components(objective=Classifier)
    assert "head.weight" not in jaxlm.init_state(config, ONE, components=components).params
    metrics = jaxlm.train(config, tmp_path, components=components)
    assert metrics["eval_accuracy"] == pytest.approx(1) and metrics["step"] < 60
    assert rows(tmp_path)[0]["accuracy"] < 0.9


@pytest.mark.slow
def test_the_commands_need_the_config_file_of_a_run_with_new_layers(tmp_path, capsys, corpus, two_devices):
    run, file = tmp_path / "run", f"--config={ROOT}/examples/adapter.py"
    small = ["--config.train.steps=2", "--config.precision.compute=float32", f"--config.data.eval={corpus}"]
    assert run_command(["train", file, f"--workdir={run}", *small, "--config.eval.batches=None"]) == 0
    evaluate = ["eval", f"--model={run}", f"--data={corpus}", "--json"]
    generate = ["generate", f"--model={run}", "--prompt=a", "--max_tokens=2"]
    capsys.readouterr()
    for command in (evaluate, generate):
        assert run_command(command) == 2
        assert "components.transform_model (add_adapters). Name the config file" in capsys.readouterr().err
    assert run_command([*evaluate, file]) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(rows(run, "eval_loss")[-1]["eval_loss"], abs=1e-5)
    assert run_command([*generate, file]) == 0
    assert run_command([*generate, f"--config={ROOT}/examples/gated_attention.py"]) == 2
    assert run_command(["export", f"--model={run}", f"--out={tmp_path / 'out'}", file]) == 2
    assert "no family of transformers has" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_a_value_head_starts_from_a_plain_run_and_its_export_leaves_the_head_out(tmp_path, capsys, two_devices):
    def train(name, folder, *more):
        flags = [f"--workdir={tmp_path / folder}", "--config.train.steps=1", "--config.eval.every=0", *more]
        assert run_command(["train", f"--config={ROOT}/examples/{name}.py", *flags]) == 0

    train("adafactor", "plain")
    train("value_head", "run", f"--config.train.init_from={tmp_path / 'plain'}")
    assert "value_head.bias" in "".join(capsys.readouterr())  # it starts at random
    export = ["export", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'out'}"]
    assert run_command(export) == 2
    assert run_command([*export, f"--config={ROOT}/examples/value_head.py"]) == 0
    assert "leaves out value_head" in capsys.readouterr().err
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.long
def test_an_objective_with_its_own_batch_is_planned_fine_tuned_evaluated_and_inspected(tmp_path, capsys, two_devices):
    file, run = f"--config={ROOT}/examples/preference_pairs.py", tmp_path / "run"
    short = ["--config.train.steps=1", "--config.eval.every=0"]
    assert run_command(["plan", file]) == 0
    assert (
        run_command(["train", f"--config={ROOT}/examples/adafactor.py", f"--workdir={tmp_path / 'base'}", *short]) == 0
    )
    assert (
        run_command(["train", file, f"--workdir={run}", f"--config.train.init_from={tmp_path / 'base'}", *short]) == 0
    )
    capsys.readouterr()
    assert run_command(["eval", f"--model={run}", "--data=sums", "--json", file]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores.keys() == {"loss", "preferred", "examples"} and scores["examples"] == 250
    assert run_command(["inspect", f"--workdir={run}", "--step=1"]) == 2
    assert "--config=FILE" in capsys.readouterr().err
    assert run_command(["inspect", f"--workdir={run}", "--step=1", file]) == 0


@pytest.mark.slow
def test_a_bad_example_that_shows_late_ends_the_run_after_a_save(tmp_path, two_devices, monkeypatch):
    class OneTooLong(Classifier):
        def examples(self, path, encode):
            rows = super().examples(path, encode)
            rows[35]["inputs"] = [1] * 5
            return rows

    config = tiny(data=dict(train="200", split="8,2", tokenizer="bytes", seq_len=4, shuffle=False))
    components = jaxlm.Components(objective=OneTooLong)
    with pytest.raises(jaxlm.DataError, match="Example 35 "):
        jaxlm.train(config, tmp_path / "early", components=components)
    assert not (tmp_path / "early/run.json").exists()
    for name in ("CHECKED_FIRST", "IN_IDENTITY"):
        monkeypatch.setattr(f"jaxlm.data.sampling.user_examples.{name}", 2)
    with pytest.raises(jaxlm.DataError, match="Example 35 "):
        jaxlm.train(config, tmp_path / "late", components=components)
    assert (tmp_path / "late/checkpoints/2/checkpoint.json").exists()
