"""Size a run without starting it: parameters, memory, time and the best layout.

Example:
  jaxlm plan --config=d1536_L16 --devices=8 --compile
  jaxlm plan --config=d1536_L16 --hardware=l40s --gpus_per_host=4 --network_gbps=100 --devices=16 --search
  jaxlm plan --config=Qwen3-30B-A3B/config.json --config.train.global_batch=64 --devices=16 --search
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError, DataError, printable
from jaxlm.cli.flags import add_config_flag, config_from, messages_beside_output, number, use_cpu
from jaxlm.config.resolve import resolve
from jaxlm.config.run_config import is_run_config
from jaxlm.config.schema import Config
from jaxlm.config.schema.model import is_model_known


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--devices", type=int, metavar="N", help="how many GPUs (default: one host's)")
    parser.add_argument("--compile", action="store_true", help="compile the real step for the card; needs no GPU")
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="with --compile, write the optimised HLO there")
    parser.add_argument("--search", action="store_true", help="rank the layouts that fit, and plan the best")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    cards = parser.add_argument_group("hardware", "Each value that is given replaces that of the card.")
    cards.add_argument("--hardware", default="h100", help="h100 (default), h200, gh200, b200, a100, a100-40gb or l40s")
    # The upper bounds catch a value in the wrong unit.
    cards.add_argument("--memory_gib", type=number(float, 1, 4096), metavar="GIB", help="one GPU's whole memory")
    cards.add_argument("--peak_tflops", type=number(float, 1, 100_000), metavar="TFLOPS", help="its dense bf16 rate")
    cards.add_argument("--gpus_per_host", type=number(int, 1, 1024), metavar="N")
    cards.add_argument("--network_gbps", type=number(float, 0.1, 100_000), metavar="GBPS", help="a host's, in Gb/s")


def imported_config(args: argparse.Namespace) -> Config:
    """What `jaxlm import` would write for a model's `config.json`."""
    from jaxlm.importers.combine import blocking, combine
    from jaxlm.importers.sources import read_sources

    path = str(Path(args.config).expanduser().absolute())  # never a hub name
    config, account = combine(read_sources([path], None, args.overrides), None, args.overrides, None)
    if stoppers := blocking(account, ()):
        raise ConfigError(f"{stoppers[0]} To go on without it, plan what jaxlm import --waive=KEY writes.")
    for warning in account.warnings:
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    return resolve(config)


def plan_branch(config: Config, summary_of: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """Of the steps after the fork alone."""
    from jaxlm.training.branch_start import BranchStart

    with messages_beside_output():
        branch = BranchStart(config)
    plan = summary_of(branch.config, start=branch.parent.step)
    plan["branch"] = {"parent": str(branch.parent.path), "step": branch.parent.step}
    plan["warnings"] += branch.changes.rate_warnings(branch.config)
    return plan


def run(args: argparse.Namespace) -> None:
    use_cpu()  # planning must not take the memory of a GPU that happens to be here
    is_foreign = args.config.endswith(".json") and not is_run_config(Path(args.config).expanduser())
    config = imported_config(args) if is_foreign else config_from(args)
    if args.hlo and not args.compile:
        raise ConfigError("--hlo needs --compile.")
    if args.hlo and (args.hlo.is_dir() or not args.hlo.parent.is_dir()):
        raise ConfigError(f"--hlo ({args.hlo}) must name a file in a folder that exists.")

    from jaxlm.data.sampling.completion import complete_config
    from jaxlm.plan.hardware import named_hardware
    from jaxlm.plan.summary import summarise
    from jaxlm.plan.text import as_text
    from jaxlm.pretrained.source_settings import with_source
    from jaxlm.pretrained.teacher import with_teacher

    hardware = named_hardware(args.hardware, args.memory_gib, args.peak_tflops, args.gpus_per_host, args.network_gbps)
    summary_of = functools.partial(
        summarise, devices=args.devices, hardware=hardware, compiled=args.compile, searched=args.search, hlo=args.hlo
    )
    if config.train.branch_from:
        plan = plan_branch(config, summary_of)
        print(json.dumps(plan) if args.json else as_text(plan))
        return
    try:
        with messages_beside_output():
            config = with_source(config)
    except DataError as error:
        if not is_model_known(config):
            raise
        print(f"Warning: {error} This plan is for the config's own model.", file=sys.stderr)
    with messages_beside_output():
        config = with_teacher(config)
    try:
        config = complete_config(config)
    except DataError as error:
        if not (config.train.epochs and (config.model.vocab_size or config.model.image.classes)):
            raise
        print(
            f"Warning: {error} Without it train.epochs has no length, so this plan is for 1,000 steps.", file=sys.stderr
        )
        config = complete_config(replace(config, train=replace(config.train, epochs=None, steps=1000)))
    plan = summary_of(config)
    print(json.dumps(plan) if args.json else as_text(plan))
