"""The KV cache, and attention that reads and extends it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jaxlm.config.layer_kinds import has_attention
from jaxlm.inference.engine import Engine, KeysByHead, masked_attention
from jaxlm.ops.attention.kernels import CachingKernel, Keys, Queries, Window
from jaxlm.parallel.axes import TENSOR
from jaxlm.parallel.mesh import BATCH_SPEC

# For each call of attention: its keys and its values, or under MLA one array that is both.
Cache = list[tuple[KeysByHead, ...]]
CacheSizes = list[tuple[tuple[int, int], ...]]  # the heads of each of those arrays over all devices, and their size


class CachedAttention(CachingKernel):
    """For one forward pass, whose tokens go into the cache from place `start`."""

    def __init__(self, cache: Cache, padding: Int[Array, " batch"], start: Array) -> None:
        self.cache = cache
        self.padding = padding
        self.start = start
        self.updated = Cache()

    def __call__(
        self, q: Queries, k: Keys, v: Keys | None, _segments: Any, window: Window, _dropout: Any, **options: Any
    ) -> Queries:
        given = (k,) if v is None else (k, v)
        kept = tuple(
            lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), self.start, axis=2)
            for old, new in zip(self.cache[len(self.updated)], given, strict=True)
        )
        self.updated.append(kept)
        places = jnp.arange(kept[0].shape[2])

        def distance(queries: Array) -> Array:
            return (self.start + queries[:, None] - places)[None]

        def visible(queries: Array) -> Array:
            back = distance(queries)
            return (back >= 0) & (back < (window or len(places))) & (places >= self.padding[:, None, None])

        return masked_attention(q, kept[0], kept[-1], visible, distance, **options)


class SizeRecorder(CachingKernel):
    def __init__(self, tensor: int) -> None:
        self.tensor = tensor
        self.sizes = CacheSizes()

    def __call__(self, q: Queries, k: Keys, v: Keys | None, *_: Any, **__: Any) -> Queries:
        given = (k,) if v is None else (k, v)
        self.sizes.append(tuple((x.shape[2] * self.tensor, x.shape[3]) for x in given))
        return jnp.zeros((*q.shape[:-1], given[-1].shape[-1]), q.dtype)


def cache_sizes(engine: Engine) -> CacheSizes:
    config = engine.config
    tensor = engine.mesh.shape[TENSOR]
    if engine.model.config.components.change_the_model:  # a variant may attend several times, with any heads
        recorder = SizeRecorder(tensor)
        run = engine.on_each_device(
            lambda weights, x: engine.forward(weights, recorder, x, x)[0], [BATCH_SPEC], BATCH_SPEC
        )
        jax.eval_shape(run, engine.weights, np.zeros((engine.replicas, 1), np.int32))
        return recorder.sizes
    calls = sum(has_attention(config, layer) for layer in range(config.layers))
    if config.mla.kv_rank:  # every head reads the one vector, so each device of a tensor group has a copy
        return [((tensor, config.mla.kv_rank + config.mla.rope_dim),)] * calls
    return [((config.kv_heads, config.head_dim),) * 2] * calls
