"""A report draws its branches' ancestors."""

import json
import shutil

from jaxlm.main import run_command
from jaxlm.monitor.report.family import find_ancestors, joined_to_parent
from jaxlm.monitor.report.runs import read_run


def write_run(folder, last, parent=None, fork=0):
    """The loss at each step is that step plus 100 times the fork's."""
    folder.mkdir(parents=True)
    history = {"run": f"id of {folder.name}"}
    if parent:
        history["parent"] = {"run": f"id of {parent.name}", "folder": str(parent), "step": fork}
    (folder / "config.json").write_text(json.dumps({"train": {"steps": last}}))
    (folder / "run.json").write_text(json.dumps({"history": history}))
    lines = [dict(step=fork, event="branch")] * bool(parent)
    lines += [dict(step=step, loss=100 * fork + step) for step in range(fork + 1, last + 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def curves(*folders):
    runs = [read_run(folder, folder.name) for folder in folders]
    family = [*runs, *find_ancestors(runs)]
    return {run.name: joined_to_parent(run, family).series["loss"].values.tolist() for run in family}


def test_each_ancestor_is_drawn_once_up_to_its_last_fork(tmp_path):
    main = write_run(tmp_path / "main", 6)
    early = write_run(tmp_path / "early", 4, main, 2)
    late = write_run(tmp_path / "late", 5, main, 4)
    second = write_run(tmp_path / "second", 4, early, 3)
    assert curves(second) == {"second": [203, 304], "early": [2, 203], "main": [1, 2]}
    assert curves(early, late) == {"early": [2, 203, 204], "late": [4, 405], "main": [1, 2, 3, 4]}
    assert curves(late, main) == {"late": [4, 405], "main": [1, 2, 3, 4, 5, 6]}


def test_a_parent_is_found_after_a_move_and_never_mistaken_for_another_run(tmp_path):
    write_run(tmp_path / "old/cool", 3, write_run(tmp_path / "old/<main>", 6), 2)
    new = (tmp_path / "old").rename(tmp_path / "new")
    command = ["report", str(new / "cool"), f"--out={tmp_path}/page.html"]
    assert run_command(command) == 0
    assert "a branch of &lt;main&gt; from step 2" in (tmp_path / "page.html").read_text()
    shutil.rmtree(new / "<main>")
    write_run(new / "other", 6).rename(new / "<main>")
    assert curves(new / "cool") == {"cool": [203]}
