"""Fills in a model's derived sizes, and checks its settings against one another."""

from dataclasses import replace

from jaxlm.base.errors import ConfigError, divisors, either, nearest_multiples
from jaxlm.config.attention import resolve_attention
from jaxlm.config.layer_kinds import check_layer_kinds
from jaxlm.config.moe import resolve_moe
from jaxlm.config.rotation import check_rotation, check_rotation_fits
from jaxlm.config.schema import ModelConfig, Mtp, Mup
from jaxlm.config.schema.keys import names_where

DROPOUT_KEYS = names_where(ModelConfig, tag="dropout")
INIT_KEYS = names_where(ModelConfig, tag="init")
# These choose how a model is trained or computed. The same weights are the same model under any of them.
# `init_std` is not among them: it goes with a model, since muP scales by it and Hugging Face's configs state it.
TRAINING_KEYS = (
    *names_where(ModelConfig, resume="harmless"),
    *(name for name in names_where(ModelConfig, resume="alters") if name != "init_std"),
)


def resolve_model(
    model: ModelConfig, seq_len: int = 1, awaits_source: bool = False, is_known: bool = True
) -> ModelConfig:
    """While it `awaits_source`, `train.init_from` may still bring experts or blocks for multi-token prediction."""
    unit = 2 if model.positions == "rope" else 1  # the rotation turns pairs
    if model.head_dim is None and model.width % (model.heads * unit):
        heads_of = "heads of an even size" if unit == 2 else "heads"
        usable = [heads for heads in divisors(model.width) if model.width % (unit * heads) == 0]
        raise ConfigError(
            f"model.width ({model.width}) does not divide into model.heads ({model.heads}) {heads_of}. "
            f"Set model.width to {nearest_multiples(model.width, unit * model.heads)}"
            + (f", or model.heads to {either(usable)}" if usable else "")
            + ", or set model.head_dim."
        )
    model = replace(
        model,
        kv_heads=model.kv_heads or model.heads,
        head_dim=model.head_dim or model.width // model.heads,
        mlp_width=model.mlp_width or 4 * model.width,
        max_positions=max(model.max_positions or 1, seq_len),
    )
    if model.heads % model.kv_heads:
        raise ConfigError(
            f"model.heads ({model.heads}) is not a multiple of model.kv_heads ({model.kv_heads}). "
            f"Set model.kv_heads to {either(divisors(model.heads))}."
        )
    model = resolve_attention(model)
    check_rotation(model)
    if is_known:  # or the sizes are only the defaults
        check_rotation_fits(model)
    check_layer_kinds(model)
    check_block(model)
    check_init(model)
    if model.moe.experts or not awaits_source:
        model = replace(model, moe=resolve_moe(model))
    if not (model.mtp.depth or awaits_source) and model.mtp != Mtp():
        raise ConfigError("model.mtp.weight does nothing without model.mtp.depth. Set that too, or neither.")
    return model


def check_block(model: ModelConfig) -> None:
    forms = [key for key in ("post_norm", "parallel_residual", "residual_after_norm") if getattr(model, key)]
    if len(forms) > 1:
        raise ConfigError(f"model.{forms[0]} and model.{forms[1]} are two forms of the block. Set only one.")
    if not model.pre_norm and (model.post_norm or model.residual_after_norm):
        raise ConfigError(f"model.{forms[0]} needs the norms that model.pre_norm=False takes away. Leave one out.")
    if model.activation == "clamped_swiglu" and not model.gated_mlp:
        raise ConfigError("model.activation=clamped_swiglu needs two branches. Set model.gated_mlp to True.")


def check_init(model: ModelConfig) -> None:
    kinds = {model.init, model.output_init or model.init, model.embedding_init or model.init}
    if model.mup.base_width is None and model.mup != Mup():
        raise ConfigError("model.mup does nothing without model.mup.base_width. Set that too, or none of it.")
    scaled = sorted(kind for kind in kinds if not uses_init_std(kind))
    if model.mup.base_width and scaled:
        raise ConfigError(f"model.mup scales the init with the width, as {scaled[0]} does already. Set it to normal.")
    if model.init_std != ModelConfig.init_std and not any(map(uses_init_std, kinds)):
        raise ConfigError(f"model.init_std is set, and the init {model.init} does not read it. Leave it out.")


def uses_init_std(kind: str) -> bool:
    return kind in ("normal", "scaled_normal", "single_residual_scaled_normal")
