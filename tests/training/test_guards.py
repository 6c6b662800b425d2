"""Faults in the training itself, and the ways to stop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm
from jaxlm.base.condition import parse_condition
from jaxlm.base.errors import RunError
from jaxlm.config.load import parse_config
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.main import run_command
from jaxlm.optim.guards import for_step, init_guard, judge
from jaxlm.training import loop
from tests.helpers import rows, stored_arrays, tiny

pytestmark = pytest.mark.usefixtures("two_devices")


def config(corpus, steps=30, stop_at=None, **changes):
    settings = dict(checkpoint=dict(every=5, keep=None), eval=dict(every=0)) | changes
    data = dict(train=corpus, tokenizer="bytes", split="9,1")
    return tiny(model=dict(layers=1), data=data, train=dict(steps=steps, stop_at=stop_at), **settings)


def events(workdir, *kinds):
    return [(row["event"], row["step"]) for row in rows(workdir, "event") if row["event"] in kinds]


@pytest.fixture
def spoil(monkeypatch):
    """Changes the batches that an unbroken run takes at those steps, whenever they are read."""

    def set_up(steps, change):
        def batch(self, step, rows=None, plain=TrainingBatches.batch):
            result = plain(self, step, rows)
            return result | change(result) if self.schedule.rows(step)[0][1] // 16 + 1 in steps else result

        monkeypatch.setattr(TrainingBatches, "batch", batch)

    return set_up


@pytest.fixture
def corrupt(monkeypatch):
    """Scales a gain before that call of the step: by a small factor on one replica, by a large one on all."""

    def set_up(call, factor):
        compile_step, calls = loop.compile_step, []

        def faulty(plan, run_state):
            plan, plain = compile_step(plan, run_state)

            def step(state, batch):
                calls.append(None)
                if len(calls) == call:
                    gain = state.params["final_norm.gain"]
                    shards = enumerate(gain.addressable_shards)
                    copies = [x.data * (factor if i or factor > 9 else 1) for i, x in shards]
                    state.params["final_norm.gain"] = jax.make_array_from_single_device_arrays(
                        gain.shape, gain.sharding, copies
                    )
                return plain(state, batch)

            return plan, step

        monkeypatch.setattr(loop, "compile_step", faulty)

    return set_up


def not_a_number(batch):
    return {"weights": batch["weights"] * np.nan}


def judged(losses, **changes):
    settings = parse_config(tiny(**changes))
    guard, results = init_guard(settings.guards), []
    one = jax.jit(
        lambda g, step, x: judge(settings.guards, for_step(settings, g, step), x, jnp.isfinite(x), False, True)
    )
    for step, loss in enumerate(losses):
        accepted, guard = one(guard, step, float(loss))
        results.append((int(accepted), float(guard.rate_factor)))
    return map(list, zip(*results, strict=True))


def test_spikes_follow_a_sequence_worked_by_hand():
    # The mean of 2 and 4 allows 6. After two skips 20 is the new level, and the second stage has no mean yet.
    losses = [2, 4, 6.1, 6, 10.1, np.nan, 20, 20, 20, 41, 39, 500, 1]
    stages = [dict(name="a", steps=11), dict(name="b", steps=9)]
    accepted, _ = judged(
        losses, guards=dict(window=2, spike_factor=2, max_spikes=2), stages=stages, train=dict(steps=None)
    )
    assert accepted == [1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 1, 1, 1]


def test_a_negative_loss_spikes_only_upwards_and_stalls_when_it_is_flat():
    accepted, _ = judged([-2, -2, -2, -1, 0.5], guards=dict(window=2, spike_factor=2))
    assert accepted == [1, 1, 1, 1, 0]
    _, factors = judged([-2, -2, -2], guards=dict(window=1, plateau_patience=2, plateau_factor=0.5))
    assert factors == [1, 1, 0.5]


def test_plateaus_follow_a_sequence_worked_by_hand():
    guards = dict(window=1, plateau_patience=2, plateau_cooldown=1, plateau_threshold=0.1, plateau_factor=0.5)
    _, factors = judged([10, 9.5, 8, 7.9, 7.8, 7.7, 7.6, 7.5, 1], guards=guards)
    assert factors == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]


def test_a_nan_and_a_spike_are_skipped_and_the_guards_survive_a_resume(corpus, tmp_path, spoil):
    spoil([3], not_a_number)
    spoil([26], lambda batch: {"targets": batch["targets"] * 0 + 200})
    guards = dict(spike_factor=2, window=4, plateau_patience=9, plateau_threshold=0.6, plateau_factor=0.5)
    for name, stop in (("whole", None), ("broken", 25), ("broken", None)):
        jaxlm.train(config(corpus, stop_at=stop, guards=guards), tmp_path / name)
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 30), stored_arrays(tmp_path / "whole", 30))
    assert events(tmp_path / "broken", "skip") == [("skip", 3), ("skip", 26)]
    log, (_, plateau) = rows(tmp_path / "broken"), events(tmp_path / "broken", "plateau")[0]
    assert [log[i]["param_norm"] == log[i - 1]["param_norm"] for i in (2, 3, 25, 26)] == [True, False, True, False]
    assert (plateau, log[plateau - 1]["lr"], log[plateau]["lr"]) == (14, pytest.approx(0.01), pytest.approx(0.005))
    assert log[-1]["loss"] < log[0]["loss"] / 2


def test_lasting_nans_roll_back_and_their_data_is_passed_over_for_good(corpus, tmp_path, spoil, capsys):
    spoil(range(13, 17), not_a_number)
    for name, stop in (("whole", None), ("broken", 17), ("broken", None)):
        jaxlm.train(config(corpus, stop_at=stop, guards=dict(rollback_after=4)), tmp_path / name)
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 30), stored_arrays(tmp_path / "whole", 30))
    assert events(tmp_path / "broken", "skip", "rollback") == [*(("skip", s) for s in range(13, 17)), ("rollback", 10)]
    log = rows(tmp_path / "broken")
    assert [row["step"] for row in log] == list(range(1, 31))
    assert log[-1]["overflow_count"] == 0
    assert log[-1]["loss"] < log[9]["loss"]
    capsys.readouterr()
    assert run_command(["inspect", f"--workdir={tmp_path}/broken", "--step=11"]) == 0
    assert f"sample {16 * 16}," in capsys.readouterr().out.splitlines()[0]


def test_a_run_gives_up_after_its_rollbacks_each_further_back(corpus, tmp_path, spoil):
    spoil(range(12, 999), not_a_number)
    with pytest.raises(RunError, match="has had its 2 rollbacks"):
        jaxlm.train(config(corpus, guards=dict(rollback_after=2, max_rollbacks=2)), tmp_path)
    assert [step for _, step in events(tmp_path, "rollback")] == [10, 5]
    assert run_command(["verify", str(tmp_path)]) == 0


def test_fp16_overflows_lower_the_scale_and_need_no_rollback(corpus, tmp_path):
    precision = dict(compute="float16", loss_scale=dict(initial=2.0**26))
    jaxlm.train(config(corpus, precision=precision, guards=dict(rollback_after=2)), tmp_path)
    log = rows(tmp_path)
    assert [row["loss_scale"] for row in log[:4]] == [2**26, 2**26, 2**25, 2**24]
    assert len(events(tmp_path, "skip")) == log[-1]["overflow_count"] > 2
    assert (events(tmp_path, "rollback"), events(tmp_path, "loss_scale")[0]) == ([], ("loss_scale", 3))
    assert log[-1]["loss"] < log[0]["loss"] / 1.5


@pytest.mark.parametrize(
    ("factor", "reason"), [(1.01, "the replicas differ in"), (np.inf, "the weights are not finite")]
)
def test_weights_that_go_bad_in_memory_are_rolled_back_and_never_saved(factor, reason, corpus, tmp_path, corrupt):
    corrupt(10, factor)
    jaxlm.train(
        config(corpus, steps=12, mesh=dict(zero=0), guards=dict(replica_check_every=5 * (factor < 9))), tmp_path
    )
    (event,) = (row for row in rows(tmp_path, "event") if row["event"] == "rollback")
    assert (event["step"], event["from_step"], event["passed_over"]) == (5, 10, 5 * (factor > 9))
    assert event["reason"].startswith(reason)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["10", "12", "5"]


@pytest.mark.oldest_jax
def test_replicas_are_checked_before_each_save_with_the_optimizer_on_the_host(corpus, tmp_path, corrupt):
    corrupt(7, 1.01)
    settings = config(corpus, stop_at=8, mesh=dict(zero=0), guards=dict(replica_check_every=20))
    settings.train.offload_optimizer = True
    jaxlm.train(settings, tmp_path)
    assert events(tmp_path, "rollback", "stop") == [("rollback", 5), ("stop", 8)]


def test_a_save_among_bad_updates_displaces_no_checkpoint(corpus, tmp_path, corrupt):
    corrupt(7, 1e6)
    saving = dict(every=5, keep=1, mirror=str(tmp_path / "copy"))
    precision = dict(compute="float16", loss_scale=dict(initial=1024))
    jaxlm.train(config(corpus, steps=20, mesh=dict(zero=0), precision=precision, checkpoint=saving), tmp_path / "run")
    assert events(tmp_path / "run", "rollback") == [("rollback", 5)]
    assert [path.name for path in tmp_path.glob("copy/checkpoints/*")] == ["20"]


@pytest.mark.slow
def test_a_crash_after_a_rollback_undoes_neither_a_change_nor_going_back(corpus, tmp_path, spoil, monkeypatch):
    def roll_back_and_die(run, *args, plain=loop.roll_back):
        plain(run, *args)
        raise KeyboardInterrupt

    jaxlm.train(config(corpus, stop=dict(when="step >= 10")), tmp_path)
    spoil([11], not_a_number)
    settings = config(corpus, steps=14, guards=dict(rollback_after=2), resume=dict(step=10, accept="train"))
    settings.train.global_batch = 8
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "roll_back", roll_back_and_die)
        jaxlm.train(settings, tmp_path)
    settings.resume.accept = ()
    assert jaxlm.train(settings, tmp_path)["tokens"] == (10 * 16 + 4 * 8) * settings.data.seq_len
    assert events(tmp_path, "rollback") == [("rollback", 10)]


@pytest.mark.slow
def test_each_way_to_stop_saves_and_only_a_met_condition_is_final(corpus, tmp_path):
    def step_after(**stop):
        return jaxlm.train(config(corpus, stop=stop, eval=dict(every=2, batches=1)), tmp_path)["step"]

    with pytest.raises(SystemExit, match="75"):
        step_after(minutes=1e-9)
    assert step_after(every=3) == 3
    assert [step_after(when="loss > 99 or step >= 7 and eval_loss < 9") for _ in range(2)] == [7, 7]
    assert step_after(patience=3, min_delta=9) == 12  # its first evaluation is at 8
    assert [step for _, step in events(tmp_path, "stop")] == [1, 3, 7, 12]
    assert {1, 3, 7, 12} < {int(path.name) for path in (tmp_path / "checkpoints").iterdir()}


def test_the_clock_and_a_best_loss_each_cause_a_save(corpus, tmp_path):
    jaxlm.train(config(corpus, steps=3, checkpoint=dict(every=0, every_minutes=1e-9)), tmp_path / "timed")
    assert len(list(tmp_path.glob("timed/checkpoints/*"))) == 3
    jaxlm.train(
        config(corpus, steps=5, checkpoint=dict(every=0, keep_best=True, keep=1), eval=dict(every=2)), tmp_path / "best"
    )
    assert [path.name for path in tmp_path.glob("best/checkpoints/*")] == ["5"]


@pytest.mark.parametrize(
    "text", ["__import__('os').system('true')", "loss < 1; x", "loss <", "1 < loss", "loss < 1 and"]
)
def test_a_condition_is_never_code(text):
    with pytest.raises(jaxlm.ConfigError, match="not a metric, a sign and a number"):
        parse_condition(text)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(stop=dict(when="los < 2")), "Did you mean loss"),
        (dict(stop=dict(patience=5)), "needs eval_loss, which no evaluation"),
        (dict(guards=dict(plateau_factor=0.5)), "does nothing without guards.plateau_patience"),
        (dict(resume=dict(accept="optimiser")), "Did you mean optimizer"),
    ],
)
def test_a_setting_that_could_never_act_is_refused(changes, message, corpus, tmp_path):
    with pytest.raises(jaxlm.ConfigError, match=message):
        jaxlm.train(config(corpus, **changes), tmp_path)
