"""Encode passages with a retriever, for jaxlm search.

Example:
  jaxlm index --model=runs/retriever --passages=psgs_w100.tsv --out=indexes/wikipedia
"""

import argparse
from pathlib import Path

from jaxlm.cli.flags import add_model_flags, messages_beside_output, number


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, "of matmuls and activations")
    parser.add_argument("--passages", required=True, metavar="FILE", help="DPR's TSV, CSV or JSONL")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, or an earlier index")
    parser.add_argument("--batch", type=number(int, 1), metavar="N", help="passages on each device at once")


def run(args: argparse.Namespace) -> None:
    from jaxlm.data.remote.path import data_path
    from jaxlm.objectives.retrieval.index import write_index
    from jaxlm.pretrained.open import open_model

    passages = data_path(args.passages)
    with messages_beside_output():
        saved = open_model(args.model, args.tokenizer)
        count = write_index(saved, passages, args.out.expanduser(), args.dtype, args.batch)
    print(f"Wrote an index of {count:,} passages to {args.out}.")
