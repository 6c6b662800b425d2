"""A run in two parts: the plan, which is decided before its first step, and the state, which changes as it goes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.mirror import Mirror
from jaxlm.checkpoint.recovery import Recovery
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.cluster.peers import Peers
from jaxlm.config.schema import Config
from jaxlm.data.sampling.batches import HostBatch, TrainingBatches
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.parallel.mesh import HostRows
from jaxlm.plan.hardware import Hardware
from jaxlm.step.state import StepPlan
from jaxlm.training.branch import Branch
from jaxlm.training.resume import Changes

if TYPE_CHECKING:
    from jaxlm.checkpoint.saved import SavedModel
    from jaxlm.inference.in_run import Evaluation
    from jaxlm.pretrained.frozen import Origin


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunPlan:
    """What is decided before the first step. `prepare_run` makes it, and `compile_step` returns the final one."""

    # What is trained.
    step_plan: StepPlan
    asked: Config  # as given. On a resume, `config` may keep the stored schedule.
    changes: Changes | None  # from the config of the checkpoint that the run resumes, or branches from
    components: Mapping[str, str]  # described before step 1, since their files may be edited while the run goes on
    hooks: Sequence[str]  # likewise, the user's
    component_changes: Sequence[str]  # from those of that checkpoint
    init_from: "SavedModel | None"
    source: Mapping[str, Any] | None  # what tells the weights of train.init_from from any others
    origins: Mapping[str, "Origin"]  # of the frozen arrays, by the key that names each
    generation: Mapping[str, Any]  # that of train.init_from, such as its end tokens
    commits: Mapping[str, str]  # by hub name
    reading: int  # the version of the rules by which its raw files become tokens
    files: Sequence[Mapping[str, Any]]  # those that each of its paths gave
    tokenizer: Tokenizer | None
    evaluation: "Evaluation | None"
    first_batch: HostBatch

    # On what.
    peers: Peers
    devices: Sequence[jax.Device]
    hardware: Hardware
    host_rows: HostRows
    chooses_micro_batch: bool
    waits_for_saves: bool = False  # there is no room to take a step during one

    # Where it is kept.
    workdir: Path
    data_folder: Path  # that, or the parent's, for its copy of `builtin`
    store: CheckpointStore
    mirror: Mirror | None
    recovery: Recovery  # what the search for a checkpoint found at the start

    @property
    def config(self) -> Config:
        return self.step_plan.config

    @property
    def branch(self) -> Branch | None:
        """Only at a branch's first start. Any later one is a resume."""
        return self.changes if isinstance(self.changes, Branch) else None

    @property
    def last_step(self) -> int:
        """Of this start of the run."""
        train = self.config.train
        return min(train.steps, train.stop_at or train.steps)


@dataclasses.dataclass
class RunState:
    """What changes on the host as a run goes on, or rolls back. The arrays are in the `TrainState`."""

    checkpoint: Manifest | None  # the one to go on from
    history: History
    batches: TrainingBatches  # a rollback leads them past bad data
    unevaluated: int | None = None  # a step that was saved before its evaluation, until that is done

    @property
    def start(self) -> int:
        """The steps that were taken up to that checkpoint."""
        return self.checkpoint["step"] if self.checkpoint else 0
