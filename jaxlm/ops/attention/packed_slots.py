"""The backward pass of packed attention for JAX before 0.12.1, where each place for a document costs time.

There XLA tells cuDNN only how many places there are, and not how many tokens. So cuDNN asks for a whole sequence's
workspace for each place, used or not, and XLA clears it all before each call. Here a call is given only about as many
places as its micro-batch has documents.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxlm.ops.attention import cudnn_calls
from jaxlm.ops.attention.cudnn_internals import cudnn

IS_NEEDED = jax.__version_info__ < (0, 12, 1)
MOST_SIZES = 5  # each is a cuDNN graph to compile


def sizes(limit: int) -> list[int]:
    """Places for each row, from the fewest up. With one, JAX would take the rows for unpacked."""
    return sorted(size for halvings in range(MOST_SIZES) if (size := limit >> halvings) > 1)


def vjp(
    fused: Callable[..., Any], q: Array, k: Array, v: Array, lengths: Array, offsets: Array, window: int | None
) -> tuple[Array, Callable[[Array], tuple]]:
    """As `jax.vjp(fused, q, k, v)`."""
    out, stats = checkpoint_name(fused(q, k, v, return_residual=True), "attention")
    return out, jax.tree_util.Partial(functools.partial(pull_back, window), q, k, v, lengths, offsets, out, stats)


def pull_back(
    window: int | None,
    q: Array,
    k: Array,
    v: Array,
    lengths: Array,
    offsets: Array,
    out: Array,
    stats: Array,
    grad: Array,
) -> tuple:
    """Sinks need this call on every release. The later ones get all the places."""
    rows = len(q)
    choices = sizes(lengths.shape[1]) if IS_NEEDED else [lengths.shape[1]]
    # This moves the documents of all the rows to the first places, which is where `stats` has them too.
    tables = cudnn._fix_seqlen_offsets(lengths, lengths, offsets, offsets, q, k)

    def with_places(size: int) -> tuple:
        widths = (size, size, size + 1, size + 1)
        first = [
            table.ravel()[: rows * width].reshape(rows, width) for table, width in zip(tables, widths, strict=True)
        ]
        return cudnn_calls.backward(window, q, k, v, None, first, out, stats[: rows * size], grad)

    too_few = rows * jnp.array(choices) < (lengths > 0).sum()
    return lax.switch(too_few.sum(), [functools.partial(with_places, size) for size in choices])
