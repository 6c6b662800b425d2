"""Llama 3 8B on 8 GPUs. The variant `:128k` has Llama 3.1's context of 131,072 tokens, on 16.

The architecture is Meta's. The batch, length and rates are a starting point, and no published recipe.
"""

from ml_collections import ConfigDict

import jaxlm


def get_config(variant: str = "8k") -> ConfigDict:
    config = jaxlm.default_config()
    config.model.update(vocab_size=128_256, width=4096, layers=32, heads=32, kv_heads=8, mlp_width=14_336)
    config.model.rope_theta = 500_000.0
    config.data.update(seq_len=8192, split="999,1")
    config.schedule.update(warmup_steps=2000, min_lr=3e-5)
    config.train.update(steps=40_000, global_batch=512, micro_batch=1)
    config.mesh.zero = 3
    if variant == "128k":
        config.model.rope_scaling.factor, config.data.seq_len = 8.0, 131_072
        config.train.update(global_batch=32, remat="selective")
        config.mesh.context = 16
    elif variant != "8k":
        raise jaxlm.ConfigError(f"It has the variants 8k and 128k, and no {variant}.")
    return config
