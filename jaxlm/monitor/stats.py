"""Turns a step's statistics into a row of the log, and writes the tensors that are to be dumped."""

import collections
import io
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from jaxlm.base.paths import write_whole
from jaxlm.config.layer_kinds import is_sparse
from jaxlm.config.schema import Config

KINDS = {"norms": r"norm\.", "embedding": "embedding", "attention": r"attention\.", "mlp": r"mlp\.", "head": ""}
OPERANDS = ("input", "weight", "gradient")


def group_of(config: Config, name: str) -> str:
    """The optimizer's groups come first."""
    patterns = [*((group.name, group.pattern) for group in config.optimizer.groups), *KINDS.items()]
    return name if config.stats.by_tensor else next(group for group, pattern in patterns if re.search(pattern, name))


def memory_in_use() -> dict[str, int]:
    """A CPU has only the process's."""
    usage = jax.local_devices()[0].memory_stats() or {"bytes_in_use": psutil.Process().memory_info().rss}
    return {f"stats/memory/{key}": usage[key] for key in ("bytes_in_use", "peak_bytes_in_use") if key in usage}


def stats_row(config: Config, stats: Mapping[str, Any]) -> dict[str, float]:
    row: dict[str, float] = {**memory_in_use()} if config.stats.memory else {}
    for kind in (kind for kind in stats if kind not in ("dump", "dumped", "routing", "fp8")):
        sums = collections.defaultdict[str, float](float)
        for name, value in stats[kind].items():
            sums[group_of(config, name)] += float(value)
        row |= {f"stats/{kind}/{group}": x if kind == "zeros" else math.sqrt(x) for group, x in sums.items()}
    for layer, shares in enumerate(stats.get("routing", ())):
        if is_sparse(config.model, layer):
            row |= {
                f"stats/routing/layers.{layer}/{i}": float(x * (len(shares) - 1)) for i, x in enumerate(shares[:-1])
            }
            row[f"stats/routing/layers.{layer}/dropped"] = float(shares[-1])
    for name, scales in stats.get("fp8", {}).items():
        row |= {
            f"stats/fp8/{name.removesuffix('.scales')}/{x}": float(s) for x, s in zip(OPERANDS, scales, strict=True)
        }
    return row


def dump_tensors(workdir: Path, step: int, stats: Mapping[str, Any]) -> None:
    """The weights after the step, and the gradients that it followed."""
    kinds = {"weights": stats["dumped"], "gradients": stats.get("dump", {})}
    arrays = {f"{kind}/{name}": x for kind, each in kinds.items() for name, x in each.items()}
    if arrays:
        content = io.BytesIO()
        np.savez(content, **arrays)
        try:
            (workdir / "tensors").mkdir(exist_ok=True)
            write_whole(workdir / f"tensors/{step}.npz", content.getvalue())
        except OSError as error:
            logging.getLogger("jaxlm").warning(f"The tensors of step {step:,} were not saved: {error.strerror}.")
