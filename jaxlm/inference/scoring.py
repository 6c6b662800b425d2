"""The log-likelihood of continuations. Only their tokens go through the head."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxlm.base.heartbeat import heartbeat
from jaxlm.data.tokenize.tokenizer import Tokenizer, named_tokens
from jaxlm.inference.engine import Engine, longest_short_text, masked_attention
from jaxlm.inference.prefix_tree import Request, Row, packed_rows
from jaxlm.model.params import Params
from jaxlm.ops.vocabulary import local_logits, score_targets
from jaxlm.parallel.mesh import BATCH_SPEC

# For each replica: the tokens in a pass, and the tokens whose logits exist at once.
PASS_TOKENS, HEAD_CHUNK = {"cpu": 1024, "gpu": 8192}, {"cpu": 128, "gpu": 1024}


def start_token(tokenizer: Tokenizer) -> int:
    """What a text with no context is scored after."""
    return tokenizer.special.get(named_tokens(tokenizer).get("bos_token", ""), tokenizer.eod)


class Scorer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.chunk = HEAD_CHUNK[engine.platform]
        mapped = engine.on_each_device(self.local, (BATCH_SPEC, PartitionSpec()), BATCH_SPEC)
        self.step = jax.jit(lambda *args: engine.for_every_host(mapped(*args)))

    def local(self, weights: Params, batch: dict[str, Array], chunks: Array) -> Array:
        """For each pick, its log-probability, and 1 if it is the likeliest token."""
        positions = batch["positions"]
        places = jnp.arange(batch["tokens"].shape[1])

        def distance(queries: Array) -> Array:
            return positions[:, queries, None] - positions[:, None]

        def kernel(
            q: Array, k: Array, v: Array, _segments: Any, window: int | None, _dropout: Any, **options: Any
        ) -> Array:
            def visible(queries: Array) -> Array:
                ancestors = (places <= queries[:, None]) & (queries[:, None] < batch["ends"][:, None])
                return ancestors & (distance(queries) < window) if window else ancestors

            return masked_attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), visible, distance, **options)

        hidden, head = self.engine.forward(weights, kernel, batch["tokens"], positions)
        hidden = hidden.reshape(-1, hidden.shape[-1])
        picks, targets = (batch[name].reshape(-1, self.chunk) for name in ("picks", "targets"))

        def one_chunk(i: Array, results: Array) -> Array:
            logits = local_logits(hidden[picks[i]], head, self.engine.config)
            return results.at[i].set(jnp.stack(score_targets(logits, targets[i]), -1))

        return lax.fori_loop(0, chunks, one_chunk, jnp.zeros((*picks.shape, 2))).reshape(-1, 2)

    def dispatch(self, rows: Sequence[Row], per_replica: int) -> tuple[np.ndarray, Array]:
        """The request of each pick, or -1, and the results to come."""
        replicas = self.engine.replicas
        length = rows[0].capacity
        batch = {name: np.zeros((replicas * per_replica, length), np.int32) for name in ("tokens", "positions", "ends")}
        picks = np.zeros((replicas, per_replica * length, 3), np.int32) - (0, 0, 1)
        counts = [0] * replicas
        for i, row in enumerate(rows):
            local, replica = divmod(i, replicas)
            for name, array in batch.items():
                array[replica * per_replica + local, : len(row.tokens)] = getattr(row, name)
            picks[replica, counts[replica] :][: len(row.picks)] = np.add(row.picks, (local * length, 0, 0))
            counts[replica] += len(row.picks)
        batch |= {"picks": picks[..., 0].astype(np.int32), "targets": picks[..., 1].astype(np.int32)}
        chunks = np.int32(-(-max(counts) // self.chunk))
        return picks[..., 2].ravel(), self.step(self.engine.weights, self.engine.by_rows(batch), chunks)

    def score(self, requests: Sequence[Request]) -> list[tuple[float, bool]]:
        """For each, the continuation's log-likelihood, and whether greedy decoding would give it."""
        passes = []
        for rows in packed_rows(requests, longest_short_text(self.engine.config)):
            per_replica = max(PASS_TOKENS[self.engine.platform] // rows[0].capacity, 1)
            size = per_replica * self.engine.replicas
            passes += [self.dispatch(rows[i : i + size], per_replica) for i in range(0, len(rows), size)]
        sums = np.zeros((len(requests), 2))
        for numbers, results in passes:
            np.add.at(sums, numbers[numbers >= 0], np.asarray(results)[numbers >= 0])
            heartbeat()
        if not np.isfinite(sums).all():
            raise self.engine.overflow()
        return [(float(total), bool(hits == len(r[1]))) for (total, hits), r in zip(sums, requests, strict=True)]
