"""Lets the runs of one process share their programs, if their configs differ only in hyperparameters.

A user's code may read any key while it is traced, or close over anything. So a run with such components is always
traced anew, and it is JAX's compile cache that finds whether the program is the same.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar, cast

from jaxlm.config.components import ARGUMENTS
from jaxlm.config.schema import Config
from jaxlm.optim.hyperparameters import without_hyperparameters

Maker = TypeVar("Maker", bound=Callable[..., Any])

UNTRACED_SECTIONS = ("checkpoint", "resume", "stop", "cluster", "trace", "trackers", "custom", "components")
MOST_KEPT = 64  # programs; a run has about four

_programs = contextvars.ContextVar[list[tuple[Any, Any]] | None]("programs", default=None)


@contextlib.contextmanager
def sharing_programs() -> Iterator[None]:
    token = _programs.set([])
    try:
        yield
    finally:
        _programs.reset(token)


def traced_part(config: Config) -> Config:
    """Configs that agree in this give the same programs, unless they have components."""
    return replace(without_hyperparameters(config), **{name: getattr(Config, name) for name in UNTRACED_SECTIONS})


def shared(make: Maker) -> Maker:
    """For a function of a `StepPlan` whose result does not depend on the hyperparameters."""

    @functools.wraps(make)
    def reuse_or_make(plan: Any, *args: Any, **kwargs: Any) -> Any:
        programs = _programs.get()
        if programs is None or any(getattr(plan.config.components, name) for name in ARGUMENTS):
            return make(plan, *args, **kwargs)
        key = (make, traced_part(plan.config), plan.mesh, args, kwargs)
        for known, program in programs:
            if known == key:
                return program
        program = make(plan, *args, **kwargs)
        programs.append((key, program))
        del programs[:-MOST_KEPT]
        return program

    return cast(Maker, reuse_or_make)
