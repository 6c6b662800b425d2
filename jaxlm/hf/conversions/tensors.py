"""Parameters whose values are stored in another form."""

import numpy as np

from jaxlm.config.schema import ModelConfig
from jaxlm.hf.conversions.base import Recoding


def reordered(x: np.ndarray, head: int, order: np.ndarray) -> np.ndarray:
    """Each `head` outputs end in the ones that rotate, and those take this order."""
    plain = head - len(order)
    heads = x.reshape(*x.shape[:-1], -1, head)
    return heads[..., np.concatenate([np.arange(plain), plain + order])].reshape(x.shape)


def interleaved_rotation(parameters: str, is_per_head: bool) -> Recoding:
    """They turn neighbours, and we turn each element with the one that is half the rotated part further on."""

    def evens_first(model: ModelConfig) -> np.ndarray:
        return np.arange(model.mla.rope_dim).reshape(-1, 2).T.ravel()

    def head(x: np.ndarray, model: ModelConfig) -> int:
        return model.head_dim if is_per_head else x.shape[-1]

    return Recoding(
        parameters,
        lambda x, model: reordered(x, head(x, model), evens_first(model)),
        lambda x, model: reordered(x, head(x, model), np.argsort(evens_first(model))),
        switch="rope_interleave",
    )


INTERLEAVED_QUERIES = interleaved_rotation(r"attention\.query\.\w+", is_per_head=True)
INTERLEAVED_KEY = interleaved_rotation(r"attention\.kv_down\.\w+", is_per_head=False)
# In fp32, as Gemma adds it: bf16 would round a small gain away.
GAIN_LESS_ONE = Recoding(
    r"\.gain", lambda x, model: x.astype(np.float32) + 1, lambda x, model: x.astype(np.float32) - 1
)
