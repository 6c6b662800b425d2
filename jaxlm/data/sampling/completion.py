"""Fills in the settings that only the data can tell."""

from dataclasses import replace
from pathlib import Path

from jaxlm.base.errors import ConfigError
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config
from jaxlm.config.sources import training_sources
from jaxlm.data.reading import CURRENT, Reading
from jaxlm.data.sampling.sources import open_sources


def complete_config(config: Config, workdir: Path | None = None, reading: Reading = CURRENT) -> Config:
    """With its vocabulary and its length in steps. It reads the tokenizer, and the data, only if it must."""
    config = open_sources(config, reading=reading).config_with_outputs()
    if config.train.steps is not None:
        return config
    used = [source for source in training_sources(config) if source.weight]
    if config.train.epochs is None or any(source.path == "synthetic" for source in used):
        raise ConfigError("train.epochs cannot measure synthetic data, which has no end. Set train.steps.")
    sources = open_sources(config, workdir, reading=reading)
    samples = round(config.train.epochs * sum(len(sources.training(source)) for source in used))
    return resolve(replace(config, train=replace(config.train, epochs=None, samples=max(samples, 1))))
