"""Hubble 1B, from its GPT-NeoX recipe: 1.18B parameters with grouped queries, 101B tokens on 32 GPUs."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    # 50,304 is OLMo's tokenizer as NeoX pads it. NeoX makes a gated MLP a third of `intermediate_size` wide,
    # and gives it biases unless told otherwise.
    config.model.update(vocab_size=50_304, width=2048, layers=16, heads=32, kv_heads=8, mlp_width=8192, mlp_bias=True)
    config.data.update(seq_len=2048, split="969,30,1")
    config.optimizer.update(lr=4e-4, beta1=0.9, beta2=0.95, weight_decay=0.1, clip_norm=1.0)
    config.schedule.update(kind="cosine", warmup_steps=2400, min_lr=4e-5)
    config.train.update(steps=48_000, global_batch=1024, micro_batch=16)
    config.precision.reduce = "float32"
    config.mesh.zero = 1
    config.checkpoint.update(every=1000, keep=None, extra_steps=(0, 1, 4, 16, 64, 256, 512))
    config.eval.update(every=2000, batches=10)
    return config
