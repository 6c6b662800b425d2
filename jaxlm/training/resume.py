"""Whether a config may continue from a checkpoint, and on what terms."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from jaxlm.base.errors import ConfigError, DataError, some
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.retention import no_longer_named
from jaxlm.checkpoint.run_folder import config_json
from jaxlm.config.batch_sizes import batch_sizes
from jaxlm.config.load import parse_config
from jaxlm.config.parse import flattened
from jaxlm.config.resolve import phases, resolve
from jaxlm.config.schema import Config
from jaxlm.config.schema.implications import reorders_samples, resume_kind
from jaxlm.config.sources import key_of, training_sources
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.generations import Generations
from jaxlm.data.sampling.sources import Sources
from jaxlm.training.resume_schedule import has_decayed, rate_jump, refuse_longer_run, wasted_steps

MOST_KEYS_NAMED = 12

log = logging.getLogger("jaxlm")


class Changes:
    """Between the config that the checkpoint's run was given, and the one given now."""

    def __init__(self, stored: Manifest, config: Config, workdir: Path, saved: Sequence[int] = ()) -> None:
        self.stored = stored
        self.config = config
        self.workdir = workdir
        self.saved = saved  # the steps that have a checkpoint
        self.step = stored["step"]
        self.before = parse_config(stored["asked"])
        self.in_force = parse_config(stored["config"])  # an earlier resume may have kept another schedule
        old = flattened(config_json(self.before))
        new = flattened(config_json(config))
        keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
        self.texts = {key: f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in keys}
        self.begun = sum(phase.start < self.step for phase in phases(self.in_force))
        self.kinds = {key: self.kind_of(key) for key in keys}
        self.generations: Generations | None = None

    def kind_of(self, key: str) -> str:
        config = self.config
        stage = re.match(r"stages\.(\d+)\.", key)
        if stage and self.before.stages and config.stages and int(stage[1]) >= self.begun:
            return "harmless"
        if key == "model.max_positions" and config.model.positions != "learned":
            return "harmless"
        if key == "optimizer.momentum" and not (self.before.optimizer.momentum and config.optimizer.momentum):
            return "model"  # one of the two has no state
        if key == "schedule.warmup_steps" and self.is_rescaled_warmup():
            return "length"
        kind = resume_kind(key)
        # These shuffle, or size the batches, by the length of the whole run.
        return "alters" if kind == "length" and (config.data.order != "jaxlm" or config.train.ramp.double_at) else kind

    def is_rescaled_warmup(self) -> bool:
        """As `schedule.warmup_share` makes it, when the length changes."""
        old_warmup = self.before.schedule.warmup_steps
        new_warmup = self.config.schedule.warmup_steps
        old_steps = self.before.train.steps
        new_steps = self.config.train.steps
        # Each was rounded down, so some one share gives both if neither is a whole step beyond the other.
        return (
            old_steps != new_steps
            and old_warmup * new_steps < (new_warmup + 1) * old_steps
            and new_warmup * old_steps < (old_warmup + 1) * new_steps
        )

    def of_kind(self, *kinds: str) -> list[str]:
        return [key for key, kind in self.kinds.items() if kind in kinds]

    def describe(self, keys: list[str]) -> str:
        text = "; ".join(self.texts[key] for key in keys[:MOST_KEYS_NAMED])
        return f"{text}; and more" if len(keys) > MOST_KEYS_NAMED else text

    def is_accepted(self, key: str) -> bool:
        return any(word == "all" or f"{key}.".startswith(f"{word}.") for word in self.config.resume.accept)

    def check(self) -> None:
        self.check_same_model()
        self.check_accepted()
        self.check_batch_sizes()

    def check_same_model(self) -> None:
        keys = self.of_kind("model")
        if keys:
            raise ConfigError(
                f"{self.workdir} holds another model: {self.describe(keys)}. "
                "Restore those values to resume it, or give another --workdir to start afresh."
            )

    def check_accepted(self) -> None:
        resume = self.config.resume
        unaccepted = [key for key in self.of_kind("alters") if not self.is_accepted(key)]
        ways = []
        if unaccepted:
            words = dict.fromkeys([*resume.accept, *(re.sub(r"\.\d.*", "", key) for key in unaccepted)])
            ways.append(f"--config.resume.accept={','.join(words)}")
        if self.of_kind("schedule") and not (resume.schedule or "all" in resume.accept):
            unaccepted += self.of_kind("schedule")
            ways.append("--config.resume.schedule=new (or =stored, for the rates as they were)")
        if unaccepted:
            raise ConfigError(
                f"This would alter the training in {self.workdir}: {self.describe(unaccepted)}. To go on so, add "
                f"{' '.join(ways)}. Otherwise restore those values, or give another --workdir to start afresh. "
                "There, train.branch_from goes on from any of this run's checkpoints, and leaves it as it is."
            )

    def samples_so_far(self, config: Config) -> int:
        """Up to the checkpoint, had the run always had that config's batch sizes."""
        return batch_sizes(config.train).samples_before(self.step)

    def check_batch_sizes(self) -> None:
        config = self.config
        now = self.samples_so_far(config)
        before = self.samples_so_far(self.in_force)
        if config.schedule.unit != "samples" and config.train.samples and now != before:
            steps = self.step + -(-(config.train.samples - before) // config.train.global_batch)
            raise ConfigError(
                "The run's length is an amount of data, and its steps so far had another batch. To train on the rest "
                f"of that amount, add --config.train.steps={steps} --config.resume.schedule=new."
            )
        if config.schedule.unit == "samples" and now != before:
            raise ConfigError(
                "The schedule counts samples, so other batch sizes would make its rate jump. Restore them."
            )

    def config_to_follow(self) -> Config:
        """The stored schedule stays, its end included, unless the new one is asked for."""
        config = self.config
        old = self.in_force
        if config.resume.schedule == "new":
            return config
        if bool(config.stages) != bool(old.stages) or (old.stages and len(config.stages) < self.begun):
            raise ConfigError(
                "The stored schedule has other stages. To follow these, add --config.resume.schedule=new."
            )
        pairs = zip(config.stages, old.stages[: self.begun], strict=False)
        begun = tuple(replace(new, steps=was.steps, lr=was.lr, schedule=was.schedule) for new, was in pairs)
        schedule = old.schedule
        train = config.train
        if config.stages:
            train = replace(train, steps=None, tokens=None, samples=None)  # type: ignore[arg-type]
        elif (
            train.steps != old.train.steps
            and schedule.kind not in ("constant", "inverse_sqrt")
            and not schedule.decay_until
        ):
            samples = old.train.samples or batch_sizes(old.train).samples_before(old.train.steps)
            schedule = replace(schedule, decay_until=samples if schedule.unit == "samples" else old.train.steps)
        if schedule.hold_share and train.steps != old.train.steps and not config.stages:
            raise ConfigError(
                "schedule.hold_share is a share of the run, whose length has changed. Restore it, or add "
                "--config.resume.schedule=new."
            )
        optimizer = replace(config.optimizer, lr=old.optimizer.lr, adam_lr=old.optimizer.adam_lr)
        stages = begun + config.stages[len(begun) :]
        return resolve(replace(config, optimizer=optimizer, schedule=schedule, stages=stages, train=train))

    def check_rates(self, followed: Config) -> None:
        reason = wasted_steps(self.in_force, followed, self.step)
        if reason and self.config.resume.schedule != "stored":
            raise refuse_longer_run(reason, self.in_force, self.config, self.workdir)

    def checkpoints_to_keep(self, followed: Config) -> list[int]:
        """A run that goes on after its decay keeps what it had: the finished model, and those to branch from."""
        if not (has_decayed(self.in_force, self.step) and followed.train.steps > self.step):
            return []
        return sorted(step for step in self.saved if step <= self.step)

    def find_added_shards(self, sources: Sources, counts_epochs: bool) -> Generations:
        """Splits the sources into the generations that the checkpoint knows, and one more for any new shards."""
        history = History(**self.stored["history"])
        used = self.stored["used"]
        left = {name: key for era in history.earlier for name, key in era["data"].items() if key in used}
        obstacle = None
        if counts_epochs and "train.samples" in self.texts:
            length = f"samples={self.before.train.samples}" if self.before.train.samples else "steps=N"
            obstacle = (
                f"With added shards, train.epochs gives the run another length. To add them, set train.{length} "
                "in its place."
            )
        self.generations = Generations(sources, history.shards)
        self.generations.resume(left | self.stored["data"], used, obstacle)
        return self.generations

    @property
    def added(self) -> list[str]:
        """What each source that has grown has gained."""
        return list(self.generations.added.values()) if self.generations else []

    def successor(self, identity: str, identities: Mapping[str, str]) -> str:
        """What the source that had that identity at the checkpoint has now, if it has only gained shards."""
        name = self.generations.renamed.get(identity) if self.generations else None
        return identities[name] if name else identity

    def by_successor(self, used: Mapping[str, int], identities: Mapping[str, str]) -> dict[str, int]:
        return {self.successor(identity, identities): count for identity, count in used.items()}

    def check_data(self, identities: Mapping[str, str]) -> None:
        """By the tokens that the files give, whatever their names and places."""
        used = self.by_successor(self.stored["used"], identities)
        stored = {name: self.successor(identity, identities) for name, identity in self.stored["data"].items()}
        lost = [name for name, key in stored.items() if used.get(key) and key not in identities.values()]
        reason = ""
        if lost:
            change = f"on other tokens than its source {lost[0]} now has"
            effect = "the new data, from its start"
            reason = self.generations.explain(lost[0]) if self.generations else ""
        elif self.has_traded_weights(identities, stored):
            change = "with other weights for its sources' tokens"
            effect = "the new mixture"
        else:
            return
        causes = [key for key, kind in self.kinds.items() if kind == "files" or key == "data.cloze.titles"]
        if not any(map(self.is_accepted, ("data", *causes))):
            words = ",".join([*self.config.resume.accept, "data"])
            cause = self.describe(causes) or "the files have changed"
            raise DataError(
                f"{self.workdir} was trained {change}: {cause}. Restore that to resume, or give another --workdir. "
                f"To go on with {effect}, add --config.resume.accept={words}. {reason}".strip()
            )
        log.warning(f"The run was trained {change}, and goes on with {effect}.")

    def has_traded_weights(self, identities: Mapping[str, str], stored: Mapping[str, str]) -> bool:
        """Whether the same weights now fall on other sources, as when two paths change places."""

        def weights(config: Config, identities: Mapping[str, str]) -> dict[str, float]:
            names = {key_of(source): source.name for source in training_sources(config)}
            sources = phases(config)[: max(self.begun, 1)][-1].sources
            return {identities[names[key_of(source)]]: source.weight for source in sources}

        old = weights(self.in_force, stored)
        new = weights(self.config, identities)
        return old != new and old.keys() == new.keys() and list(old.values()) == list(new.values())

    def continued_history(self, batches: TrainingBatches) -> History:
        """Each source goes on from its first unread sample, and `batches` is led that way."""
        history = History(**self.stored["history"])
        self.check_data(batches.identities)
        used = self.by_successor(self.stored["used"], batches.identities)
        detours = history.detours
        history.detours = [[step, self.by_successor(counts, batches.identities)] for step, counts in detours]
        batches.follow(history.detours)
        altered = [key for key in self.of_kind("alters", "schedule") if reorders_samples(key)]
        if altered or batches.used(self.step) != used:
            era = dict(until=self.step, config=self.stored["config"], data=self.stored["data"], detours=detours)
            history.earlier = [*history.earlier, era]
            history.detours = [[self.step, used]]
            batches.follow(history.detours)
        history.extra_tokens += self.samples_so_far(self.in_force) * self.in_force.data.seq_len
        history.extra_tokens -= self.samples_so_far(batches.config) * batches.config.data.seq_len
        history.pinned = [*history.pinned, *self.checkpoints_to_keep(batches.config)]
        self.bring_up_to_date(history)
        return history

    def bring_up_to_date(self, history: History) -> None:
        """Drops what the checkpoint remembers by keys that have changed."""
        if any(key.startswith("stop.") and key not in ("stop.minutes", "stop.every") for key in self.texts):
            history.ended = history.improved_step = history.improved_value = None
        if any(re.match(r"(stages\.\d+\.)?data\.(eval|split)|eval\.(batches|tokens)", key) for key in self.texts):
            history.best_loss = history.improved_step = history.improved_value = None  # of other held-out data
        unnamed = no_longer_named(self.before.checkpoint, self.config.checkpoint, self.step)
        history.pinned = sorted({*history.pinned, *unnamed})

    def rate_warnings(self, followed: Config) -> list[str]:
        jump = rate_jump(self.in_force, followed, self.step)
        return [jump] if jump else []

    def announce(self, followed: Config) -> None:
        for key, kind in self.kinds.items():
            if kind != "silent":
                log.warning(f"Since the checkpoint, {self.texts[key]}.")
        self.announce_effects(followed)

    def announce_effects(self, followed: Config) -> None:
        for text in self.added:
            log.warning(f"Since the checkpoint, {text}. The new samples join the rest of this epoch.")
        if followed != self.config:
            schedule = followed.schedule
            end = schedule.decay_until
            floor = f", which reaches {schedule.min_lr:g} at {end:,} {schedule.unit}" if end else ""
            log.warning(f"The stored schedule stays{floor}. For the config's, add --config.resume.schedule=new.")
        for warning in self.rate_warnings(followed):
            log.warning(warning)
        kept = self.checkpoints_to_keep(followed)
        if kept:
            log.info(f"The run had finished its decay, so the checkpoints of the steps {some(map(str, kept))} stay.")
