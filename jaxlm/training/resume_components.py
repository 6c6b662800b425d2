"""Whether a run's components may continue from a checkpoint. `resume.py` judges the config's keys."""

from collections.abc import Mapping, Sequence

from jaxlm.base.errors import ConfigError, some
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.config.components import component_differences
from jaxlm.step.state import StepPlan
from jaxlm.training.first_state import step_plan_as_saved
from jaxlm.training.resume import Changes

NAME_THE_FILE = (
    "A run folder holds no code: to resume it, name the config file that it was started with, as it was then, or give "
    "jaxlm.train the same components."
)
MOST_ARRAYS_NAMED = 4


def state_differences(store: CheckpointStore, checkpoint: Manifest, step_plan: StepPlan) -> str:
    """How the plan's arrays differ in name, shape or type from the checkpoint's. Empty if it can be restored."""
    abstract_state = step_plan_as_saved(step_plan, checkpoint).abstract_checkpoint()
    return some(store.differences(checkpoint["step"], abstract_state), MOST_ARRAYS_NAMED)


class ComponentChanges:
    """Between the components that the checkpoint's run had, and those given now."""

    def __init__(self, changes: Changes, described: Mapping[str, str]) -> None:
        self.changes = changes
        self.checkpoint = changes.stored
        self.texts = component_differences(self.checkpoint.get("components", {}), described)
        self.is_refused = bool(self.texts) and not changes.is_accepted("components")
        self.summary = f"{changes.workdir} was trained with other components: {'; '.join(self.texts)}."

    def check_keys(self) -> None:
        """`Changes.check`. Keys that differ along with the components mostly mean that the wrong file was named."""
        try:
            self.changes.check()
        except ConfigError as error:
            if not self.is_refused:
                raise
            raise ConfigError(f"{self.summary} {NAME_THE_FILE} Its keys differ too. {error}") from None

    def check(self, store: CheckpointStore, step_plan: StepPlan) -> None:
        """The arrays are compared even if the components seem the same, since a digest does not see everything."""
        arrays = state_differences(store, self.checkpoint, step_plan)
        if arrays:
            summary = self.summary if self.texts else f"{self.changes.workdir} holds another model or optimizer."
            raise ConfigError(
                f"{summary} The checkpoint of step {self.checkpoint['step']:,} does not fit: {arrays}. Nothing was "
                f"changed. {NAME_THE_FILE} Or give another --workdir, where train.init_from can take its weights."
            )
        if self.is_refused:
            words = ",".join([*self.changes.config.resume.accept, "components"])
            raise ConfigError(
                f"{self.summary} Nothing was changed. {NAME_THE_FILE} The state keeps its shapes, so to go on with "
                f"these components, add --config.resume.accept={words}. Or give another --workdir to start afresh."
            )

    def lifts_stop_by_hook(self, hooks: Sequence[str]) -> bool:
        """Whether a hook ended the run, and has changed since or is overruled. `hooks` is from `describe_hooks`."""
        if "ended_by_hooks" not in self.checkpoint:
            return False
        return (
            self.checkpoint["ended_by_hooks"] != list(hooks)
            or any(key.startswith("custom.") for key in self.changes.texts)
            or "components" in self.changes.config.resume.accept
        )
