"""Fits a config's mesh and batch to a number of devices."""

from dataclasses import replace

from jaxlm.config.errors import ConfigError, divisors, either, nearest_multiples
from jaxlm.config.resolve import tensor_sizes
from jaxlm.config.schema import Config


def usable_meshes(config: Config, devices: int) -> list[tuple[int, int]]:
    """Each (data, tensor) that uses all the devices and divides both the model and the batch."""
    pairs = [(devices // tensor, tensor) for tensor in tensor_sizes(config.model) if devices % tensor == 0]
    return [(data, tensor) for data, tensor in pairs if config.train.global_batch % data == 0]


def on_devices(config: Config, devices: int) -> Config:
    """The config with `mesh.data` filled in, once the mesh and the batch are known to suit the devices."""
    mesh, batch, micro = config.mesh, config.train.global_batch, config.train.micro_batch
    replicas = max(devices // mesh.tensor, 1) if mesh.data == -1 else mesh.data
    meshes = [f"--config.mesh.data={d} --config.mesh.tensor={t}" for d, t in usable_meshes(config, devices)]
    if replicas * mesh.tensor != devices:
        way_out = (
            f"Use {either(meshes)}."
            if meshes
            else (
                f"Set mesh.data to -1, mesh.tensor to 1 and train.global_batch to {nearest_multiples(batch, devices)}."
            )
        )
        raise ConfigError(
            f"mesh.data ({mesh.data}) x mesh.tensor ({mesh.tensor}) does not match the number of devices "
            f"({devices}). {way_out}"
        )
    if batch % replicas:
        raise ConfigError(
            f"train.global_batch ({batch}) is not a multiple of the {replicas} data-parallel replicas (mesh.data). "
            f"Set train.global_batch to {nearest_multiples(batch, replicas * (micro or 1))}"
            + (f", or use {either(meshes)}." if meshes else ".")
        )
    if micro and batch % (micro * replicas):
        raise ConfigError(
            f"train.global_batch ({batch}) is not a multiple of train.micro_batch ({micro}) x {replicas} "
            f"data-parallel replicas. Set train.micro_batch to {either(divisors(batch // replicas))}."
        )
    return replace(config, mesh=replace(mesh, data=replicas))


def micro_batch(config: Config) -> int:
    """Sequences in one replica's pass. Unset, a step is one pass."""
    return config.train.micro_batch or config.train.global_batch // config.mesh.data


def passes(config: Config) -> int:
    return config.train.global_batch // (config.mesh.data * micro_batch(config))
