"""The ranking, on logs that are written here."""

import json

from jaxlm.config.load import parse_config
from jaxlm.sweep.members import Member
from jaxlm.sweep.results import Ranking, Result, result_from_log
from tests.helpers import tiny


def result_of(folder, *rows):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return result_from_log(folder, has_ended=True)


def mixing(folder, weight):
    mixture = [dict(name="a", path="a.txt", weight=weight), dict(name="b", path="b.txt")]
    return Member(folder, {}, parse_config(tiny(data=dict(train="builtin", mixture=mixture))))


def test_a_run_that_ends_on_a_loss_that_is_not_finite_has_diverged_however_good_it_was_before(tmp_path):
    result = result_of(tmp_path, dict(step=1, eval_loss=0.1), dict(step=2, loss=None), dict(step=2, eval_loss=None))
    assert (result.status, result.losses, result.cause) == ("diverged", {}, "its last eval_loss is not finite")


def test_so_has_one_that_ends_among_updates_that_are_not_finite_before_it_can_roll_back(tmp_path):
    result = result_of(tmp_path, dict(step=5, loss=5.5, overflows_in_a_row=4), dict(step=5, eval_loss=5.5))
    assert (result.status, result.cause) == ("diverged", "its last 4 updates were not finite")


def test_one_bad_batch_at_the_end_is_no_divergence(tmp_path):
    result = result_of(tmp_path, dict(step=2, loss=None, overflows_in_a_row=1), dict(step=2, eval_loss=3.0))
    assert result == Result("finished", 2, {"eval_loss": 3.0})


def test_the_weighted_loss_ranks_members_only_if_they_have_the_same_weights(tmp_path):
    results = [Result("finished", 1, dict(eval_loss=x, eval_mixture_loss=-x)) for x in (1.0, 2.0)]
    same, other = (Ranking([mixing(tmp_path, 1), mixing(tmp_path, weight)], results) for weight in (1, 3))
    assert [run["loss"] for run in same.as_json()] == [-2, -1]
    assert [run["loss"] for run in other.as_json()] == [1, 2]


def test_students_that_weigh_their_teacher_differently_are_ranked_by_the_datas_own_loss(tmp_path):
    logs = [
        (dict(teacher="big", weight=1), dict(eval_loss=0.1, eval_cross_entropy=3.0)),
        (dict(teacher="big", weight=0.5), dict(eval_loss=1.1, eval_cross_entropy=2.0)),
        ({}, dict(eval_loss=2.5)),
    ]
    members = [Member(tmp_path, {}, parse_config(tiny(distill=distill))) for distill, _ in logs]
    ranking = Ranking(members, [result_of(tmp_path, dict(step=1, **row)) for _, row in logs])
    assert (ranking.metric, [run["loss"] for run in ranking.as_json()]) == ("eval_cross_entropy", [2.0, 2.5, 3.0])
