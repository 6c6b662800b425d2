"""Size a run without starting it: parameters, memory, time and the best layout.

Example:
  jaxlm plan --config=d1536_L16 --devices=8 --compile
"""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from jaxlm.cli.flags import add_config_flag, config_from, messages_beside_output
from jaxlm.config.errors import ConfigError, DataError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--devices", type=int, metavar="N", help="how many GPUs (default: one host's 8)")
    parser.add_argument("--hardware", default="h100", help="their kind: h100 (the default), h200 or a100")
    parser.add_argument("--compile", action="store_true", help="compile the real step for H100; needs no GPU")
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="with --compile, write the optimised HLO there")
    parser.add_argument("--search", action="store_true", help="rank the layouts that fit, and plan the best")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    if args.hlo and not args.compile:
        raise ConfigError("--hlo needs --compile.")
    if args.hlo and (args.hlo.is_dir() or not args.hlo.parent.is_dir()):
        raise ConfigError(f"--hlo ({args.hlo}) must name a file in a folder that exists.")
    if args.compile and args.hardware.lower() == "a100":
        raise ConfigError("--compile compiles for the H100, which the H200 shares. For a100 leave it out.")
    os.environ["JAX_PLATFORMS"] = "cpu"  # planning must not take the memory of a GPU that happens to be here

    from jaxlm.checkpoint.init_from import with_source
    from jaxlm.data.completion import completed
    from jaxlm.plan.hardware import named_hardware
    from jaxlm.plan.summary import summarise
    from jaxlm.plan.text import as_text

    hardware = named_hardware(args.hardware)
    try:
        with messages_beside_output():
            config = with_source(config)
    except DataError as error:
        if not (config.model.vocab_size or config.model.image.classes):
            raise
        print(f"Warning: {error} This plan is for the config's own model.", file=sys.stderr)
    try:
        config = completed(config)
    except DataError as error:
        if not (config.train.epochs and (config.model.vocab_size or config.model.image.classes)):
            raise
        print(
            f"Warning: {error} Without it train.epochs has no length, so this plan is for 1,000 steps.", file=sys.stderr
        )
        config = completed(replace(config, train=replace(config.train, epochs=None, steps=1000)))
    plan = summarise(config, args.devices, hardware, compiled=args.compile, searched=args.search, hlo=args.hlo)
    print(json.dumps(plan) if args.json else as_text(plan))
