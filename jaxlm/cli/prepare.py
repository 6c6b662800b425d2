"""Tokenize text, JSON, JSONL, Parquet or chat files into Megatron's PREFIX.bin and PREFIX.idx.

If it is interrupted, the same command goes on from where it was.

Example:
  jaxlm prepare 'corpus/*.jsonl.zst' --tokenizer=openai-community/gpt2 --out=data/corpus
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from jaxlm.base.errors import DataError

if TYPE_CHECKING:
    from jaxlm.data.tokenize.encoding import Encoder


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
    parser.add_argument(
        "--split_special_tokens", action="store_true", help="read a special token that the text spells out as text"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an output that was made from other input")


def files_and_encoder(args: argparse.Namespace, prefix: Path) -> tuple[list[Path], "Encoder"]:
    from jaxlm.data.formats.builtin import builtin_file
    from jaxlm.data.formats.files import find_files, taken_files
    from jaxlm.data.formats.splits import warn_if_held_out
    from jaxlm.data.reading import CURRENT, Reading, reading_of
    from jaxlm.data.store.prepare import records_at

    def encoder_of(reading: Reading) -> "Encoder":
        tokenizer = reading.load_tokenizer(args.tokenizer, args.eod_token)
        return reading.encoder(
            tokenizer, args.text_field, args.chat_template, args.skip_bad_lines, args.split_special_tokens
        )

    # A folder is meant as such here, even if an earlier output has the same name.
    specs = [f"{spec}/" if spec != "builtin" and Path(spec).is_dir() else spec for spec in args.inputs]
    for record in () if args.overwrite or args.split_special_tokens else records_at(prefix):
        if record.get("reading", 1) == 1:
            from jaxlm.data.format_1.preparation import released_files

            encoder = encoder_of(reading_of(record))
            files = released_files(specs, encoder, record)
            if files:
                return files, encoder
    files = [file for spec in specs for file in ([builtin_file(None)] if spec == "builtin" else find_files(spec))]
    if len(specs) > 1:  # as from a glob that the shell has expanded
        files = taken_files("the input", dict.fromkeys(files))
        warn_if_held_out("The input", [file.absolute() for file in files])
    return files, encoder_of(CURRENT)


def run(args: argparse.Namespace) -> None:
    from jaxlm.data.formats.names import holds_tokens, is_index
    from jaxlm.data.store.prepare import prepare
    from jaxlm.data.tokenize.notices import notices_in

    prefix = Path(args.out).expanduser()
    if args.out.endswith("/") or prefix.name in ("", ".."):
        raise DataError(
            f"--out ({args.out}) is a folder. Give the start of the files' names too, as in {prefix / 'corpus'}."
        )
    prefix = prefix.with_suffix("") if prefix.suffix in (".bin", ".idx") else prefix
    files, encoder = files_and_encoder(args, prefix)
    if done := next(filter(holds_tokens, files), None):
        name = done.with_suffix("") if is_index(done) else done
        raise DataError(f"{done} is tokenized already. Train on it with --config.data.train={name}.")
    manifest = prepare(
        files, encoder, prefix, label=args.inputs[0] if len(args.inputs) == 1 else "the input", overwrite=args.overwrite
    )
    kind = (
        f"conversations ({manifest['learnt_tokens']:,} tokens are the assistant's)" if manifest["chat"] else "documents"
    )
    print(f"{prefix}.bin holds {manifest['tokens']:,} tokens in {manifest['documents']:,} {kind}.")
    if manifest["skipped"]:
        print(f"Skipped {manifest['skipped']:,} bad records. The first: {manifest['first_skipped']}.")
    for notice in notices_in(manifest.get("notices", {})):
        print(notice)
