"""Loads lm-eval's tasks, and scores a model on them."""

import contextlib
import importlib.util
import io
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlm.base.errors import ConfigError, DataError, did_you_mean
from jaxlm.base.heartbeat import heartbeat
from jaxlm.base.log import warn_once
from jaxlm.config.schema import EvalConfig

Scores = dict[str, dict[str, float]]  # by task, then by metric


class ProgressBars(io.StringIO):
    """Nobody sees lm-eval's, but they tell the watchdog that it is at work."""

    def write(self, text: str) -> int:
        heartbeat()
        return len(text)


@contextlib.contextmanager
def as_lm_eval_runs() -> Iterator[None]:
    """With its own command's seeds, without its progress bars, and leaving the caller's random numbers alone."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    try:
        with contextlib.redirect_stderr(ProgressBars()), contextlib.redirect_stdout(ProgressBars()):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def task_manager(config: EvalConfig) -> Any:
    from lm_eval.tasks import TaskManager

    folder = config.include_path and str(Path(config.include_path).expanduser())
    if folder and not Path(folder).is_dir():
        raise DataError(f"The folder of tasks {folder} does not exist. Give a folder of lm-eval's YAML files.")
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(config.tasks) <= set(manager.all_subtasks):  # listing lm-eval's own thousands takes seconds
        manager = TaskManager(include_path=folder)
    for name in config.tasks:
        if name not in manager.all_tasks:
            hint = did_you_mean(name, manager.all_tasks) or " `lm-eval ls tasks` lists them."
            raise ConfigError(f"lm-eval has no task {name}{f', and neither has {folder}' if folder else ''}.{hint}")
    return manager


class Tasks:
    """Making one reads the tasks and their data, so that a fault in either shows before any long work."""

    def __init__(self, config: EvalConfig) -> None:
        if importlib.util.find_spec("lm_eval") is None:
            raise ConfigError('Tasks need the eval extra. In a checkout, run: pip install ".[eval]"')
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or even a local file is reported to a server
        manager = task_manager(config)
        self.limit = config.limit
        try:
            with as_lm_eval_runs():
                self.loaded = manager.load(list(dict.fromkeys(config.tasks)))
        except Exception as error:  # a task is a program, and may fail in any way
            raise DataError(
                f"lm-eval cannot load {', '.join(config.tasks)}: {type(error).__name__}: {str(error)[:500]}\n"
                "Check the task's file, and that its data can be reached or is in the cache."
            ) from error
        for name, task in self.loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise ConfigError(f"The task {name} runs generated code or needs images. Export the model for that.")
            own = task.get_config("num_fewshot")
            if own == 0 and config.fewshot:
                warn_once(f"The task {name} is defined with no solved examples, so it gets none.")
            task.set_config("num_fewshot", (own or 0) if config.fewshot is None or own == 0 else config.fewshot)

    def score(self, model: Any) -> Scores:
        from lm_eval.evaluator import evaluate

        for task in self.loaded["tasks"].values():
            task.set_fewshot_seed(1234)  # the same examples in each evaluation
        try:
            with as_lm_eval_runs():
                outcome: Any = evaluate(model, self.loaded, limit=self.limit, bootstrap_iters=0, log_samples=False)
        except Exception as error:
            if isinstance(error, ConfigError | jax.errors.JaxRuntimeError):
                raise
            raise DataError(
                f"lm-eval cannot run {', '.join(self.loaded['tasks'])[:200]}: {type(error).__name__}: "
                f"{str(error)[:500]}\nCheck the task's file: its metrics, and its examples for any few shots."
            ) from error
        return {
            task: {key.removesuffix(",none"): float(x) for key, x in metrics.items() if is_score(key, x)}
            for task, metrics in outcome["results"].items()
        }


def is_score(key: str, value: Any) -> bool:
    return "," in key and "_stderr," not in key and isinstance(value, int | float | np.number)
