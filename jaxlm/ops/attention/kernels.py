"""Grouped-query attention: the plain reference, cuDNN's fused kernel, and the choice of kernel."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxlm.base.errors import ConfigError
from jaxlm.config.attention import BIASED_POSITIONS, value_dim
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config, ModelConfig
from jaxlm.ops.attention import cudnn_calls, packed
from jaxlm.ops.attention.biased import CHUNK, biased_attention
from jaxlm.ops.attention.blocked import MASKED, blocked_attention
from jaxlm.ops.attention.cudnn_internals import cudnn
from jaxlm.ops.attention.cudnn_sinks import attention_with_sinks
from jaxlm.ops.attention.sinks import Sinks, softmax
from jaxlm.ops.dropout import HeadDropout, mask
from jaxlm.ops.scaling import soft_capped
from jaxlm.parallel.compiler import is_deterministic

AMPERE, HOPPER, BLACKWELL = 8.0, 9.0, 10.0  # compute capabilities

Queries = Float[Array, "batch seq heads dim"]
Keys = Float[Array, "batch seq kv_heads dim"]
Segments = Int[Array, "batch seq"] | None  # numbered 0, 1, 2 and so on along each row
Window = int | None  # how many tokens each sees, itself included
# A layer that has a `bias`, a `softcap` or `sinks` gives those by name.
Kernel = Callable[[Queries, Keys, Keys, Segments, Window, HeadDropout | None], Queries]


class CachingKernel:
    """Generation's. It keeps the keys and values that it is given. With None for the values, the keys serve as both."""


def numbered(ids: Int[Array, "batch seq"]) -> Segments:
    """A document is a run of equal ids, whatever their value."""
    return jnp.cumsum(jnp.diff(ids, prepend=ids[:, :1]) != 0, axis=1)


def same_segment(segments: Int[Array, "batch seq"]) -> Bool[Array, "batch 1 seq seq"]:
    return segments[:, None, :, None] == segments[:, None, None, :]


def attention_mask(length: int, segments: Segments, window: Window, causal: bool) -> Bool[Array, "#batch 1 seq seq"]:
    """Whether a query sees a key."""
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    visible = ((distance >= 0) | (not causal)) & (distance < (window or length))
    return visible[None, None] if segments is None else visible & same_segment(segments)


def reference_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    window: Window = None,
    dropout: HeadDropout | None = None,
    causal: bool = True,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Queries:
    _, length, heads, dim = q.shape
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) * dim**-0.5
    visible = attention_mask(length, segments, window, causal)
    weights = softmax(jnp.where(visible, soft_capped(scores, softcap), MASKED), sinks)
    if dropout:
        places = jnp.arange(length)
        weights *= mask(dropout.seeds[..., None, None], places[:, None], places, dropout.rate)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def cudnn_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    window: Window = None,
    dropout: HeadDropout | None = None,
    documents: int | None = 32,
    sinks: Sinks = None,
) -> Queries:
    """With no limit on a row's `documents`, they are kept apart by a mask."""
    assert dropout is None, "choose_kernel rules this out"
    again = functools.partial(cudnn_attention, window=window, documents=documents, sinks=sinks)
    length = q.shape[1]
    if length % 2:  # cuDNN trains only at even lengths; no real token can see one added at the end
        q, k, v, segments = jax.tree.map(lambda x: jnp.concatenate([x, x[:, -1:]], axis=1), (q, k, v, segments))
        return again(q, k, v, segments)[:, :length]
    missing = q.shape[-1] - v.shape[-1]
    if missing and not takes_narrow_values(q.shape[-1], v.shape[-1], has_documents=segments is not None):
        return again(q, k, jnp.pad(v, [(0, 0), (0, 0), (0, 0), (0, missing)]), segments)[..., :-missing]
    window = window if window and window < length else None
    visible = None
    if segments is not None:
        if documents and packed.is_supported():
            return packed.packed_attention(q, k, v, segments, documents, window, sinks)
        visible = same_segment(segments) & ~jnp.tri(length, k=-(window or length), dtype=bool)
        window = None
    if sinks is not None:
        return attention_with_sinks(q, k, v, sinks, visible, window)
    if missing:  # which JAX's public function refuses
        return cudnn_calls.forward(q, k, v, window)
    reach = (window - 1, 0) if window else None
    with cudnn_calls.constant_mask():
        return jax.nn.dot_product_attention(
            q, k, v, mask=visible, is_causal=True, local_window_size=reach, implementation="cudnn"
        )


def takes_narrow_values(head_dim: int, value_dim: int, has_documents: bool) -> bool:
    """cuDNN 9.11 has a kernel for DeepSeek's sizes. But JAX finds a document's values by its keys' offset."""
    return (head_dim, value_dim) == (192, 128) and not has_documents and cudnn.check_cudnn_version() >= 91100


def cudnn_bidirectional(
    q: Queries, k: Keys, v: Keys, segments: Segments, window: Window = None, dropout: HeadDropout | None = None
) -> Queries:
    """Segment 0 is the tokens, and any other is padding."""
    assert dropout is None and window is None, "the config's checks rule these out"
    batch, length = q.shape[:2]
    lengths = jnp.full(batch, length, jnp.int32) if segments is None else (segments == 0).sum(1, dtype=jnp.int32)
    is_real = (jnp.arange(length + length % 2) < lengths[:, None])[..., None, None]
    # cuDNN promises nothing of the padding's rows, in either pass.
    q, k, v = (jnp.where(is_real, jnp.pad(x, [(0, 0), (0, length % 2), (0, 0), (0, 0)]), 0) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return jnp.where(is_real, out, 0)[:, :length]


def cudnn_obstacle(model: ModelConfig, compute: str, platform: str, capability: float = HOPPER) -> str | None:
    """Why cuDNN cannot take this model. A compile without a GPU does not ask cuDNN, so we check here."""
    if platform != "gpu":
        return f"it needs a GPU, and the target is a {platform.upper()}"
    if compute == "float32":
        return "it needs precision.compute to be bfloat16 or float16"
    if capability < AMPERE:
        return f"it needs a GPU of compute capability {AMPERE} or later, and this one's is {capability}"
    widest = 256 if capability == HOPPER else 128
    is_exception = int(capability) == BLACKWELL and model.head_dim == 256  # it has a kernel for that one size
    if model.head_dim % 8 or (model.head_dim > widest and not is_exception):
        return f"on this GPU it needs model.head_dim ({model.head_dim}) to be a multiple of 8, and at most {widest}"
    if model.positions in BIASED_POSITIONS:
        return f"it cannot add the term that model.positions ({model.positions}) gives each score"
    if model.attention_softcap:
        return f"it cannot apply model.attention_softcap ({model.attention_softcap}) together with its masks"
    if model.attention_sinks and not objective_spec(model).is_decoder:
        return "it takes model.attention_sinks only in a decoder"
    if value_dim(model) > model.head_dim:
        return f"it needs model.mla.value_dim ({value_dim(model)}) to be at most model.head_dim ({model.head_dim})"
    if model.attention_dropout:  # JAX fixes its seed when compiling, so a resumed run would draw other masks
        return f"it needs model.attention_dropout ({model.attention_dropout}) to be 0"
    return None


def choose_kernel(model: ModelConfig, compute: str, platform: str, capability: float = HOPPER) -> str:
    obstacle = cudnn_obstacle(model, compute, platform, capability)
    if model.attention == "cudnn" and obstacle:
        raise ConfigError(f"model.attention is cudnn, but {obstacle}. Set model.attention to auto.")
    if model.attention == "auto":
        return "blocked" if obstacle else "cudnn"
    return model.attention


def make_kernel(config: Config, platform: str, capability: float) -> Kernel:
    model = config.model
    name = choose_kernel(model, config.precision.compute, platform, capability)
    causal = objective_spec(model).is_decoder
    if model.positions in BIASED_POSITIONS:  # the layer adds its bias
        return functools.partial(biased_attention, causal=causal, chunk=2**31 if name == "reference" else CHUNK)
    if name == "cudnn":
        # Deterministic and packed, cuDNN would ask for a whole row's scores for each place for a document.
        documents = None if is_deterministic(config.compiler) else model.documents_per_row
        return functools.partial(cudnn_attention, documents=documents) if causal else cudnn_bidirectional
    return functools.partial(blocked_attention if name == "blocked" else reference_attention, causal=causal)
