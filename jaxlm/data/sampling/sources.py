"""Opens the data that a config names."""

import abc
import contextlib
import functools
import itertools
import pkgutil
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from jaxlm.base.errors import ConfigError, DataError, some
from jaxlm.base.hub import at_commit
from jaxlm.base.log import warn_once
from jaxlm.base.secrets import URL
from jaxlm.base.threads import map_on_threads
from jaxlm.config.objectives import Field, objective_spec, user_objective
from jaxlm.config.schema import Config, Source
from jaxlm.config.sources import HeldOutSource, eval_sources, key_of, opened_sources, training_sources, uses_builtin
from jaxlm.data.formats import builtin
from jaxlm.data.formats.names import holds_tokens, is_flat
from jaxlm.data.reading import CURRENT, Reading
from jaxlm.data.remote.store import forget_listings
from jaxlm.data.sampling.examples import Examples, RandomExamples
from jaxlm.data.sampling.growth import Generation, Grown
from jaxlm.data.sampling.packing import PackedConversations
from jaxlm.data.sampling.samples import Form, Samples, Synthetic, Windows, check_some, warn_if_no_end_token
from jaxlm.data.store.cache import open_cached
from jaxlm.data.store.corpus import Corpus
from jaxlm.data.store.indexed import Shard
from jaxlm.data.store.opening import note_on, open_shards
from jaxlm.data.tokenize.encoding import Encoder
from jaxlm.data.tokenize.no_tokenizer import NoTokenizer, is_tokenized
from jaxlm.data.tokenize.notices import notices_in, summed
from jaxlm.data.tokenize.tokenizer import Tokenizer, vocab_fingerprints

Result = TypeVar("Result")

SYNTHETIC_SAMPLES, SYNTHETIC_EVAL_SAMPLES = 2**48, 4096
SOURCES_AT_ONCE = 16
RECORDED_FILES = 1000  # for each source
NEED_DOCUMENT_ENDS = ("isolate_documents", "reset_positions", "mask_eod_loss")
SUGGESTED_TOKENIZERS = {128_256: "marin-community/marin-tokenizer", 50_304: "allenai/OLMo-1B-hf"}


def cut_into_samples(corpus: Corpus, form: Form, keep_remainder: bool = False) -> Windows | PackedConversations:
    return PackedConversations(corpus, form) if corpus.is_chat else Windows(corpus, form, keep_remainder)


class Sources:
    """A run's corpora, each opened once. `max_bytes` limits the raw text that may be tokenized for them."""

    def __init__(
        self, config: Config, workdir: Path | None = None, max_bytes: int | None = None, reading: Reading = CURRENT
    ) -> None:
        forget_listings()
        self.config = config
        self.workdir = workdir
        self.max_bytes = max_bytes
        self.reading = reading
        self.found: dict[tuple[str, bool], list[Path]] = {}  # by path, and by whether it is named for evaluation
        self.corpora: dict[tuple[tuple[str, str | None], bool], Corpus] = {}
        self.adding = threading.Lock()  # to `corpora`
        self.added: dict[tuple[str, str | None], Sequence[Generation]] = {}  # to a training source, since the run began

    def config_tokenizer(self) -> Tokenizer | None:
        name = self.config.data.tokenizer or ("bytes" if uses_builtin(self.config) else None)
        return self.reading.load_tokenizer(name, self.config.data.eod_token) if name else None

    def vocab_size(self) -> int | None:
        """That of the data, which the model may have padded."""
        tokenizer = self.config_tokenizer()
        return tokenizer.vocab_size if tokenizer else self.config.model.vocab_size

    def config_with_outputs(self) -> Config:
        """With the size of the vocabulary."""
        config = self.config
        if config.model.vocab_size is not None:
            return config
        tokenizer = self.config_tokenizer()
        source = training_sources(config)[0]
        size = tokenizer.vocab_size if tokenizer else None
        if size is None and source.path != "synthetic":
            size = note_on(self.files(source)[0]).get("vocab_size")
        if size is None:
            raise ConfigError(
                "model.vocab_size is None, and there is no data.tokenizer to take it from. Set data.tokenizer to bytes "
                "or a hub name such as openai-community/gpt2, or set model.vocab_size."
            )
        return replace(config, model=replace(config.model, vocab_size=size))

    def check_names(self) -> None:
        """Finds a missing file before any other is tokenized."""
        named = [source for source in opened_sources(self.config) if source.path not in ("builtin", "synthetic")]
        self.for_each(self.check_name, named)
        self.warn_if_evaluated_on_training_files()

    def for_each(self, work: Callable[[Source], Result], sources: Sequence[Source]) -> list[Result]:
        """Side by side where all lie in stores, since each takes many round trips. A hub's commit is found once."""
        urls = [URL.match(source.path) for source in sources]
        in_stores = all(url and url[1].lower() not in ("hf", "file") for url in urls)
        return map_on_threads(work, sources, SOURCES_AT_ONCE if in_stores else 1)

    def open_all(self) -> None:
        """The training corpora. Raw files go one after another, since tokenizing takes all the cores."""
        real = [source for source in training_sources(self.config) if source.path != "synthetic"]
        self.for_each(self.corpus, [source for source in real if holds_tokens(self.files(source)[0])])
        for source in real:
            self.corpus(source)

    def all_training(self) -> dict[str, Samples]:
        sources = training_sources(self.config)
        self.open_all()
        return dict(zip((source.name for source in sources), self.for_each(self.training, sources), strict=True))

    def warn_if_evaluated_on_training_files(self) -> None:
        trained = {file for (_, held_out), files in self.found.items() if not held_out for file in files}
        for (path, held_out), files in self.found.items():
            both = [str(file) for file in files if held_out and file in trained]
            if both:
                warn_once(
                    f"{path} is evaluated on, but is not held out: training also reads {some(both, 4)}. "
                    "Name other files, or name none and set data.split."
                )

    def check_name(self, source: Source) -> None:
        self.files(source)

    def find(self, source: Source) -> list[Path]:
        key = (source.path, isinstance(source, HeldOutSource))
        if key not in self.found:
            self.found[key] = self.reading.find_files(*key)
        return self.found[key]

    def files_record(self) -> list[dict[str, Any]]:
        """For `run.json`: the files that each path gave."""
        return [
            dict(path=path, held_out=held_out, count=len(files), files=list(map(str, files[:RECORDED_FILES])))
            for (path, held_out), files in self.found.items()
        ]

    def files(self, source: Source) -> list[Path]:
        if source.path == "builtin":
            return [builtin.builtin_file(self.workdir)]
        files = self.find(source)
        if self.config.data.tokenizer is None and not is_tokenized(files[0], source.text_field):
            suggestion = SUGGESTED_TOKENIZERS.get(self.config.model.vocab_size, "openai-community/gpt2")
            raise ConfigError(
                f"{source.path} is raw text, and data.tokenizer is not set. Add --config.data.tokenizer={suggestion}, "
                "or another hub name, a tokenizer.json, or bytes."
            )
        if is_flat(files[0]):
            self.check_needs_no_index(files[0])
        return files

    def check_needs_no_index(self, file: Path) -> None:
        data = self.config.data
        if data.order != "jaxlm":
            raise ConfigError(
                f"data.order ({data.order}) shuffles the documents of an index, and {file} has none. Set it to jaxlm."
            )
        needing_ends = [f"data.{key}" for key in NEED_DOCUMENT_ENDS if getattr(data, key)]
        if needing_ends and self.config_tokenizer() is None:
            raise ConfigError(
                f"{needing_ends[0]} needs the ends of documents, and in {file} only the end token marks them. "
                "Set data.tokenizer to the one that made the file, such as openai-community/gpt2."
            )

    def corpus(self, source: Source) -> Corpus:
        key = (key_of(source), isinstance(source, HeldOutSource))
        if key not in self.corpora:
            files = self.files(source)
            data = self.config.data
            if holds_tokens(files[0]):
                shards = open_shards(files, self.vocab_size(), only_to_count=self.max_bytes is not None)
                if data.chat_template and shards[0].mask is not None:
                    warn_once(f"{source.path} is rendered already, so data.chat_template does not apply to it.")
            else:
                tokenizer = self.config_tokenizer() or NoTokenizer(self.config.model.vocab_size)
                shards = [open_cached(source.path, files, self.encoder(tokenizer, source), self.max_bytes)]
            with self.adding:
                self.check_agreement(source, shards)
                self.corpora[key] = Corpus.whole(source.path, shards)
            for notice in notices_in(summed(shard.manifest.get("notices", {}) for shard in shards)):
                warn_once(f"{source.path}: {notice}")
        return self.corpora[key]

    def encoder(self, tokenizer: Tokenizer, source: Source) -> Encoder:
        data = self.config.data
        field = None if source.path == "builtin" else source.text_field
        return self.reading.encoder(
            tokenizer, field, data.chat_template, data.skip_bad_lines, data.split_special_tokens
        )

    def check_agreement(self, source: Source, shards: list[Shard]) -> None:
        if len({shard.mask is None for shard in shards}) > 1:
            raise DataError(
                f"{source.path} holds both conversations and plain text. Give each as a source in data.mixture."
            )
        earlier = (
            shard for corpus in self.corpora.values() for shard in corpus.shards if shard.manifest.get("tokenizer")
        )
        noted = [shard for shard in (*shards, *itertools.islice(earlier, 1)) if shard.manifest.get("tokenizer")]
        tokenizer = self.config_tokenizer()
        for shard in noted:
            made_by = f"{shard.prefix}.bin was made by another tokenizer ({shard.manifest['tokenizer']})"
            if tokenizer and shard.manifest["vocab_fingerprint"] not in vocab_fingerprints(tokenizer):
                raise DataError(
                    f"{made_by} than data.tokenizer ({tokenizer.name}). "
                    f"Set that to {shard.manifest['tokenizer']}, or prepare the data again."
                )
            if not tokenizer and shard.manifest["vocab_fingerprint"] != noted[0].manifest["vocab_fingerprint"]:
                raise DataError(
                    f"{made_by} than {noted[0].prefix}.bin ({noted[0].manifest['tokenizer']}). Prepare both with one."
                )

    def any_tokenizer(self, strict: bool = False) -> Tokenizer | None:
        """The config's, or else the one that the prepared data names, if that can be had."""
        notes = (shard.manifest for corpus in self.corpora.values() for shard in corpus.shards if shard.manifest)
        names = (at_commit(note["tokenizer"], note.get("tokenizer_commit")) for note in notes if note["tokenizer"])
        with contextlib.suppress(*() if strict else (ConfigError, DataError)):
            return self.config_tokenizer() or next((self.reading.load_tokenizer(name, None) for name in names), None)
        return None

    @functools.cached_property
    def has_segments(self) -> bool:
        """One kind of batch serves the whole run, so that its stages share one compiled step."""
        real = (source for source in training_sources(self.config) if source.path != "synthetic")
        return self.config.data.isolate_documents or any(self.corpus(source).is_chat for source in real)

    def form(self, corpus: Corpus | None) -> Form:
        config = self.config
        tokenizer = self.config_tokenizer() if corpus else None
        manifest = corpus.shards[0].manifest if corpus else {}
        eod = manifest.get("eod", tokenizer.eod if tokenizer else None)
        segments = self.has_segments or bool(corpus and corpus.is_chat)
        return Form(config.data, config.model.vocab_size, segments, eod, tokenizer.vocab_size if tokenizer else None)

    def split_of(self, source: Source) -> str | None:
        """`builtin` always holds a part out, so that it can be named for both training and evaluation."""
        data = self.config.data
        own_eval = [held_out.name for held_out in eval_sources(self.config)]
        if source.path == "builtin":
            return data.split or builtin.SPLIT
        return None if data.eval or data.eval_sets or source.name in own_eval else data.split

    def divide(self, source: Source, generations: Sequence[Generation]) -> None:
        """The first stands for the source from now on, so that `data.split` holds out what it always did."""
        self.corpora[key_of(source), False] = generations[0].corpus
        self.added[key_of(source)] = generations[1:]

    def part(self, source: Source, held_out: bool) -> Corpus:
        return self.part_of(source, self.corpus(source), held_out)

    def part_of(self, source: Source, corpus: Corpus, held_out: bool) -> Corpus:
        split = self.split_of(source)
        return corpus.split(split, self.config.data.order)[held_out] if split else corpus

    def samples(self, source: Source, held_out: bool) -> Samples:
        if source.path == "synthetic":
            count = SYNTHETIC_EVAL_SAMPLES if held_out else SYNTHETIC_SAMPLES
            return Synthetic(self.form(None), (self.config.train.seed, held_out), count)
        corpus = self.part(source, held_out)
        form = self.form(self.corpus(source))
        samples = cut_into_samples(corpus, form, keep_remainder=held_out)
        check_some(corpus, form)
        if any(getattr(self.config.data, key) for key in NEED_DOCUMENT_ENDS) and is_flat(self.files(source)[0]):
            warn_if_no_end_token(corpus, form)
        added = () if held_out else self.added.get(key_of(source))
        if not (added and samples):
            return samples
        check_some(Corpus.whole(source.path, [shard for each in added for shard in each.corpus.shards]), form)
        return Grown([samples, *(cut_into_samples(each.corpus, form) for each in added)], added)

    def training(self, source: Source) -> Samples:
        samples = self.samples(source, held_out=False)
        length = self.config.data.seq_len
        if isinstance(samples, PackedConversations) and not samples:
            raise DataError(
                f"No conversation in {source.path} reaches the assistant within data.seq_len ({length}). Raise it."
            )
        if not samples:
            raise DataError(
                f"{source.path} is too short: it has {len(self.part(source, False))} tokens to train on, and one "
                f"sequence takes data.seq_len + 1 = {length + 1}. Give more text, or lower data.seq_len."
            )
        return samples

    def held_out(self) -> dict[str, Samples]:
        named = {source: self.samples(source, held_out=True) for source in eval_sources(self.config)}
        empty = next((source for source, samples in named.items() if not samples), None)
        if empty:
            raise DataError(f"{empty.path} is too short to evaluate on: it has nothing to predict. Give more.")
        sets: dict[str, Samples] = {source.name: samples for source, samples in named.items()}
        trained = () if self.config.data.eval or self.config.data.eval_sets else training_sources(self.config)
        split = [s for s in trained if s.name not in sets and (s.path == "synthetic" or self.split_of(s))]
        parts = self.for_each(functools.partial(self.samples, held_out=True), split)
        sets.update(zip((source.name for source in split), parts, strict=True))
        return {name: samples for name, samples in sets.items() if samples}


class ExampleSources(Sources, abc.ABC):
    """For an objective whose data comes as separate examples."""

    fields: dict[str, Field] | None = None  # None: those of the config's objective

    def for_each(self, work: Callable[[Source], Result], sources: Sequence[Source]) -> list[Result]:
        """A user's code need not be safe on threads."""
        return [work(source) for source in sources]

    def open_all(self) -> None:
        """Each is opened for its examples."""

    @abc.abstractmethod
    def examples(self, source: Source, held_out: bool) -> Examples: ...

    def samples(self, source: Source, held_out: bool) -> Examples:
        if source.path == "synthetic":
            return RandomExamples(self.config, SYNTHETIC_EVAL_SAMPLES if held_out else SYNTHETIC_SAMPLES, self.fields)
        return self.examples(source, held_out)

    def training(self, source: Source) -> Examples:
        examples = self.samples(source, held_out=False)
        if not examples:
            raise DataError(f"{source.path} gives no example to train on. {examples.remark}".strip() + " Give more.")
        return examples


def open_sources(
    config: Config, workdir: Path | None = None, max_bytes: int | None = None, reading: Reading = CURRENT
) -> Sources:
    has_own_examples = config.components.objective and user_objective(config).examples
    name = "jaxlm.data.sampling.user_examples:UserSources" if has_own_examples else objective_spec(config).sources
    return pkgutil.resolve_name(name)(config, workdir, max_bytes, reading)
