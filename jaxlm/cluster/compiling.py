"""Tells another thread whether JAX is tracing or compiling, which may take minutes and sends no heartbeat."""

from typing import Any

import jax

EVENTS = "/jax/core/compile/"  # each is reported as a scalar when it begins, and as a duration when it ends

_under_way: list[str] = []


def note_beginning(event: str, *_: Any, **__: Any) -> None:
    if event.startswith(EVENTS):
        _under_way.append(event)


def note_end(event: str, *_: Any, **__: Any) -> None:
    if event in _under_way:
        _under_way.remove(event)


def is_compiling() -> bool:
    return bool(_under_way)


jax.monitoring.register_scalar_listener(note_beginning)
jax.monitoring.register_event_duration_secs_listener(note_end)
