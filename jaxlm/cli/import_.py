"""Translate other frameworks' configs into one of ours, and account for each of their keys.

It reads GPT-NeoX, DeepSpeed, Megatron, NeMo, Graphcore's BERT, the staged optimizer's JSON and Hugging Face models.
Flags come first, then the sources, then their framework's defaults, and last the base config.

Example:
  jaxlm import pythia-70m.yml --devices=32 --config.model.vocab_size=50304 --out=pythia.py
  jaxlm import HuggingFaceTB/SmolLM2-135M ds_config.json --config=finetune --out=smollm2.py
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from jaxlm.base.errors import ConfigError, DataError, printable
from jaxlm.base.hub import is_local
from jaxlm.base.paths import write_whole
from jaxlm.cli.flags import number
from jaxlm.config.files import ConfigFile
from jaxlm.config.load import read_config
from jaxlm.config.tracking import parse_stated

SHOWN = 8  # of the keys that stop an import


def variable(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"(?s)([a-zA-Z_]\w*|[1-9]\d?)=(.*)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text} is not NAME=VALUE, such as LAYERS=24, or 1=7B for the first argument")
    return match[1], match[2]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a config file, a model's folder or a hub name")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.py", help="the config to write")
    parser.add_argument("--config", metavar="BASE", help="a config for all that the sources leave open")
    parser.add_argument("--devices", type=number(int, 1, 2**20), metavar="N", help="the number of GPUs")
    parser.add_argument("--recipe", metavar="NAME", help="one of the named recipes in Graphcore's YAML")
    parser.add_argument(
        "--env", action="append", default=[], type=variable, metavar="NAME=VALUE", help="a script's $NAME, or its $1"
    )
    parser.add_argument("--waive", action="append", default=[], metavar="KEY,...", help="go on without these keys")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print(json.dumps(report, default=vars))
    for each in report["keys"]:
        print(printable(f"{each['status']:<12}{each['key']}: {each['note']}"))
    for each in report["assumed"]:
        print(printable(f"{'assumed':<12}{each['key']} = {str(each['value'])[:200]}: {each['note']}"))
    for warning in report["warnings"]:
        print(printable(f"Warning: {warning}"), file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    from jaxlm.importers.combine import blocking, combine, value_of
    from jaxlm.importers.output import as_python
    from jaxlm.importers.sources import read_sources

    out = args.out.expanduser()
    if out.exists() and not args.overwrite:
        raise DataError(f"{out} exists. Give another --out, or add --overwrite.")
    if any(out.resolve() == Path(source).resolve() for source in args.sources):
        raise DataError(f"{out} is a source. Give another --out.")
    base_file = ConfigFile(args.config) if args.config else None
    base = parse_stated(read_config(base_file, {})) if base_file else None
    waived = [word for words in args.waive for word in words.split(",") if word]
    accounts = read_sources(args.sources, args.recipe, args.overrides, dict(args.env), waived)
    weights = (s for s in args.sources if not is_local(s) or Path(s).is_dir() or Path(s).name == "config.json")
    source = next(weights, None)
    if source and base and base.train.init_from:
        accounts[0].assume("train.init_from", source, "The base starts from weights, so these are the source's.")
    config, account = combine(accounts, base, args.overrides, args.devices)
    if base_file and base_file.has_components:
        account.warnings.append(f"Only the keys of {base_file.path} are taken. Copy its get_components to {out}.")
    stoppers = blocking(account, waived)
    if not stoppers:
        origin = ", ".join(Path(s).name if is_local(s) else s for s in args.sources)
        chosen = {*args.overrides}.union(*base.stated.layers if base and not account.states_model else ())
        stated = [key for key in chosen if config.train.init_from and key.startswith(("model.", "data.train"))]
        try:
            write_whole(out, as_python(config, origin, stated))
        except OSError as error:
            raise ConfigError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None

    keys = [{"key": note.key, "status": note.status, "note": note.note} for note in account.keys]
    assumed = [{"key": key, "value": value_of(config, key), "note": why} for key, why in account.assumed.items()]
    show({"keys": keys, "assumed": assumed, "warnings": account.warnings}, args.json)
    if stoppers:
        listed = "".join(f"\n  {line}" for line in stoppers[:SHOWN])
        if len(stoppers) > SHOWN:
            listed += "\n  and more"
        raise ConfigError(
            f"These keys would change the training, so nothing is written:{listed}\nTo go on without one, add "
            f"--waive=KEY."
        )
    if not args.json:
        hint = " It trains from scratch; to start from a model's weights, set train.init_from."
        print(f"Wrote {out}.{'' if config.train.init_from else hint}")
