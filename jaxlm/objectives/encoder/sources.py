"""Opens a text encoder's data."""

from pathlib import Path

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.config.schema import Source
from jaxlm.data.formats.names import holds_tokens, is_flat
from jaxlm.data.remote.path import RemotePath
from jaxlm.data.sampling.sources import ExampleSources
from jaxlm.data.tokenize.tokenizer import Tokenizer

QUICK_TO_READ = 2**30  # bytes of local records that a plan checks


class TextEncoderSources(ExampleSources):
    def check_name(self, source: Source) -> None:
        self.find(source)

    def find(self, source: Source) -> list[Path]:
        files = super().find(source)
        if is_flat(files[0]):
            raise DataError(
                f"{files[0]} has tokens with no index, and {self.config.model.objective} needs one to find the "
                "documents. Give the text, or a .bin/.idx pair."
            )
        return files

    def readable_files(self, source: Source) -> list[Path]:
        files = [] if source.path == "builtin" else self.find(source)
        most = self.max_bytes if files and isinstance(files[0], RemotePath) else self.max_bytes and QUICK_TO_READ
        if most and sum(file.stat().st_size for file in files if not holds_tokens(file)) > most:
            raise DataError(f"{source.path} is too large to count quickly.")
        return files

    def tokenizer(self, source: Source) -> Tokenizer:
        tokenizer = self.any_tokenizer(strict=True)
        if tokenizer is None:
            raise ConfigError(
                f"{source.path} needs data.tokenizer, for the tokens that open and end a row. Add "
                "--config.data.tokenizer=google-bert/bert-base-uncased, or another."
            )
        if tokenizer.vocab_size > self.config.model.vocab_size:
            raise ConfigError(
                f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} tokens, and model.vocab_size is "
                f"{self.config.model.vocab_size:,}. Set that to None, or name the model's own tokenizer."
            )
        return tokenizer
