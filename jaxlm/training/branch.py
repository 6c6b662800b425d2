"""`train.branch_from`: a new run that goes on from another's checkpoint, as that run itself would on a resume."""

import logging
import re
import uuid
from collections.abc import Mapping
from typing import Any

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.saved import from_checkpoint
from jaxlm.config.resolve import phases
from jaxlm.config.schema import Config
from jaxlm.config.schema.implications import resume_kind
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.generations import Generations
from jaxlm.data.sampling.sources import Sources
from jaxlm.data.tokenize.tokenizer import Tokenizer, vocab_fingerprints
from jaxlm.optim.rates import floor_steps, has_dead_floor
from jaxlm.training.parent import Parent
from jaxlm.training.resume import Changes
from jaxlm.training.resume_schedule import wasted_steps, way_to_move_the_decay

NOT_INHERITED = ("unevaluated", "ended_by_hooks", "in_doubt")  # of a checkpoint's manifest

log = logging.getLogger("jaxlm")


class Branch(Changes):
    """Between the parent's config and the branch's. To branch is to accept them, short of another model."""

    def __init__(self, parent: Parent, config: Config) -> None:
        super().__init__(parent.manifest, config, parent.path)
        self.parent = parent
        self.texts.pop("train.branch_from", None)
        self.kinds.pop("train.branch_from", None)

    def is_accepted(self, key: str) -> bool:
        """But for what no key asks for: other code, and files that have changed under their names."""
        if key == "data" and any(re.match(r"(stages\.\d+\.)?data\.(?!eval)", changed) for changed in self.texts):
            return True
        return key in self.texts or super().is_accepted(key)

    def check(self) -> None:
        self.check_same_model()
        self.check_has_steps()
        self.check_batch_sizes()

    def check_same_model(self) -> None:
        keys = self.of_kind("model")
        if keys:
            raise ConfigError(
                f"train.branch_from ({self.parent.path}) holds another model: {self.describe(keys)}. Give the branch "
                "the parent's values, or set train.init_from in its place to take only the weights."
            )

    def check_has_steps(self) -> None:
        train = self.config.train
        for key, last in (("train.steps", train.steps), ("train.stop_at", train.stop_at)):
            if last is not None and last <= self.step:
                way = "Add a stage" if self.config.stages and key == "train.steps" else f"Raise {key}"
                raise ConfigError(
                    f"{key} is {last:,}, and {self.parent.path} is at step {self.step:,}, so the branch would take no "
                    f"step. Its steps go on counting from there. {way}, or name an earlier checkpoint."
                )

    def config_to_follow(self) -> Config:
        """The branch's own schedule. One that changes nothing of it follows what its parent followed."""
        has_own = any(resume_kind(key) in ("schedule", "length") for key in self.texts)
        if has_own and self.config.resume.schedule != "stored":
            return self.config
        return super().config_to_follow()

    def check_rates(self, followed: Config) -> None:
        reason = wasted_steps(self.in_force, followed, self.step)
        last = phases(followed)[-1]
        if has_dead_floor(last) and self.step + 1 in floor_steps(followed, last, self.step):
            reason = reason or f"The decay has ended by step {self.step:,}, where the branch begins"
        if reason and self.config.resume.schedule != "stored":
            raise ConfigError(
                f"{reason}. For a decay that ends with the branch, add "
                f"{way_to_move_the_decay(self.config)}--config.resume.schedule=new. To train at that floor, add "
                "--config.resume.schedule=stored."
            )

    def find_added_shards(self, sources: Sources, counts_epochs: bool) -> Generations:
        generations = super().find_added_shards(sources, counts_epochs)
        self.check_same_vocabulary(sources.any_tokenizer())
        return generations

    def check_same_vocabulary(self, ours: Tokenizer | None) -> None:
        """Another tokenizer may well fit the embedding, whose rows would then stand for other tokens."""
        try:
            theirs = from_checkpoint(self.parent.checkpoint).tokenizer()
        except (ConfigError, DataError):  # the parent has none, or it cannot be had
            return
        if ours and not vocab_fingerprints(ours) & vocab_fingerprints(theirs):
            raise ConfigError(
                f"The tokenizer {ours.name} has another vocabulary than that of train.branch_from "
                f"({self.parent.path}). Set data.tokenizer to {theirs.name}."
            )

    def continued_history(self, batches: TrainingBatches) -> History:
        """The place in the data carries over. Rollbacks, the best step and the reason to stop are the parent's own."""
        history = super().continued_history(batches)
        return History(
            run=self.parent.peers.first(lambda: uuid.uuid4().hex),
            detours=history.detours,
            earlier=history.earlier,
            shards=history.shards,
            extra_tokens=history.extra_tokens,
            parent=dict(run=history.run, folder=str(self.parent.folder), step=self.step, lr=self.parent.rate),
        )

    def first_manifest(self, own: Mapping[str, Any]) -> Manifest:
        """For the branch's copy of the checkpoint, so that a restart or a rollback needs the parent no more."""
        inherited = {key: value for key, value in self.stored.items() if key not in NOT_INHERITED}
        return {"saved_with": self.stored["config"], **inherited, **own}

    def rate_warnings(self, followed: Config) -> list[str]:
        warnings = super().rate_warnings(followed)
        schedule = followed.schedule
        is_new = self.kinds.get("schedule.warmup_steps") == "schedule"
        if is_new and schedule.unit == "steps" and 0 < schedule.warmup_steps <= self.step and not followed.stages:
            warnings.append(
                f"schedule.warmup_steps ({schedule.warmup_steps:,}) counts from step 0, so the branch has no warm-up. "
                f"For one, give it a stage that begins after step {self.step:,}."
            )
        return warnings

    def announce(self, followed: Config) -> None:
        log.info(f"Branching from {self.parent.path}, with its optimizer's state and its place in the data.")
        for key, kind in self.kinds.items():
            if kind != "silent":
                log.info(f"Since the parent, {self.texts[key]}.")
        self.announce_effects(followed)
