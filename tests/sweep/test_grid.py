"""From flags to members and their folders. Nothing here compiles."""

import json
import shutil

import pytest

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.config.load import load_config, parse_config
from jaxlm.sweep.grid import combinations, folder_name
from jaxlm.sweep.members import Grid
from jaxlm.sweep.record import read_record, write_record
from tests.helpers import ROOT


def members_of(workdir, *over, files=("quickstart",), **common):
    """As after a command whose members have all begun."""
    grid = Grid(files, over, lambda file, own: parse_config(load_config(file, common | own)))
    members, record = grid.members(workdir, read_record(workdir))
    write_record(workdir, record)
    for member in members:
        member.workdir.mkdir(exist_ok=True)
        (member.workdir / "config.json").touch()
    return members


def names(members):
    return [member.workdir.name for member in members]


def test_the_grid_has_every_combination_and_the_last_key_changes_fastest():
    found = combinations(["a.b=1, 2", "c[0].d=x,y"])
    assert found == [{"a.b": first, "c.0.d": second} for first in "12" for second in "xy"]


def test_commas_inside_brackets_and_quotes_belong_to_a_value_and_a_dict_ties_keys():
    assert combinations(["k=(1,2),'98,2',[3]"]) == [{"k": "(1,2)"}, {"k": "98,2"}, {"k": "[3]"}]
    tied = combinations(["model={'width': 64, 'heads': 2},{'width': 128, 'heads': 4}"])
    assert tied == [{"model.width": 64, "model.heads": 2}, {"model.width": 128, "model.heads": 4}]


@pytest.mark.parametrize("value", ["../../etc", "..", "a b;$(c)\n", "x" * 999, "s3://me:hunter2@bucket/a", "é\\"])
def test_any_value_gives_one_plain_name(value):
    name = folder_name(None, {"data.train": value}, [])
    assert name.startswith("train=") and len(name) < 50 and "hunter2" not in name
    assert all(character.isascii() and (character.isalnum() or character in "=_.+-") for character in name)


def test_values_that_spell_alike_get_folders_of_their_own():
    assert folder_name(None, {"k": "a/b"}, ["k=A-b"]) == "k=a-b_2"


def test_a_wider_grid_finds_the_members_that_it_has_however_they_are_spelt(tmp_path):
    assert names(members_of(tmp_path, "optimizer.lr=1e-3,2e-3")) == ["lr=0.001", "lr=0.002"]
    wider = members_of(tmp_path, "train.seed=0,1", "optimizer.lr=0.001")
    assert names(wider) == ["lr=0.001", "seed=1_lr=0.001"]
    assert wider[0].overrides == {"train.seed": 0, "optimizer.lr": 0.001}
    ladder = members_of(tmp_path, "optimizer.lr=0.002", files=("small_moe", "quickstart"))
    assert names(ladder) == ["small_moe_lr=0.002", "lr=0.002"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"train.steps": 7}, "train.steps was 600 and is now 7"),
        ({"eval.batches": 1}, "eval.batches was 16 and is now 1"),
        ({"files": ["small_moe"]}, "model.*was"),
    ],
)
def test_another_base_config_is_refused_even_for_new_members_alone(change, said, tmp_path):
    members_of(tmp_path, "optimizer.lr=1e-3")
    with pytest.raises(ConfigError, match=f"holds a sweep of another config: .*{said}"):
        members_of(tmp_path, "optimizer.lr=5e-3", **change)


def test_keys_that_leave_the_training_alone_may_change(tmp_path):
    members_of(tmp_path, "optimizer.lr=1e-3")
    assert names(members_of(tmp_path, "optimizer.lr=1e-3", **{"train.micro_batch": 2, "stop.minutes": 5})) == [
        "lr=0.001"
    ]


def test_members_of_any_batch_size_score_as_many_tokens_also_once_the_grid_is_wider(tmp_path):
    members = [*members_of(tmp_path, "train.global_batch=4,8"), *members_of(tmp_path, "train.global_batch=32")]
    assert [member.config.eval.tokens for member in members] == [16 * 8 * 256] * 3


def test_each_member_has_a_mirror_of_its_own(tmp_path):
    members = members_of(tmp_path, "train.seed=1,2", **{"checkpoint.mirror": "memory://runs/"})
    assert [member.config.checkpoint.mirror for member in members] == ["memory://runs/seed=1", "memory://runs/seed=2"]


def test_a_folder_that_is_not_the_sweeps_is_left_alone(tmp_path):
    (tmp_path / "seed=1").mkdir()
    assert names(members_of(tmp_path, "train.seed=1")) == ["seed=1_2"]


@pytest.mark.parametrize(
    ("change", "said"), [({"format": 2}, "Upgrade jaxlm"), ({"members": {"a": {}}}, "is damaged"), (None, "is damaged")]
)
def test_a_record_that_is_newer_or_damaged_is_refused(change, said, tmp_path):
    members_of(tmp_path, "train.seed=1")
    file = tmp_path / "sweep.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change) if change else "{")
    with pytest.raises(DataError, match=said):
        read_record(tmp_path)


def test_a_config_file_may_get_another_name(tmp_path):
    members_of(tmp_path, "train.seed=1")
    files = [str(shutil.copy(ROOT / "configs/quickstart.py", tmp_path / "mine.py"))]
    for _ in range(2):
        assert names(members_of(tmp_path, "train.seed=1,2", files=files)) == ["seed=1", "seed=2"]


def test_a_value_is_shown_as_it_was_given_even_if_the_config_turns_it_into_another_key(tmp_path):
    members = members_of(tmp_path, "schedule.warmup_share=0.1", "model.kv_heads=None,2")
    assert names(members) == ["warmup_share=0.1_kv_heads=None", "warmup_share=0.1_kv_heads=2"]
