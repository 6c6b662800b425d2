"""An index of passages, searched exactly. It holds the tower that reads queries, so it outlives the run."""

import dataclasses
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxlm.base.errors import DataError, is_transient
from jaxlm.base.paths import sync
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.load import parse_config
from jaxlm.config.objectives import RETRIEVAL, objective_spec
from jaxlm.config.schema import Config, as_dict
from jaxlm.data.sampling.examples import padded
from jaxlm.data.tokenize.tokenizer_files import settings_for, tokenizer_files
from jaxlm.forward.build import specs_of
from jaxlm.hf.export import MARKER, appearing_whole, check_replaceable
from jaxlm.inference.saved import config_for, load_engine
from jaxlm.objectives.encoder.predictor import Predictor
from jaxlm.objectives.retrieval.cloze import passage_row, query_row
from jaxlm.objectives.retrieval.passage_files import read_passages

FORMAT = 1
VECTORS, PASSAGES, OFFSETS, TOWER = "vectors.npy", "passages.jsonl", "offsets.npy", "query_tower.safetensors"
SEARCHED_AT_ONCE, LOGGED_EVERY = 2**16, 100_000  # passages

log = logging.getLogger("jaxlm")


class Tower(dict[str, np.ndarray]):
    def read(self, names: Any) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, self[name]) for name in names)


def write_tower(folder: Path, saved: SavedModel, config: Config) -> dict[str, Any]:
    """Returns the config under which those weights are a whole model."""
    model = dataclasses.replace(config.model, retriever=dataclasses.replace(config.model.retriever, shared=True))
    of_tower = {name: spec.copy_of for name, spec in specs_of(config.model).items() if spec.copy_of}
    names = of_tower or {name: name for name in specs_of(model)}
    weights = saved.weights().read(names)
    save_file({names[name]: np.ascontiguousarray(x) for name, x in weights}, folder / TOWER)
    for name, text in tokenizer_files(saved.tokenizer(), None).items():
        (folder / name).write_text(text, "utf-8")
    return as_dict(dataclasses.replace(config, model=model))


def write_index(saved: SavedModel, file: Path, out: Path, dtype: str, batch: int | None) -> int:
    """Returns the number of passages."""
    saved.require("jaxlm index", RETRIEVAL, saved.model.objective == RETRIEVAL)
    config = config_for(saved, "synthetic", None, None, dtype)
    tokenizer = saved.tokenizer()
    out = out.resolve()
    check_replaceable(out)
    with appearing_whole(out) as folder:
        with (folder / PASSAGES).open("wb") as copy:  # a bad line shows before any passage is encoded
            sizes = (copy.write(json.dumps(passage).encode() + b"\n") for passage in read_passages(file))
            offsets = np.cumsum(np.append(0, np.fromiter(sizes, np.int64)))
        count = len(offsets) - 1
        if count == 0:
            raise DataError(f"{file} holds no passages. Give DPR's TSV, or JSONL with a text in each record.")
        np.save(folder / OFFSETS, offsets)
        texts = (tokenizer.encode([each["title"], each["text"]]) for each in read_passages(folder / PASSAGES))
        fields = objective_spec(config).fields(config)
        rows = (padded(fields, passage_row(tokenizer, title, text, config.data.seq_len)) for title, text in texts)
        size = config.model.retriever.projection or config.model.width
        with (folder / VECTORS).open("wb") as vectors:
            np.lib.format.write_array_header_1_0(vectors, dict(descr="<f4", fortran_order=False, shape=(count, size)))
            for done, vector in enumerate(Predictor(load_engine(saved, dtype), config.data, rows=batch)(rows), 1):
                vectors.write(vector.astype("<f4").tobytes())
                if done % LOGGED_EVERY == 0:
                    log.info(f"{done:,} of {count:,} passages")
        record = {"format": FORMAT, "kind": "index", "config": write_tower(folder, saved, config)}
        (folder / MARKER).write_text(json.dumps(record | {"files": [MARKER, *(f.name for f in folder.iterdir())]}))
        for each in folder.iterdir():
            sync(each)
    return count


class Index:
    def __init__(self, folder: Path) -> None:
        try:
            record = json.loads((folder / MARKER).read_bytes())
            if record["format"] > FORMAT:
                raise ValueError(f"it has format {record['format']}, which needs a newer jaxlm")
            self.folder = folder
            self.config = parse_config(record["config"])
            self.tower = Tower(load_file(folder / TOWER))
            self.vectors, self.offsets = (np.load(folder / name, mmap_mode="r") for name in (VECTORS, OFFSETS))
            if (folder / PASSAGES).stat().st_size != self.offsets[len(self.vectors)]:
                raise ValueError(f"{PASSAGES} has changed")
        except (OSError, ValueError, LookupError, TypeError, EOFError, SafetensorError) as error:
            if is_transient(error):
                raise DataError(f"{folder} cannot be read: {error}.") from None
            raise DataError(f"{folder} is not a whole index ({error}). Make one with jaxlm index.") from None

    def query_vectors(self, queries: Sequence[str]) -> np.ndarray:
        data = self.config.data
        fields = objective_spec(self.config).fields(self.config)
        saved = SavedModel(str(self.folder), self.config.model, settings_for(str(self.folder)), lambda: self.tower)
        tokenizer = saved.tokenizer()
        engine = load_engine(saved, self.config.precision.compute, len(queries))
        rows = (padded(fields, query_row(tokenizer, ids, data.cloze.query_length)) for ids in tokenizer.encode(queries))
        return np.stack(list(Predictor(engine, data, "query_vectors", min(len(queries), 64))(rows)))

    def passage(self, number: int) -> dict[str, Any]:
        with (self.folder / PASSAGES).open("rb") as raw:
            raw.seek(self.offsets[number])
            return json.loads(raw.readline())

    def search(self, queries: Sequence[str], count: int) -> list[list[dict[str, Any]]]:
        """For each query the best passages, with their scores."""
        vectors = self.query_vectors(queries)
        scores: np.ndarray = np.zeros((len(queries), 0), np.float32)
        numbers: np.ndarray = scores.astype(np.int64)
        for start in range(0, len(self.vectors), SEARCHED_AT_ONCE):
            part = vectors @ self.vectors[start : start + SEARCHED_AT_ONCE].T
            scores = np.hstack([scores, part])
            numbers = np.hstack([numbers, start + np.indices(part.shape)[1]])
            best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
            scores, numbers = (np.take_along_axis(x, best, axis=1) for x in (scores, numbers))
        return [
            [self.passage(number) | {"score": float(score)} for number, score in zip(*each, strict=True)]
            for each in zip(numbers, scores, strict=True)
        ]
