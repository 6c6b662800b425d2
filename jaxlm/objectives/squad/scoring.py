"""Exact match and F1: of a saved model on a file, and of a run's live weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.base.log import warn_once
from jaxlm.base.paths import write_whole
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.schema import Config
from jaxlm.config.sources import reports_each_source
from jaxlm.data.sampling.held_out import HeldOutBatches
from jaxlm.data.sampling.samples import spread
from jaxlm.data.sampling.sources import open_sources
from jaxlm.inference.engine import Engine
from jaxlm.inference.saved import load_engine
from jaxlm.objectives.encoder.predictor import Predictor
from jaxlm.objectives.squad.answers import Candidates, best_answers, predict, squad_scores
from jaxlm.objectives.squad.questions import QuestionWindows


def file_answers(saved: SavedModel, config: Config) -> tuple[dict[str, float], dict[str, Candidates]]:
    (windows,) = open_sources(config, reading=saved.reading).held_out().values()
    if not isinstance(windows, QuestionWindows):
        raise ConfigError("Synthetic data has no questions to answer. Give --data a SQuAD file.")
    if windows.misplaced:
        warn_once(f"{config.data.eval} has {windows.remark}.")
    predictor = Predictor(load_engine(saved, config.precision.compute), config.data)
    predictions = predict(predictor, windows, range(len(windows.questions)))
    counts = {"questions": len(windows.questions), "misplaced_answers": len(windows.misplaced)}
    return squad_scores(windows.questions, best_answers(predictions)) | counts, predictions


def score_file(
    saved: SavedModel, config: Config, predictions: Path | None = None, nbest: Path | None = None
) -> dict[str, float]:
    scores, found = file_answers(saved, config)
    listed = {key: [{"text": text, "score": score} for text, score in each] for key, each in found.items()}
    for file, content in ((predictions, best_answers(found)), (nbest, listed)):
        try:
            if file:
                write_whole(file, json.dumps(content, indent=1) + "\n")
        except OSError as error:
            raise DataError(f"Cannot write {file}: {error.strerror}. The scores are {scores}.") from None
    return scores


class AnswerScorer:
    """It answers about as many questions as the held-out loss has windows."""

    def __init__(self, config: Config, held_out: Mapping[str, HeldOutBatches]) -> None:
        self.config = config
        self.predictor: Predictor | None = None
        self.sets: dict[str, tuple[QuestionWindows, set[int]]] = {}
        for name, batches in held_out.items():
            windows = batches.samples
            if isinstance(windows, QuestionWindows):
                self.sets[name] = windows, set(spread(len(windows.questions), len(batches.indices)))
                if windows.misplaced:
                    warn_once(f"The held-out data has {windows.remark}.")

    def __bool__(self) -> bool:
        return bool(self.sets)

    def __call__(self, engine: Engine) -> dict[str, float]:
        self.predictor = self.predictor or Predictor(engine, self.config.data)
        scores = {
            name: squad_scores(windows.questions, best_answers(predict(self.predictor, windows, numbers)))
            for name, (windows, numbers) in self.sets.items()
        }
        counts = [len(numbers) for _, numbers in self.sets.values()]
        metrics = {f"eval_{key}": fmean([s[key] for s in scores.values()], counts) for key in ("exact_match", "f1")}
        if reports_each_source(self.config):
            metrics |= {f"eval_{key}/{name}": x for name in scores for key, x in scores[name].items()}
        return metrics
