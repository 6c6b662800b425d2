"""`optimizer.ema_decay`: an exponential moving average of the weights that train. Training never reads it."""

import jax
import jax.numpy as jnp

from jaxlm.config.schema import OptimizerConfig
from jaxlm.model.params import Params


def init_ema(config: OptimizerConfig, weights: Params) -> Params | None:
    return jax.tree.map(jnp.copy, weights) if config.ema_decay else None


def update_ema(config: OptimizerConfig, ema: Params | None, weights: Params, updates: Params) -> Params | None:
    """Towards the updated weights. As two products, it would drift: in fp32 their factors do not add up to 1."""
    if not config.ema_decay or ema is None:
        return None
    rate = 1 - config.ema_decay
    return {name: mean + rate * (weights[name] + updates[name] - mean) for name, mean in ema.items()}
