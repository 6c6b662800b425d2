"""A run's evaluation: the held-out loss, the objective's own scores and lm-eval's tasks, on the live weights."""

import logging
import pkgutil
import time
from collections.abc import Mapping
from typing import Any

import jax

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.config.objectives import objective_spec
from jaxlm.config.safeguards import ema_names
from jaxlm.config.sources import reports_each_source
from jaxlm.data.sampling.batches import identity_of
from jaxlm.data.sampling.held_out import held_out_batches
from jaxlm.data.sampling.sources import Sources
from jaxlm.inference.engine import check_can_decode, engine_beside_run
from jaxlm.inference.held_out import held_out_loss, mixture_loss, mixture_shares
from jaxlm.inference.tasks import Scores, Tasks
from jaxlm.step.compile import jit_eval_step
from jaxlm.step.state import StepPlan, TrainState

log = logging.getLogger("jaxlm")


def named(scores: Scores) -> dict[str, float]:
    return {f"tasks/{task}/{key}": x for task, each in scores.items() for key, x in each.items()}


class Evaluation:
    def __init__(self, sources: Sources, generation: Mapping[str, Any]) -> None:
        config = sources.config
        self.held_out = held_out_batches(sources)
        self.by_name = reports_each_source(config)
        self.shares = mixture_shares(config, self.held_out)
        self.ema_names = ema_names(config)
        scorer = objective_spec(config).scorer
        self.scorer = pkgutil.resolve_name(scorer)(config, self.held_out) if scorer else None
        if config.eval.tasks:
            check_can_decode(config)
        self.tasks = Tasks(config.eval) if config.eval.tasks else None
        self.tokenizer = sources.any_tokenizer()
        if self.tasks and self.tokenizer is None:
            raise ConfigError("eval.tasks are text, and need a tokenizer. Set data.tokenizer to that of the data.")
        if self.tasks and self.tokenizer:
            from jaxlm.inference.harness import Model

            self.model = Model(config.model, self.tokenizer, generation)
            self.task_metrics = set(named(self.tasks.score(self.model)))  # a task that cannot run fails now

    def __bool__(self) -> bool:
        return bool(self.held_out or self.tasks)

    def identities(self) -> dict[str, str]:
        return {f"{name} (held out)": identity_of(batches.samples) for name, batches in self.held_out.items()}

    def gives(self, metric: str) -> bool:
        """As far as can be told before the first evaluation."""
        kind, *names = metric.split("/")
        if kind == "tasks":
            return bool(self.tasks) and metric in self.task_metrics
        if kind == "eval_mixture_loss":
            return bool(self.shares) and not names
        return bool(self.held_out) and (not names or (self.by_name and names[0] in self.held_out))

    def start(self, step_plan: StepPlan) -> None:
        """Once the micro-batch is settled."""
        self.eval_step = jit_eval_step(step_plan)
        self.offloads_optimizer = step_plan.config.train.offload_optimizer
        shardings = {name: step_plan.layout.stored[name] for name in step_plan.optimizer.specs}
        self.to_devices = jax.jit(lambda ema: jax.device_put(ema, shardings))
        if self.tasks or self.scorer:
            self.engine = engine_beside_run(step_plan)
        if self.tasks:
            self.model.on(self.engine)

    def held_out_metrics(self, state: TrainState) -> dict[str, float]:
        metrics = held_out_loss(self.eval_step, state, self.held_out, self.by_name) if self.held_out else {}
        if self.shares:
            metrics.setdefault("eval_mixture_loss", mixture_loss(self.shares, int(state.step), metrics))
        if self.scorer:
            self.engine.load_state(state)
            metrics |= self.scorer(self.engine)
            self.engine.weights.clear()
        return metrics

    def ema_metrics(self, state: TrainState) -> dict[str, float]:
        """The same, with the moving average in place of the weights that train."""
        ema = state.opt_state.ema or {}
        if self.offloads_optimizer:
            ema = self.to_devices(ema)
        metrics = {}
        for key, value in self.held_out_metrics(state.replace(params=state.params | ema)).items():
            name, slash, source = key.partition("/")
            if name in self.ema_names:
                metrics[self.ema_names[name] + slash + source] = value
        return metrics

    def __call__(self, state: TrainState) -> dict[str, float]:
        began = time.perf_counter()
        metrics = self.held_out_metrics(state)
        if state.opt_state.ema and self.held_out:
            metrics |= self.ema_metrics(state)
        if self.tasks:
            tasks_began = time.perf_counter()
            self.engine.load_state(state)
            try:
                metrics |= named(self.tasks.score(self.model))
            except (ConfigError, DataError) as error:  # some faults need real answers to show, and are not worth a run
                log.warning(f"This evaluation has no scores of tasks, and training goes on. {error}")
            self.engine.weights.clear()  # the next step needs the room
            metrics["tasks_seconds"] = time.perf_counter() - tasks_began
        return metrics | {"eval_seconds": time.perf_counter() - began}
