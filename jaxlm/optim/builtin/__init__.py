"""The optimizers that `optimizer.name` chooses from.

Each is a function of `(config, groups, learning_rate, decay_mask)`. With the first two given, it is the same kind of
factory as `components.optimizer`.
"""

from collections.abc import Callable
from typing import NamedTuple

import optax

from jaxlm.config.schema import Config
from jaxlm.model.params import ParamSpec
from jaxlm.optim.builtin import adamh, adamw, lamb, muon, sgd
from jaxlm.optim.groups import Mask, ParamGroups


class BuiltIn(NamedTuple):
    factory: Callable[[Config, ParamGroups, optax.Schedule, Mask], optax.GradientTransformation]
    is_clipped_apart: Callable[[ParamSpec], bool] = lambda spec: False  # these weights have a norm of their own


OPTIMIZERS = {
    "adamw": BuiltIn(adamw.adamw),
    "adam": BuiltIn(adamw.adam),
    "sgd": BuiltIn(sgd.sgd),
    "lamb": BuiltIn(lamb.lamb),
    "adamh": BuiltIn(adamh.adamh, is_clipped_apart=adamh.stays_on_sphere),
    "muon": BuiltIn(muon.muon),
}
