"""What the rungs of the H100 ladder share: the Marin scaling ladder's architecture, trained with AdamW."""

from ml_collections import ConfigDict

from jaxlm.config.load import default_config


def ladder(*, width: int, layers: int, global_batch: int, micro_batch: int, steps: int | None) -> ConfigDict:
    config = default_config()
    # The vocabulary is Llama 3's; marin-community/marin-tokenizer is an open copy of its tokenizer.
    config.model.update(vocab_size=128_256, width=width, layers=layers, qk_norm=True, rope_theta=500_000.0)
    config.model.rope_scaling.factor = 8.0
    config.model.heads = width // 128  # kv_heads stays equal to this: the ladder does not group queries
    config.data.update(seq_len=4096, split="999,1")
    config.optimizer.update(lr=3e-4, beta1=0.9, beta2=0.95, weight_decay=0.1, clip_norm=1.0)
    config.schedule.update(kind="cosine", warmup_steps=2000, min_lr=3e-5)
    config.train.update(steps=steps, global_batch=global_batch, micro_batch=micro_batch)
    config.mesh.zero = 2
    config.eval.every = 5000
    return config
