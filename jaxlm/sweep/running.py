"""Checks a sweep's members against the data and the devices, and trains them one after another in this process."""

import logging
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxlm.base.errors import (
    ConfigError,
    DataError,
    RunError,
    error_message,
    exit_status,
    is_transient,
    printable,
    some,
)
from jaxlm.base.secrets import without_secrets
from jaxlm.cluster.peers import Peers
from jaxlm.config.schema import Config
from jaxlm.config.tracking import FIELDS
from jaxlm.monitor.signals import StopRequests
from jaxlm.optim.hyperparameters import without_hyperparameters
from jaxlm.pretrained.source_changes import is_of_training, value_in
from jaxlm.step.sharing import sharing_programs
from jaxlm.sweep.grid import describe
from jaxlm.sweep.members import Member
from jaxlm.sweep.results import Result, forget_result, needs_training, result_from_log, write_result
from jaxlm.training.loop import train
from jaxlm.training.prepare import prepare_run
from jaxlm.training.workdir import check_workdir

log = logging.getLogger("jaxlm")


def check_members(members: Sequence[Member]) -> None:
    """Makes all the checks of a new run but the compile. One member stands for those with other hyperparameters."""
    checked = set()
    for member in members:
        check_workdir(member.config, member.workdir)
        saving = replace(member.config.checkpoint, mirror=None)
        config = replace(member.config, checkpoint=saving, trackers=Config.trackers)
        kind = (member.overrides.get("config"), replace(without_hyperparameters(config), components=Config.components))
        if kind in checked:
            continue
        checked.add(kind)
        try:
            with tempfile.TemporaryDirectory() as empty:  # another task may be training in the member's own folder
                plan, _ = prepare_run(config, Path(empty), Peers())
            check_overrides_count(member, plan.config)
        except (ConfigError, DataError) as error:
            if is_transient(error):
                raise
            raise ConfigError(f"For the member {describe(member.overrides)}: {error}") from None


def check_overrides_count(member: Member, trained: Config) -> None:
    """A config for another model gives way to `train.init_from`. The table would rank one model under several names."""
    if not trained.train.init_from:
        return
    keys = [key for key, value in member.overrides.items() if key.startswith("model.") and value is not None]
    keys = [key for key in keys if key in FIELDS and not is_of_training(key)]
    lost = [key for key in keys if value_in(member.config.model, key) != value_in(trained.model, key)]
    if lost:
        raise ConfigError(
            f"The model is that of train.init_from ({trained.train.init_from}), so {some(lost)} would have no effect. "
            "Leave out the model's sizes, or set train.init_from to None to train from scratch."
        )


class Runner:
    def __init__(self, requests: StopRequests) -> None:
        self.requests = requests
        self.failures: list[int] = []  # the exit status that each would have had by itself
        self.is_interrupted = False

    def train_all(self, members: Sequence[Member]) -> None:
        with sharing_programs():
            for number, member in enumerate(members, 1):
                self.requests.can_wait = False  # until its first step, a signal ends the process at once
                self.is_interrupted = self.is_interrupted or self.must_stop(member, is_first=number == 1)
                if self.is_interrupted:
                    break
                if not needs_training(member):  # another command has finished it meanwhile
                    continue
                log.info(printable(f"\nMember {number} of {len(members)}: {describe(member.overrides)}"))
                self.train_member(member)
        self.requests.can_wait = True

    def must_stop(self, member: Member, is_first: bool) -> bool:
        """`stop.minutes` counts from the command's start. As for a run, each command makes some progress."""
        minutes = member.config.stop.minutes
        is_late = minutes and time.monotonic() - self.requests.began > 60 * minutes
        return bool(self.requests.received or (is_late and not is_first))

    def train_member(self, member: Member) -> None:
        forget_result(member.workdir)
        try:
            outcome = train(member.config, member.workdir, Peers(), self.requests, is_in_sweep=True)
        except (ConfigError, DataError, RunError, OSError) as error:
            result = result_from_log(member.workdir, has_ended=False)
            if result.status != "diverged":
                result = Result("failed", result.step, cause=without_secrets(error_message(error)))
                self.failures.append(exit_status(error))
        else:
            self.is_interrupted = outcome.is_interrupted
            result = result_from_log(member.workdir, has_ended=not (outcome.is_interrupted or outcome.is_paused))
        if result.status in ("diverged", "failed"):
            log.warning(printable(f"The member in {member.workdir} {result.status}: {result.cause}"))
        if result.status != "unfinished":
            write_result(member.workdir, result)
