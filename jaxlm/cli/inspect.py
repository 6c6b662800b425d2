"""Show the text, source and loss mask of one step's batch. Text inside ⟦ ⟧ is seen, but not learnt.

Example:
  jaxlm inspect --workdir=runs/quickstart --step=120
"""

import argparse
import contextlib
import json
from pathlib import Path

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.hub import pin_commits
from jaxlm.cli.flags import add_components_flag, components_from
from jaxlm.config.load import parse_config
from jaxlm.config.schema import as_dict


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, type=Path, metavar="DIR", help="the run folder")
    parser.add_argument("--step", required=True, type=int, metavar="N", help="as in metrics.jsonl: the first is 1")
    add_components_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the ids too")


def run(args: argparse.Namespace) -> None:
    from jaxlm.checkpoint.run_folder import read_record
    from jaxlm.data.reading import reading_of
    from jaxlm.data.sampling.batches import TrainingBatches
    from jaxlm.data.sampling.generations import Generations
    from jaxlm.data.sampling.inspect import as_text, inspect_step
    from jaxlm.data.sampling.sources import open_sources

    workdir = args.workdir.expanduser().resolve()
    config, record = read_record(workdir)
    pin_commits(record.get("commits", {}))
    detours = record["history"]["detours"]
    era = next((era for era in record["history"]["earlier"] if 1 <= args.step <= era["until"]), None)
    if era:
        config = parse_config(era["config"])
        detours = era["detours"]
        record["data"] = era["data"]
    if not 1 <= args.step <= config.train.steps:
        raise ConfigError(f"--step must be from 1 to the run's {config.train.steps:,} steps, not {args.step}.")
    config = parse_config(as_dict(config), components_from(args, as_dict(config)))
    if "objective" in record.get("components", {}) and not config.components.objective:
        raise ConfigError(f"{workdir} was trained with components.objective. Name its config file: --config=FILE.")
    with contextlib.chdir(record["started_in"] if Path(record["started_in"]).is_dir() else "."):
        sources = open_sources(config, workdir, reading=reading_of(record))
        Generations(sources, record["history"].get("shards", {})).restore(record["data"])
        batches = TrainingBatches(sources)
        if batches.identities != record["data"]:
            raise DataError(
                f"The data of {workdir} has changed since it ran, so that step saw something else. Restore it."
            )
        batches.follow(detours)
        rows = inspect_step(batches, args.step, sources.any_tokenizer())
    print(json.dumps({"step": args.step, "rows": rows}) if args.json else "\n".join(map(as_text, rows)))
