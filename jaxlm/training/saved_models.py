"""Fills a state from saved models: its first weights, and its frozen arrays."""

from collections.abc import Mapping

from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.origins import BASE, origin_names
from jaxlm.model.params import Params
from jaxlm.pretrained.frozen import check_base, read_frozen
from jaxlm.pretrained.init_from import load_params, placed
from jaxlm.pretrained.open import open_model
from jaxlm.step.state import StepPlan, TrainState


def load_frozen(plan: StepPlan, origins: Mapping[str, SavedModel]) -> Params:
    """Each straight into its sharding and its type. Whatever its origin lacks is drawn."""
    arrays = Params()
    abstract = plan.abstract_frozen()
    for key, saved in origins.items():
        by_parameter = {each.parameter: name for name, each in plan.frozen.items() if each.origin == key}
        if not by_parameter:
            continue
        names = {parameter: plan.specs[parameter].copy_of or parameter for parameter in by_parameter}
        for parameter, value in read_frozen(key, saved, plan.config, names):
            name = by_parameter[parameter]
            arrays[name] = placed(value, abstract[name].sharding, abstract[name].dtype)
    return plan.all_frozen(arrays)


def state_from_names(plan: StepPlan) -> TrainState:
    """With no run, whose checkpoints would have to know those models again."""
    config = plan.config
    names = origin_names(config) | {BASE: config.train.init_from}
    models = {key: open_model(name) for key, name in names.items() if name}
    if BASE not in models:
        return plan.init_state(frozen=load_frozen(plan, models))
    check_base(models[BASE], config)
    return plan.init_state(load_params(models[BASE], plan.stored, config), load_frozen(plan, models))
