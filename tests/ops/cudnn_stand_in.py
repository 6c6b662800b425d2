"""cuDNN's two attention calls for a CPU, below all of JAX's own code: they see only what XLA would be handed.

As in cuDNN, a packed call finds each document by an offset in elements, and keeps a row of statistics for each place.
What no document covers is NaN.
"""

import functools
import math

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

backward_places = []  # of each backward call


def documents(q, k, v, q_lengths, k_lengths, q_offsets, k_offsets):
    """For each place in use: its number, and the elements of its queries, keys, values and results.

    XLA gives the values the keys' offsets, and the results the queries'.
    """
    rows, length = q.shape[:2]
    shapes = (q.shape, k.shape, v.shape, (*q.shape[:3], v.shape[3]))
    offsets = (q_offsets, k_offsets, k_offsets, q_offsets)
    if not q_offsets.size:
        q_lengths = k_lengths = np.full(rows, length)
        offsets = [np.arange(rows) * math.prod(shape[1:]) for shape in shapes]
        assert q.shape[3] == v.shape[3] or (q.shape[3], v.shape[3]) == (192, 128), "cuDNN has no other unequal sizes"

    def elements(place, shape, lengths, offsets):
        own = (lengths.ravel()[place], *shape[2:])
        return (offsets.ravel()[place] + np.arange(math.prod(own))).reshape(own) % math.prod(shape)

    for place in np.flatnonzero(q_lengths):
        lengths = (q_lengths, k_lengths, k_lengths, q_lengths)
        yield place, *map(functools.partial(elements, place), shapes, lengths, offsets)


def read(x, elements, heads):
    return np.repeat(x.ravel()[elements].astype(np.float64), heads // elements.shape[1], axis=1)


def scores_of(q, k, bias, place, scale, window):
    distance = np.arange(len(q))[:, None] - np.arange(len(k))
    scores = np.einsum("qhd,khd->hqk", q, k) * scale + (bias[place].astype(np.float64) if bias.size else 0)
    return np.where((distance >= 0) & (distance < (window or len(q))), scores, -np.inf)


def forward(outputs, scale, window, q, k, v, bias, *tables):
    heads, (out, *stats) = q.shape[2], (np.full(x.shape, np.nan, x.dtype) for x in outputs)
    for place, queries, keys, values, results in documents(q, k, v, *tables[:4]):
        scores = scores_of(read(q, queries, heads), read(k, keys, heads), bias, place, scale, window)
        log_sum = np.logaddexp.reduce(scores, axis=-1)
        out.ravel()[results] = np.einsum("hqk,khd->qhd", np.exp(scores - log_sum[..., None]), read(v, values, heads))
        for each in stats:
            each[place, :, : len(queries)] = log_sum
    return [out, *stats]


def backward(outputs, scale, window, q, k, v, bias, *rest):
    heads, grads = q.shape[2], [np.full(x.shape, np.nan, x.dtype) for x in outputs]
    stats, out, grad = rest[6:]
    assert not rest[2].size or len(stats) == rest[0].size
    backward_places.append(len(stats))
    for place, queries, keys, values, results in documents(q, k, v, *rest[:4]):
        parts = ((q, queries), (k, keys), (v, values), (out, results), (grad, results))
        q_, k_, v_, out_, grad_ = (read(x, elements, heads) for x, elements in parts)
        weights = np.exp(scores_of(q_, k_, bias, place, scale, window) - stats[place, :, : len(q_), None])
        d_scores = weights * (np.einsum("qhd,khd->hqk", grad_, v_) - (grad_ * out_).sum(-1).T[..., None]) * scale
        grads[0].ravel()[queries] = np.einsum("hqk,khd->qhd", d_scores, k_)
        for into, at, a, b in ((grads[1], keys, d_scores, q_), (grads[2], values, weights, grad_)):
            into.ravel()[at] = np.einsum("hqk,qhd->khd", a, b).reshape(*at.shape[:2], -1, at.shape[2]).sum(2)
    return grads


def lowering(function, context, *operands, scale, mask_type, layout, sliding_window_length, dropout_rate, **rest):
    assert not rest["variadic_args"][1], "nothing needs a mask's gradient"
    assert (mask_type, layout, dropout_rate) == (cudnn.MaskType.CAUSAL, cudnn.AttentionLayout.BTNH.value, 0)
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in context.avals_out]

    def on_host(*arrays):
        return function(outputs, scale, sliding_window_length, *map(np.asarray, arrays))

    return mlir.lower_fun(lambda *arrays: jax.pure_callback(on_host, outputs, *arrays))(context, *operands)


def install(monkeypatch, capability=9.0):
    backward_places.clear()
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92600)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda wanted: float(wanted) <= capability)
    mlir.register_lowering(cudnn._dot_product_attention_fwd_p, functools.partial(lowering, forward), "cpu")
    mlir.register_lowering(cudnn._dot_product_attention_bwd_p, functools.partial(lowering, backward), "cpu")
