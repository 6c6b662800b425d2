"""Train a model. The same command again resumes it.

Example:
  jaxlm train --config=quickstart --config.train.steps=100 --workdir=runs/try
"""

import argparse
from pathlib import Path

from jaxlm.cli.flags import add_config_flag, config_from
from jaxlm.config.load import find_config


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--workdir", metavar="DIR", help="the run folder (default: runs/ and the config's name)")


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    file, variant = find_config(args.config)
    default = Path("runs", f"{file.stem}_{variant}" if variant else file.stem)

    from jaxlm.loop import train

    train(config, Path(args.workdir).expanduser() if args.workdir else default)
