"""Refuses the settings under which a user's component would compute something else than on one device."""

from jaxlm.base.errors import ConfigError
from jaxlm.config.components import is_per_token, name_of
from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config


def check_components_fit(config: Config) -> None:
    components = config.components
    spec = objective_spec(config)
    if components.objective and not spec.is_decoder:
        raise ConfigError(
            f"components.objective builds on a decoder, and the key objective is {config.objective}. Leave one out."
        )
    for key in ("attention", "transform_model"):
        if getattr(components, key) and not spec.takes_user_layers:
            raise ConfigError(f"components.{key} is not supported with {config.objective}. Leave one out.")
        if getattr(components, key) and config.model.mtp.depth:
            raise ConfigError(
                f"components.{key} does not reach the blocks of model.mtp. Set model.mtp.depth to 0, "
                "and to leave out those of train.init_from, model.mtp.weight too."
            )
    if config.mesh.context > 1:
        require_per_token(config, "mesh.context gives a layer only a part of each sequence")
    if config.mesh.sequence_parallel and config.mesh.tensor > 1:  # attention itself still sees every token
        reason = "mesh.sequence_parallel gives a layer only a part of each sequence"
        require_per_token(config, reason, keys=("transform_model",))


def require_per_token(config: Config, reason: str, keys: tuple[str, ...] = ("attention", "transform_model")) -> None:
    for key in keys:
        component = getattr(config.components, key)
        if component and not is_per_token(component):
            raise ConfigError(
                f"{reason}, and components.{key} ({name_of(component)}) may need the whole. If its own code never "
                "combines two tokens' values, mark it with @jaxlm.per_token."
            )
