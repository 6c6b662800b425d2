"""A small ViT for tiny grey images, such as digits: a minute on a CPU. Give it class folders as `data.train`."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.objective = "image_classification"
    config.model.update(width=64, layers=2, heads=4, mlp_width=128, gated_mlp=False, activation="gelu")
    config.model.update(norm="layer", positions="learned", qkv_bias=True, attention_out_bias=True, mlp_bias=True)
    config.model.image.update(height=8, channels=1, patch=4)
    config.data.split = "80,20"
    config.data.images.update(min_crop=0.7, flip=False)
    config.optimizer.lr = 2e-3
    config.schedule.warmup_share = 0.1
    config.train.update(steps=1000, global_batch=64)
    config.eval.every = 250
    return config
