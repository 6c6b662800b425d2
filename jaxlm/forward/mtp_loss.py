"""The loss of multi-token prediction. Depth k sees the batch moved on by k tokens, with the model's own tables."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.forward.losses import Batch, Mean, scaled_weights
from jaxlm.model.layers import Context, HiddenStates
from jaxlm.model.transformer import Transformer
from jaxlm.ops.cross_entropy import chunked_cross_entropy
from jaxlm.ops.dropout import fold
from jaxlm.ops.routing import Routing
from jaxlm.parallel.collectives import local_shard


def moved_on(x: Array, by: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, by)])[:, by:]


def weights_ahead(batch: Batch, context: Context, by: int) -> Array:
    """A target counts for nothing past the end of its row, or of an isolated document."""
    weights = moved_on(scaled_weights(batch), by)
    if context.segments is None:
        return weights
    return jnp.where(moved_on(context.segments, by) == context.segments, weights, 0)


@jax.named_scope("mtp")
def mtp_loss(
    model: Transformer, x: HiddenStates, batch: Batch, positions: Array, context: Context
) -> tuple[Mean, Routing | None]:
    """`x` is what the last layer gave. Each depth's sum is divided by the whole batch's weight, as the main loss is."""
    if not batch["inputs"].shape == batch["weights"].shape == jnp.shape(batch.get("targets", 0)):
        raise TypeError("model.mtp needs inputs, targets and weights for each token. Set model.mtp.depth to 0")
    config = model.config
    options = model.options
    remat = options.units[-1].remat if options.units else "none"
    hidden = model.normed(x)
    total = jnp.float32(0)
    routing = model.no_routing()
    for depth, layer in enumerate(model.mtp, 1):
        seed = None if context.dropout_seed is None else fold(context.dropout_seed, config.layers + depth)
        own = context._replace(dropout_seed=seed)
        embedded = model.embed(moved_on(batch["inputs"], depth), moved_on(positions, depth), own)
        x, more = model.run_unit(
            layer.join(embedded, hidden, own), [layer.block], config.layers + depth - 1, remat, own
        )
        hidden = layer.final_norm(x)
        routing = jax.tree.map(jnp.add, routing, more)
        total += chunked_cross_entropy(
            model.for_head(hidden).reshape(-1, config.width),
            model.head_weight,
            local_shard(moved_on(batch["targets"], depth), "sequence").ravel(),
            local_shard(weights_ahead(batch, context, depth), "sequence").ravel(),
            config.vocab_size,
            0.0,
            options.loss_chunk,
            config.logit_softcap,
        ).total
    return Mean(total * config.mtp.weight / config.mtp.depth), routing
