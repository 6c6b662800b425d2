"""Write a model as a folder that transformers loads.

Example:
  jaxlm export --model=runs/quickstart --out=exports/quickstart --dtype=bfloat16
  jaxlm export --model=runs/lora --out=exports/adapter --adapter
"""

import argparse
from pathlib import Path

from jaxlm.cli.flags import add_components_flag, add_model_flags, messages_beside_output, model_from


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, "of the weights written")
    add_components_flag(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, or an earlier export")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: only its adapters, in PEFT's format")


def run(args: argparse.Namespace) -> None:
    import jax

    from jaxlm.hf.export import export
    from jaxlm.hf.peft.export import export_adapter

    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")  # a run may be using the GPUs
    with messages_beside_output():
        saved = model_from(args)
        if args.adapter:
            kind = f"an adapter for {export_adapter(saved, args.out, args.dtype)}"
        else:
            kind = f"a {export(saved, args.out, args.dtype)} model"
    print(f"Wrote {saved.name} to {args.out}, as {kind} in {args.dtype}.")
