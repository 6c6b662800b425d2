"""Tokenize text, JSON, JSONL, CSV, Parquet, Arrow or chat files into Megatron's PREFIX.bin and PREFIX.idx.

If it is interrupted, the same command goes on from where it was.

Example:
  jaxlm prepare 'corpus/*.jsonl.zst' --tokenizer=openai-community/gpt2 --out=data/corpus
  jaxlm prepare s3://bucket/raw --tokenizer=openai-community/gpt2 --out=s3://bucket/corpus --shard=3/64
"""

import argparse
import functools
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxlm.base.errors import ConfigError, DataError, Interrupted
from jaxlm.base.secrets import HUB_CHOICE
from jaxlm.cli.flags import number
from jaxlm.monitor.signals import stop_requests

if TYPE_CHECKING:
    from jaxlm.data.reading import Reading
    from jaxlm.data.tokenize.encoding import Encoder


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, folder or glob, or the URL of one")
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
    parser.add_argument(
        "--shard", type=share, metavar="I/N", help="write shards, and do only share I (from 0) of N. 0/1 does them all"
    )
    parser.add_argument("--workers", type=number(int, 1), metavar="N", help="for --shard (default: one for each core)")


def share(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text} must be I/N with I from 0 to N - 1, such as 0/8 to 7/8")
    return int(found[1]), int(found[2])


def encoder_of(args: argparse.Namespace, reading: "Reading") -> "Encoder":
    tokenizer = reading.load_tokenizer(args.tokenizer, args.eod_token)
    return reading.encoder(
        tokenizer, args.text_field, args.chat_template, args.skip_bad_lines, args.split_special_tokens
    )


def specs_of(args: argparse.Namespace) -> list[str]:
    """A folder is meant as such here, even if an earlier output has the same name."""
    from jaxlm.data.remote.path import data_path

    def is_folder(spec: str) -> bool:
        return spec != "builtin" and not HUB_CHOICE.search(spec) and data_path(spec).is_dir()

    return [f"{spec}/" if is_folder(spec) else spec for spec in args.inputs]


def input_files(specs: list[str], prefix: Path) -> list[Path]:
    from jaxlm.data.formats.builtin import builtin_file
    from jaxlm.data.formats.files import find_files, is_output, taken_files
    from jaxlm.data.formats.names import holds_tokens, is_index
    from jaxlm.data.formats.splits import warn_if_held_out
    from jaxlm.data.remote.path import data_path

    def files_of(spec: str) -> list[Path]:
        return [builtin_file(None)] if spec == "builtin" else find_files(spec, output=prefix)

    wanted = [spec for spec in specs if HUB_CHOICE.search(spec) or not is_output(data_path(spec), prefix)]
    files = [file for spec in wanted for file in files_of(spec)]
    if not files:
        raise DataError(f"{specs[0]} is this command's own output. Give the raw files as its input.")
    if len(specs) > 1:  # as from a glob that the shell has expanded
        files = taken_files("the input", dict.fromkeys(files))
        warn_if_held_out("The input", [file.absolute() for file in files])
    if done := next(filter(holds_tokens, files), None):
        name = done.with_suffix("") if is_index(done) else done
        raise DataError(f"{done} is tokenized already. Train on it with --config.data.train={name}.")
    return files


def files_and_encoder(args: argparse.Namespace, prefix: Path) -> tuple[list[Path], "Encoder"]:
    from jaxlm.data.reading import CURRENT, reading_of
    from jaxlm.data.store.prepare import records_at

    specs = specs_of(args)
    for record in () if args.overwrite or args.split_special_tokens else records_at(prefix):
        if record.get("reading", 1) == 1:
            from jaxlm.data.format_1.preparation import released_files

            encoder = encoder_of(args, reading_of(record))
            files = released_files(specs, encoder, record)
            if files:
                return files, encoder
    return input_files(specs, prefix), encoder_of(args, CURRENT)


def sum_up(output: str, notes: Sequence[Mapping[str, Any]], is_chat: bool) -> None:
    from jaxlm.data.tokenize.notices import notices_in, summed

    tokens, learnt, documents, skipped = (
        sum(note[key] for note in notes) for key in ("tokens", "learnt_tokens", "documents", "skipped")
    )
    kind = f"conversations ({learnt:,} tokens are the assistant's)" if is_chat else "documents"
    print(f"{output} holds {tokens:,} tokens in {documents:,} {kind}.")
    if skipped:
        first = next(note["first_skipped"] for note in notes if note["skipped"])
        print(f"Skipped {skipped:,} bad records. The first: {first}.")
    for notice in notices_in(summed(note.get("notices", {}) for note in notes)):
        print(notice)


def write_pair(args: argparse.Namespace, prefix: Path) -> None:
    from jaxlm.data.store.manifest import PLAN, folder_of
    from jaxlm.data.store.prepare import prepare

    if args.workers:
        raise ConfigError("--workers needs --shard, since each worker writes shards of its own. Add --shard=0/1.")
    if (folder_of(prefix) / PLAN).exists():
        raise DataError(f"{folder_of(prefix)} holds shards. Add --shard, give another --out, or remove that folder.")
    files, encoder = files_and_encoder(args, prefix)
    label = args.inputs[0] if len(args.inputs) == 1 else "the input"
    note = prepare(files, encoder, prefix, label, args.overwrite)
    sum_up(f"{prefix}.bin", [note], note["chat"])


def write_share(args: argparse.Namespace, prefix: Path) -> None:
    from jaxlm.data.reading import CURRENT
    from jaxlm.data.store.indexed import beside
    from jaxlm.data.store.manifest import count_shards, folder_of, what_is_left
    from jaxlm.data.store.shares import Share, prepare_share

    folder = folder_of(prefix)
    if beside(prefix, ".idx").exists():
        raise DataError(f"{prefix}.idx exists, and shards would hide it. Give another --out, or remove that pair.")
    make_encoder = functools.partial(encoder_of, args, CURRENT)
    try:
        with stop_requests():  # as a container's first process, it would otherwise ignore SIGTERM
            files = input_files(specs_of(args), prefix)
            manifest = prepare_share(files, make_encoder, folder, Share(*args.shard), args.workers, args.overwrite)
    except Interrupted:
        print("The share was asked to stop. The same command goes on.", file=sys.stderr)
        raise
    if manifest is None:
        return print(f"Share {'/'.join(map(str, args.shard))} of {folder} is done. {what_is_left(folder)}")
    sum_up(f"{prefix}, in {count_shards(len(manifest['shards']))},", manifest["shards"], manifest["chat"])
    if not any(entry["documents"] for entry in manifest["shards"]):
        raise DataError("The input is empty: it holds no text.")


def run(args: argparse.Namespace) -> None:
    from jaxlm.data.formats.files import can_be_prefix
    from jaxlm.data.formats.names import SHARDS_SUFFIX
    from jaxlm.data.remote.path import data_path
    from jaxlm.data.remote.store import forget_listings
    from jaxlm.data.store.output import require_writable

    forget_listings()
    prefix = data_path(args.out)
    if args.out.endswith("/") or prefix.name == ".." or not can_be_prefix(prefix):
        raise DataError(
            f"--out ({args.out}) is a folder. Give the start of the files' names too, as in {prefix / 'corpus'}."
        )
    if prefix.suffix in (".bin", ".idx") or (args.shard and prefix.suffix == SHARDS_SUFFIX):
        prefix = prefix.with_suffix("")
    require_writable(prefix)
    (write_share if args.shard else write_pair)(args, prefix)
