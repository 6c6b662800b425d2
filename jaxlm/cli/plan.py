"""Size a run without starting it: parameters, tokens and memory.

Example:
  jaxlm plan --config=d1536_L16 --devices=8
"""

import argparse
import json

from jaxlm.cli.flags import add_config_flag, config_from


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--devices", type=int, metavar="N", help="how many GPUs (default: one host's 8)")
    parser.add_argument("--hardware", default="h100", help="their kind: h100 (the default), h200 or a100")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = config_from(args)

    from jaxlm.data.sources import completed
    from jaxlm.plan.hardware import named_hardware
    from jaxlm.plan.summary import as_text, summarise

    plan = summarise(completed(config), args.devices, named_hardware(args.hardware))
    print(json.dumps(plan) if args.json else as_text(plan))
