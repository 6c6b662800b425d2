"""What the configs of BERT share."""

from ml_collections import ConfigDict

from jaxlm.config.load import default_config

TOKENIZER = "google-bert/bert-base-uncased"


def bert(objective: str, *, width: int, layers: int, heads: int) -> ConfigDict:
    config = default_config()
    config.objective = objective
    config.model.update(width=width, layers=layers, heads=heads, gated_mlp=False, activation="gelu_tanh")
    config.model.update(norm="layer", post_norm=True, positions="learned", token_types=2, init_cutoff=2.0)
    config.model.update(qkv_bias=True, attention_out_bias=True, mlp_bias=True, tie_embeddings=objective == "masked_lm")
    config.optimizer.update(beta2=0.999, eps=1e-6, weight_decay=0.01)
    config.schedule.kind = "linear"
    return config


def bert_large(objective: str) -> ConfigDict:
    """As Graphcore trains it."""
    config = bert(objective, width=1024, layers=24, heads=16)
    config.model.update(vocab_size=30_522, max_positions=512, norm_eps=1e-3)
    config.model.update(embedding_dropout=0.1, residual_dropout=0.1, attention_dropout=0.0)
    config.data.tokenizer = TOKENIZER
    config.optimizer.clip_norm = None
    config.train.seed = 42
    return config
