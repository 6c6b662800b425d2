"""The parts of a block. Each sees one device's shard, so sizes come from the arrays and not from the config."""

from typing import NamedTuple

import jax
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from jaxlm.config.schema import ModelConfig
from jaxlm.model.params import declare
from jaxlm.ops.attention import Kernel, Segments
from jaxlm.ops.norm import rms_norm
from jaxlm.ops.rotary import Rotation, rotate
from jaxlm.ops.swiglu import swiglu
from jaxlm.parallel.collectives import share_over, sum_over

Stream = Float[Array, "batch seq width"]


class Context(NamedTuple):
    """What every layer needs to know of the sequence."""

    rotation: Rotation
    segments: Segments


class Linear(nnx.Module):
    """`Linear(std, bias, width=512, mlp=2048)` maps the first axis to the second."""

    def __init__(self, std: float, bias: bool, **sizes: int) -> None:
        self.in_axis, out_axis = sizes
        self.weight = declare(std=std, **sizes)
        self.bias = nnx.data(declare(**{out_axis: sizes[out_axis]}) if bias else None)

    def __call__(self, x: Array) -> Array:
        y = checkpoint_name(sum_over(x @ self.weight.get_value(), self.in_axis), "product")
        return y if self.bias is None else (y + self.bias.get_value()).astype(y.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, eps: float, **size: int) -> None:
        self.eps = eps
        self.gain = declare(mean=1.0, **size)

    def __call__(self, x: Array) -> Array:
        return rms_norm(x, self.gain.get_value(), self.eps)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, kernel: Kernel) -> None:
        self.head_dim, self.kernel = config.head_dim, kernel
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.query = Linear(config.init_std, config.qkv_bias, width=config.width, heads=q_size)
        self.key = Linear(config.init_std, config.qkv_bias, width=config.width, heads=kv_size)
        self.value = Linear(config.init_std, config.qkv_bias, width=config.width, heads=kv_size)
        self.out = Linear(config.init_std, config.attention_out_bias, heads=q_size, width=config.width)
        self.query_norm = nnx.data(RMSNorm(config.norm_eps, head_dim=config.head_dim) if config.qk_norm else None)
        self.key_norm = nnx.data(RMSNorm(config.norm_eps, head_dim=config.head_dim) if config.qk_norm else None)

    def __call__(self, x: Stream, context: Context) -> Stream:
        x, by_head = share_over(x, "heads"), (*x.shape[:2], -1, self.head_dim)
        q = self.position(self.query(x).reshape(by_head), self.query_norm, context.rotation)
        k = self.position(self.key(x).reshape(by_head), self.key_norm, context.rotation)
        mixed = self.kernel(q, k, self.value(x).reshape(by_head), context.segments)
        return self.out(mixed.reshape(*x.shape[:2], -1))

    @staticmethod
    def position(x: Array, norm: RMSNorm | None, rotation: Rotation) -> Array:
        if norm is not None:
            x = rms_norm(x, share_over(norm.gain.get_value(), "heads"), norm.eps)  # one gain serves all the heads
        return rotate(x, rotation)


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.gate = Linear(config.init_std, config.mlp_bias, width=config.width, mlp=config.mlp_width)
        self.up = Linear(config.init_std, config.mlp_bias, width=config.width, mlp=config.mlp_width)
        self.down = Linear(config.init_std, config.mlp_bias, mlp=config.mlp_width, width=config.width)

    def __call__(self, x: Stream) -> Stream:
        x = share_over(x, "mlp")
        return self.down(swiglu(self.gate(x), self.up(x)))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, kernel: Kernel) -> None:
        self.attention_norm = RMSNorm(config.norm_eps, width=config.width)
        self.attention = Attention(config, kernel)
        self.mlp_norm = RMSNorm(config.norm_eps, width=config.width)
        self.mlp = MLP(config)

    def __call__(self, x: Stream, context: Context) -> Stream:
        with jax.named_scope("attention"):
            x = x + self.attention(self.attention_norm(x), context)
        with jax.named_scope("mlp"):
            return x + self.mlp(self.mlp_norm(x))
