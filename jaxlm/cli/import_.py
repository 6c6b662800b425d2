"""Write a config for a Hugging Face model, and account for each of its keys.

Flags come first, then the source, then transformers' defaults, and last the base config.

Example:
  jaxlm import HuggingFaceTB/SmolLM2-135M --out=smollm2.py --config.data.seq_len=2048
"""

import argparse
import json
import sys
from pathlib import Path

from jaxlm.config.errors import ConfigError, DataError
from jaxlm.config.hub import find_file, is_local, read_json
from jaxlm.config.load import load_config, override
from jaxlm.config.model import TRAINING_KEYS
from jaxlm.config.objectives import IMAGES
from jaxlm.config.parse import parse_section
from jaxlm.config.paths import write_whole
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config, ModelConfig
from jaxlm.importers.hugging_face import read_config
from jaxlm.importers.output import as_python

LONGEST_ASSUMED = 4096


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a hub name, a config.json or its folder")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.py", help="the config to write")
    parser.add_argument("--config", metavar="BASE", help="a config for all that the source leaves open")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    out = args.out.expanduser()
    if out.exists() and not args.overwrite:
        raise DataError(f"{out} exists. Give another --out, or add --overwrite.")
    if (file := find_file(args.source, "config.json", "model")) is None:
        raise DataError(f"{args.source} has no config.json. Give a hub name, a config.json or its folder.")
    model, account = read_config(read_json(file), file if is_local(args.source) else args.source)
    has_text = model.objective != IMAGES
    if has_text and (not is_local(args.source) or file.with_name("tokenizer.json").exists()):
        account.values["data.tokenizer"] = str(file.parent) if is_local(args.source) else args.source

    base = parse_section(Config, load_config(args.config)) if args.config else Config()
    if has_text and "data.seq_len" not in args.overrides:
        length = base.data.seq_len if args.config else min(model.max_positions, LONGEST_ASSUMED)
        account.assume("data.seq_len", length, "The source gives no length to train at.")
    if base.data.tokenizer and "data.tokenizer" not in account.values:
        account.assume("data.tokenizer", base.data.tokenizer, "The source has none, so this is the base's.")
    if base.train.init_from:
        account.assume("train.init_from", args.source, "The base starts from weights, so these are the source's.")
    # The source states the whole architecture, so the base keeps only its choices of how to train it.
    blank = {key: getattr(ModelConfig, key) for key in vars(model) if key not in TRAINING_KEYS}
    blank |= {key: vars(blank[key]) for key in ("rope_scaling", "moe", "image", "retriever")}
    config = override(override(override(base, {"model": blank}), account.values), args.overrides)
    try:
        resolve(config)
        write_whole(out, as_python(config, args.source))
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None

    assumed = [each for each in account.assumed if each["key"] not in args.overrides]
    if args.json:
        return print(json.dumps({"keys": account.keys, "assumed": assumed, "warnings": account.warnings}))
    for each in account.keys:
        print(f"{each['status']:<12}{each['key']}: {each['note']}")
    for each in assumed:
        print(f"{'assumed':<12}{each['key']} = {each['value']}: {each['note']}")
    for warning in account.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    hint = " It trains from scratch; to start from a model's weights, set train.init_from."
    print(f"Wrote {out}.{'' if config.train.init_from else hint}")
