"""A language-model trainer in JAX and Flax. The names here are public; everything else is private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxlm.api import get_batch, init_state, make_eval_step, make_schedule, make_train_step, train
    from jaxlm.base.errors import ConfigError, DataError
    from jaxlm.config.components import Components, per_token
    from jaxlm.config.load import default_config, load_components, load_config
    from jaxlm.config.objectives import Field
    from jaxlm.forward.losses import LossOutput
    from jaxlm.forward.objective import Objective
    from jaxlm.inference.loaded import load_model
    from jaxlm.model.user_layers import parameter
    from jaxlm.monitor.metrics_file import read_metrics
    from jaxlm.objectives.causal_lm.objective import CausalLM

__all__ = [
    "CausalLM",
    "Components",
    "ConfigError",
    "DataError",
    "Field",
    "LossOutput",
    "Objective",
    "default_config",
    "get_batch",
    "init_state",
    "load_components",
    "load_config",
    "load_model",
    "make_eval_step",
    "make_schedule",
    "make_train_step",
    "parameter",
    "per_token",
    "read_metrics",
    "train",
]
_MODULES = {  # the rest are in `api`
    "CausalLM": "objectives.causal_lm.objective",
    "Components": "config.components",
    "ConfigError": "base.errors",
    "DataError": "base.errors",
    "Field": "config.objectives",
    "LossOutput": "forward.losses",
    "Objective": "forward.objective",
    "default_config": "config.load",
    "load_components": "config.load",
    "load_config": "config.load",
    "load_model": "inference.loaded",
    "parameter": "model.user_layers",
    "per_token": "config.components",
    "read_metrics": "monitor.metrics_file",
}


def __getattr__(name: str) -> Any:
    """Loads a name on first use, so that `import jaxlm` loads no JAX."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxlm.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
