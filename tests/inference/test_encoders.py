"""SQuAD's decoding and scores, and the index of passages."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.main import run_command
from jaxlm.objectives.squad.answers import best_answers, predict, squad_scores
from jaxlm.objectives.squad.questions import Question
from tests.encoders import data_for, encoder
from tests.helpers import sentences, training_batches


def test_the_scores_are_squads_worked_by_hand():
    questions = [
        Question(str(i), "", "", truths, None)
        for i, truths in enumerate([["The Cat"], ["x", "red red fox"], ["a dog"]])
    ]
    scores = squad_scores(questions, {"0": "cat!", "1": "a red hen, fox den", "2": "cat"})
    assert scores == pytest.approx({"exact_match": 100 / 3, "f1": 100 * (1 + 4 / 7) / 3})


def test_perfect_logits_give_back_each_answer_and_never_a_span_that_runs_backwards(tmp_path):
    windows = training_batches(encoder("span_qa", data=data_for("span_qa", tmp_path))).samples["train"]

    def oracle(samples):
        for sample in samples:
            logits = np.zeros((48, 2))
            logits[sample["answers"], [0, 1]] = 5
            logits[3], logits[11, 1] = (
                9,
                6 * (sample["answers"][0] > 11),
            )  # in the question, and an end before the start
            yield logits

    found = predict(oracle, windows, range(len(windows.questions)))
    assert best_answers(found) == {question.id: question.answers[0] for question in windows.questions}
    assert all(len(dict(each)) == len(each) == 20 and each[0][1] == 10 for each in found.values())


@pytest.mark.usefixtures("two_devices")
@pytest.mark.slow
def test_an_index_ranks_by_the_models_scores_and_outlives_its_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxlm.objectives.retrieval.index.SEARCHED_AT_ONCE", 4)
    model = dict(layers=1, init_std=0.3, retriever=dict(scale_scores=True))
    config = encoder("retrieval", model=model, data=data_for("retrieval", tmp_path), eval=dict(every=0))
    jaxlm.train(config, tmp_path / "run")
    texts, query = sentences(11), "The heron."
    (tmp_path / "p.tsv").write_text("id\ttext\ttitle\n" + "".join(f"{i}\t{t}\tT\n" for i, t in enumerate(texts)))
    assert run_command(["index", f"--model={tmp_path}/run", f"--passages={tmp_path}/p.tsv", f"--out={tmp_path}/i"]) == 0

    config.train.init_from, config.train.global_batch = str(tmp_path / "run"), 16
    batch = {name: np.zeros_like(x) for name, x in jaxlm.get_batch(config, 0).items()}
    for row, text in enumerate(texts):
        for ids, lengths, content in (
            ("inputs", "lengths", [84, 256, *text.encode()]),
            ("queries", "query_lengths", query.encode()),
        ):
            batch[ids][row, : len(content) + 2], batch[lengths][row] = [0xFD, *content, 256], len(content) + 2
    batch["weights"][:11] = 1
    loss = jax.jit(jaxlm.make_eval_step(config))(jaxlm.init_state(config), batch)["loss"]

    shutil.rmtree(tmp_path / "run")
    capsys.readouterr()
    assert run_command(["search", f"--index={tmp_path}/i", f"--query={query}", "--top_k=20", "--json"]) == 0
    passages = json.loads(capsys.readouterr().out)["results"][0]["passages"]
    scores = np.array([passage["score"] for passage in passages])
    assert sorted(passage["text"] for passage in passages) == sorted(texts) and (np.diff(scores) <= 0).all()
    assert all(passage["text"] == texts[int(passage["id"])] for passage in passages)
    assert np.log(np.exp(scores).sum()) - scores.mean() == pytest.approx(float(loss), abs=1e-5)
    assert run_command(["search", f"--index={tmp_path}", "--query=a"]) == 2
