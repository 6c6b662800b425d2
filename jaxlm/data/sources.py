"""Opens the data that a config names, and fills in the settings that only the data can tell."""

import math
from dataclasses import replace
from pathlib import Path

from jaxlm.config.errors import ConfigError, DataError
from jaxlm.config.resolve import phases
from jaxlm.config.schema import Config
from jaxlm.data import builtin
from jaxlm.data.cache import tokenized
from jaxlm.data.corpus import Corpus
from jaxlm.data.files import find_files
from jaxlm.data.indexed import read_shard
from jaxlm.data.samples import Samples, Synthetic, Windows
from jaxlm.data.tokenizer import Tokenizer, load_tokenizer

SYNTHETIC_SAMPLES, SYNTHETIC_EVAL_SAMPLES = 2**48, 4096


def source_names(config: Config) -> list[str]:
    return list(dict.fromkeys(phase.source for phase in phases(config)))


def tokenizer_of(config: Config) -> Tokenizer | None:
    name = config.data.tokenizer or ("bytes" if "builtin" in (*source_names(config), config.data.eval) else None)
    return load_tokenizer(name, config.data.eod_token) if name else None


def open_corpus(config: Config, spec: str, workdir: Path | None) -> Corpus:
    files = [builtin.builtin_file(workdir)] if spec == "builtin" else find_files(spec)
    if spec != "builtin" and config.data.tokenizer is None:
        raise no_tokenizer(config, spec)
    tokenizer = load_tokenizer(config.data.tokenizer or "bytes", config.data.eod_token)
    prefix = tokenized(spec, files, tokenizer, None if spec == "builtin" else config.data.text_field)
    shard = read_shard(prefix)
    return Corpus(spec, prefix.parent.name, shard, 0, len(shard.tokens))


def no_tokenizer(config: Config, spec: str) -> ConfigError:
    known = {128_256: "marin-community/marin-tokenizer", 50_304: "allenai/OLMo-1B-hf"}
    suggestion = known.get(config.model.vocab_size, "openai-community/gpt2")
    return ConfigError(
        f"{spec} is raw text, and data.tokenizer is not set. Add --config.data.tokenizer={suggestion}, "
        "or another hub name, a tokenizer.json, or bytes."
    )


def split_of(config: Config, spec: str) -> str | None:
    """`builtin` always holds a part out, so that it can be named for both training and evaluation."""
    if spec == "builtin":
        return config.data.split or builtin.SPLIT
    return config.data.split if config.data.eval is None else None


def training_samples(config: Config, spec: str, workdir: Path | None) -> Samples:
    if spec == "synthetic":
        return Synthetic(config.data, config.model.vocab_size, (config.train.seed, 0), SYNTHETIC_SAMPLES)
    corpus, split = open_corpus(config, spec, workdir), split_of(config, spec)
    corpus = corpus.split(split)[0] if split else corpus
    if len(corpus) <= config.data.seq_len:
        raise DataError(
            f"{spec} is too short: it has {len(corpus)} tokens to train on, and one sequence takes "
            f"data.seq_len + 1 = {config.data.seq_len + 1}. Give more text, or lower data.seq_len."
        )
    return Windows(corpus, config.data, config.model.vocab_size, keep_remainder=False)


def held_out_samples(config: Config, workdir: Path | None) -> Samples | None:
    spec = config.data.eval or source_names(config)[0]
    if spec == "synthetic":
        return Synthetic(config.data, config.model.vocab_size, (config.train.seed, 1), SYNTHETIC_EVAL_SAMPLES)
    split = split_of(config, spec)
    if not (split or config.data.eval):
        return None
    corpus = open_corpus(config, spec, workdir)
    corpus = corpus.split(split)[1] if split else corpus
    if len(corpus) < 2 and config.data.eval:
        raise DataError(f"{spec} is too short to evaluate on: it has {len(corpus)} tokens. Give more text.")
    return Windows(corpus, config.data, config.model.vocab_size, keep_remainder=True) if len(corpus) > 1 else None


def with_vocabulary(config: Config) -> Config:
    if config.model.vocab_size is not None:
        return config
    tokenizer = tokenizer_of(config)
    if tokenizer is None:
        raise ConfigError(
            "model.vocab_size is None, and there is no data.tokenizer to take it from. Set data.tokenizer to bytes "
            "or a hub name such as openai-community/gpt2, or set model.vocab_size."
        )
    return replace(config, model=replace(config.model, vocab_size=tokenizer.vocab_size))


def completed(config: Config, workdir: Path | None = None) -> Config:
    """With its vocabulary and its length in steps. It reads the tokenizer, and the data, only if it must."""
    config = with_vocabulary(config)
    if config.train.steps is not None:
        return config
    assert config.train.epochs is not None
    if config.data.train == "synthetic":
        raise ConfigError("train.epochs cannot measure synthetic data, which has no end. Set train.steps.")
    samples = round(config.train.epochs * len(training_samples(config, config.data.train, workdir)))
    return replace(config, train=replace(config.train, steps=max(math.ceil(samples / config.train.global_batch), 1)))
