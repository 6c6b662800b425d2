"""A component that cannot work is named, with what was expected, before anything is compiled."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxlm
from tests.helpers import tiny


def with_loss(loss, **methods):
    return dict(objective=type("Mine", (jaxlm.CausalLM,), {"loss": loss, **methods}))


def returning(make):
    return with_loss(lambda self, model, hidden, batch: make(model, hidden[..., 0]))


def reporting(name):
    return returning(lambda model, x: jaxlm.LossOutput(x, metrics={name: x}))


def first_value(self, model, hidden, batch):
    return jaxlm.LossOutput(hidden[:, 0, 0])


def usual_loss(self, model, hidden, batch):
    return jaxlm.CausalLM.loss(self, model, hidden, batch)


def halved_until_small(x):
    return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)


def with_examples(row, loss=first_value, **fields):
    fields = {"inputs": jaxlm.Field((16,)), "weights": jaxlm.Field((), "float32")} | fields
    methods = dict(fields=lambda self: fields, examples=lambda self, path, encode: [row] * 20)
    return with_loss(loss, **methods)


class AfterMLP(nnx.Module):
    def __init__(self, mlp, call, **attributes):
        self.mlp = mlp
        self.call = call
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, x, context):
        return self.call(self.mlp(x, context))


def after_mlp(attributes=lambda layer, rngs: {}, call=jnp.tanh):
    def transform(model, config, rngs):
        for layer, block in enumerate(model.layers):
            block.mlp = AfterMLP(block.mlp, call, **attributes(layer, rngs))

    return dict(transform_model=transform)


def variant(function):
    return dict(attention=lambda config, layer, rngs: function)


def per_row_and_per_token():
    return with_loss(jaxlm.per_token(lambda self, model, hidden, batch: jaxlm.LossOutput(hidden[:, 0, 0])))


PLAIN = variant(lambda q, k, v, attend: attend(q, k, v))
NUMBERED = after_mlp(lambda layer, rngs: dict(layer=layer))
TOKENS = jaxlm.Field((16,))
OWN_DATA = dict(data=dict(train="mine", tokenizer="bytes"))
CASES = {
    "must give a jaxlm.Objective, not dict": (dict(objective=lambda config: {}), {}),
    "loss must be a function or class that takes (model, hidden, batch)": (with_loss(lambda self, hidden: 0), {}),
    "must call super().__init__": (with_loss(jaxlm.CausalLM.loss, __init__=lambda self, config: None), {}),
    "must return a jaxlm.LossOutput": (returning(lambda model, x: x), {}),
    "Leave the mean to the step": (returning(lambda model, x: jaxlm.LossOutput(x.mean())), {}),
    "the term aux must have the shape": (returning(lambda model, x: jaxlm.LossOutput(x, {"aux": x[:, 1:]})), {}),
    "reports 'lr', which is taken": (reporting("lr"), {}),
    "reports 'moe_z_loss', which is taken": (reporting("moe_z_loss"), dict(model=dict(moe=dict(experts=2, z_loss=1)))),
    "reports 'mtp_loss', which is taken": (reporting("mtp_loss"), dict(model=dict(mtp=dict(depth=1)))),
    "needs a name of its own": (returning(lambda model, x: jaxlm.LossOutput(x, {"a": x}, {"a": x})), {}),
    "test_refusals.py, line": (returning(lambda model, x: 1 / 0), {}),
    "SplitWeight": (returning(lambda model, x: jaxlm.LossOutput(x * model.head.weight[...].sum())), {}),
    "this loss is not per_token": (per_row_and_per_token(), {}),
    "leaves that term out": (returning(lambda model, x: jaxlm.LossOutput(x)), dict(model=dict(z_loss=0.1))),
    "names aux, which is no metric": (returning(lambda model, x: jaxlm.LossOutput(x)), dict(stop=dict(when="aux < 1"))),
    "builds on a decoder": (returning(None), dict(objective="masked_lm")),
    "so it needs examples": (with_loss(jaxlm.CausalLM.loss, fields=lambda self: {}), {}),
    "has inputs of the shape (17,)": (with_examples(dict(inputs=[0] * 17, weights=1)), OWN_DATA),
    "has inputs outside 0 to 258": (with_examples(dict(inputs=[259], weights=1)), OWN_DATA),
    "has inputs of the type float64": (with_examples(dict(inputs=[0.5], weights=1)), OWN_DATA),
    "has inputs with parts of unequal lengths": (with_examples(dict(inputs=[[1], []], weights=1)), OWN_DATA),
    "has targets outside": (with_examples(dict(inputs=[1], targets=[-100], weights=1), targets=TOKENS), OWN_DATA),
    "has a negative weight": (with_examples(dict(inputs=[1], weights=-1)), OWN_DATA),
    "needs a weight for each target": (with_examples({}, usual_loss, targets=TOKENS), OWN_DATA),
    "Reverse-mode differentiation": (returning(lambda model, x: jaxlm.LossOutput(halved_until_small(x))), {}),
    "applies model.positions": (variant(lambda q, k, v, attend: q), dict(model=dict(positions="alibi"))),
    "must be a dict of its fields: inputs, weights": (with_examples(dict(inputs=[1])), OWN_DATA),
    "must have weights in float32": (with_examples({}, weights=jaxlm.Field(())), OWN_DATA),
    "nothing reads data.text_field": (with_examples({}), dict(data=OWN_DATA["data"] | dict(text_field="a"))),
    "takes (q, k, v, attend)": (variant(lambda q, k, v: q), {}),
    "must return an array of the queries' shape": (variant(lambda q, k, v, attend: v), {}),
    "mesh.context gives a layer only a part": (PLAIN, dict(mesh=dict(context=2))),
    "mesh.sequence_parallel gives a layer": (after_mlp(), dict(mesh=dict(tensor=2, sequence_parallel=True))),
    "is not supported with retrieval": (PLAIN, dict(objective="retrieval", data=dict(cloze=dict(query_length=8)))),
    "AfterMLP must return the shape": (after_mlp(call=lambda y: y[..., :1]), {}),
    "nnx.BatchNorm": (after_mlp(lambda layer, rngs: dict(norm=nnx.BatchNorm(32, rngs=rngs))), {}),
    "is an array but no parameter": (after_mlp(lambda layer, rngs: dict(table=jnp.ones(3))), {}),
    "only a weight of components.attention": (after_mlp(lambda *_: dict(w=jaxlm.parameter([4], 1, per_head=True))), {}),
    "Under mesh.pipeline, layers 0 and 1": (NUMBERED, dict(mesh=dict(pipeline=2))),
    "Under model.scan_layers, layers 0 and 1": (NUMBERED, dict(model=dict(scan_layers=True))),
    "must change the model in place": (dict(transform_model=lambda model, config, rngs: model.layers), {}),
}


@pytest.mark.parametrize("message", CASES)
def test_a_faulty_component_is_refused_before_the_run_folder_has_anything(message, tmp_path, two_devices):
    components, changes = CASES[message]
    with pytest.raises((jaxlm.ConfigError, jaxlm.DataError)) as error:
        jaxlm.train(tiny(**changes), tmp_path, components=jaxlm.Components(**components))
    assert message in str(error.value)
    assert "components" in str(error.value) or "stop.when" in str(error.value)
    assert not (tmp_path / "run.json").exists()


def test_the_pure_step_refuses_it_too():
    components = jaxlm.Components(**returning(lambda model, x: jaxlm.LossOutput(x.sum())))
    with pytest.raises(jaxlm.ConfigError, match="Leave the mean to the step"):
        jaxlm.make_train_step(tiny(), jax.devices()[:1], components=components)


def test_layers_with_the_same_inner_function_share_a_program_unless_it_reads_the_layer():
    def attention(reads_layer):
        def make(config, layer, rngs):
            factor = layer if reads_layer else 2
            return lambda q, k, v, attend: factor * attend(q, k, v)

        return jaxlm.Components(attention=make)

    config = tiny(model=dict(scan_layers=True))
    assert callable(jaxlm.make_train_step(config, jax.devices()[:1], components=attention(False)))
    with pytest.raises(jaxlm.ConfigError, match="share one program"):
        jaxlm.make_train_step(config, jax.devices()[:1], components=attention(True))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def get_component(config): ...", "Call it get_components"),
        ("def get_components(config): config.model.width", "line 1: get_components reads config.model.width"),
    ],
)
def test_a_config_file_cannot_lose_its_components_or_build_them_for_the_wrong_model(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(jaxlm.ConfigError, match=message):
        jaxlm.load_components(tmp_path / "mine.py", tiny(train=dict(init_from=str(tmp_path))))
