"""What a person sees of a run: a progress bar on a terminal, plain lines anywhere else."""

import contextlib
import logging
import re
import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from jaxlm.base.errors import printable, some

LONGEST_TEXT = 200  # characters; metrics.jsonl has the rest

log = logging.getLogger("jaxlm")


class Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Whatever `sys.stdout` is now: under a progress bar it prints above the bar.
        with contextlib.suppress(ValueError):  # the stream was closed, or its encoding lacks a character
            print(prefix + record.getMessage(), file=sys.stderr if prefix else sys.stdout, flush=True)


def show_messages(is_first: bool = True) -> None:
    """Of a run's processes only the first speaks."""
    if not log.handlers:
        log.addHandler(Messages())
        log.setLevel(logging.INFO if is_first else logging.ERROR)
        log.propagate = False


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours // 24}d {hours % 24}h" if hours >= 48 else f"{hours}:{minute:02}:{second:02}"


def values_under(prefix: str, metrics: Mapping[str, float]) -> str:
    """Lists the metrics whose names begin with `prefix`, without it."""
    found = (f"{name.removeprefix(prefix)} {value:.4f}" for name, value in metrics.items() if name.startswith(prefix))
    return ", ".join(found)


def short_text(value: float | str) -> str:
    """A value on one line."""
    if isinstance(value, str):
        return repr(value[:LONGEST_TEXT]) + ("..." if len(value) > LONGEST_TEXT else "")
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class RunConsole:
    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.last_step = total_steps  # of this start of the run
        self.bar = None
        console = Console()
        if log.isEnabledFor(logging.INFO) and console.is_terminal and not console.is_dumb_terminal:
            columns = (
                TextColumn("step {task.completed:,}/{task.total:,}"),
                BarColumn(None, table_column=Column(ratio=1)),
                TextColumn("{task.description}", table_column=Column()),  # which wraps in a narrow terminal
            )
            self.bar = Progress(*columns, console=console, refresh_per_second=4, expand=True)
            self.task = self.bar.add_task("starting", total=total_steps)
            self.bar.start()

    def show_step(self, row: Mapping[str, Any], is_logged: bool) -> None:
        parts = [f"loss {row['loss']:.4f}", f"lr {row['lr']:.2e}", f"grad norm {row['grad_norm']:.3g}"]
        parts += [f"{name} {row[name]:.3f}" for name in ("margin", "accuracy") if "margin" in row and name in row]
        parts.append(f"{row['tokens_per_second']:,.0f} tokens/s")
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.1%}")
        parts.append(f"{duration((self.last_step - row['step']) * row['step_time'])} left")
        if self.bar:
            self.bar.update(self.task, completed=row["step"], description="  ".join(parts))
        elif is_logged:
            log.info("  ".join([f"step {row['step']:,}/{self.total_steps:,}", *parts]))

    def show_hook_values(self, step: int, values: Mapping[str, float | str]) -> None:
        listed = some(f"{name} {short_text(value)}" for name, value in values.items())
        log.info(printable(f"step {step:,}: {listed}"))

    def show_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        if "eval_loss" in metrics:
            parts = [f"held-out loss {metrics['eval_loss']:.4f}"]
            if "eval_mixture_loss" in metrics:
                parts.append(f"{metrics['eval_mixture_loss']:.4f} by the mixture's weights")
            if "eval_bits_per_byte" in metrics:
                parts.append(f"{metrics['eval_bits_per_byte']:.3f} bits per byte")
            for name, value in metrics.items():
                if re.fullmatch(r"eval_(?!ema_)(\w*accuracy|exact_match|f1|margin|cross_entropy)", name):
                    parts.append(f"{name.removeprefix('eval_').replace('_', ' ')} {value:.3f}")
            if "eval_ema_loss" in metrics:
                parts.append(f"loss of the moving average {metrics['eval_ema_loss']:.4f}")
            by_source = values_under("eval_loss/", metrics)
            log.info(f"step {step:,}: {', '.join(parts)}" + (f" ({by_source})" if by_source else ""))
        scores = values_under("tasks/", metrics)
        if scores:
            log.info(f"step {step:,}: {scores}, in {metrics['tasks_seconds']:.1f} s")

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
