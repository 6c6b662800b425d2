"""Settles a recipe's batch, and keeps its layout only where that suits the devices."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxlm.base.account import Account
from jaxlm.base.errors import ConfigError
from jaxlm.config.devices import on_devices
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config, MeshConfig, TrainConfig

PARTS = ("batch.accumulation_steps", "batch.replicas", "batch.devices")  # of the batch, in the importers' tables
ASSUMED_DEVICES = 8
# What is given up, in this order. None of it changes the mathematics.
FALLBACKS: tuple[dict[str, Any], ...] = (
    {"train.micro_batch": None},
    {f"mesh.{key}": getattr(MeshConfig, key) for key in ("pipeline", "virtual_stages", "stage_layers")},
    {f"mesh.{key}": value for key, value in vars(MeshConfig()).items() if key != "zero"},
    {f"train.{key}": getattr(TrainConfig, key) for key in ("remat_method", "remat_layers", "offload_activations")},
)


def settle_batch(account: Account, config: Config, devices: int | None, flags: Mapping[str, Any]) -> None:
    """`config` has everything but the batch. The recipe's own count of devices comes before the user's."""
    values = account.values
    mesh = config.mesh
    for key in PARTS:
        if type(values.get(key, 1)) is not int or values.get(key, 1) < 1:
            raise ConfigError(f"{account.places(key)} must be a whole number from 1 up.")
    accumulation_steps, replicas, stated_devices = (values.get(key) for key in PARTS)
    model_devices = math.prod(values.get(f"mesh.{axis}", 1) for axis in ("tensor", "pipeline", "context"))
    replicas = replicas or (stated_devices and max(stated_devices // model_devices, 1))
    micro = values.get("train.micro_batch")
    total = values.get("train.global_batch")
    least = (micro or 1) * (accumulation_steps or 1) * (replicas or 1)
    if total and micro and (total % least or (accumulation_steps and replicas and total != least)):
        others = " and ".join(filter(None, map(account.places, ("train.micro_batch", *PARTS))))
        if accumulation_steps or not replicas:
            raise ConfigError(f"{account.places('train.global_batch')} contradicts {others}. Make them agree.")
    if total or "train.global_batch" in flags or not (micro or (accumulation_steps and config.train.micro_batch)):
        if accumulation_steps and accumulation_steps > 1 and not (total or "train.global_batch" in flags):
            account.warnings.append(
                f"{account.places('batch.accumulation_steps')} multiplies a micro-batch that no source gives, "
                "so it is left out. Give --config.train.micro_batch or --config.train.global_batch."
            )
        for key in PARTS:
            account.drop(key, "The global batch does not follow from it here, and jaxlm derives the accumulation.")
        return
    if not replicas:
        given = devices or (mesh.data * mesh.expert * model_devices if mesh.data > 0 else None)
        replicas = max((given or ASSUMED_DEVICES) // model_devices, 1)
        if not given:
            account.warnings.append(
                "The recipe's batch depends on the number of GPUs, which it leaves open. "
                f"{replicas * model_devices} are assumed. Give --devices=N or --config.train.global_batch."
            )
    size = micro or config.train.micro_batch or 1
    steps = accumulation_steps or 1
    why = f"It is {size} x {steps} gradient accumulation steps x {replicas} replicas."
    account.assume("train.global_batch", size * steps * replicas, why)
    for note in account.keys:
        note.targets = ["train.global_batch" if key in PARTS else key for key in note.targets]
    for key in PARTS:
        values.pop(key, None)


def fit_layout(account: Account, build: Callable[[], Config], devices: int | None, flags: Mapping[str, Any]) -> Config:
    """`build` makes the config from the account's values."""

    def fault() -> ConfigError | None:
        try:
            config = resolve(build())
            if devices:
                on_devices(config, devices)
            elif config.train.global_batch % ((config.train.micro_batch or 1) * config.mesh.expert):
                raise ConfigError("train.micro_batch x mesh.expert does not divide train.global_batch.")
        except ConfigError as error:
            return error
        return None

    original = dict(account.values)
    dropped = dict[str, Any]()
    first = fault()
    if first is None:
        return build()
    for fallback in FALLBACKS:
        dropped |= {key: x for key, x in fallback.items() if key not in flags}
        account.values.update(dropped)
        if fault() is None:
            break
    else:
        raise fault() or first
    for key in [key for key in dropped if key in original]:  # take back whatever was not in the way
        account.values[key] = original[key]
        if fault():
            account.values[key] = dropped[key]
        else:
            del dropped[key]
    changed = [key for key in dropped if original.get(key, dropped[key]) != dropped[key]]
    for key in changed:
        account.drop(key, "That layout does not suit the devices or the model.")
        account.values[key] = dropped[key]
    account.warnings.append(
        f"The published layout does not work here: {str(first).partition('. ')[0].rstrip('.')}. So "
        f"{', '.join(changed) or 'the layout'} is left out, and the training is the same. jaxlm plan --search "
        f"finds a layout."
    )
    return build()
