"""Which layers are sparse, and how their tokens are routed."""

from jaxlm.config.layer_kinds import is_sparse
from jaxlm.config.schema import ModelConfig
from jaxlm.hf.conversions.base import Conversion, Settings, Values, is_number


def sparse_layers(model: ModelConfig) -> list[int]:
    return [layer for layer in range(model.layers) if is_sparse(model, layer)]


def read_listed_dense_layers(theirs: Settings, model: ModelConfig) -> Values:
    listed = theirs["mlp_only_layers"] or []
    if not isinstance(listed, list) or any(layer not in listed for layer in range(len(listed))):
        raise theirs.refusal("mlp_only_layers", "Only the first layers can be listed, as in [0, 1].")
    return {"moe.dense_layers": len(listed)}


def read_groups(theirs: Settings, model: ModelConfig) -> Values:
    groups = theirs.count("n_group")
    kept = theirs.count("topk_group")
    if kept == groups:  # which is routing with no groups
        groups = kept = 1
    return {"moe.groups": groups, "moe.top_groups": kept}


def write_routed_experts(model: ModelConfig) -> Values:
    """DeepSeek states experts even if no layer has any, and in transformers one at least is shared."""
    shared = {"n_shared_experts": max(model.moe.shared_experts, 1)}
    if model.moe.experts:
        return shared
    unused = {"n_routed_experts": 2, "moe_intermediate_size": model.mlp_width, "norm_topk_prob": True}
    return shared | unused | {"first_k_dense_replace": model.layers}


def pooled_aux_loss(default: float) -> Conversion:
    """Theirs is one loss for all layers, which is `top_k` at an even load. Ours is 1 there, for each sparse layer."""
    key = "router_aux_loss_coef"

    def ratio(model: ModelConfig) -> float:
        return model.moe.top_k / max(len(sparse_layers(model)), 1)

    def read(theirs: Settings, model: ModelConfig) -> Values:
        return {"moe.aux_weight": theirs[key] * ratio(model) if is_number(theirs[key]) else theirs[key]}

    return Conversion(
        {key: (default, "moe.aux_weight")}, read, lambda model: {key: round(model.moe.aux_weight / ratio(model), 12)}
    )


LISTED_DENSE_LAYERS = Conversion(
    {"mlp_only_layers": (None, "moe.dense_layers")},
    read_listed_dense_layers,
    lambda model: {"mlp_only_layers": list(range(model.moe.dense_layers))},
)
GROUPS = Conversion(
    {"n_group": (8, "moe.groups"), "topk_group": (4, "moe.top_groups")},
    read_groups,
    lambda model: {"n_group": model.moe.groups, "topk_group": model.moe.top_groups},
)
SHARED_EXPERTS = Conversion(
    {"n_shared_experts": (1, "moe.shared_experts")},
    lambda theirs, model: {"moe.shared_experts": theirs["n_shared_experts"] or 0},
    write_routed_experts,
)
# A model that a bias keeps in balance has no auxiliary loss unless it states one.
SEQUENCE_AUX_LOSS = Conversion(
    {"aux_loss_alpha": (None, "moe.aux_weight")},
    lambda theirs, model: {"moe.aux_weight": theirs["aux_loss_alpha"] or 0.0},
    lambda model: {"aux_loss_alpha": model.moe.aux_weight},
)
