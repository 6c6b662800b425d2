"""What a run must remember beyond its arrays and its config. Every checkpoint holds it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    run: str  # tells this run's checkpoints from another's
    # A step, and the samples of each source that count as used by then: where a rollback or a change led the data.
    detours: list[Any] = field(default_factory=list)
    # For each change in the data or its order: the step `until` which a `config`, its `data` and `detours` held.
    earlier: list[dict[str, Any]] = field(default_factory=list)
    # For each identity that a source has had: the shards that came with it, so that added ones can be told.
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)
    extra_tokens: int = 0  # those trained on, less those that today's batch sizes would give
    rollbacks: int = 0
    rolled_back_to: int | None = None
    best_step: int | None = None
    best_loss: float | None = None
    improved_step: int | None = None  # of `stop.metric`
    improved_value: float | None = None
    ended: str | None = None  # why `stop.when`, `stop.patience` or a user's hook ended the run
    returns: list[list[int]] = field(default_factory=list)  # each time that the run went back: to a step, from a step
    pinned: list[int] = field(default_factory=list)  # steps that an earlier config saved for good
    # Of a branch: its parent's `run` and `folder`, and the `step` and `lr` at which it forked.
    parent: dict[str, Any] | None = None

    def go_back(self, to: int, start: int, saved: Collection[int]) -> None:
        """`saved` are the steps that have a checkpoint."""
        self.returns = [*self.returns, [to, start]]
        self.pinned = [step for step in self.pinned if step <= to]
        if self.best_step not in saved:  # a later one, now abandoned, took its place
            self.best_step = self.best_loss = None

    def has_abandoned(self, manifest: Mapping[str, Any]) -> bool:
        """Whether the run went back past that checkpoint after saving it. A mirror may still hold it."""
        since = self.returns[len(History(**manifest["history"]).returns) :]
        return any(to < manifest["step"] <= start for to, start in since)
