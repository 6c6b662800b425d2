"""The `model.moe` section."""

from dataclasses import dataclass
from typing import Literal

from jaxlm.config.schema.keys import Need, setting

EXPERTS = Need(lambda config: config.model.moe.experts, import_note="The model has no experts.")
DROPS_TOKENS = Need(lambda config: config.model.moe.capacity_factor, import_note="No token is dropped.")


@dataclass(frozen=True)
class MoeConfig:
    experts: int = setting(
        None,
        "Mixture of experts (MoE): routed MLPs in each sparse layer. None or 0: a dense model.",
        low=0,
        is_switch=True,
    )
    top_k: int = setting(2, "Experts for each token.", low=1)
    every: int = setting(1, "Layers n, 2n and so on are sparse, counted from 1.", low=1)
    dense_layers: int = setting(0, "This many of the first layers are dense, whatever `every` says.", low=0)
    mlp_width: int | None = setting(None, "Size of an expert. None: `model.mlp_width`, which dense layers keep.", low=1)
    shared_experts: int = setting(0, "Every token also passes through an MLP as wide as this many experts.", low=0)
    scores: Literal["softmax", "sigmoid"] = setting("softmax", "How the router's logits become scores.")
    router_bias: bool = setting(False, "A learnt bias on the router's logits.")
    groups: int = setting(1, "The experts fall into this many groups, each rated by its two best scores.", low=1)
    top_groups: int = setting(1, "A token's experts come from this many of the best groups.", low=1)
    gate_scale: float = setting(1.0, "Multiplies the gates, after `normalize`.", above=0)
    balance_bias: bool = setting(
        False, "A bias for each expert shifts which are chosen, and not their gates. `aux_weight` still applies."
    )
    balance_rate: float = setting(
        1e-3, "Each update moves that bias by this much, against the expert's excess load.", low=0, resume="alters"
    )
    normalize: bool = setting(None, "Scale a token's gates to a sum of 1. None: if `top_k` is above 1.")
    capacity_factor: float | None = setting(
        None,
        "An expert takes this many times its even share of a sequence. None: nothing is dropped.",
        above=0,
        resume="alters",
    )
    overflow: Literal["causal", "priority", "uniform"] = setting(
        "causal",
        "Who keeps a place at a full expert: the earlier token, the likelier, or one at random.",
        resume="alters",
        needs=(DROPS_TOKENS,),
    )
    reserved_expert: bool = setting(
        False, "One more expert takes the overflow, which otherwise skips the MLP.", needs=(DROPS_TOKENS,)
    )
    aux_weight: float = setting(
        0.01, "Weight of each sparse layer's load-balancing loss. Logged apart from `loss`.", low=0, resume="alters"
    )
    z_loss: float = setting(
        0.0,
        "Weight of each router's z-loss: its logits' log-sum, squared. Logged as `moe_z_loss`.",
        low=0,
        resume="alters",
    )
    kernel: Literal["auto", "mosaic", "reference"] = setting(
        "auto",
        "The grouped matmul of dropless experts. `auto` takes `mosaic` on a GPU that can run the shape.",
        resume="harmless",
    )
    exchange: Literal["auto", "ragged", "all_gather"] = setting(
        "auto",
        "How tokens reach dropless experts under `mesh.expert`. `auto`: `ragged`, except in `make_train_step`.",
        resume="harmless",
    )
