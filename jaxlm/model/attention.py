"""The attention layer: its projections and positions, around a kernel or a user's variant."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool

from jaxlm.config.attention import BIASED_POSITIONS, keys_of_the_kernel, value_dim
from jaxlm.config.components import component_errors
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import ModelConfig
from jaxlm.model.layers import BRANCH_OUTPUT, Context, HiddenStates, Linear, Matrix, Norm
from jaxlm.model.params import Scheme, declare
from jaxlm.ops.attention.biased import Bias, alibi_slopes
from jaxlm.ops.attention.context import across_context
from jaxlm.ops.attention.kernels import Keys, Queries, Window, attention_mask
from jaxlm.ops.dropout import DropoutSeed, HeadDropout, fold
from jaxlm.ops.rotary import rotate
from jaxlm.ops.scaling import multiplied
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
        kernel = layer.kernel(context, heads, q.dtype)
        dropout = layer.dropout(context.dropout_seed, heads)
        return across_context(kernel, q, k, v, context.segments, layer.window, dropout)

    @property
    def mask(self) -> Bool[Array, "#batch 1 seq seq"]:
        """Whether a query sees a key, for a variant that makes its own scores."""
        is_causal = objective_spec(self._layer.config).is_decoder
        return attention_mask(self._length, self._context.segments, self._layer.window, is_causal)


class SinkScores(nnx.Module):
    def __init__(self, heads: int) -> None:
        self.bias = declare("bias", heads=heads)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, window: Window) -> None:
        self.config = config
        self.window = window
        self.add_projections()
        out_size = config.heads * value_dim(config)
        self.out = Linear(config.attention_out_bias, BRANCH_OUTPUT, heads=out_size, width=config.width)
        self.out_norm = self.norm("P", heads=out_size)
        self.sinks = nnx.data(SinkScores(config.heads) if config.attention_sinks else None)
        if config.positions == "relative_one_q":
            self.distance = Matrix(False, width=config.width, heads=config.heads * config.head_dim)
        self.variant: Any = nnx.data(None)  # from `components.attention`

    def add_projections(self) -> None:
        """What makes the queries, keys and values."""
        config = self.config
        q_size = config.heads * config.head_dim
        kv_size = config.kv_heads * config.head_dim
        fused = Scheme(fan_out=q_size + 2 * kv_size)  # Megatron and NeoX draw the three as one matrix
        self.query = Linear(config.qkv_bias, fused, width=config.width, heads=q_size)
        self.key = Linear(config.qkv_bias, fused, width=config.width, heads=kv_size)
        self.value = Linear(config.qkv_bias, fused, width=config.width, heads=kv_size)
        if config.qk_norm_across_heads:
            self.query_norm = self.norm("Q", heads=q_size)
            self.key_norm = self.norm("K", heads=kv_size)
        else:
            self.query_norm = self.norm("Q", head_dim=config.head_dim)
            self.key_norm = self.norm("K", head_dim=config.head_dim)

    def norm(self, letter: str, **size: int) -> Any:
        """The one with this letter in `model.attention_norms`, if the layer has it."""
        config = self.config
        kinds = dict.fromkeys(config.attention_norms or "", config.norm)
        kinds |= {"Q": "rms", "K": "rms"} if config.qk_norm else {}
        return nnx.data(Norm(kinds[letter], config.norm_eps, **size) if letter in kinds else None)

    def __call__(self, x: HiddenStates, context: Context) -> HiddenStates:
        y = self.head_outputs(x.astype(context.dtype), context)
        y = y.reshape(*y.shape[:2], -1)
        return self.out(y if self.out_norm is None else self.out_norm(y))

    def head_outputs(self, x: HiddenStates, context: Context) -> Queries:
        x = gather_tokens(x, context.sequence_parallel)
        q = with_positions(self.split_heads(self.query(x), self.query_norm), context)
        x = lax.optimization_barrier(x)  # XLA then has cuBLAS add up all three of its gradients, and not just two
        k = with_positions(self.split_heads(self.key(x), self.key_norm), context)
        v = self.split_heads(self.value(x))
        return self.attend(self.with_scale(q), k, v, context)

    def split_heads(self, x: Array, norm: Norm | None = None) -> Array:
        by_head = (*x.shape[:2], -1, self.config.head_dim)
        if norm is None:
            return x.reshape(by_head)
        return norm(x).reshape(by_head) if self.config.qk_norm_across_heads else norm(x.reshape(by_head))

    def with_scale(self, q: Queries) -> Queries:
        """Kernels and variants divide scores by the root of the head's size. Any other scale is put in the queries."""
        config = self.config
        if config.attention_scale:
            return multiplied(q, config.attention_scale * config.head_dim**0.5)
        if config.mup.base_head_dim:
            return q * (config.mup.base_head_dim / config.head_dim) ** 0.5
        return q

    def attend(self, q: Queries, k: Keys, v: Keys, context: Context) -> Queries:
        attend = Attend(self, context, length=q.shape[1])
        if self.variant is None:
            return attend(q, k, v)
        with component_errors("attention"):
            y = self.variant(q, k, v, attend)
            shape = (*q.shape[:-1], v.shape[-1])
            if getattr(y, "shape", None) != shape:
                found = getattr(y, "shape", type(y).__name__)
                wanted = "the queries' shape" if shape == q.shape else "the values' shape"
                raise TypeError(f"it must return an array of {wanted}, {shape}, not {found}")
            unapplied = [] if attend._was_called else keys_of_the_kernel(self.config)
            if unapplied:
                raise TypeError(
                    f"it never calls attend, which is what applies {unapplied[0]}. Call that, or change the key"
                )
        return y.astype(q.dtype)

    def kernel(self, context: Context, heads: int, dtype: Any) -> Any:
        """The context's, with what this layer adds to the scores of this device's heads."""
        config = self.config
        options: dict[str, Any] = {}
        if config.positions in BIASED_POSITIONS:
            options["bias"] = self.bias(heads, dtype)
        if config.attention_softcap:
            options["softcap"] = config.attention_softcap
        if self.sinks is not None:
            sinks = self.sinks.bias.get_value()
            if len(sinks) != heads:
                raise TypeError(f"model.attention_sinks is for {len(sinks)} heads, and attend was given {heads}")
            options["sinks"] = local_shard(sinks[None], "sequence")[0]
        return functools.partial(context.kernel, **options)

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


def with_positions(x: Array, context: Context) -> Array:
    return x if context.rotation is None else rotate(x, context.rotation)
