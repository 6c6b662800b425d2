"""The fits, on runs whose losses follow known laws."""

import itertools
import json

import numpy as np
import pytest

from jaxlm.monitor.report.ladder import fit_laws
from jaxlm.monitor.report.page import Comparison, write_report
from jaxlm.monitor.report.runs import read_run

CHINCHILLA = dict(floor=1.69, a=406.4, alpha=0.34, b=410.7, beta=0.28)


def chinchilla(parameters, tokens):
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


def write_runs(parent, points):
    """One for each (parameters, tokens, loss)."""
    folders = []
    for number, (parameters, tokens, loss) in enumerate(points):
        folders.append(folder := parent / str(number))
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"train": {"steps": 1}}))
        (folder / "run.json").write_text(json.dumps({"parameters": parameters, "flops_per_token": 6 * parameters}))
        log = [dict(step=1, loss=9.0, tokens=tokens), dict(step=1, eval_loss=loss)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    return folders


def laws_of(parent, points):
    return fit_laws([read_run(folder, folder.name) for folder in write_runs(parent, points)])


def grid(noise=0.0):
    rng = np.random.default_rng(0)
    sizes = itertools.product((1e7, 1e8, 1e9, 1e10), (1e9, 1e10, 1e11, 1e12))
    return [(*size, chinchilla(*size) + noise * rng.normal()) for size in sizes]


def test_only_the_best_rate_of_each_size_counts(tmp_path):
    ladder = [(n, 20 * n, 1.5 + 900 * (120 * n**2) ** -0.15) for n in (1e7, 3e7, 1e8, 3e8, 1e9)]
    worse = [(n, tokens, loss + 1e-9 * n) for n, tokens, loss in ladder]
    laws = laws_of(tmp_path, [*worse[:2], *ladder, *worse[2:]])
    assert laws.as_json()["compute"] == pytest.approx(dict(floor=1.5, scale=900, exponent=0.15), rel=0.03)
    assert laws.joint is None  # along one ladder, size and data cannot be told apart


def test_a_grid_of_sizes_and_tokens_gives_chinchillas_own_numbers_back(tmp_path):
    laws = laws_of(tmp_path, grid())
    assert laws.as_json()["joint"] == pytest.approx(CHINCHILLA, rel=0.01)
    assert "the best size grows as FLOPs^0.45" in laws.joint.formula()
    assert len(laws.compute.points) < 16  # those that no cheaper run beats


def test_noise_moves_the_exponents_little(tmp_path):
    fit = laws_of(tmp_path, grid(noise=0.005)).joint
    assert (fit.alpha, fit.beta) == pytest.approx((0.34, 0.28), abs=0.02)


@pytest.mark.long
def test_a_sweeps_report_draws_both_laws_from_its_finished_runs_alone(tmp_path):
    folders = write_runs(tmp_path, [*grid()[:12], (1e10, 1e6, 0.1)])
    comparison = Comparison([["rank"], ["<b>1"]], "eval_loss", finished=folders[:-1])
    laws = write_report(folders, tmp_path / "report.html", comparison=comparison)
    assert laws.joint.alpha == pytest.approx(0.34, rel=0.01)
    page = (tmp_path / "report.html").read_text()
    assert "Loss against compute" in page and "Loss against size" in page and "<td>&lt;b&gt;1</td>" in page
