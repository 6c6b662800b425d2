"""The hooks of a run, in the order in which the loop calls them."""

from jaxlm.training.hooks.base import Hook, LoopContext
from jaxlm.training.hooks.evaluating import Evaluating
from jaxlm.training.hooks.guarding import Guarding
from jaxlm.training.hooks.recording import Heartbeat, Logging, StageEvents, Statistics
from jaxlm.training.hooks.saving import Saving
from jaxlm.training.hooks.stopping import Stopping
from jaxlm.training.hooks.stragglers import Stragglers
from jaxlm.training.hooks.tracing import Tracing
from jaxlm.training.hooks.users import UserHooks


def make_hooks(context: LoopContext, user_hooks: UserHooks) -> list[Hook]:
    guarding = Guarding(context)
    saving = Saving(context, guarding)
    return [
        Heartbeat(context),
        Tracing(context),
        Logging(context),
        user_hooks,  # adds to the step's row, so it comes before any hook that has that row written
        Statistics(context),
        StageEvents(context),
        guarding,  # before any work is spent on a step that went wrong
        Evaluating(context, saving),
        Stopping(context),  # may depend on the evaluation
        saving,  # after all that can call for a save or forbid one
        Stragglers(context),  # follows a save
    ]
