"""AdamW in three stages, on the 998M model of the ladder: 875,000 steps on 8 GPUs.

The recipe names no data. Give each stage its own with `--config.stages.N.data.train=PATH`.
"""

from ml_collections import ConfigDict

from jaxlm.config.ladder import ladder


def get_config() -> ConfigDict:
    config = ladder(width=1536, layers=16, global_batch=256, micro_batch=4, steps=None)
    config.stages = (
        dict(name="pretraining", steps=750_000),
        dict(name="domain_adaptation", steps=80_000, lr=1e-4, schedule=dict(kind="constant", warmup_steps=0)),
        dict(
            name="instruction_tuning",
            steps=45_000,
            lr=5e-5,
            weight_decay=0.01,
            schedule=dict(kind="linear", warmup_steps=500, min_lr=0.0),
        ),
    )
    config.train.update(remat="full", log_every=100)
    config.guards.update(spike_factor=2.0, plateau_patience=5000, plateau_cooldown=1000)  # rollback is on by default
    config.checkpoint.update(every=5000, keep=10)
    config.stats.optimizer = True
    return config
