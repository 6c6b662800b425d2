"""What a file's name says: its kind, and whether it only stands beside the data."""

import re
from pathlib import Path

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DATA_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".idx", ".bin", ".tfrecord", ".tfrecords", ".tf_record")
MANIFEST = "jaxlm-shards.json"  # of the folder that `jaxlm prepare --shard` writes
SHARDS_SUFFIX = ".shards"  # of that folder, after the prefix
CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
FLAT_SUFFIXES = (".bin", ".npy")
# These often stand beside the data, with labels or offsets. A folder gives the first kind, if it has nothing else.
LAST_RESORTS = (ARROW_SUFFIXES, (".npy",), CSV_SUFFIXES)
ARCHIVE_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
ARRAY_SUFFIXES = (".npy", ".npz", ".pth", ".bin", ".pkl", ".safetensors", ".h5")  # .pt may be Portuguese
REFUSED = {
    **dict.fromkeys(ARROW_SUFFIXES, "a compressed Arrow file. Decompress it"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet. Save it as CSV"),
    **dict.fromkeys(ARRAY_SUFFIXES, "a binary array, not text. Save tokens as an uncompressed .npy or .bin"),
}
SIDE_FILE = re.compile(
    r"""(readme|licen[cs]e|copying|dataset_infos?|metadata|manifest) (\.\w+)?
    | (?-i:(README|LICEN[CS]E|COPYING)([-_.].*)?|NOTICE|CITATION|CHANGELOG|CONTRIBUTING|CODE_OF_CONDUCT) \.(txt|md)
    | (readme[-_.]\w\w | licen[cs]e[-_.](apache|mit|bsd|[al]?gpl|cc|odc|data|code)([-_.\d].*)?) \.(txt|md)
    | (.*[-_.])? (checksums? | (md5|sha\d+)(sums?)?) (\.txt|\.json)?
    | (state|config|croissant|dataset_dict|tokenizer|tokenizer_config|special_tokens_map) \.json | requirements\.txt""",
    re.IGNORECASE | re.VERBOSE,
)


def unpacked(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in ARCHIVE_SUFFIXES else file


def kind_suffix(file: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return unpacked(file).suffix.lower()


def is_known(file: Path) -> bool:
    is_archive = unpacked(file) != file and kind_suffix(file) not in (".tar", *REFUSED)
    is_wikitext = file.name.lower().endswith((".raw", ".tokens")) and file.name.lower().startswith("wiki.")
    return is_archive or is_wikitext or kind_suffix(file) in (*DATA_SUFFIXES, ".mask", ".sums")


def rank_of(file: Path) -> int | None:
    """A folder gives its files of the lowest rank. None is for a file of no known kind."""
    suffix = kind_suffix(file) if kind_suffix(file) in CSV_SUFFIXES else file.suffix.lower()
    ranks = (rank for rank, suffixes in enumerate(LAST_RESORTS, 1) if suffix in suffixes)
    return next(ranks, 0 if is_known(file) else None)


def is_index(file: Path) -> bool:
    return file.suffix.lower() == ".idx"


def is_manifest(file: Path) -> bool:
    return file.name == MANIFEST


def is_flat(file: Path) -> bool:
    """Of a file that `find_files` gave, where a `.bin` has no index."""
    return file.suffix.lower() in FLAT_SUFFIXES


def holds_tokens(file: Path) -> bool:
    """Whether it is read in place, by `open_shards`."""
    return is_index(file) or is_flat(file) or is_manifest(file)


def is_leftover(file: Path) -> bool:
    """Megatron and NeoX leave the sample orders of their runs next to a pair, and DALI an index next to TFRecords."""
    record_index = file.suffix == ".index" and file.with_suffix(".tfrecord").exists()
    is_in_cache = "_indices/" in str(file) and file.match("cache/*_indices/*")  # a match alone is slow
    return record_index or is_in_cache or "_indexmap_" in file.name
