"""A branch's config, first state and batches without a run folder: for the pure API and `jaxlm plan`."""

from jaxlm.base.errors import ConfigError
from jaxlm.cluster.peers import Peers
from jaxlm.config.schema import Config
from jaxlm.data.reading import reading_of
from jaxlm.data.sampling.batches import HostBatch, TrainingBatches
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.sources import open_sources
from jaxlm.pretrained.frozen import open_origins
from jaxlm.pretrained.teacher import with_teacher
from jaxlm.step.state import StepPlan, TrainState
from jaxlm.training.branch import Branch
from jaxlm.training.cooldown import with_cooldown
from jaxlm.training.first_state import restored_state
from jaxlm.training.parent import open_parent
from jaxlm.training.prepare import apply_init_from
from jaxlm.training.saved_models import load_frozen


class BranchStart:
    """It makes the checks of the config that a run would."""

    def __init__(self, config: Config) -> None:
        self.parent = open_parent(config, Peers())
        self.reading = reading_of(self.parent.manifest)
        self.counts_epochs = config.train.steps is None
        config = apply_init_from(config, self.parent.path, self.parent.manifest, self.parent.peers)
        config = with_teacher(config, reading=self.reading)
        config = complete_config(config, self.parent.folder, self.reading)
        self.changes = Branch(self.parent, with_cooldown(config, self.parent.step, self.parent.rate))
        self.changes.check()
        self.config = self.changes.config_to_follow()
        self.changes.check_rates(self.config)

    def state(self, step_plan: StepPlan) -> TrainState:
        folder = self.parent.folder
        origins = open_origins(self.config, self.parent.manifest, folder, folder, self.parent.peers)
        frozen = load_frozen(step_plan, {key: origin.saved for key, origin in origins.items()})
        with self.parent.as_store() as store:
            return restored_state(step_plan, store, self.parent.manifest).replace(frozen=frozen)

    def batch(self, step: int) -> HostBatch:
        if step < self.parent.step:
            raise ConfigError(
                f"train.branch_from ({self.parent.path}) is at step {self.parent.step:,}, so the branch has no batch "
                f"after {step:,} steps. Ask the parent's config for that one."
            )
        sources = open_sources(self.config, self.parent.folder, reading=self.reading)
        self.changes.find_added_shards(sources, self.counts_epochs)
        batches = TrainingBatches(sources)
        self.changes.continued_history(batches)
        return batches.batch(step)
