"""The parts of a block. Each sees one device's shard, so sizes come from the arrays and not from the config."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from jaxlm.config.schema import Fp8Scaling, ModelConfig
from jaxlm.model.params import declare
from jaxlm.ops.activation import activate
from jaxlm.ops.attention import Kernel, Segments, Window
from jaxlm.ops.context_attention import across_context
from jaxlm.ops.dropout import HeadDropout, Noise, dropout, fold
from jaxlm.ops.fp8 import fp8_product
from jaxlm.ops.norm import layer_norm, rms_norm
from jaxlm.ops.rotary import Rotation, rotate
from jaxlm.ops.routing import Routing
from jaxlm.parallel.collectives import enter, leave, shard_start, share_over

Stream = Float[Array, "batch seq width"]


class Context(NamedTuple):
    """What every layer needs to know of the sequence."""

    rotation: Rotation | None
    segments: Segments
    noise: Noise
    start: Array | int  # where this device's part of the stream begins in the sequence
    splits_stream: bool  # sequence parallelism
    row_weights: Float[Array, " batch"] | None  # of each sequence, in the experts' balance loss


class Linear(nnx.Module):
    """`Linear(std, bias, width=512, mlp=2048)` maps the first axis to the second."""

    def __init__(self, std: float, bias: bool, **sizes: int) -> None:
        self.in_axis, out_axis = sizes
        self.weight = declare(std=std, **sizes)
        self.bias = nnx.data(declare(**{out_axis: sizes[out_axis]}) if bias else None)
        self.fp8: Fp8Scaling | None = None

    def use_fp8(self, config: Fp8Scaling) -> None:
        self.fp8, self.scales = config, declare(operands=3)

    def __call__(self, x: Array, splits_stream: bool = False) -> Array:
        weight = self.weight.get_value()
        if self.fp8 is None:
            y = x @ weight
        else:
            y = fp8_product(x.reshape(-1, len(weight)), weight, self.scales.get_value(), self.fp8).reshape(
                *x.shape[:-1], -1
            )
        y = checkpoint_name(leave(y, self.in_axis, splits_stream), "product")
        return y if self.bias is None else (y + self.bias.get_value()).astype(y.dtype)


class Table(nnx.Module):
    """A row for each token, position or type."""

    def __init__(self, config: ModelConfig, **rows: int) -> None:
        self.weight = declare(std=config.init_std, **rows, width=config.width)


class Norm(nnx.Module):
    def __init__(self, kind: str, eps: float, **size: int) -> None:
        self.eps = eps
        self.gain = declare(mean=1.0, **size)
        self.bias = nnx.data(declare(**size) if kind == "layer" else None)

    def __call__(self, x: Array) -> Array:
        if self.bias is None:
            return rms_norm(x, self.gain.get_value(), self.eps)
        return layer_norm(x, self.gain.get_value(), self.bias.get_value(), self.eps)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, kernel: Kernel, window: Window) -> None:
        self.head_dim, self.kernel, self.window, self.rate = config.head_dim, kernel, window, config.attention_dropout
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.query = Linear(config.init_std, config.qkv_bias, width=config.width, heads=q_size)
        self.key = Linear(config.init_std, config.qkv_bias, width=config.width, heads=kv_size)
        self.value = Linear(config.init_std, config.qkv_bias, width=config.width, heads=kv_size)
        self.out = Linear(config.init_std, config.attention_out_bias, heads=q_size, width=config.width)
        self.query_norm = nnx.data(Norm("rms", config.norm_eps, head_dim=config.head_dim) if config.qk_norm else None)
        self.key_norm = nnx.data(Norm("rms", config.norm_eps, head_dim=config.head_dim) if config.qk_norm else None)

    def __call__(self, x: Stream, context: Context) -> Stream:
        x = enter(x, "heads", context.splits_stream)
        by_head = (*x.shape[:2], -1, self.head_dim)
        q = self.position(self.query(x).reshape(by_head), self.query_norm, context)
        k = self.position(self.key(x).reshape(by_head), self.key_norm, context)
        v, dropped = self.value(x).reshape(by_head), self.dropout(context.noise, heads=q.shape[2])
        y = across_context(self.kernel, q, k, v, context.segments, self.window, dropped)
        return self.out(y.reshape(*x.shape[:2], -1), context.splits_stream)

    def dropout(self, noise: Noise, heads: int) -> HeadDropout | None:
        if noise is None or not self.rate:
            return None
        return HeadDropout(self.rate, fold(fold(noise, 0)[:, None], shard_start("heads", heads) + jnp.arange(heads)))

    @staticmethod
    def position(x: Array, norm: Norm | None, context: Context) -> Array:
        if norm is not None:  # one gain serves all the heads; under sequence parallelism the step sums its gradient
            gain = norm.gain.get_value()
            x = rms_norm(x, gain if context.splits_stream else share_over(gain, "heads"), norm.eps)
        return x if context.rotation is None else rotate(x, context.rotation)


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.activation, sizes = config.activation, dict(width=config.width, mlp=config.mlp_width)
        self.gate = nnx.data(Linear(config.init_std, config.mlp_bias, **sizes) if config.gated_mlp else None)
        self.up = Linear(config.init_std, config.mlp_bias, **sizes)
        self.down = Linear(config.init_std, config.mlp_bias, mlp=config.mlp_width, width=config.width)

    def __call__(self, x: Stream, context: Context) -> tuple[Stream, None]:
        x = enter(x, "mlp", context.splits_stream)
        branches = (self.up(x),) if self.gate is None else (self.gate(x), self.up(x))
        return self.down(activate(self.activation, *branches), context.splits_stream), None


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, kernel: Kernel, window: Window, mlp: Any) -> None:
        self.parallel, self.post_norm, self.rate = config.parallel_residual, config.post_norm, config.residual_dropout
        self.attention_norm = Norm(config.norm, config.norm_eps, width=config.width)
        self.attention = Attention(config, kernel, window)
        self.mlp_norm = Norm(config.norm, config.norm_eps, width=config.width)
        self.mlp = mlp

    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Routing | None]:
        with jax.named_scope("attention"):
            branch = self.attention(x if self.post_norm else self.attention_norm(x), context)
            y = x + dropout(branch, self.rate, context.noise, 1, context.start)
            y = self.attention_norm(y) if self.post_norm else y
        with jax.named_scope("mlp"):
            branch, routing = self.mlp(y if self.post_norm else self.mlp_norm(x if self.parallel else y), context)
            y += dropout(branch, self.rate, context.noise, 2, context.start)
            return self.mlp_norm(y) if self.post_norm else y, routing
