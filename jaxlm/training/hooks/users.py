"""Calls a user's hooks, `components.hooks`, and stands between their faults and the run."""

import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxlm.base.errors import RunError
from jaxlm.config.components import name_of
from jaxlm.config.safeguards import is_reserved_metric
from jaxlm.step.state import TrainState
from jaxlm.training.hooks.base import Hook, Metrics
from jaxlm.training.hooks.control import Stop
from jaxlm.training.hooks.handle import Run
from jaxlm.training.hooks.saving import save


class BadResult(Exception):
    """What a hook returned cannot join a row."""


class UserHooks(Hook):
    """A hook that fails keeps none of the others from being called, since other processes may wait for them."""

    def on_start(self) -> None:
        """Once, after the compile."""
        run = Run(self.plan, self.control)
        for name, hook in self.hooks_with("on_start"):
            try:
                with self.clock.counting("evaluation"):
                    hook.on_start(run)
            except Exception as error:
                raise RunError(f"{name} failed in on_start, before any step.\n{describe_failure(error)}") from None

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        hooks = list(self.hooks_with("after_step"))
        if not (hooks and self.recorder.is_logged(step)):
            return
        self.control.meet_at_this_step()  # a hook may stop the run, or fail, in one process alone
        # Read now, and not a step late: the next step will take over the memory of this state.
        row = self.recorder.read()
        if row is None:
            return
        added: dict[str, Any] = {}
        if not self.recorder.fault:  # or the step is about to be undone
            with self.recorder.paused(), self.clock.counting("evaluation"):
                for name, hook in hooks:
                    try:
                        result = hook.after_step(step, with_own_containers(state), dict(row))
                        added |= self.plain_values(result, row, added)
                    except Exception as error:
                        self.fail(name, "after_step", step, error)
        self.recorder.publish(row, added)

    def on_end(self, step: int, state: TrainState) -> None:
        """Once, when the run has finished or stopped and its last save is whole. Not after a failure."""
        hooks = list(self.hooks_with("on_end"))
        if not hooks or self.has_failed():
            return
        for name, hook in hooks:
            try:
                with self.clock.counting("evaluation"):
                    hook.on_end(step, with_own_containers(state))
            except Exception as error:
                self.fail(name, "on_end", step, error)
        stop = self.control.stop
        self.control.agree()
        if not self.has_failed():
            self.control.stop = stop  # it is too late for `run.stop`
        elif self.control.saved_step != step:
            save(self.context, step, state)
            self.plan.store.wait()

    def hooks_with(self, method: str) -> Iterator[tuple[str, Any]]:
        for number, hook in enumerate(self.config.components.hooks):
            if hasattr(hook, method):
                yield f"components.hooks[{number}] ({name_of(hook)})", hook

    def has_failed(self) -> bool:
        return self.control.stop is not None and self.control.stop.kind == "failed"

    def fail(self, name: str, method: str, step: int, error: Exception) -> None:
        """Asks for a save of this step, after which the run ends with an error."""
        reason = f"{name} failed in {method}"
        place = f" on process {self.plan.peers.index}" if self.plan.peers.count > 1 else ""
        message = f"{reason} at step {step:,}{place}. That step is saved."
        if step < self.config.train.steps:
            message += " Mend or remove the hook, and the same command goes on from there."
        message += f"\n{describe_failure(error)}"
        self.control.request_stop(Stop(reason, "failed", message))

    def plain_values(self, result: Any, row: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
        """Checks what `after_step` returned, and gives it as Python's numbers and strings."""
        if result is None:
            return {}
        if not isinstance(result, Mapping):
            raise BadResult(f"It returned {describe_type(result)}. Return a dict of numbers and strings, or None.")
        for name in result:
            if not (isinstance(name, str) and name):
                raise BadResult(f"It returned the name {name!r}. A name is a string that is not empty.")
            if name in row or is_reserved_metric(self.config, name):
                raise BadResult(f"It returned {name!r}, a name that jaxlm uses in metrics.jsonl. Choose another.")
            if name in added:
                raise BadResult(f"It returned {name!r}, as did a hook before it. Choose another name.")
        return {name: plain_value(name, value) for name, value in result.items()}


def plain_value(name: str, value: Any) -> int | float | str:
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    plain = value.item() if is_scalar else value
    if not isinstance(plain, int | float | str):
        raise BadResult(f"It returned {describe_type(value)} as {name!r}. Each value must be one number or a string.")
    return plain


def with_own_containers(state: TrainState) -> TrainState:
    """The same arrays in new dicts, so that a hook that pops or sets a weight does not change the training."""
    return jax.tree.map(lambda array: array, state)


def describe_type(value: Any) -> str:
    if isinstance(value, np.ndarray | jax.Array):
        return f"an array of {value.dtype} with the shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"


def describe_failure(error: Exception) -> str:
    if isinstance(error, BadResult):
        return str(error)
    from_the_hook = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, from_the_hook)).rstrip()
