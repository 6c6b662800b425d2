"""cuDNN's causal attention as two separate calls, for the paths that JAX's public function does not offer."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlm.ops.attention.cudnn_internals import cudnn, replacing

NO_SCORE_MOD = dict(score_mod_name=None, score_mod_jaxpr=None) if jax.__version_info__ >= (0, 12) else {}


def constant_mask() -> contextlib.AbstractContextManager[None]:
    """Before 0.11.1, JAX would have cuDNN compute a gradient for the mask."""
    is_old = hasattr(cudnn, "should_export_dbias")
    return replacing("should_export_dbias", lambda *_: False) if is_old else contextlib.nullcontext()


def forward(q: Array, k: Array, v: Array, window: int | None, **options: Any) -> Any:
    """With `return_residual` it also gives its statistics: the log of each softmax's sum, which has no gradient."""
    with constant_mask():
        return cudnn.dot_product_attention(
            q, k, v, scale=q.shape[-1] ** -0.5, mask_type=cudnn.MaskType.CAUSAL, sliding_window_length=window, **options
        )


def backward(
    window: int | None,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    tables: Sequence[Array] | None,
    out: Array,
    stats: Array,
    grad: Array,
) -> tuple:
    """The gradients of q, k and v. `tables` are the lengths and offsets of packed documents."""
    unused = jnp.zeros(0, q.dtype)
    bias = unused if mask is None else cudnn.combine_bias_and_mask(None, mask, q.dtype)
    grads = cudnn._dot_product_attention_bwd_p.bind(
        *(q, k, v, bias, *(tables or [unused] * 4), unused, unused, stats, out, grad),
        scale=q.shape[-1] ** -0.5,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(mask is not None, False),  # whether there is a bias, and a gradient of it
        mask_type=cudnn.MaskType.CAUSAL,
        layout=cudnn.AttentionLayout.BTNH.value,
        sliding_window_length=window,
        **NO_SCORE_MOD,
    )
    return tuple(grads)
