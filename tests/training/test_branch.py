"""`train.branch_from`: a new run from another's checkpoint."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from benchmarks.processes import Trainers
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.load import as_config_dict, override, parse_config
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.main import run_command
from jaxlm.training import loop
from tests.helpers import flags, rows, sentences, stored_arrays, tiny, word_tokenizer, write_jsonl
from tests.promises.record import HERE, TRAIN

pytestmark = pytest.mark.usefixtures("two_devices")


@pytest.fixture(scope="module")
def config(corpus, tmp_path_factory):
    """A WSD run of 9 steps, whose rate falls in the last two."""
    other = write_jsonl(tmp_path_factory.mktemp("other") / "b.jsonl", sentences(99, seed=1))
    mixture = [dict(name="a", path=corpus), dict(name="b", path=other)]
    base = tiny(
        model=dict(layers=1),
        data=dict(train="builtin", tokenizer="bytes", mixture=mixture),
        schedule=dict(kind="wsd", warmup_steps=2, decay_steps=3),
        train=dict(steps=9),
        checkpoint=dict(every=3),
        trackers=dict(tensorboard=False),
    )

    def make(parent=None, changes=()):
        return as_config_dict(override(parse_config(base), {"train.branch_from": parent, **dict(changes)}))

    return make


@pytest.fixture
def parent(config, tmp_path, cache={}):  # noqa: B006
    """A copy of that run, finished."""
    if not cache:
        jaxlm.train(config(), cache.setdefault("folder", tmp_path.parent / "parent_of_branches"))
    return shutil.copytree(cache["folder"], tmp_path / "parent")


@pytest.fixture
def branch(tmp_path):
    return tmp_path / "branch"


def at(run, step):
    return f"{run}/checkpoints/{step}"


def snapshot(folder):
    """A folder's own time changes with any file that came and went in it, and a file's ctime with any link."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in paths}


def values(run, key):
    return [row[key] for row in rows(run)]


def history(run):
    return json.loads((run / "run.json").read_text())["history"]


def saved_steps(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


def samples_of(run, step, capsys):
    capsys.readouterr()
    assert run_command(["inspect", f"--workdir={run}", f"--step={step}", "--json"]) == 0
    seen = json.loads(capsys.readouterr().out)["rows"]
    return {name: [row["sample"] for row in seen if row["source"] == name] for name in "ab"}


def test_a_branch_with_nothing_changed_is_its_parent_bit_for_bit_and_leaves_it_untouched(config, parent, branch):
    before = snapshot(parent)
    jaxlm.train(config(at(parent, 3), {"checkpoint.keep": 2}), branch)
    for key in ("step", "loss", "lr", "grad_norm", "tokens"):
        assert values(branch, key) == values(parent, key)[3:]
    np.testing.assert_equal(stored_arrays(branch, 9), stored_arrays(parent, 9))
    assert snapshot(parent) == before
    assert history(branch)["run"] != history(parent)["run"] == history(branch)["parent"]["run"]
    assert saved_steps(branch) == [6, 9]


def test_a_cool_down_survives_a_kill_before_its_first_step_and_the_loss_of_its_parent(
    config, parent, branch, monkeypatch, capsys
):
    cooling = config(at(parent, 3), {"schedule.kind": "cooldown", "schedule.min_lr": 2e-3, "train.steps": 7})
    first_loss = values(parent, "loss")[3]

    def prune_then_open(*args, plain=loop.open_run_folder):
        shutil.rmtree(parent)
        plain(*args)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "open_run_folder", prune_then_open)
        patch.setattr(loop, "compile_step", lambda *_: 1 / 0)
        jaxlm.train(cooling, branch)
    jaxlm.train(cooling, branch)
    assert values(branch, "lr") == pytest.approx([0.01, 0.008, 0.006, 0.004])
    assert values(branch, "loss")[0] == first_loss
    assert [(row["event"], row["step"]) for row in rows(branch, "event")] == [("branch", 3), ("resume", 3)]
    assert "Warning" not in capsys.readouterr().err


def test_a_new_mixture_goes_on_from_each_sources_first_unread_sample_and_a_rollback_stays_in_the_branch(
    config, parent, branch, monkeypatch, capsys
):
    def batch(self, step, rows=None, plain=TrainingBatches.batch):
        result = plain(self, step, rows)
        is_spoilt = ("a", 48) in self.schedule.rows(step)
        return result | {"weights": result["weights"] * np.nan} if is_spoilt else result

    changes = {"data.mixture.0.weight": 3, "guards.rollback_after": 1, "train.stop_at": 7}
    settings = config(at(parent, 6), changes)
    with monkeypatch.context() as patch:
        patch.setattr(TrainingBatches, "batch", batch)
        jaxlm.train(settings, branch)
    assert [row["step"] for row in rows(branch, "from_step")] == [6]
    assert samples_of(branch, 6, capsys) == {"a": list(range(40, 48)), "b": list(range(40, 48))}
    assert samples_of(branch, 7, capsys) == {"a": list(range(60, 72)), "b": list(range(52, 56))}  # one is passed over
    assert (history(branch)["rollbacks"], history(branch)["parent"]["step"]) == (1, 6)
    assert history(parent)["rollbacks"] == 0


def test_the_pure_api_takes_the_step_that_the_branch_would(config, parent):
    settings = config(at(parent, 6))
    state = jaxlm.init_state(settings, jax.devices()[:1])
    stored = stored_arrays(parent, 6)
    assert state.step == 6
    np.testing.assert_array_equal(state.params["head.weight"], stored["params.head.weight"])
    assert state.opt_state.updates == stored["opt_state.direction.updates"] == 6

    # Each source had given 48 samples, as b alone has after 3 steps of 16.
    only_b = {"data.mixture": [dict(settings.data.mixture[1])]}
    np.testing.assert_equal(jaxlm.get_batch(config(at(parent, 6), only_b), 6), jaxlm.get_batch(config(None, only_b), 3))
    with pytest.raises(jaxlm.ConfigError, match="no batch after 5 steps"):
        jaxlm.get_batch(settings, 5)

    rate = jaxlm.make_schedule(config(at(parent, 6), {"schedule.kind": "cooldown", "train.steps": 10}))
    np.testing.assert_allclose(rate(np.arange(6, 11)), [0.01, 0.0075, 0.005, 0.0025, 0], rtol=1e-6)


def test_a_plan_counts_the_steps_after_the_fork_and_announces_a_jump(config, parent, tmp_path, capsys):
    file = tmp_path / "branch.py"
    file.write_text(f"get_config = lambda: {config(str(parent), {'train.steps': 19}).to_dict()}")
    assert run_command(["plan", f"--config={file}", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["branch"]["step"], plan["steps"], plan["tokens"]) == (9, 19, 10 * 16 * 16)
    assert (plan["rates"][0]["first_step"], plan["rates"][0]["first_lr"]) == (10, 0.01)
    assert "At step 10 the learning rate jumps from 0 to 0.01." in plan["warnings"]


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("checkpoints/3", {"model.layers": 2}, "holds another model: model.layers was 1"),
        ("checkpoints/3", {"optimizer.name": "sgd"}, "holds another model: optimizer.name"),
        ("checkpoints/3", {"train.init_from": "other/model"}, "Set train.init_from to None"),
        ("checkpoints/3", {"resume.step": 6}, "checkpoints/6"),
        ("checkpoints/6", {"train.stop_at": 6}, "train.stop_at is 6"),
        ("", {}, "train.steps is 9, and .* is at step 9"),
        ("", {"train.steps": 12, "schedule.kind": "cooldown"}, "nothing to cool down"),
        ("checkpoints/6", {"schedule.decay_until": 5}, "decay_until=None"),
        ("checkpoints/4", {}, "of the steps 9, 6, 3"),
        ("tokenizer", {}, "is not a run or a checkpoint"),
        ("../missing", {}, "does not exist"),
    ],
)
def test_a_branch_that_cannot_do_what_was_asked_is_refused_and_leaves_nothing(
    source, changes, message, config, parent, branch
):
    with pytest.raises((jaxlm.ConfigError, jaxlm.DataError), match=message):
        jaxlm.train(config(f"{parent}/{source}", changes), branch)
    assert not branch.exists()


def test_another_vocabulary_damage_and_weights_alone_are_refused(config, parent, branch, tmp_path):
    words = word_tokenizer(tmp_path, ["The", "cat"])
    with pytest.raises(jaxlm.ConfigError, match="another vocabulary"):
        jaxlm.train(config(at(parent, 3), {"data.tokenizer": words, "data.eod_token": "</s>"}), branch)
    CheckpointStore.drop_optimizer(Path(at(parent, 3)))
    with pytest.raises(jaxlm.DataError, match="holds weights alone"):
        jaxlm.train(config(at(parent, 3)), branch)
    Path(at(parent, 6), "state/optimizer/manifest.ocdbt").write_text("other")
    with pytest.raises(jaxlm.DataError, match="is damaged"):
        jaxlm.train(config(at(parent, 6)), branch)
    assert not branch.exists()


def test_nothing_is_written_in_the_parents_folder_by_any_name(config, parent, branch, tmp_path):
    (tmp_path / "link").symlink_to(parent)
    before = snapshot(parent)
    for source in (str(parent), at(parent, 3), at(tmp_path / "link", 3), f"{parent}/checkpoints"):
        for workdir in (parent, parent / "branches/a", tmp_path / "link"):
            with pytest.raises(jaxlm.ConfigError, match="Give a --workdir outside it"):
                jaxlm.train(config(source), workdir)
    with pytest.raises(jaxlm.ConfigError, match=r"Give a checkpoint\.mirror outside it"):
        jaxlm.train(config(at(parent, 3), {"checkpoint.mirror": f"{parent}/copy"}), branch)
    assert snapshot(parent) == before


def test_a_used_folder_keeps_its_parent_and_a_mirror_its_run(config, parent, branch, tmp_path):
    stop = {"train.stop_at": 4}
    jaxlm.train(config(at(parent, 3), stop), branch)
    for other in (at(parent, 6), str(parent), None):
        with pytest.raises(jaxlm.ConfigError, match=r"holds a branch of .* from step 3"):
            jaxlm.train(config(other, {"resume.accept": "all"}), branch)
    with pytest.raises(jaxlm.ConfigError, match="holds a run that is no branch"):
        jaxlm.train(config(str(branch)), parent)
    moved = parent.rename(tmp_path / "moved")
    assert jaxlm.train(config(at(moved, 3), stop), branch)["step"] == 4

    with pytest.raises(jaxlm.ConfigError, match=r"The mirror .* its own checkpoint\.mirror"):
        jaxlm.train(config(str(branch), {"checkpoint.mirror": str(moved)}), tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_the_refusal_of_a_longer_run_names_the_checkpoint_to_branch_from(config, parent):
    with pytest.raises(jaxlm.ConfigError, match=r"rate of 0.*\n.*branch_from=.*checkpoints/6 with"):
        jaxlm.train(config(None, {"train.steps": 18}), parent)
    assert saved_steps(parent) == [3, 6, 9]


@pytest.mark.slow
def test_a_run_that_goes_on_after_its_decay_keeps_its_checkpoints(config, parent, capsys):
    jaxlm.train(config(None, {"train.steps": 15, "resume.schedule": "new", "checkpoint.keep": 1}), parent)
    assert "Warning: At step 10 the learning rate jumps from 0 to 0.01." in capsys.readouterr().err
    assert saved_steps(parent) == [3, 6, 9, 15]


@pytest.mark.long
def test_a_branch_of_a_branch_has_its_own_best_and_mirror_and_comes_back_from_that(config, parent, branch, tmp_path):
    jaxlm.train(config(at(parent, 3), {"train.stop_at": 5}), branch)
    changes = {"checkpoint.mirror": str(tmp_path / "mirror"), "checkpoint.keep_best": True, "eval.every": 1}
    changes |= {"data.eval": config().data.mixture[0]["path"], "eval.batches": 1}
    second = tmp_path / "second"
    jaxlm.train(config(str(branch), changes | {"train.stop_at": 7}), second)
    shutil.rmtree(second)
    shutil.rmtree(branch)
    jaxlm.train(config(str(branch), changes), second)
    assert values(second, "loss") == values(parent, "loss")[5:]
    assert run_command(["verify", at(second, "best")]) == 0


@pytest.mark.long
def test_a_parent_that_kept_its_stored_schedule_hands_that_on(config, parent, branch):
    changes = {"train.steps": 12, "optimizer.lr": 1.0, "resume.schedule": "stored", "checkpoint.keep": None}
    jaxlm.train(config(None, changes | {"resume.step": 3, "train.stop_at": 8}), parent)
    jaxlm.train(config(at(parent, 6), changes | {"resume.schedule": None, "train.stop_at": 8}), branch)
    assert values(branch, "lr") == values(parent, "lr")[6:] == pytest.approx([0.01, 0.01 * 2 / 3])


@pytest.mark.long
def test_a_parent_that_began_from_another_model_needs_that_no_more(config, parent, branch, tmp_path):
    tuned = tmp_path / "tuned"
    changes = {"train.init_from": str(parent)}
    jaxlm.train(config(None, changes), tuned)
    shutil.rmtree(parent)
    jaxlm.train(config(at(tuned, 3), changes | {"train.stop_at": 5}), branch)
    losses = values(tuned, "loss")
    shutil.rmtree(tuned)
    jaxlm.train(config(at(tuned, 3), changes), branch)
    assert values(branch, "loss") == losses[3:]


@pytest.mark.long
def test_a_branch_reads_its_parents_copy_of_the_builtin_text(config, branch, tmp_path):
    (parent := tmp_path / "parent").mkdir()
    write_jsonl(parent / "builtin.jsonl", sentences(200))
    changes = {"data.mixture": (), "eval.every": 0}
    jaxlm.train(config(None, changes), parent)
    jaxlm.train(config(at(parent, 3), changes | {"train.stop_at": 5}), branch)
    losses = values(parent, "loss")
    shutil.rmtree(parent)
    jaxlm.train(config(at(parent, 3), changes), branch)
    assert values(branch, "loss") == losses[3:]


@pytest.mark.slow
def test_a_run_that_the_release_stored_can_be_a_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "format_1", tmp_path / "stored"))
    before = snapshot(Path("run"))
    assert run_command([*TRAIN, "--config.train.branch_from=run", "--workdir=branch"]) == 0
    expected = json.loads(Path("expected.json").read_text())["losses"]
    assert values("branch", "loss") == pytest.approx(expected[2:], abs=1e-5)
    assert snapshot(Path("run")) == before


@pytest.mark.long
def test_two_processes_branch_from_a_read_only_run_of_one(tmp_path, branch):
    command = flags(model=dict(layers=1), checkpoint=dict(every=3), eval=dict(every=0))
    parent = tmp_path / "parent"
    assert Trainers(parent, command).wait() == [0]
    for path in [parent, *parent.rglob("*")]:
        path.chmod(0o555)
    before = snapshot(parent)
    run = Trainers(branch, [*command, f"--config.train.branch_from={at(parent, 3)}"], 2)
    assert run.wait() == [0, 0], run.said()
    assert values(branch, "loss") == pytest.approx(values(parent, "loss")[3:], abs=1e-5)
    assert run_command(["verify", str(branch)]) == 0
    assert snapshot(parent) == before
    for path in [parent, *parent.rglob("*")]:
        path.chmod(0o755)
