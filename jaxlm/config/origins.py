"""The keys that name the saved models which a run's frozen arrays are read from."""

from jaxlm.config.objectives import objective_spec
from jaxlm.config.schema import Config

BASE, TEACHER = "train.init_from", "distill.teacher"


def origin_names(config: Config) -> dict[str, str | None]:
    """Those that this config needs, with their values."""
    names = {BASE: config.train.init_from} if config.lora.rank or objective_spec(config).has_reference else {}
    return names | ({TEACHER: config.distill.teacher} if config.distill.teacher else {})
