"""The `model.mla` section."""

from dataclasses import dataclass

from jaxlm.config.schema.keys import setting


@dataclass(frozen=True)
class Mla:
    kv_rank: int | None = setting(
        None, "Latent attention (MLA): keys and values come from a vector of this size. None: off.", low=1
    )
    query_rank: int | None = setting(None, "Likewise for queries. None: one matrix makes them.", low=1)
    rope_dim: int = setting(64, "The rotated part of `model.head_dim`. All heads share that part of the key.", low=2)
    value_dim: int | None = setting(None, "Size of a head's value. None: `model.head_dim` - `rope_dim`.", low=1)
    norm_eps: float = setting(1e-6, "Of the RMSNorms on the two latent vectors.", above=0)
