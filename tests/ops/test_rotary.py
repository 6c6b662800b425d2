"""The scaled rotations, against transformers' own, at published settings."""

import numpy as np
import pytest

from jaxlm.config.schema import RopeScaling
from jaxlm.ops.rotary import rotation

SHORT, LONG = np.linspace(1, 2, 32).tolist(), np.linspace(1, 40, 32).tolist()
CASES = {
    "linear": (dict(factor=8), {}),
    "yarn": (dict(factor=40, original_length=4096), {}),
    "yarn-gpt-oss": (dict(factor=32, original_length=4096, truncate=False), dict(truncate=False)),
    "yarn-kimi": (
        dict(factor=32, original_length=4096, beta_fast=1, attention_factor=1),
        dict(beta_fast=1.0, attention_factor=1.0),
    ),
    "longrope": (
        dict(factor=32, original_length=40, short_factors=SHORT, long_factors=LONG),
        dict(short_factor=SHORT, long_factor=LONG),
    ),
}


@pytest.mark.oracle
@pytest.mark.parametrize("name", CASES)
def test_a_scaled_rotation_matches_transformers_in_each_row(name):
    import torch
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    kind = name.partition("-")[0]
    ours, more = CASES[name]
    theirs = dict(rope_type=kind, rope_theta=5e4, factor=float(ours["factor"])) | more
    if kind != "linear":
        theirs["original_max_position_embeddings"] = ours["original_length"]
    module = LlamaRotaryEmbedding(LlamaConfig(head_dim=64, rope_parameters=theirs))
    positions = np.arange(40) + np.arange(2)[:, None]  # the second row is just long enough for the long factors
    cos, sin = rotation(positions, 64, 5e4, RopeScaling(kind=kind, **ours))
    for row in range(2):
        their_cos, their_sin = module(torch.zeros(1), torch.tensor(positions[row : row + 1]))
        np.testing.assert_allclose(cos[row, :, 0], their_cos[0], atol=1e-5)
        np.testing.assert_allclose(sin[row, :, 0, 32:], their_sin[0, :, 32:], atol=1e-5)
