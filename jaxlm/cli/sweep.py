"""Train a grid of runs, and rank them. The same command again goes on where it stopped.

Example:
  jaxlm sweep --config=quickstart --workdir=runs/rates --over=optimizer.lr=1e-3,3e-3,1e-2 --over=train.seed=0,1
"""

import argparse
import contextlib
import json
import os
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError
from jaxlm.cli.flags import config_from, messages_beside_output, number, use_cpu
from jaxlm.cluster.place import LAUNCHERS
from jaxlm.config.resolve import LENGTH_KEYS
from jaxlm.config.schema import Config
from jaxlm.sweep.members import Grid

RIVALS = ({f"train.{name}" for name in LENGTH_KEYS}, {"schedule.warmup_steps", "schedule.warmup_share"})


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        action="append",
        metavar="FILE[:VARIANT]",
        help="a config file or a shipped name; repeat it for several. --config.KEY=VALUE applies to every member",
    )
    parser.add_argument("--workdir", required=True, type=Path, metavar="DIR", help="gets a run folder for each member")
    parser.add_argument(
        "--over", action="append", default=[], metavar="KEY=A,B,C", help="a key's values; repeat it for a grid"
    )
    parser.add_argument(
        "--member", type=number(int, 0), metavar="I", help="train only this one, from 0, as a task of an array does"
    )
    parser.add_argument("--cpu", action="store_true", help="train on the CPU, even where there is a GPU")
    parser.add_argument("--json", action="store_true", help="print the ranking as JSON, and all else to stderr")


def check_is_alone() -> None:
    for size, _ in LAUNCHERS:
        if os.environ.get(size, "1") != "1":
            raise ConfigError(
                f"A member of a sweep is one process, and the launcher has started {os.environ[size]} ({size}). "
                "To train members side by side, use launch/sweep.sh as a Slurm array, or --member=I."
            )


def run(args: argparse.Namespace) -> None:
    def load(file: str, overrides: dict[str, Any]) -> Config:
        return config_from(argparse.Namespace(config=file, overrides=with_overrides(args.overrides, overrides)))

    check_is_alone()
    if not args.over and len(args.config) == 1:
        raise ConfigError("There is nothing to sweep. Add --over=KEY=A,B,C, or a second --config.")
    if args.cpu:
        use_cpu()
    with messages_beside_output() if args.json else contextlib.nullcontext():
        grid = Grid(args.config, args.over, load)
        count = len(grid.points)
        if args.member is not None and args.member >= count:
            raise ConfigError(f"--member is {args.member}, and the grid's {count} members are 0 to {count - 1}.")

        from jaxlm.sweep.sweep import run_sweep

        summary = run_sweep(grid, args.workdir.expanduser(), args.member, args.stop_requests)
    print(json.dumps(summary.as_json(), allow_nan=False) if args.json else summary.text())
    if summary.error:
        raise summary.error


def with_overrides(common: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A member's own come last, and replace a flag that states the same thing in another unit."""
    replaced = {key for rivals in RIVALS if rivals & own.keys() for key in rivals}
    return {key: value for key, value in common.items() if key not in replaced and key not in own} | own
