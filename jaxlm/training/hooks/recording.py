"""The hooks that tell how a run goes: its heartbeat, metrics, statistics and stages."""

from jaxlm.base.heartbeat import heartbeat
from jaxlm.config.resolve import phases, stats_every
from jaxlm.config.schema import Config
from jaxlm.config.schema.monitoring import has_stats
from jaxlm.monitor.stats import dump_tensors, stats_row
from jaxlm.step.state import TrainState, guard_counts
from jaxlm.step.stats import StateStats
from jaxlm.training.hooks.base import Hook, LoopContext, Metrics


def stage_starts(config: Config) -> dict[int, str]:
    """The name of each stage, by the steps taken before it."""
    return {phase.start: phase.name for phase in phases(config)} if config.stages else {}


class Heartbeat(Hook):
    """Tells the watchdog that the run has not stalled, and how far this process has come."""

    def before_step(self, step: int, state: TrainState) -> None:
        self.plan.peers.step = step
        heartbeat()


class Logging(Hook):
    """Hands each step's metrics to the recorder, which reads them a step late."""

    def before_loop(self, step: int, state: TrainState) -> None:
        self.recorder.begin(step, self.plan.last_step, guard_counts(state), self.run_state.history.extra_tokens)

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        self.clock.dispatched(metrics["loss"])
        self.recorder.dispatched(step, {name: value for name, value in metrics.items() if name != "stats"})


class Statistics(Hook):
    """Logs what `config.stats` asks for, in a row of its own."""

    def __init__(self, context: LoopContext) -> None:
        super().__init__(context)
        self.stats = StateStats(self.plan.step_plan)
        self.every = stats_every(self.config) if has_stats(self.config.stats) else 0

    def measures(self, step: int) -> bool:
        return self.every > 0 and step % self.every == 0

    def before_step(self, step: int, state: TrainState) -> None:
        if self.measures(step):
            self.stats.before(state)

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        if not self.measures(step):
            return
        self.recorder.catch_up()
        measured = self.stats.after(state, metrics.get("stats", {}))
        self.recorder.write({"step": step, **stats_row(self.config, measured)})
        if self.plan.peers.is_first:
            dump_tensors(self.plan.workdir, step, measured)


class StageEvents(Hook):
    def __init__(self, context: LoopContext) -> None:
        super().__init__(context)
        self.starts = stage_starts(self.config)

    def after_step(self, step: int, state: TrainState, metrics: Metrics) -> None:
        name = self.starts.get(step - 1)
        if name:
            self.recorder.event(step, "stage", f"Stage {name} begins at step {step:,}.", name=name)
