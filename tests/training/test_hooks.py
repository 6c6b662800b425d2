"""Users' hooks: what they are given, what they may add, and how they end a run."""

import json
import time

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from benchmarks.processes import Trainers
from jaxlm.base.errors import RunError
from jaxlm.main import run_command
from jaxlm.monitor.recorder import Recorder
from jaxlm.monitor.report.runs import read_run
from jaxlm.training import loop
from tests.helpers import ROOT, flags, rows, stored_arrays, tiny

pytestmark = pytest.mark.usefixtures("two_devices")


def config(every=0, log_every=2, **changes):
    saving = dict(every=every, keep=None)
    return tiny(model=dict(layers=1), train=dict(log_every=log_every), checkpoint=saving, eval=dict(every=0), **changes)


def train(workdir, *hooks, **changes):
    return jaxlm.train(config(**changes), workdir, components=jaxlm.Components(hooks=hooks))


def saved_steps(workdir):
    return sorted(int(path.name) for path in workdir.glob("checkpoints/*"))


class AfterStep:
    def __init__(self, function):
        self.after_step = function


class Witness:
    def __init__(self):
        self.calls = []
        self.heads = {}
        self.metrics = {}

    def on_start(self, run):
        self.run = run
        self.calls.append("start")

    def after_step(self, step, state, metrics):
        self.calls.append(step)
        self.heads[step] = np.array(state.params["head.weight"])
        self.metrics[step] = metrics

    def on_end(self, step, state):
        self.calls.append(("end", step, int(state.step), saved_steps(self.run.workdir)[-1]))


class StopAtFour(Witness):
    def after_step(self, step, state, metrics):
        if step == 4:
            self.run.stop("four is enough")


def test_a_hook_gets_each_logged_steps_own_state_and_row(tmp_path):
    hook = Witness()
    train(tmp_path, hook, every=1)
    assert hook.calls == ["start", 1, 2, 4, 6, ("end", 6, 6, 6)]
    assert list(hook.metrics.values()) == rows(tmp_path)
    assert {type(value) for value in hook.metrics[4].values()} == {int, float}
    for step, head in hook.heads.items():
        np.testing.assert_equal(head, stored_arrays(tmp_path, step)["params.head.weight"])
    assert (hook.run.workdir, hook.run.config.model.layers) == (tmp_path, 1)
    assert [name for name in dir(hook.run) if name[0] != "_"] == ["config", "generate", "stop", "workdir"]


def test_numbers_and_text_from_a_hook_join_the_row_and_its_readers_cope(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def add(step, state, metrics):
        return {"my/double": jnp.bfloat16(2 * step), "count": np.int64(step), "text": "a\n\x1b[31m"}

    last = train(tmp_path, AfterStep(add), stop=dict(when="loss < 0"))
    found = [(row["step"], row["my/double"], row["count"], row["text"]) for row in rows(tmp_path)]
    assert found == [(step, 2 * step, step, "a\n\x1b[31m") for step in (1, 2, 4, 6)]
    assert last["count"] == 6
    assert r"step 4: my/double 8, count 4, text 'a\n\x1b[31m'" in capsys.readouterr().out
    tracked = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("my/double")
    assert [(x.step, x.value) for x in tracked] == [(1, 2), (2, 4), (4, 8), (6, 12)]
    assert read_run(tmp_path, "run").step == 6


@pytest.mark.parametrize(("hooks", "early"), [([], [6]), ([AfterStep(lambda step, state, metrics: None)], [1, 4, 6])])
def test_the_host_waits_for_no_step_but_the_last_and_those_that_a_hook_sees(hooks, early, tmp_path, monkeypatch):
    def compile_step(*run, plain=loop.compile_step):
        plan, step = plain(*run)
        return plan, lambda state, batch: dispatched.append(None) or step(state, batch)

    def publish(recorder, row, *more, plain=Recorder.publish):
        lag[row["step"]] = len(dispatched) - row["step"]
        plain(recorder, row, *more)

    dispatched = []
    lag = {}
    monkeypatch.setattr(loop, "compile_step", compile_step)
    monkeypatch.setattr(Recorder, "publish", publish)
    train(tmp_path, *hooks, log_every=4)
    assert lag == {step: 0 if step in early else 1 for step in range(1, 7)}


def test_time_in_a_hook_is_no_part_of_a_step(tmp_path):
    train(tmp_path, AfterStep(lambda step, state, metrics: time.sleep(1) if step == 2 else None), log_every=1)
    assert max(row["step_time"] for row in rows(tmp_path)[1:]) < 0.9
    assert json.loads((tmp_path / "time.json").read_text())["seconds"]["evaluation"] >= 1


def test_a_hook_that_raises_ends_the_run_after_a_save_and_the_run_resumes_unharmed(tmp_path):
    def divide(step, state, metrics):
        state.params.clear()
        return {"share": 1 / (4 - step)}

    witness = Witness()
    with pytest.raises(RunError) as raised:
        train(tmp_path / "broken", AfterStep(divide), witness)
    parts = ("hooks[0] (AfterStep) failed in after_step at step 4", "1 / (4 - step)", "ZeroDivisionError")
    assert all(part in str(raised.value) for part in parts)
    assert witness.calls == ["start", 1, 2, 4]
    assert (saved_steps(tmp_path / "broken"), rows(tmp_path / "broken")[-1]["step"]) == ([4], 4)
    train(tmp_path / "broken", AfterStep(lambda step, state, metrics: None), every=6)
    train(tmp_path / "whole", every=6)
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 6), stored_arrays(tmp_path / "whole", 6))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"loss": 1}, "'loss', a name that jaxlm uses"),
        ({"eval_loss/mine": 1}, "'eval_loss/mine', a name that jaxlm uses"),
        ({"event": "mine"}, "'event', a name that jaxlm uses"),
        ({"first": 1}, "'first', as did a hook before it"),
        ({"norms": np.zeros(3)}, r"shape \(3,\) as 'norms'"),
        (0.5, "a float. Return a dict"),
    ],
)
def test_a_result_that_cannot_join_a_row_is_named_and_the_step_is_saved(result, message, tmp_path):
    hooks = [AfterStep(lambda step, state, metrics, each=each: each) for each in ({"first": 0}, result)]
    with pytest.raises(RunError, match=rf"(?s)hooks\[1\].*{message}"):
        train(tmp_path, *hooks)
    assert (saved_steps(tmp_path), rows(tmp_path)[0]["first"]) == ([1], 0)


def test_a_hook_that_raises_at_either_end_is_named_and_no_step_is_lost(tmp_path):
    class FailsAtStart:
        def on_start(self, run):
            run.stop(None)

    class FailsAtEnd:
        def on_end(self, step, state):
            raise OSError("The line is down")

    with pytest.raises(RunError, match=r"(?s)FailsAtStart\) failed in on_start.*run.stop takes the reason"):
        train(tmp_path, FailsAtStart())
    assert rows(tmp_path) == []
    with pytest.raises(RunError, match=r"(?s)FailsAtEnd\) failed in on_end at step 6.*The line is down"):
        train(tmp_path, FailsAtEnd())
    assert saved_steps(tmp_path) == [6]


def test_a_hooks_stop_saves_and_holds_until_the_hook_changes_or_is_overruled(tmp_path, capsys):
    class StopAtFive(Witness):
        def after_step(self, step, state, metrics):
            self.run.stop("five is enough")

    hook = StopAtFour()
    assert train(tmp_path, hook)["step"] == 4
    assert hook.calls == ["start", ("end", 4, 4, 4)]
    assert [(row["event"], row["reason"]) for row in rows(tmp_path, "event")] == [("stop", "four is enough")]
    assert train(tmp_path, hook)["step"] == 4
    assert "a hook ended it: four is enough" in capsys.readouterr().out
    assert train(tmp_path, StopAtFive(), log_every=1)["step"] == 5
    assert train(tmp_path, StopAtFive(), resume=dict(accept="components"))["step"] == 6


def test_a_hook_starts_once_and_never_sees_weights_that_are_rolled_back(tmp_path, monkeypatch):
    def compile_step(*run, plain=loop.compile_step):
        plan, step = plain(*run)

        def faulty(state, batch):
            calls.append(None)
            if len(calls) == 4:
                state.params["final_norm.gain"] *= jnp.inf
            return step(state, batch)

        return plan, faulty

    calls = []
    monkeypatch.setattr(loop, "compile_step", compile_step)
    hook = Witness()
    train(tmp_path, hook, every=2, log_every=1)
    assert hook.calls == ["start", 1, 2, 3, 3, 4, 5, 6, ("end", 6, 6, 6)]


@pytest.mark.long
def test_the_example_logs_what_the_saved_model_generates_and_stops_early(tmp_path, capsys):
    example = f"--config={ROOT}/examples/samples_hook.py"
    assert run_command(["train", example, f"--workdir={tmp_path}", "--config.precision.compute=float32"]) == 0
    *earlier, last = rows(tmp_path)
    assert last["loss"] < 3 <= min(row["loss"] for row in earlier)
    assert saved_steps(tmp_path)[-1] == last["step"] < 80
    assert len({row["sample"] for row in earlier}) > 1
    capsys.readouterr()
    generate = ["generate", f"--model={tmp_path}", "--prompt=def ", "--max_tokens=24", "--dtype=float32", "--json"]
    assert run_command(generate) == 0
    assert json.loads(capsys.readouterr().out)["text"] == last["sample"] != ""


ON_EVERY_PROCESS = """
import jax, jaxlm

class Hook:
    def on_start(self, run):
        self.run = run

    def after_step(self, step, state, metrics):
        sample = self.run.generate(state, "a", max_tokens=2)
        if jax.process_index() == 1 and step == 2:
            raise KeyError("only here")
        if jax.process_index() == 1 and step == 4:
            self.run.stop("process 1 says so")
        return {"process": jax.process_index(), "sample": sample}

get_config = jaxlm.default_config

def get_components(config):
    return jaxlm.Components(hooks=[Hook()])
"""


@pytest.mark.slow
def test_a_failure_or_a_stop_in_one_process_saves_and_ends_them_all(tmp_path):
    file = tmp_path / "config.py"
    file.write_text(ON_EVERY_PROCESS)
    _, *overrides = flags(model=dict(layers=1), data=dict(tokenizer="bytes"), eval=dict(every=0))
    command = [f"--config={file}", *overrides]
    run = Trainers(tmp_path / "run", command, 2)
    assert run.wait() == [1, 1], run.said()
    assert all("at step 2 on process 1" in run.said(i) and "only here" in run.said(i) for i in (0, 1))
    assert saved_steps(tmp_path / "run") == [2]
    run = Trainers(tmp_path / "run", command, 2)
    assert run.wait() == [0, 0], run.said()
    assert [(row["step"], row["process"]) for row in rows(tmp_path / "run")] == [(step, 0) for step in (1, 2, 3, 4)]
    assert saved_steps(tmp_path / "run") == [2, 4]
