"""`jaxlm average`: the mean of several models' weights, made one weight at a time."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxlm.base.errors import DataError, some
from jaxlm.checkpoint.averaged import write_average
from jaxlm.checkpoint.finding import is_run
from jaxlm.checkpoint.integrity import MANIFEST
from jaxlm.checkpoint.saved import SavedModel, Weights, source_shapes
from jaxlm.config.components import MODEL_COMPONENTS
from jaxlm.data.tokenize.tokenizer import vocab_fingerprints
from jaxlm.hf.canonical import effective_values, keys_that_change_logits
from jaxlm.hf.export import appearing_whole
from jaxlm.pretrained.open import open_model, stored_config

Shapes = Mapping[str, tuple[int, ...]]

log = logging.getLogger("jaxlm")


def average(names: Sequence[str], out: Path) -> list[str]:
    """Writes the mean to `out`, whole or not at all. Returns what the names stood for."""
    out = out.expanduser().resolve()
    check_is_new(out)
    models = [open_model(name) for name in names]
    first = models[0]
    run_config = stored_config(names[0])
    for other in models[1:]:
        check_same_settings(first, other)
        check_same_components(first, other)
    data = with_common_tokenizer(models).data

    weights = [saved.weights() for saved in models]
    shapes = source_shapes(first, weights[0])
    for other, theirs in zip(models[1:], weights[1:], strict=True):
        check_same_shapes(first, shapes, other, source_shapes(other, theirs))

    context = max(saved.model.max_positions for saved in models)
    like = replace(first, model=replace(first.model, max_positions=context), data=data)
    sources = [saved.name for saved in models]
    log.info(f"Averaging {sum(map(math.prod, shapes.values())):,} parameters.")
    with appearing_whole(out, check_is_new) as folder:
        means = mean_weights(sources, weights, shapes)
        missing = getattr(weights[0], "missing", ())
        write_average(folder, like, means, sources=sources, missing=missing, run_config=run_config)
    return sources


def mean_weights(
    sources: Sequence[str], weights: Sequence[Weights], shapes: Shapes
) -> Iterator[tuple[str, np.ndarray]]:
    """In fp32. The sum is in fp64, so that it loses nothing, however many models there are."""
    for name, shape in shapes.items():
        total = np.zeros(shape, np.float64)
        for source, each in zip(sources, weights, strict=True):
            add_finite(total, each.read([name]), source)
        total /= len(weights)
        yield name, total.astype(np.float32)


def add_finite(total: np.ndarray, values: Iterable[tuple[str, np.ndarray]], source: str) -> None:
    for name, value in values:
        if not np.isfinite(value).all():
            raise DataError(f"In {source}, {name} is not finite, and would spoil the mean. Leave that model out.")
        total += value


def check_is_new(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} exists already, and nothing is overwritten. Give --out a new folder.")
    for folder in out.parents:
        if is_checkpoint_or_their_folder(folder):
            raise DataError(f"{out} lies in {folder}, which belongs to a saved model. Give --out another folder.")


def is_checkpoint_or_their_folder(folder: Path) -> bool:
    return (folder.name == "checkpoints" and is_run(folder.parent)) or (folder / MANIFEST).exists()


def mismatch(first: SavedModel, other: SavedModel, cause: str) -> DataError:
    return DataError(f"{first.name} and {other.name} cannot be averaged: {cause}. Name checkpoints of one model.")


def check_same_settings(first: SavedModel, other: SavedModel) -> None:
    if first.model.objective != other.model.objective:
        raise mismatch(first, other, f"their objectives are {first.model.objective} and {other.model.objective}")
    ours = effective_values(first.model) | {"image": first.model.image}
    theirs = effective_values(other.model) | {"image": other.model.image}
    keys = keys_that_change_logits(first.model, other.model)
    keys += ["image"] * (first.model.image != other.model.image)
    if keys:
        values = (f"model.{key} ({ours[key]} and {theirs[key]})" for key in keys)
        raise mismatch(first, other, f"they differ in {some(values, most=4)}")


def check_same_components(first: SavedModel, other: SavedModel) -> None:
    """Their code may have been edited between two checkpoints of a run, so only another name is refused."""
    for key in MODEL_COMPONENTS:
        ours, theirs = (saved.trained_with.get(key, "none") for saved in (first, other))
        our_name, their_name = (description.partition("#")[0] for description in (ours, theirs))
        if our_name != their_name:
            raise mismatch(first, other, f"they differ in components.{key} ({our_name} and {their_name})")
        if ours != theirs:
            log.warning(f"The code of components.{key} ({our_name}) differs between {first.name} and {other.name}.")
        if key in first.trained_with and first.custom != other.custom:
            log.warning(f"components.{key} may read config.custom, which differs in {other.name}. The first's is kept.")


def with_common_tokenizer(models: Sequence[SavedModel]) -> SavedModel:
    """The first that has a tokenizer. In all that have one, each id must mean the same."""
    having = [saved for saved in models if saved.data.tokenizer]
    if not having:
        return models[0]
    first = having[0]
    ours = first.tokenizer()
    for other in models:
        if not other.data.tokenizer:
            log.warning(f"{other.name} has no tokenizer, so it is taken to share that of {first.name}.")
        elif not vocab_fingerprints(ours) & vocab_fingerprints(other.tokenizer()):
            raise mismatch(first, other, "their tokenizers have different vocabularies")
    return first


def check_same_shapes(first: SavedModel, ours: Shapes, other: SavedModel, theirs: Shapes) -> None:
    faults = [
        f"{name} ({ours.get(name, 'absent')} and {theirs.get(name, 'absent')})"
        for name in {**ours, **theirs}
        if ours.get(name) != theirs.get(name)
    ]
    if faults:
        raise mismatch(first, other, f"they differ in the shape of {some(faults, most=3)}")
