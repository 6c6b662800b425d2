"""Generates with a KV cache. Prompts are padded on the left, so a batch grows at one place."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxlm.base.heartbeat import heartbeat
from jaxlm.base.log import warn_once
from jaxlm.inference.cache import Cache, CachedAttention, CacheSizes, cache_sizes
from jaxlm.inference.engine import Engine, longest_short_text, power_of_two
from jaxlm.inference.prefix_tree import Tokens
from jaxlm.model.params import Params
from jaxlm.ops.vocabulary import local_logits
from jaxlm.parallel.axes import DATA, TENSOR
from jaxlm.parallel.mesh import BATCH_SPEC

SPLIT_ON_BOTH = PartitionSpec(DATA, TENSOR)
SHORTEST_PROMPT, CACHE_STEP = 16, 64
MOST_ROWS, CACHE_BYTES = {"cpu": 16, "gpu": 64}, {"cpu": 2**30, "gpu": 2**33}  # for each replica
NEUTRAL_SETTINGS = dict(num_beams=1, no_repeat_ngram_size=0, min_length=0, min_new_tokens=0) | dict.fromkeys(
    ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "forced_eos_token_id")
)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0


def models_penalty(generation: Mapping[str, Any]) -> float:
    """Of the settings in a generation_config.json that change even greedy text, this is the one that we follow."""
    others = [key for key, usual in NEUTRAL_SETTINGS.items() if generation.get(key) not in (usual, None, [])]
    if others:
        warn_once(f"The model generates with {', '.join(others)}, which jaxlm does not apply. Its text may differ.")
    return float(generation.get("repetition_penalty") or 1)


def sampling_for(
    generation: Mapping[str, Any], temperature: float | None, top_k: int | None, top_p: float | None
) -> Sampling:
    """Greedy, unless one of the three is given."""
    temperature = float(bool(top_k or top_p)) if temperature is None else temperature
    return Sampling(temperature, top_k, top_p, models_penalty(generation))


def sample(logits: Array, sampling: Sampling, key: Array) -> Array:
    """Of one row. Top-p applies to what top-k leaves, as in transformers."""
    if not sampling.temperature:
        return logits.argmax()
    logits = (logits - logits.max()) / max(sampling.temperature, 1e-30)
    if sampling.top_k or sampling.top_p:
        best = lax.top_k(logits, min(sampling.top_k or len(logits), len(logits)))[0]
        chances = jax.nn.softmax(best)
        kept = jnp.cumsum(chances) - chances < (sampling.top_p or np.inf)
        logits = jnp.where(logits >= jnp.where(kept, best, jnp.inf).min(), logits, -jnp.inf)
    return jax.random.categorical(key, logits)


class Generator:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        specs = (SPLIT_ON_BOTH, BATCH_SPEC, BATCH_SPEC, PartitionSpec())
        self.mapped = engine.on_each_device(self.local, specs, SPLIT_ON_BOTH)
        self.step = jax.jit(self.next_tokens, static_argnums=0, donate_argnums=2)

    @functools.cached_property
    def cache_sizes(self) -> CacheSizes:
        return cache_sizes(self.engine)

    def empty_cache(self, rows: int, places: int) -> Cache:
        zeros = functools.partial(
            jnp.zeros, dtype=self.engine.dtype, device=NamedSharding(self.engine.mesh, SPLIT_ON_BOTH)
        )
        return [tuple(zeros((rows, heads, places, size)) for heads, size in call) for call in self.cache_sizes]

    def local(self, weights: Params, cache: Cache, tokens: Array, padding: Array, start: Array) -> tuple[Array, Cache]:
        """Reads `tokens` into the cache from place `start`, and gives the logits after the last."""
        kernel = CachedAttention(cache, padding, start)
        positions = jnp.maximum(start + jnp.arange(tokens.shape[1]) - padding[:, None], 0)
        hidden, head = self.engine.forward(weights, kernel, tokens, positions)
        return local_logits(hidden[:, -1], head, self.engine.config), kernel.updated

    def next_tokens(
        self, sampling: Sampling, weights: Params, cache: Cache, tokens: Array, rows: dict[str, Array], start: Array
    ) -> tuple[Array, Cache, dict[str, Array]]:
        """A row whose logits are not finite gets -1."""
        logits, cache = self.mapped(weights, cache, tokens, rows["padding"], start)
        logits = logits[:, : self.engine.config.vocab_size]
        penalty = sampling.repetition_penalty
        if penalty != 1:
            is_real = start + jnp.arange(tokens.shape[1]) >= rows["padding"][:, None]
            seen = jax.vmap(lambda seen, ids, real: seen.at[ids].max(real))(rows["seen"], tokens, is_real)
            logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
            rows = rows | {"seen": seen}

        def choose(logits: Array, seed: Array, number: Array, position: Array) -> Array:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number), position)
            return jnp.where(jnp.isfinite(logits).all(), sample(logits, sampling, key), -1)

        chosen = jax.vmap(choose)(logits, rows["seed"], rows["number"], start + tokens.shape[1] - rows["padding"])
        return self.engine.for_every_host(chosen[:, None].astype(jnp.int32)), cache, rows

    def columns(self, prompts: dict[int, Tokens], count: int, sampling: Sampling, seed: int) -> Iterator[list[int]]:
        """The next token of each prompt, `count` times. The cache is made again when a text's rotation changes."""
        limit = longest_short_text(self.engine.config)
        texts = {number: list(prompt) for number, prompt in prompts.items()}
        while count:
            until_change = [limit + 1 - len(text) for text in texts.values() if len(text) <= limit]
            stretch = int(min([count, *until_change]))
            for column in self.columns_from_one_cache(texts, stretch, sampling, seed):
                yield column
                for text, token in zip(texts.values(), column, strict=True):
                    text.append(token)
            count -= stretch

    def columns_from_one_cache(
        self, prompts: Mapping[int, Tokens], count: int, sampling: Sampling, seed: int
    ) -> Iterator[list[int]]:
        """Each is read while the one after it is being computed."""
        engine = self.engine
        model = self.engine.config
        size = power_of_two(-(-len(prompts) // engine.replicas)) * engine.replicas
        length = power_of_two(max(SHORTEST_PROMPT, *map(len, prompts.values())))
        padded = np.zeros((size, length), np.int32)
        numbers = np.zeros(size, np.int32)
        padding = np.zeros(size, np.int32)
        for row, (number, prompt) in enumerate(prompts.items()):
            padded[row, -len(prompt) :] = prompt
            numbers[row] = number
            padding[row] = length - len(prompt)
        seen = {"seen": np.zeros((size, model.vocab_size), bool)} if sampling.repetition_penalty != 1 else {}
        tokens, rows = engine.by_rows(
            (padded, dict(padding=padding, number=numbers, seed=np.full(size, seed, np.uint32), **seen))
        )
        cache = self.empty_cache(size, -(-(length + count) // CACHE_STEP) * CACHE_STEP)
        tokens, cache, rows = self.step(sampling, engine.weights, cache, tokens, rows, np.int32(0))
        for place in range(length, length + count):
            ready = tokens
            if place + 1 < length + count:
                tokens, cache, rows = self.step(sampling, engine.weights, cache, tokens, rows, np.int32(place))
            yield np.asarray(ready)[: len(prompts), 0].tolist()

    def generate(
        self,
        prompts: Sequence[Tokens],
        limits: Sequence[int],
        has_ended: Callable[[int, list[int]], bool],
        sampling: Sampling = Sampling(),
        seed: int = 0,
    ) -> list[list[int]]:
        """`has_ended` sees a prompt's number and its tokens so far, after each one.

        A prompt's draws depend on the seed and its number, and not on its batch.
        """
        engine = self.engine
        token_bytes = engine.dtype.itemsize * sum(heads * size for call in self.cache_sizes for heads, size in call)
        results: list[list[int]] = [[] for _ in prompts]
        waiting = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        while waiting:
            longest = len(prompts[waiting[0]])
            if longest + max(limits) > longest_short_text(engine.config):  # what it generates may become a prompt
                longest += max(limits)
            places = power_of_two(longest) + max(limits)
            row_bytes = max(token_bytes * places, 1)  # a model may have no attention
            rows = power_of_two(max(CACHE_BYTES[engine.platform] // row_bytes, 1) + 1) // 2
            size = min(rows, MOST_ROWS[engine.platform]) * engine.replicas
            batch = {number: prompts[number] for number in waiting[:size]}
            waiting = waiting[size:]
            running = set(batch)
            for column in self.columns(batch, max(limits[number] for number in batch), sampling, seed):
                heartbeat()
                for number, token in zip(batch, column, strict=True):
                    if number in running:
                        if token < 0:
                            raise engine.overflow()
                        results[number].append(token)
                        if has_ended(number, results[number]) or len(results[number]) == limits[number]:
                            running.remove(number)
                if not running:
                    break
        return results
