"""Opens documents, with their titles."""

from dataclasses import replace

from jaxlm.base.errors import DataError, is_transient
from jaxlm.config.schema import Source
from jaxlm.config.sources import MAIN
from jaxlm.data.formats.names import TEXT_SUFFIXES, holds_tokens, kind_suffix
from jaxlm.data.formats.tfrecord import is_tfrecord
from jaxlm.data.sampling.examples import Examples
from jaxlm.data.store.corpus import Corpus
from jaxlm.objectives.encoder.sources import TextEncoderSources
from jaxlm.objectives.retrieval.cloze import ClozeBlocks


class ClozeSources(TextEncoderSources):
    def examples(self, source: Source, held_out: bool) -> Examples:
        files = self.readable_files(source)
        if files and is_tfrecord(files[0]):
            raise DataError(f"{source.path} holds TFRecords, which only masked_lm reads. Give titled documents.")
        corpus = self.part(source, held_out)
        tokenizer = self.tokenizer(source)
        return ClozeBlocks(self.config, corpus, self.form(corpus), tokenizer, self.titles(source))

    def titles(self, source: Source) -> Corpus | list[str]:
        """A text file's is its name, and a record's is its field `title`."""
        files = self.files(source)
        named = self.config.data.cloze.titles
        if named and source.name == MAIN:
            return self.corpus(Source("titles", named))
        if holds_tokens(files[0]) or source.path == "builtin":
            return []
        has_records = self.corpus(source).shards[0].documents > len(files)  # JSONL may be named .txt
        if not has_records and all(kind_suffix(file) in TEXT_SUFFIXES for file in files):
            return [file.name.partition(".")[0].replace("_", " ") for file in files if file.stat().st_size]
        try:
            return self.corpus(replace(source, text_field="title"))
        except DataError as error:
            if is_transient(error):
                raise
            problem = str(error).partition(" Name one")[0]
            raise DataError(f"{problem} retrieval needs a title in each record, or text files.") from None
