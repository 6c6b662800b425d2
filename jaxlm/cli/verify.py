"""Check every file of a run's checkpoints, or of one checkpoint, against its checksum. Nothing is changed.

Example:
  jaxlm verify runs/quickstart
"""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlm.base.errors import DataError, RunError
from jaxlm.base.paths import nearest_path
from jaxlm.checkpoint.finding import BEST, best_step, is_checkpoint
from jaxlm.checkpoint.integrity import Damaged, has_optimizer, steps_in
from jaxlm.checkpoint.reading import OpenCheckpoint, Pruned, again_if_pruned


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder or a checkpoint")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def verdict_on(path: Path) -> dict[str, Any]:
    try:
        checkpoint = OpenCheckpoint(path, weights_only=False)
        checkpoint.verify()
    except Damaged as error:
        return {"path": str(path), "status": "damaged", "fault": error.fault}
    status = "whole" if has_optimizer(checkpoint.manifest) else "whole, weights only"
    return {"path": str(path), "status": status, "fault": None}


def verdicts(folder: Path) -> Iterator[dict[str, Any]]:
    """A live run may prune meanwhile. What has gone is left out, and the last verdict is on the newest by then."""
    if is_checkpoint(folder):
        yield again_if_pruned(lambda: verdict_on(folder))
        return
    if folder.name == BEST and not folder.exists() and steps_in(folder.parent):
        yield again_if_pruned(lambda: verdict_on(folder.parent / str(best_step(folder.parent))))
        return
    if not folder.exists():
        raise DataError(f"{folder} does not exist.{nearest_path(folder)}")
    parent = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    steps = steps_in(parent)
    if not steps:
        raise DataError(f"{folder} holds no checkpoint. Give a run folder that has saved, or one of its checkpoints.")
    for step in steps[:-1]:
        with contextlib.suppress(Pruned):
            yield verdict_on(parent / str(step))
    if steps[-1] < max(steps_in(parent), default=0):
        with contextlib.suppress(Pruned):
            yield verdict_on(parent / str(steps[-1]))
    yield again_if_pruned(lambda: verdict_on(parent / str(max(steps_in(parent), default=steps[-1]))))


def run(args: argparse.Namespace) -> None:
    results = []
    for result in verdicts(args.folder.expanduser()):
        results.append(result)
        if not args.json:
            print(": ".join(filter(None, result.values())), flush=True)
    if args.json:
        print(json.dumps({"checkpoints": results}))
    if damaged := [result["path"] for result in results if result["fault"]]:
        raise RunError(f"Damaged: {', '.join(damaged)}. A resume passes over these, to the newest that is whole.")
