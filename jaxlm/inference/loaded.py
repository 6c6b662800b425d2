"""`jaxlm.load_model`: a saved model for use from Python. It changes no setting of the process."""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from jaxlm.base.errors import ConfigError, DataError, either
from jaxlm.base.log import warn_once
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.cluster.process import all_devices
from jaxlm.config.components import Components
from jaxlm.config.files import ConfigFile
from jaxlm.config.load import as_config_dict, read_components, read_config
from jaxlm.config.objectives import objective_spec
from jaxlm.data.formats.decoding import is_valid
from jaxlm.inference.activations import Activations, Rows
from jaxlm.inference.completion import Completion
from jaxlm.inference.engine import Engine, least_tensor_split
from jaxlm.inference.generation import Generator, sampling_for
from jaxlm.inference.prefix_tree import Request
from jaxlm.inference.saved import engine_on
from jaxlm.inference.scoring import Scorer, start_token
from jaxlm.pretrained.open import open_model, stored_config

Name = str | os.PathLike[str]
Tokens = ArrayLike | str | Sequence[str]

DTYPES = ("float32", "bfloat16", "float16")
# What the commands' messages name, and what stands for it here.
ARGUMENTS = {
    "--config=FILE": "load_model(..., components=FILE)",
    "--tokenizer=NAME": "load_model(..., tokenizer=NAME)",
    "A --prompt": "A prompt",
    "Leave out --chat": "Leave out chat=True",
}


@contextlib.contextmanager
def naming_arguments() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        error.args = (re.sub("|".join(ARGUMENTS), lambda match: ARGUMENTS[match[0]], str(error)),)
        raise


@naming_arguments()
def load_model(
    name: Name, dtype: Any = "float32", *, tokenizer: Name | None = None, components: Components | Name | None = None
) -> "Model":
    """Loads a run, a checkpoint, an average, a Hugging Face folder or a hub name onto this host's devices.

    `dtype` is that of the matmuls. `tokenizer` is for a model that was saved without one. A run with its own objective
    or layers needs `components`: the config file that defines them, or the `Components` themselves.
    """
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ConfigError(f"load_model takes the path or the hub name of a model, not {name!r}.")
    name = os.fspath(name)
    dtype = dtype_name(dtype)
    if isinstance(components, str | os.PathLike):
        file = ConfigFile(components)
        components = read_components(file, stored_config(name) or read_config(file, {}))
    if not isinstance(components, Components | None):
        raise ConfigError(f"components must be a config file or a jaxlm.Components, not {type(components).__name__}.")
    saved = open_model(name, os.fspath(tokenizer) if tokenizer else None, components=components)
    if objective_spec(saved.model).reads_images:
        raise ConfigError(f"{saved.name} reads images, and load_model is for text. jaxlm eval and export take it.")
    if tokenizer:
        saved.tokenizer()  # checks it before the weights are read
    devices = [device for device in all_devices() if device.process_index == jax.process_index()]
    tensor = least_tensor_split(saved.config, devices, jnp.dtype(dtype).itemsize)
    return Model(saved, engine_on(saved, dtype, devices[:tensor], tensor))


def dtype_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError):
        if dtype is not None and jnp.dtype(dtype).name in DTYPES:
            return jnp.dtype(dtype).name
    raise ConfigError(f"dtype must be {either(DTYPES)}, not {dtype!r}.")


class Model:
    """What `load_model` returns. Its arrays are NumPy's, in fp32. `config` holds the keys of the section `model`."""

    def __init__(self, saved: SavedModel, engine: Engine) -> None:
        # Without the checkpoint's open files, whose space a live run could otherwise not free.
        self._saved = replace(saved, weights=lambda: None)  # type: ignore[arg-type, return-value]
        self._engine = engine
        self._activations = Activations(engine)
        self._scorer = Scorer(engine)
        self._generator = Generator(engine)
        self.config: ConfigDict = as_config_dict(saved.config).model

    def __repr__(self) -> str:
        count = sum(math.prod(self._engine.layout.shapes[name]) for name in self._engine.weights)
        return f"<jaxlm model {self._saved.name}: {count:,} parameters, {self._engine.dtype}>"

    @naming_arguments()
    def encode(self, text: str) -> list[int]:
        """The ids that the model reads for a text, with any start token."""
        if not isinstance(text, str) or not is_valid(text):
            raise DataError(f"A text must be a string that UTF-8 can spell, not {text!r:.80}.")
        tokenizer = self._saved.tokenizer()
        before, after = tokenizer.frame
        end = () if objective_spec(self._saved.model).is_decoder else after
        return [*before, *tokenizer.encode([text])[0].tolist(), *end]

    @naming_arguments()
    def decode(self, ids: ArrayLike) -> str:
        """The text of one id, or of a row of them. Special tokens are spelt out."""
        row = np.atleast_1d(ids)
        if row.ndim > 1:
            raise DataError(f"decode takes one row of ids, and these have the shape {row.shape}.")
        return self._saved.tokenizer().decode(self._checked_ids(row), special=True) if row.size else ""

    def logits(self, tokens: Tokens) -> Float[np.ndarray, "batch length vocab"]:
        """For the token after each. `tokens` are rows of ids, all of one length, or a text, which is one row."""
        self._require_decoder("logits")
        return self._activations.logits(self._rows(tokens))

    def hidden_states(self, tokens: Tokens, layer: int = -1) -> Float[np.ndarray, "batch length width"]:
        """As transformers' `hidden_states[layer]`: 0 is the first block's input, and -1 follows the final norm."""
        layers = self._saved.model.layers
        check_number("layer", layer, numbers.Integral, -layers - 1, layers)
        return self._activations.hidden_states(self._rows(tokens), layer % (layers + 1))

    @overload
    def score(self, text: str, context: str = "") -> float: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, text: Sequence[str], context: str | Sequence[str] = "") -> list[float]: ...
    def score(self, text: str | Sequence[str], context: str | Sequence[str] = "") -> float | list[float]:
        """The log-probability of a text after its context, in nats. Several texts share a context, or each has one."""
        self._require_decoder("score")
        texts = as_texts("text", text)
        contexts = [context] * len(texts) if isinstance(context, str) else as_texts("context", context)
        if len(contexts) != len(texts):
            raise DataError(f"score has {len(texts)} texts and {len(contexts)} contexts. Give one, or one for each.")
        requests = [self._request(*pair) for pair in zip(contexts, texts, strict=True)]
        scores = [total for total, _ in self._scorer.score(requests)]
        return scores[0] if isinstance(text, str) else scores

    @naming_arguments()
    def generate(
        self,
        prompt: str | Sequence[str],
        max_tokens: int = 128,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        chat: bool = False,
    ) -> str | list[str]:
        """The continuation of a prompt, or of each of several. The arguments are the flags of `jaxlm generate`."""
        self._require_decoder("generate")
        check_number("max_tokens", max_tokens, numbers.Integral, 1, 2**20)
        check_number("seed", seed, numbers.Integral, 0, 2**32 - 1)
        check_number("temperature", temperature, numbers.Real | None, 0)
        check_number("top_k", top_k, numbers.Integral | None, 1)
        check_number("top_p", top_p, numbers.Real | None, 1e-9, 1)
        stops = as_texts("stop", stop)
        if "" in stops:
            raise ConfigError("A stop is empty. Give the text at which to stop.")
        completions = [Completion(self._saved, each, max_tokens, stops, chat) for each in as_texts("prompt", prompt)]

        def has_ended(number: int, ids: list[int]) -> bool:
            completions[number].update(ids)
            return completions[number].has_stopped

        prompts = [each.prompt for each in completions]
        limits = [each.limit for each in completions]
        sampling = sampling_for(self._saved.generation, temperature, top_k, top_p)
        self._generator.generate(prompts, limits, has_ended, sampling, seed)
        return completions[0].text if isinstance(prompt, str) else [each.text for each in completions]

    def _require_decoder(self, method: str) -> None:
        if not objective_spec(self._saved.model).is_decoder:
            raise ConfigError(
                f"{method} needs a causal_lm model, and {self._saved.name} is a {self._saved.model.objective} one. "
                "An encoder gives hidden_states, and jaxlm eval --data measures it."
            )

    def _request(self, context: str, text: str) -> Request:
        """The two are tokenized together, as in training. A token that spans both counts as the text's."""
        whole = self.encode(context + text)
        alone = self.encode(context)
        shared = next(count for count in range(len(alone), -1, -1) if whole[:count] == alone[:count])
        before = whole[:shared] or [start_token(self._saved.tokenizer())]
        self._checked_ids(np.array(before + whole[shared:]))
        self._check_length(len(before) + len(whole) - shared - 1)  # the last token is never read
        return before, whole[shared:]

    def _rows(self, tokens: Any) -> Rows:
        tokens = [tokens] if isinstance(tokens, str) else tokens
        if isinstance(tokens, list | tuple):
            tokens = [self.encode(row) if isinstance(row, str) else row for row in tokens]
            lengths = sorted({np.size(row) for row in tokens})
            if len(lengths) > 1:
                raise DataError(
                    f"The rows have from {lengths[0]} to {lengths[-1]} tokens, and must all have as many. Give them "
                    "one at a time."
                )
        rows = np.asarray(tokens)
        if rows.ndim != 2 or not rows.size:
            raise DataError(
                f"The tokens have the shape {rows.shape}, and need [batch, length] with at least one of each, as in "
                "[[1, 2, 3]]."
            )
        self._check_length(rows.shape[1])
        return self._checked_ids(rows)

    def _checked_ids(self, ids: np.ndarray) -> np.ndarray:
        size = self._saved.model.vocab_size
        if ids.dtype.kind not in "iu":
            raise DataError(f"Token ids must be whole numbers, and these are of type {ids.dtype}.")
        outside = ids[(ids < 0) | (ids >= size)]
        if outside.size:
            raise DataError(f"The id {outside[0]} is outside the vocabulary of {self._saved.name}: 0 to {size - 1}.")
        return ids.astype(np.int32)

    def _check_length(self, length: int) -> None:
        context = self._saved.model.max_positions
        if length > context and self._saved.model.positions == "learned":
            raise DataError(f"A row has {length:,} tokens, and the model's context is {context:,}. Shorten it.")
        if length > context:
            warn_once(f"A row passes the model's context of {context:,} tokens, after which its results may worsen.")


def as_texts(name: str, given: Any) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise DataError(f"{name} must be a string or a list of strings, not {given!r:.80}.")
    return texts


def check_number(name: str, value: Any, kind: Any, low: float, high: float = math.inf) -> None:
    if not isinstance(value, kind) or not (value is None or low <= value <= high):
        noun = "number" if isinstance(0.5, kind) else "whole number"
        bounds = f"from {low} " + (f"to {high}" if high < math.inf else "up")
        raise ConfigError(f"{name} must be a {noun} {bounds}, not {value!r}.")
