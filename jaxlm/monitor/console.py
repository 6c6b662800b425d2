"""What a person sees of a run: a progress bar on a terminal, plain lines anywhere else."""

import logging
import re
import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger("jaxlm")


class Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Whatever `sys.stdout` is now: under a progress bar it prints above the bar.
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


class RunConsole:
    def __init__(self, total: int) -> None:
        self.stop, self.total, console = total, total, Console()
        self.bar = None
        if log.isEnabledFor(logging.INFO) and console.is_terminal and not console.is_dumb_terminal:
            columns = (
                TextColumn("step {task.completed:,}/{task.total:,}"),
                BarColumn(None),
                TextColumn("{task.description}"),
            )
            self.bar = Progress(*columns, console=console, refresh_per_second=4, expand=True)
            self.task = self.bar.add_task("starting", total=total)
            self.bar.start()

    def training(self, row: Mapping[str, Any], logged: bool) -> None:
        parts = [f"loss {row['loss']:.4f}", f"{row['tokens_per_second']:,.0f} tokens/s"]
        parts += [f"MFU {row['mfu']:.1%}"] if "mfu" in row else []
        parts += [f"{duration((self.stop - row['step']) * row['step_time'])} left"]
        if self.bar:
            self.bar.update(self.task, completed=row["step"], description="  ".join(parts))
        elif logged:
            log.info("  ".join([f"step {row['step']:,}/{self.total:,}", *parts]))

    def evaluation(self, row: Mapping[str, Any]) -> None:
        bits = f", {row['eval_bits_per_byte']:.3f} bits per byte" if "eval_bits_per_byte" in row else ""
        each = [f"{key.partition('/')[2]} {value:.4f}" for key, value in row.items() if key.startswith("eval_loss/")]
        figures = (key for key in row if re.fullmatch(r"eval_(\w+_accuracy|exact_match|f1)", key))
        bits += "".join(f", {key[5:].replace('_', ' ')} {row[key]:.3f}" for key in figures)
        if "eval_loss" in row:
            log.info(
                f"step {row['step']:,}: held-out loss {row['eval_loss']:.4f}{bits}"
                + f" ({', '.join(each)})" * bool(each)
            )
        if scores := [f"{key.partition('/')[2]} {value:.4f}" for key, value in row.items() if key.startswith("tasks/")]:
            log.info(f"step {row['step']:,}: {', '.join(scores)}, in {row['tasks_seconds']:.1f} s")

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
