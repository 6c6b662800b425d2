"""Multi-head latent attention (MLA), as in DeepSeek-V3: every head's key and value come from one small vector.

It holds the latent, then a rotated key that all heads share. A head's key is a projection of the one, then the other.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxlm.config.attention import value_dim
from jaxlm.model.attention import Attention
from jaxlm.model.layers import Context, HiddenStates, Linear, Norm
from jaxlm.ops.attention.kernels import CachingKernel, Keys, Queries
from jaxlm.ops.rotary import rotate
from jaxlm.ops.scaling import multiplied
from jaxlm.parallel.collectives import gather_tokens

Compressed = Float[Array, "batch seq 1 kv_rank+rope_dim"]


class LatentAttention(Attention):
    def add_projections(self) -> None:
        config = self.config
        mla = config.mla
        assert mla.kv_rank
        self.rank = mla.kv_rank
        self.unrotated = config.head_dim - mla.rope_dim
        q_size = config.heads * config.head_dim
        if mla.query_rank:
            self.query_down = Linear(config.qkv_bias, width=config.width, latent=mla.query_rank)
            self.query_latent_norm = Norm("rms", mla.norm_eps, latent=mla.query_rank)
            self.query = Linear(False, latent=mla.query_rank, heads=q_size)
        else:
            self.query = Linear(False, width=config.width, heads=q_size)
        self.kv_down = Linear(config.qkv_bias, width=config.width, latent=self.rank + mla.rope_dim)
        self.kv_latent_norm = Norm("rms", mla.norm_eps, latent=self.rank)
        self.kv_up = Linear(False, latent=self.rank, heads=config.heads * (self.unrotated + value_dim(config)))

    def head_outputs(self, x: HiddenStates, context: Context) -> Queries:
        q = self.queries(x, context)
        compressed = self.compress(x, context)
        if isinstance(context.kernel, CachingKernel) and self.can_absorb():
            return self.attend_absorbed(q, compressed, context)
        return self.attend(q, *self.expand(compressed, heads=q.shape[2]), context)

    def can_absorb(self) -> bool:
        """A user's variant reads whole keys and values, and a wrapped or adapted `kv_up` is more than its weight."""
        return self.variant is None and type(self.kv_up) is Linear and self.kv_up.lora is None

    def queries(self, x: HiddenStates, context: Context) -> Queries:
        if self.config.mla.query_rank:
            x = self.query_latent_norm(self.query_down(x))
        q = self.query(gather_tokens(x, context.sequence_parallel))
        q = q.reshape(*q.shape[:2], -1, self.config.head_dim)
        return self.with_scale(rotate_from(q, self.unrotated, context))

    def compress(self, x: HiddenStates, context: Context) -> Compressed:
        """Under sequence parallelism each device compresses its own tokens, and only the result is gathered."""
        latent, shared_key = jnp.split(self.kv_down(x), [self.rank], axis=-1)
        compressed = jnp.concatenate([self.kv_latent_norm(latent), shared_key], axis=-1)
        return rotate_from(gather_tokens(compressed, context.sequence_parallel)[:, :, None], self.rank, context)

    def expand(self, compressed: Compressed, heads: int) -> tuple[Keys, Keys]:
        latent, shared_key = jnp.split(compressed, [self.rank], axis=-1)
        by_head = self.kv_up(latent).reshape(*latent.shape[:2], heads, -1)
        own_key, v = jnp.split(by_head, [self.unrotated], axis=-1)
        return jnp.concatenate([own_key, jnp.repeat(shared_key, heads, axis=2)], axis=-1), v

    def attend_absorbed(self, q: Queries, compressed: Compressed, context: Context) -> Queries:
        """`kv_up` moves into the queries and the result, so all heads share one vector as their key and value."""
        heads = q.shape[2]
        up = self.kv_up.weight.get_value().reshape(self.rank, heads, -1)
        to_key, to_value = jnp.split(up, [self.unrotated], axis=-1)
        own, rotated = jnp.split(q, [self.unrotated], axis=-1)
        wide = jnp.concatenate([jnp.einsum("bshd,rhd->bshr", own, to_key), rotated], axis=-1)
        wide = multiplied(wide, (wide.shape[-1] / q.shape[-1]) ** 0.5)  # a kernel divides by the root of its size
        kernel = self.kernel(context, heads, q.dtype)
        mixed = kernel(wide, compressed, None, context.segments, self.window, None)
        return jnp.einsum("bshr,rhd->bshd", mixed[..., : self.rank], to_value)


def rotate_from(x: Float[Array, "batch seq heads dim"], start: int, context: Context) -> Array:
    if context.rotation is None:
        return x
    return jnp.concatenate([x[..., :start], rotate(x[..., start:], context.rotation)], axis=-1)
