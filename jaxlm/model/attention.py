"""The attention layer: its projections and positions, around a kernel or a user's variant."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool

from jaxlm.config.attention import BIASED_POSITIONS
from jaxlm.config.components import component_errors
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import ModelConfig
from jaxlm.model.layers import BRANCH_OUTPUT, Context, HiddenStates, Linear, Matrix, Norm
from jaxlm.model.params import Scheme
from jaxlm.ops.attention.biased import Bias, alibi_slopes
from jaxlm.ops.attention.context import across_context
from jaxlm.ops.attention.kernels import Keys, Queries, Window, attention_mask
from jaxlm.ops.dropout import DropoutSeed, HeadDropout, fold
from jaxlm.ops.rotary import rotate
from jaxlm.parallel.collectives import gather_tokens, local_shard, shard_start


class Attend:
    """The layer's own attention, with its kernel, mask, position bias and dropout. A variant is given one."""

    def __init__(self, layer: "Attention", context: Context, length: int) -> None:
        self._layer = layer
        self._context = context
        self._length = length
        self._was_called = False

    def __call__(self, q: Queries, k: Keys, v: Keys) -> Queries:
        self._was_called = True
        layer = self._layer
        context = self._context
        q, k, v = (x.astype(context.dtype) for x in (q, k, v))
        heads = q.shape[2]
        kernel: Any = context.kernel
        if layer.config.positions in BIASED_POSITIONS:
            kernel = functools.partial(kernel, bias=layer.bias(heads, q.dtype))
        dropout = layer.dropout(context.dropout_seed, heads)
        return across_context(kernel, q, k, v, context.segments, layer.window, dropout)

    @property
    def mask(self) -> Bool[Array, "#batch 1 seq seq"]:
        """Whether a query sees a key, for a variant that makes its own scores."""
        is_causal = objective_spec(self._layer.config).is_decoder
        return attention_mask(self._length, self._context.segments, self._layer.window, is_causal)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, window: Window) -> None:
        self.config = config
        self.window = window
        q_size = config.heads * config.head_dim
        kv_size = config.kv_heads * config.head_dim
        fused = Scheme(fan_out=q_size + 2 * kv_size)  # Megatron and NeoX draw the three as one matrix
        self.query = Linear(config.qkv_bias, fused, width=config.width, heads=q_size)
        self.key = Linear(config.qkv_bias, fused, width=config.width, heads=kv_size)
        self.value = Linear(config.qkv_bias, fused, width=config.width, heads=kv_size)
        self.out = Linear(config.attention_out_bias, BRANCH_OUTPUT, heads=q_size, width=config.width)

        kinds = dict.fromkeys(config.attention_norms or "", config.norm)
        kinds |= {"Q": "rms", "K": "rms"} if config.qk_norm else {}

        def norm(letter: str, **size: int) -> Any:
            return nnx.data(Norm(kinds[letter], config.norm_eps, **size) if letter in kinds else None)

        self.query_norm = norm("Q", head_dim=config.head_dim)
        self.key_norm = norm("K", head_dim=config.head_dim)
        self.out_norm = norm("P", heads=q_size)
        if config.positions == "relative_one_q":
            self.distance = Matrix(False, width=config.width, heads=q_size)
        self.variant: Any = nnx.data(None)  # from `components.attention`

    def __call__(self, x: HiddenStates, context: Context) -> HiddenStates:
        config = self.config
        x = gather_tokens(x.astype(context.dtype), context.sequence_parallel)
        by_head = (*x.shape[:2], -1, config.head_dim)
        q = with_positions(self.query(x).reshape(by_head), self.query_norm, context)
        x = lax.optimization_barrier(x)  # XLA then has cuBLAS add up all three of its gradients, and not just two
        k = with_positions(self.key(x).reshape(by_head), self.key_norm, context)
        v = self.value(x).reshape(by_head)
        if config.mup.base_head_dim:
            q *= (config.mup.base_head_dim / config.head_dim) ** 0.5
        attend = Attend(self, context, length=x.shape[1])
        y = attend(q, k, v) if self.variant is None else self.call_variant(q, k, v, attend)
        y = y.reshape(*x.shape[:2], -1)
        return self.out(y if self.out_norm is None else self.out_norm(y))

    def call_variant(self, q: Queries, k: Keys, v: Keys, attend: Attend) -> Queries:
        with component_errors("attention"):
            y = self.variant(q, k, v, attend)
            if getattr(y, "shape", None) != q.shape:
                found = getattr(y, "shape", type(y).__name__)
                raise TypeError(f"it must return an array of the queries' shape, {q.shape}, not {found}")
            if not attend._was_called and (self.config.positions in BIASED_POSITIONS or self.config.attention_dropout):
                key = "model.attention_dropout" if self.config.attention_dropout else "model.positions"
                raise TypeError(f"it never calls attend, which is what applies {key}. Call that, or change the key")
        return y.astype(q.dtype)

    def dropout(self, dropout_seed: DropoutSeed, heads: int) -> HeadDropout | None:
        rate = self.config.attention_dropout
        if dropout_seed is None or not rate:
            return None
        return HeadDropout(rate, fold(fold(dropout_seed, 0)[:, None], shard_start("heads", heads) + jnp.arange(heads)))

    def bias(self, heads: int, dtype: Any) -> Bias:
        """For the heads that this device attends with."""
        config = self.config
        if config.positions == "relative_one_q":
            bias = Bias(projection=self.distance.weight.get_value().reshape(config.width, heads, -1))
        else:
            size = config.heads * config.head_dim
            of_all = Bias(jnp.float32(alibi_slopes(config.heads))[None])
            if config.positions != "alibi":
                of_all = Bias(projection=jnp.eye(size, dtype=dtype).reshape(size, config.heads, -1))
            bias = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, shard_start("heads", heads), heads, 1), of_all)
        return jax.tree.map(lambda x: local_shard(x, "sequence"), bias)


def with_positions(x: Array, norm: Norm | None, context: Context) -> Array:
    x = x if norm is None else norm(x)
    return x if context.rotation is None else rotate(x, context.rotation)
