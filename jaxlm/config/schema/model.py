"""The `model` section."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from jaxlm.config.schema.keys import Need, section, setting
from jaxlm.config.schema.mla import Mla
from jaxlm.config.schema.moe import EXPERTS, MoeConfig
from jaxlm.config.schema.objectives import CAUSAL, DECODERS, IMAGES, MASKED, ON_TEXT, RETRIEVAL, TEXT_ENCODERS
from jaxlm.config.schema.rotation import RopeScaling

Positions = Literal["rope", "learned", "absolute", "alibi", "relative_one_q", "relative_one_q_no_proj", "none"]
Init = Literal[
    "normal", "scaled_normal", "single_residual_scaled_normal", "small_init", "wang_init", "xavier_uniform",
    "xavier_normal", "orthogonal", "scaled_orthogonal", "fan_in", "inverse_width",
]  # fmt: skip

ROTARY = Need(lambda config: config.model.positions == "rope", import_note="Nothing is rotated.")


@dataclass(frozen=True)
class ImageInput:
    height: int = setting(224, "Images are scaled to this many pixels.", low=1)
    width: int = setting(None, "None: `height`.", low=1)
    channels: Literal[1, 3] = setting(3, "Grey or RGB.")
    patch: int = setting(16, "The side of the square that makes one token.", low=1)
    mean: tuple[float, ...] = setting((0.5,), "Taken from pixels of 0 to 1: one value, or one for each channel.")
    std: tuple[float, ...] = setting((0.5,), "They are then divided by this.", above=0)
    classes: int = setting(None, "Outputs of the classifier. None: one for each label.", low=1)
    labels: tuple[str, ...] = setting((), "The classes' names. Empty: the training data's folders, sorted.")


@dataclass(frozen=True)
class Retriever:
    shared: bool = setting(False, "One tower reads both queries and passages.")
    projection: int = setting(0, "Size of the vectors. 0: the first token's state as it is.", low=0)
    scale_scores: bool = setting(False, "Divide the scores by the root of `model.width`.")


@dataclass(frozen=True)
class Mup:
    base_width: int | None = setting(None, "The width at which the rates were tuned. None: no muP.", low=1)
    base_mlp_width: int | None = setting(None, "None: as many times `base_width` as in this model.", low=1)
    base_head_dim: int | None = setting(None, "None: `model.head_dim`.", low=1)


@dataclass(frozen=True)
class Mtp:
    depth: int = setting(0, "Multi-token prediction: this many more blocks, each for one token further on.", low=0)
    weight: float = setting(0.3, "Weight of the mean of their losses. Logged apart.", low=0, resume="alters")


@dataclass(frozen=True)
class ModelConfig:
    objective: ClassVar[str] = "causal_lm"  # no setting: `resolve` picks the subclass for the config's objective

    vocab_size: int = setting(None, "Rows of the embedding. None: the tokenizer's.", low=1, objectives=ON_TEXT)
    width: int = setting(128, "Size of the residual stream.", low=1)
    layers: int = setting(4, "Number of blocks.", low=1)
    heads: int = setting(4, "Query heads.", low=1)
    kv_heads: int = setting(None, "Key and value heads. Fewer than `heads` is GQA, and 1 is MQA. None: `heads`.", low=1)
    head_dim: int = setting(None, "Size of a head. None: `width` / `heads`.", low=2)
    mlp_width: int = setting(None, "Size of the MLP, or of each of its two branches. None: 4 x `width`.", low=1)
    gated_mlp: bool = setting(True, "The activation gates a second branch. With `silu` that is SwiGLU.")
    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "squared_relu", "clamped_swiglu"] = setting(
        "silu", "The MLP's activation. `gelu` is exact, `gelu_tanh` is GPT-2's, and `clamped_swiglu` is gpt-oss's."
    )
    norm: Literal["rms", "layer", "nonparametric"] = setting(
        "rms", "RMSNorm, LayerNorm, or LayerNorm with no gain or bias."
    )
    post_norm: bool = setting(False, "As in BERT: norms follow the embedding and each residual sum, and no others.")
    parallel_residual: bool = setting(False, "The attention and the MLP both read the block's input.")
    qk_norm: bool = setting(False, "RMSNorm on each head's query and key, before the rotation.")
    qk_norm_across_heads: bool = setting(
        False, "`qk_norm` takes all heads as one vector, with a gain for each element."
    )
    attention_norms: str | None = setting(
        None, "Norms of the kind `norm`, as letters: Q and K for each head, P before the output projection."
    )
    pre_norm: bool = setting(True, "A norm on each branch's input. OLMo 2 has only `branch_norm`, and Gemma has both.")
    branch_norm: bool = setting(False, "A norm on each branch's output, before the residual sum.")
    residual_after_norm: bool = setting(False, "Each branch is added to its normalised input.")
    fp32_residual: bool = setting(False, "Keep the residual stream in fp32.", resume="alters")
    attention_pattern: str = setting(
        "all", "`all`, `none`, or FXMY such as `F4M2`: attention in the first 1/X of the layers, then in every Yth."
    )
    attention_scale: float | None = setting(None, "Multiplies attention's scores. None: 1 / root `head_dim`.", above=0)
    attention_softcap: float | None = setting(None, "Each score s becomes cap x tanh(s / cap).", above=0)
    attention_sinks: bool = setting(False, "Each head has a learnt score that joins its softmax and adds no value.")
    mla: Mla = section(Mla, objectives=DECODERS)
    embedding_multiplier: float = setting(1.0, "Multiplies the tokens' embeddings.", above=0, objectives=ON_TEXT)
    residual_multiplier: float = setting(1.0, "Multiplies what each branch adds to the stream.", above=0)
    logit_multiplier: float = setting(1.0, "Multiplies the logits.", above=0, objectives=DECODERS)
    logit_softcap: float | None = setting(
        None, "Each logit z then becomes cap x tanh(z / cap).", above=0, objectives=DECODERS
    )
    qkv_bias: bool = setting(False, "Biases on the query, key and value projections.")
    attention_out_bias: bool = setting(False, "A bias on the attention's output projection.")
    mlp_bias: bool = setting(False, "Biases on the MLP's projections.")
    tie_embeddings: bool = setting(False, "Use the embedding as the output head.", objectives=(*DECODERS, MASKED))
    positions: Positions = setting(
        "rope", "The positional encoding. `absolute` adds sinusoids. See [recipes](recipes.md)."
    )
    max_positions: int = setting(
        None, "The model's context, and the rows of a learned table. It is raised to `data.seq_len`.", low=1
    )
    rotary_fraction: float = setting(
        1.0, "The share of each head that is rotated.", above=0, tag="rotary", needs=(ROTARY,)
    )
    rope_theta: float = setting(10_000.0, "Base of RoPE's frequencies.", above=0, tag="rotary", needs=(ROTARY,))
    rope_scaling: RopeScaling = section(RopeScaling, tag="rotary", needs=(ROTARY,))
    rope_pattern: str | None = setting(
        None, "Letters that repeat over the layers: R rotates, and N has no positions. None: all R.", needs=(ROTARY,)
    )
    window_rope_theta: float | None = setting(
        None,
        "Layers with a window rotate by this base, with no scaling. None: as the others.",
        above=0,
        tag="rotary",
        needs=(ROTARY,),
        objectives=DECODERS,
    )
    sliding_window: int | None = setting(
        None, "How many tokens each sees, itself included. None: all.", low=1, objectives=DECODERS
    )
    full_attention_layers: int = setting(0, "This many of the first layers have no window.", low=0)
    window_pattern: str | None = setting(
        None,
        "Letters that repeat over the layers: L (local) has the window, and G (global) has none. None: all L.",
        objectives=DECODERS,
    )
    token_types: int = setting(
        0, "Rows of a table that tells the parts of an encoder's input apart.", low=0, objectives=TEXT_ENCODERS
    )
    next_sentence: bool = setting(
        True, "`masked_lm` has a pooler, and learns whether the second part is random.", objectives=(MASKED,)
    )
    image: ImageInput = section(ImageInput, objectives=(IMAGES,))
    retriever: Retriever = section(Retriever, objectives=(RETRIEVAL,))
    moe: MoeConfig = section(MoeConfig, objectives=DECODERS, needs=(EXPERTS,))
    mtp: Mtp = section(Mtp, objectives=(CAUSAL,))
    embedding_dropout: float | None = setting(
        None,
        "Dropout on the embedding. None: that of `train.init_from`, or 0.",
        low=0,
        below=1,
        resume="alters",
        tag="dropout",
    )
    residual_dropout: float | None = setting(
        None, "Likewise, on what each branch adds to the stream.", low=0, below=1, resume="alters", tag="dropout"
    )
    attention_dropout: float | None = setting(
        None,
        "Likewise, on attention's probabilities. It rules cuDNN out.",
        low=0,
        below=1,
        resume="alters",
        tag="dropout",
    )
    norm_eps: float = setting(1e-5, "Added to the mean square in each norm.", above=0)
    init: Init = setting(
        "normal", "How matrices are drawn. [Recipes](recipes.md) has the formulas.", resume="alters", tag="init"
    )
    output_init: Init | None = setting(
        None, "For the last matrix of each branch. None: `init`.", resume="alters", tag="init"
    )
    embedding_init: Init | None = setting(None, "For the embeddings. None: `init`.", resume="alters", tag="init")
    init_std: float = setting(
        0.02, "Standard deviation of the `normal` initialisation, and of its scaled forms.", above=0, resume="alters"
    )
    init_cutoff: float | None = setting(
        None, "Each normal is cut at this many deviations. None: not cut.", above=0, resume="alters", tag="init"
    )
    mup: Mup = section(Mup, objectives=DECODERS)
    z_loss: float = setting(
        0.0,
        "Weight of the z-loss: the softmax's log-sum, squared. Logged apart from `loss`.",
        low=0,
        resume="alters",
        objectives=(CAUSAL,),
    )
    scan_layers: bool = setting(
        False, "Compile each kind of block once, and loop: a shorter compile, a slower step.", resume="harmless"
    )
    attention: Literal["auto", "cudnn", "blocked", "reference"] = setting(
        "auto",
        "`cudnn` is flash attention. `auto` takes it on a GPU that can run the shape, and `blocked` elsewhere.",
        resume="harmless",
    )
    documents_per_row: int = setting(
        32,
        "The most isolated documents in a sequence that cuDNN takes. With more, attention is slower.",
        low=2,
        resume="harmless",
        objectives=DECODERS,
    )


def is_model_known(config: Any) -> bool:
    """False while the model is still to be read from `train.init_from`."""
    has_sizes = (config.model.vocab_size and not config.stated.has_only_vocabulary) or config.model.image.classes
    return bool(has_sizes or not config.train.init_from)
