"""Each example on every kind of mesh against one device, through a resume, and through the commands."""

import ast
import functools
import json
import re
import runpy

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.main import run_command
from tests.helpers import ROOT, long_but_for, rows, stored_arrays

FILES = sorted((ROOT / "examples").glob("*.py"))
NAMES = [file.stem for file in FILES]
IN_THE_STEP = [name for name in NAMES if name != "samples_hook"]
MESHES = {
    "data x tensor x pipeline": {"mesh.tensor": 2, "mesh.pipeline": 2},
    "ZeRO-3": {"mesh.zero": 3},
    "ZeRO-3 x sequence x context": {
        "mesh.zero": 3,
        "mesh.tensor": 2,
        "mesh.sequence_parallel": True,
        "mesh.context": 2,
    },
}
PIPELINE, FSDP, CONTEXT = MESHES
IN_CI = {"adafactor": FSDP, "gated_attention": PIPELINE, "value_head": CONTEXT}  # each mesh once
CASES = [
    pytest.param(name, mesh, marks=[] if IN_CI.get(name) == mesh else [pytest.mark.long])
    for name in IN_THE_STEP
    for mesh in MESHES
]


def load(name, overrides):
    file = ROOT / f"examples/{name}.py"
    small = {"model.width": 32, "model.mlp_width": 48, "data.seq_len": 16, "precision.compute": "float32"}
    small |= {"schedule.warmup_steps": 0, "optimizer.lr": 1e-3}
    if name != "adafactor":  # a larger eps keeps Adam from magnifying the rounding of gradients near 0
        small["optimizer.eps"] = 1e-5
    config = jaxlm.load_config(file, small | overrides)
    return config, jaxlm.load_components(file, config)


@functools.cache
def three_steps(name, mesh=None):
    config, components = load(name, MESHES[mesh] | {"train.micro_batch": 1} if mesh else {})
    devices = jax.devices()[: 8 if mesh else 1]
    first = jaxlm.init_state(config, devices, components=components)
    step = jax.jit(jaxlm.make_train_step(config, devices, components=components))
    state, history = first, []
    for number in range(3):
        state, metrics = step(state, jaxlm.get_batch(config, number, components=components))
        history.append(jax.tree.map(float, metrics))
    return jax.device_get((first.params, state.params)), history


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_an_example_trains_on_eight_devices_as_on_one(name, mesh):
    (start, params), history = three_steps(name, mesh)
    (_, expected), expected_history = three_steps(name)
    assert history == [pytest.approx(metrics, abs=1e-5) for metrics in expected_history]
    for key, value in params.items():
        assert np.abs(value - start[key]).max() > 1e-5, f"{key} does not train"
        np.testing.assert_allclose(value, expected[key], rtol=0, atol=1e-5, err_msg=key)


@pytest.mark.long
@pytest.mark.parametrize("mesh", [PIPELINE, FSDP])
def test_the_hook_sees_the_same_run_on_eight_devices_as_on_one(mesh, tmp_path, monkeypatch):
    def logged(folder, overrides):
        config, components = load("samples_hook", {"train.steps": 2, "train.log_every": 1} | overrides)
        jaxlm.train(config, tmp_path / folder, components=components)
        return [(row["loss"], row["sample"]) for row in rows(tmp_path / folder)]

    split = logged("split", MESHES[mesh])
    monkeypatch.setattr("jaxlm.training.prepare.all_devices", lambda: jax.devices()[:1])
    assert split == [(pytest.approx(loss, abs=1e-5), sample) for loss, sample in logged("alone", {})]


@pytest.mark.slow
@pytest.mark.parametrize("name", long_but_for(NAMES, NAMES.index("adafactor")))
def test_an_example_runs_as_a_config_and_resumes_bit_for_bit(name, tmp_path, two_devices):
    def train(folder, *more):
        flags = ["--config.train.steps=4", "--config.train.log_every=1", "--config.eval.batches=1", *more]
        command = ["train", f"--config={ROOT}/examples/{name}.py", f"--workdir={tmp_path / folder}", *flags]
        assert run_command(command) == 0

    train("straight")
    train("stopped", "--config.train.stop_at=2")
    train("stopped")
    straight, stopped = (tmp_path / "straight", tmp_path / "stopped")
    assert [row["loss"] for row in rows(stopped)] == [row["loss"] for row in rows(straight)]
    assert len(rows(straight)) == 4
    np.testing.assert_equal(stored_arrays(stopped, 4), stored_arrays(straight, 4))


@pytest.mark.parametrize("file", FILES, ids=NAMES)
def test_an_example_is_short_and_uses_only_public_names(file):
    source = file.read_text()
    assert len(source.splitlines()) <= 60
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "jaxlm." not in ast.unparse(node) and "from jaxlm" not in ast.unparse(node)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "jaxlm":
            assert node.attr in jaxlm.__all__


def test_plan_counts_an_examples_own_weights(capsys):
    def parameters(name):
        assert run_command(["plan", f"--config={ROOT}/examples/{name}.py", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["parameters"]

    plain = parameters("auxiliary_loss")
    assert parameters("value_head") - plain == 64 + 1
    assert parameters("gated_attention") - plain == 2 * (4 + 16 * 16)
    assert parameters("adapter") - plain == 2 * (2 * 64 + (64 + 1) * 8 + (8 + 1) * 64)


@pytest.mark.slow
def test_the_manuals_whole_file_passes_the_manuals_test(tmp_path, monkeypatch):
    file, test, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text(file)
    (tmp_path / "check.py").write_text(test)
    monkeypatch.chdir(tmp_path)
    (check,) = (value for name, value in runpy.run_path("check.py").items() if name.startswith("test_"))
    check()
