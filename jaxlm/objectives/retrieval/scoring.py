"""A saved retriever's accuracy on a file."""

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.schema import Config
from jaxlm.data.sampling.sources import open_sources
from jaxlm.inference.saved import load_engine
from jaxlm.objectives.encoder.predictor import Predictor


def file_ranks(saved: SavedModel, config: Config) -> dict[str, float]:
    """Each block's query is ranked against all of the file's blocks."""
    (blocks,) = open_sources(config, reading=saved.reading).held_out().values()
    engine = load_engine(saved, config.precision.compute)
    rows = [row for row in map(blocks.__getitem__, range(len(blocks))) if row["weights"]]
    if not rows:
        raise DataError(f"{config.data.eval} has only documents of one sentence, which this model's run left out.")
    passages, queries = (
        np.stack(list(Predictor(engine, config.data, method)(rows))) for method in ("outputs", "query_vectors")
    )
    scores = (passages @ query for query in queries)
    ranks = np.array([np.count_nonzero(~(each < each[i])) for i, each in enumerate(scores)])
    return {f"top{k}_accuracy": float(np.mean(ranks <= k)) for k in config.eval.top_k} | {"blocks": len(ranks)}
