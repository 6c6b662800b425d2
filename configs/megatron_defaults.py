"""The defaults of the Megatron recipe. It leaves the sizes, the rate and the length open, and these are small."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=50_304, width=128, layers=4, heads=4, gated_mlp=False, activation="gelu")
    config.model.update(positions="relative_one_q", attention_out_bias=True, mlp_bias=True, tie_embeddings=True)
    config.model.output_init = "scaled_normal"
    config.data.update(tokenizer="openai-community/gpt2", seq_len=256)
    config.optimizer.update(lr=1e-3, beta2=0.999, weight_decay=0.01)
    config.optimizer.groups = (
        dict(name="attention", pattern=r"attention\.", decay_multiplier=0.5),
        dict(name="embeddings", pattern="embedding", decay_multiplier=0.0),
    )
    config.train.update(steps=1000, global_batch=8, seed=1234)
    config.precision.reduce = "float32"
    config.checkpoint.update(keep=1, keep_optimizer=1)
    config.cluster.start_timeout = 600.0
    config.eval.batches = None
    config.stats.update(every=1, weights=True, gradients=True)
    return config
