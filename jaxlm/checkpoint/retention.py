"""When a run saves, and which checkpoints it keeps."""

from collections.abc import Sequence
from fractions import Fraction

from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.schema import CheckpointConfig, Config


def saves_regularly(config: CheckpointConfig) -> bool:
    return bool(config.every or config.every_minutes or config.every_share or config.keep_every)


def is_kept_for_good(config: CheckpointConfig, step: int) -> bool:
    return step in config.extra_steps or bool(config.keep_every and step % config.keep_every == 0)


def is_save_due(config: Config, step: int) -> bool:
    saving, end = config.checkpoint, config.train.steps
    if saving.every_share:
        taken = batch_sizes(config.train).samples_before
        share = Fraction(str(saving.every_share)) * taken(end)
        if taken(step) // share > taken(step - 1) // share:
            return True
    is_regular = (saving.every and step % saving.every == 0) or (step == end and saves_regularly(saving))
    return bool(is_regular or is_kept_for_good(saving, step))


def kept_steps(config: CheckpointConfig, steps: Sequence[int], best: int | None) -> list[int]:
    """Of rising `steps`."""
    newest = steps[-config.keep :] if config.keep else steps
    return [s for s in steps if s in newest or is_kept_for_good(config, s) or (config.keep_best and s == best)]


def weights_only_steps(config: CheckpointConfig, kept: Sequence[int]) -> Sequence[int]:
    return kept[: -config.keep_optimizer] if config.keep_optimizer else ()
