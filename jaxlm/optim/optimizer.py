"""The optax chain of a run: clipping, then one of our optimizers or the user's."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxlm.config.schema import Config
from jaxlm.model.params import Params, Specs
from jaxlm.optim.builtin import OPTIMIZERS
from jaxlm.optim.custom import check_custom, custom_transform
from jaxlm.optim.ema import init_ema, update_ema
from jaxlm.optim.groups import ParamGroups, multipliers_of, partition_by, trainable_names
from jaxlm.optim.hyperparameters import Hyperparameters, RateGroup, hyperparameters_of
from jaxlm.optim.schedule import Progress, rate_schedule
from jaxlm.optim.state import BUILT_IN, CUSTOM, OptimizerState


def make_chain(config: Config, groups: ParamGroups) -> optax.GradientTransformationExtraArgs:
    schedule = rate_schedule(config, groups.hyperparameters.rates)
    learning_rate = groups.progress.adjust(schedule, configured=rate_schedule(config))
    clip_norm = config.optimizer.clip_norm
    clip = optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()
    if config.components.optimizer:
        return optax.named_chain(
            ("clip", clip),
            (CUSTOM, custom_transform(config.components.optimizer, learning_rate, groups.decay_mask())),
            ("groups", groups.scale_by_lr_multiplier()),
        )
    built_in = OPTIMIZERS[config.optimizer.name]
    return optax.named_chain(
        ("clip", partition_by(groups.mask(built_in.is_clipped_apart), lambda _: clip)),
        (BUILT_IN, built_in.factory(config, groups, learning_rate, groups.decay_mask())),
    )


class Optimizer:
    """Updates the weights that train.

    The chain is built while a step is traced, since its schedules depend on that step's `Progress`.
    """

    def __init__(self, config: Config, specs: Specs) -> None:
        self.config = config
        self.trainable = trainable_names(config, specs)
        self.specs = {name: spec for name, spec in specs.items() if name in self.trainable}
        self.multipliers = {name: multipliers_of(config, name, spec) for name, spec in self.specs.items()}
        rate_groups = {RateGroup(x.rate, x.min_lr) for x in self.multipliers.values()}
        self.hyperparameters = hyperparameters_of(config, rate_groups)
        if config.components.optimizer:
            decay_mask = self.groups(Progress()).decay_mask()
            learning_rate = Progress().adjust(rate_schedule(config))
            check_custom(config.components.optimizer, learning_rate, decay_mask, self.abstract_weights())

    def groups(self, progress: Progress, hyperparameters: Hyperparameters | None = None) -> ParamGroups:
        return ParamGroups(self.config, self.specs, self.multipliers, progress, hyperparameters or self.hyperparameters)

    def abstract_weights(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in self.specs.items()}

    def init(self, params: Params) -> OptimizerState:
        """`params` may hold frozen weights too."""
        weights = {name: params[name] for name in self.specs}
        chain = make_chain(self.config, self.groups(Progress()))
        ema = init_ema(self.config.optimizer, weights)
        return OptimizerState(updates=jnp.int32(0), chain=chain.init(weights), ema=ema)

    def update(
        self,
        grads: Params,
        state: OptimizerState,
        params: Params,
        *,
        step: ArrayLike,
        rate_factor: ArrayLike = 1.0,
        loss: Array | None = None,
        hyperparameters: Hyperparameters | None = None,
    ) -> tuple[Params, OptimizerState]:
        """What to add to each weight that trains. `step` counts the steps taken, with their updates kept or not."""
        weights = {name: params[name] for name in self.specs}
        progress = Progress(step=step, skipped=step - state.updates, rate_factor=rate_factor)
        chain = make_chain(self.config, self.groups(progress, hyperparameters))
        updates, chain_state = chain.update(grads, state.chain, weights, value=loss)
        ema = update_ema(self.config.optimizer, state.ema, weights, updates)
        return updates, OptimizerState(updates=state.updates + 1, chain=chain_state, ema=ema)
