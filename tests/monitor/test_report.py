"""`jaxlm report`, on logs that are written here, and in a real browser."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from jaxlm.main import run_command
from jaxlm.monitor.report.charts import time_charts
from jaxlm.monitor.report.ladder import fit_laws
from jaxlm.monitor.report.runs import read_run
from jaxlm.monitor.report.series import Series

HOSTILE = '</script><img src=x onerror="console.error(1)">{{7*7}}'


def write_run(folder, losses, size=1, tail=""):
    folder.mkdir()
    config = {
        "train": {"steps": 9},
        "model": {"width": size},
        "data": {"train": HOSTILE, "eval": "s3://me:hunter2@b/x"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "run.json").write_text(json.dumps({"parameters": size, "flops_per_token": 6 * size}))
    lines = [dict(step=i, loss=x, lr=1e-3, tokens=100 * i) for i, x in enumerate(losses, 1)]
    lines += [dict(step=1, event="stage", name=HOSTILE), {"step": 1, f"eval_loss/{HOSTILE}": 2.0}] * bool(losses)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)
    return folder


def in_browser(page, width):
    """The page after its scripts have run, and what they said on the console."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    probe = """<script>setTimeout(() => {
    const drawn = Object.values(Bokeh.index).filter(view => view.frame?.bbox.width > 200);
    document.title = `drawn ${drawn.length} overflow ${document.body.scrollWidth > innerWidth}`; }, 2000)</script>"""
    (copy := page.with_name("probed.html")).write_text(page.read_text() + probe)
    offline = [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
    ]
    flags = [
        "--headless",
        "--no-sandbox",
        "--enable-logging=stderr",
        "--virtual-time-budget=9000",
        "--dump-dom",
        *offline,
    ]
    flags += [f"--window-size={width},900", f"--user-data-dir={page.parent}/profile"]
    result = subprocess.run(["chromium", *flags, copy.as_uri()], capture_output=True, text=True, timeout=120)
    return re.search(r"<title>(.*?)</title>", result.stdout)[1], [
        x for x in result.stderr.splitlines() if ":CONSOLE" in x and "setting log level" not in x
    ]


@pytest.mark.parametrize(
    ("losses", "tail", "shown"),
    [
        ([3.0, float("nan"), 2.5, None], '{"step": 5, "lo', "4 of 9"),
        ([3.0], "", "1 of 9"),
        ([], "", "No step is logged"),
    ],
)
def test_any_log_gives_a_report_with_text_as_text_and_no_secret(losses, tail, shown, tmp_path):
    assert run_command(["report", str(write_run(tmp_path / "a", losses, tail=tail)), f"--out={tmp_path}/r.html"]) == 0
    page = (tmp_path / "r.html").read_text()
    assert shown in page and "{{7*7}}" in page and "<img src=x" not in page and "hunter2" not in page
    assert not re.search(r"<(script|link)[^>]*(src|href)=.https?:", page)


def evaluations(sources, tasks=0):
    scores = {f"eval_loss/source{i}": 2.0 + i for i in range(sources)}
    scores |= {f"tasks/task{i}/{metric}": 0.5 for i in range(tasks) for metric in ("acc", "perplexity")}
    return "".join(json.dumps({"step": step, **scores}) + "\n" for step in (1, 2))


def test_many_sources_or_tasks_share_a_chart_that_names_each(tmp_path):
    folder = write_run(tmp_path / "a", [3.0, 2.0], tail=evaluations(sources=199, tasks=57))
    assert run_command(["report", str(folder), f"--out={tmp_path}/r.html"]) == 0
    page = (tmp_path / "r.html").read_text()
    shared = ["Held-out loss: each of 200", "Tasks: acc: each of 57", "Tasks: perplexity: each of 57"]
    assert re.findall(r"<div[^<>]*><h3>(.*?)</h3>", page) == ["Loss", "Learning rate", *shared]
    assert '"source198"' in page and '"task56/acc"' in page and "<img src=x" not in page


def test_a_folder_that_is_no_run_is_refused(tmp_path, capsys):
    assert run_command(["report", str(tmp_path), f"--out={tmp_path}/r.html"]) == 2
    assert "is not a run folder" in capsys.readouterr().err


def test_a_run_that_blows_up_leaves_the_chart_so_that_the_others_can_be_read(tmp_path):
    runs = [read_run(write_run(tmp_path / str(last), [5, 4, last]), str(last)) for last in (3, 20_000)]
    shown = time_charts(runs)["Loss"].y_range
    assert (shown.start, shown.end) == (2.75, 5.25)
    assert np.isnan(time_charts(runs[1:])["Loss"].y_range.end)  # by itself it is shown whole


def test_thinning_keeps_spikes_dips_gaps_and_both_ends():
    values = np.linspace(5, 2, 875_001)
    values[[123_457, 500_001, 700_003]] = 40, 0.1, np.nan
    thin = Series(np.arange(len(values)), values).thinned(3000)
    assert len(thin.steps) <= 3003 and {0, 123_457, 500_001, 700_003, 875_000} <= set(thin.steps)


@pytest.mark.parametrize(("count", "floor"), [(3, 0), (6, 1.5)])
def test_a_ladders_fit_finds_the_law_that_made_it(count, floor, tmp_path):
    folders = [write_run(tmp_path / str(i), [floor + 20 * (600 * 10**i) ** -0.2], 10**i) for i in range(count)]
    fit = fit_laws([read_run(folder, "") for folder in folders]).compute
    assert (fit.floor, fit.scale, fit.exponent) == pytest.approx((floor, 20, 0.2), rel=0.01, abs=1e-9)
    assert fit_laws([read_run(folders[0], "")] * 3) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1300, 500])
def test_a_browser_draws_every_chart_without_an_error(width, tmp_path):
    runs = [write_run(tmp_path / f"<b>{i}'\"", [5 - i, None, 4 - i], 10**i) for i in range(3)]
    with (runs[0] / "metrics.jsonl").open("a") as log:
        log.write(evaluations(sources=0, tasks=9))
        log.write(json.dumps(dict(step=2, event="straggler", host=HOSTILE, process=1, cause="data_wait", share=0.3)))
    assert run_command(["report", *map(str, runs), f"--out={tmp_path}/r.html"]) == 0
    assert in_browser(tmp_path / "r.html", width) == ("drawn 7 overflow false", [])
