"""The size of a run's evaluation, and the weighted loss of a mixture."""

import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.held_out import held_out_batches
from jaxlm.data.sampling.sources import open_sources
from jaxlm.inference.held_out import mixture_loss, mixture_shares
from tests.helpers import rows, tiny

MIXTURE = [dict(name="prose", path="prose.txt", weight=3), dict(name="code", path="code.txt", weight=1)]


def scored_sequences(corpus, global_batch, **size):
    data = dict(train=corpus, tokenizer="bytes", split="1,1")
    config = complete_config(parse_config(tiny(data=data, train=dict(global_batch=global_batch), eval=size)))
    (batches,) = held_out_batches(open_sources(config)).values()
    return np.concatenate([batch["inputs"][batch["weights"].any(axis=1)] for batch in batches])


def test_a_size_in_tokens_scores_the_same_sequences_at_any_batch_size(corpus):
    small, large = (scored_sequences(corpus, size, tokens=20 * 16 + 1) for size in (4, 16))
    assert small.shape == (21, 16)
    np.testing.assert_array_equal(small, large)


def test_a_size_in_batches_scores_what_as_many_tokens_do(corpus):
    np.testing.assert_array_equal(scored_sequences(corpus, 4, batches=3), scored_sequences(corpus, 8, tokens=192))


def test_a_mixtures_loss_has_the_weights_of_the_stage_that_took_the_step():
    later = [dict(name="other_name", path="code.txt", weight=4), MIXTURE[0] | dict(weight=1)]
    stages = [dict(name="first", steps=4), dict(name="second", steps=2, data=dict(mixture=later))]
    config = parse_config(tiny(data=dict(train="builtin", mixture=MIXTURE), stages=stages))
    shares = mixture_shares(config, ["prose", "code"])
    losses = {"eval_loss/prose": 2.0, "eval_loss/code": 6.0}
    assert [mixture_loss(shares, step, losses) for step in (0, 4, 5)] == pytest.approx([3, 3, 5.2])
    assert not mixture_shares(config, ["prose"])
    assert not mixture_shares(parse_config(tiny()), ["train"])


@pytest.mark.long
@pytest.mark.usefixtures("two_devices")
def test_a_run_logs_the_count_and_the_weighted_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prose.txt").write_text("Once upon a time. " * 100)
    (tmp_path / "code.txt").write_text("x = f(y)\n" * 200)
    data = dict(train="builtin", mixture=MIXTURE, tokenizer="bytes", split="1,1")
    jaxlm.train(tiny(data=data, eval=dict(tokens=80), stop=dict(when="eval_mixture_loss < 0")), "run")
    (row,) = rows("run", "eval_loss")
    assert [row[f"eval_tokens{name}"] for name in ("", "/prose", "/code")] == [160, 80, 80]
    assert row["eval_mixture_loss"] == pytest.approx(0.75 * row["eval_loss/prose"] + 0.25 * row["eval_loss/code"])
