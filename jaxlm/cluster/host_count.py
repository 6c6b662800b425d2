"""How many of the hosts at hand a config can use. It is decided before JAX starts, so it asks JAX for no device."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxlm.base.errors import ConfigError, DoesNotFit, RunError
from jaxlm.config.devices import on_devices
from jaxlm.config.layouts import device_count
from jaxlm.config.schema import Config


def visible_devices(index: int) -> list[str]:
    """Names for the devices that process `index` will have. Two processes that see one GPU name it alike."""
    import jax

    from jaxlm.cluster.own_gpus import visible_gpus

    if gpus := visible_gpus():
        return gpus
    count = jax.config.values["jax_num_cpu_devices"]
    if count < 1:
        forced = re.findall(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
        count = int(forced[-1]) if forced else 1
    return [f"process {index} cpu {number}" for number in range(count)]


def with_all_devices(devices: Mapping[int, Sequence[str]]) -> list[int]:
    """A host that has lost a GPU counts as lost."""
    most = max(map(len, devices.values()))
    return sorted(index for index in devices if len(devices[index]) == most)


def refusal(config: Config, devices: int) -> str | None:
    """Why the mesh and the batch do not suit that many devices, if they do not."""
    try:
        on_devices(config, devices)
    except ConfigError as error:
        return str(error)
    return None


@dataclass(frozen=True)
class HostRange:
    """The numbers of processes that a run may have."""

    fewest: int
    most: int | None  # None where a launcher gave the number, since it may give more at the next start

    def __post_init__(self) -> None:
        if self.most is not None and self.fewest > self.most:
            raise ConfigError(f"--min_processes ({self.fewest}) is more than --num_processes ({self.most}). Lower it.")

    def choose(self, config: Config, devices: Mapping[int, Sequence[str]]) -> list[int]:
        """The most processes that suit the config, the lowest first. `devices` has those of each that is present."""
        whole = with_all_devices(devices)
        each = len(devices[whole[0]])

        def total(count: int) -> int:
            return len({device for index in whole[:count] for device in devices[index]})

        for count in range(len(whole), self.fewest - 1, -1):
            if total(count) % count == 0 and not refusal(config, total(count)):
                return whole[:count]

        # A replica takes at least one sequence, which bounds the devices of any mesh.
        bound = config.train.global_batch * device_count(replace(config.mesh, data=1)) // max(each, 1)
        more = range(max(self.fewest, len(whole) + 1), (self.most or bound) + 1)
        enough = next((count for count in more if not refusal(config, count * each)), None)
        if enough:
            raise RunError(
                f"Too few hosts: {len(whole)} came within cluster.start_timeout with all {each} of their devices, and "
                f"this config with --min_processes={self.fewest} needs {enough}. Run the same command again when more "
                "are up, and check that they share --workdir."
            )
        count = self.most or max(self.fewest, len(whole))
        raise ConfigError(
            f"No number of hosts from --min_processes ({self.fewest}) up suits this config. "
            f"With {count}: {refusal(config, count * each) or 'they cannot share their GPUs evenly.'}"
        )

    @contextlib.contextmanager
    def retry_if_more_may_fit(self, present: int) -> Iterator[None]:
        """A run that does not fit in memory is no bad config while hosts are missing. Nor would it fit on fewer."""
        try:
            yield
        except DoesNotFit as error:
            if present == self.most:
                raise
            raise RunError(f"Too few hosts ({present}): run the same command again when more are up. {error}") from None
