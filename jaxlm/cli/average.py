"""Write the mean of several models' weights, as a model of its own.

Example:
  jaxlm average runs/quickstart/checkpoints/* --out=models/mean
"""

import argparse
from pathlib import Path

from jaxlm.base.errors import some
from jaxlm.base.hub import WAYS_TO_NAME
from jaxlm.cli.flags import messages_beside_output


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=WAYS_TO_NAME["model"])
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")


def run(args: argparse.Namespace) -> None:
    import jax

    from jaxlm.pretrained.average import average

    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")  # a run may be using the GPUs
    with messages_beside_output():
        sources = average(args.models, args.out)
    print(f"Wrote the mean of {some(sources)} to {args.out}.")
