"""Tokenize text, JSON, JSONL, Parquet or chat files into Megatron's PREFIX.bin and PREFIX.idx.

If it is interrupted, the same command goes on from where it was.

Example:
  jaxlm prepare 'corpus/*.jsonl.zst' --tokenizer=openai-community/gpt2 --out=data/corpus
"""

import argparse
from pathlib import Path

from jaxlm.base.errors import DataError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, folder or glob")
    parser.add_argument("--tokenizer", required=True, metavar="NAME", help="bytes, a hub name or a tokenizer.json")
    parser.add_argument("--out", required=True, metavar="PREFIX", help="the output's path, without .bin")
    parser.add_argument("--text_field", metavar="NAME", help="the field with the text (default: the obvious one)")
    parser.add_argument(
        "--eod_token", metavar="TOKEN", help="what ends a document (default: the tokenizer's end token)"
    )
    parser.add_argument("--chat_template", metavar="FILE", help="a Jinja template (default: the tokenizer's)")
    parser.add_argument("--skip_bad_lines", action="store_true", help="skip broken records, and count them")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that was made from other input")


def run(args: argparse.Namespace) -> None:
    from jaxlm.data.formats.builtin import builtin_file
    from jaxlm.data.formats.files import find_files, is_index, taken_files
    from jaxlm.data.store.prepare import prepare
    from jaxlm.data.tokenize.encoding import Encoder
    from jaxlm.data.tokenize.tokenizer import load_tokenizer

    # A folder is meant as such here, even if an earlier output has the same name.
    specs = [f"{spec}/" if spec != "builtin" and Path(spec).is_dir() else spec for spec in args.inputs]
    found = []
    for spec in specs:
        found += [builtin_file(None)] if spec == "builtin" else find_files(spec)
    files = taken_files("the input", dict.fromkeys(found)) if len(specs) > 1 else found
    prefix = Path(args.out).expanduser()
    if done := next(filter(is_index, files), None):
        raise DataError(f"{done} is tokenized already. Train on it with --config.data.train={done.with_suffix('')}.")
    if args.out.endswith("/") or prefix.name in ("", ".."):
        raise DataError(
            f"--out ({args.out}) is a folder. Give the start of the files' names too, as in {prefix / 'corpus'}."
        )
    prefix = prefix.with_suffix("") if prefix.suffix in (".bin", ".idx") else prefix
    encoder = Encoder(
        load_tokenizer(args.tokenizer, args.eod_token), args.text_field, args.chat_template, args.skip_bad_lines
    )
    manifest = prepare(
        files, encoder, prefix, label=args.inputs[0] if len(args.inputs) == 1 else "the input", overwrite=args.overwrite
    )
    kind = (
        f"conversations ({manifest['learnt_tokens']:,} tokens are the assistant's)" if manifest["chat"] else "documents"
    )
    print(f"{prefix}.bin holds {manifest['tokens']:,} tokens in {manifest['documents']:,} {kind}.")
    if manifest["skipped"]:
        print(f"Skipped {manifest['skipped']:,} bad records. The first: {manifest['first_skipped']}.")
