"""From a name to a checkpoint: `RUN`, `RUN/checkpoints/STEP`, `RUN/checkpoints/best` or a checkpoint's own folder."""

from pathlib import Path

from jaxlm.base.errors import DataError, some
from jaxlm.base.log import inform_once, warn_once
from jaxlm.checkpoint.integrity import MANIFEST, Damaged, Manifest, read_manifest, steps_in
from jaxlm.checkpoint.reading import OpenCheckpoint, again_if_pruned, newest_good
from jaxlm.cluster.peers import Peers

BEST = "best"


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path / "state").is_dir()


def is_run(path: Path) -> bool:
    return (path / "run.json").exists() or any(path.glob(f"checkpoints/*/{MANIFEST}"))


def find_checkpoint(name: str, peers: Peers | None = None, weights_only: bool = True) -> OpenCheckpoint | None:
    """The checkpoint that `name` stands for, or None if it lies in no run. A run stands for its newest good one.

    With `peers`, every process makes the call, and all get the same step. Without `weights_only`, the optimizer's
    files are held open too.
    """
    peers = peers or Peers()
    path = Path(name).expanduser()
    if is_checkpoint(path):
        return OpenCheckpoint(path, peers, weights_only)
    if is_run(path) or (path.name == "checkpoints" and is_run(path.parent)):
        workdir = path if is_run(path) else path.parent
        checkpoint = newest_good(workdir, peers, weights_only)
        mention_best(workdir, checkpoint.manifest)
        return checkpoint
    if path.exists() or not (path.parent.name == "checkpoints" and is_run(path.parent.parent)):
        return None
    if path.name != BEST:
        raise DataError(f"{name} does not exist. {describe_steps(path.parent)}")

    def open_best() -> OpenCheckpoint:
        step = peers.first(lambda: best_step(path.parent))
        return OpenCheckpoint(path.parent / str(step), peers, weights_only)

    return again_if_pruned(open_best)


def describe_steps(folder: Path) -> str:
    steps = [str(step) for step in reversed(steps_in(folder))]
    return f"The run has checkpoints of the steps {some(steps)}." if steps else "The run has saved no checkpoint yet."


def newest_manifest(folder: Path) -> Manifest:
    """Empty if no checkpoint has one that can be read."""
    for step in reversed(steps_in(folder)):
        try:
            return read_manifest(folder / str(step))
        except Damaged:
            continue
    return {}


def best_step(folder: Path) -> int:
    """The step with the lowest `eval_loss`, as far as the run's newest checkpoint knows."""
    newest = newest_manifest(folder)
    step = newest.get("history", {}).get("best_step")
    if step in steps_in(folder):
        return step
    if newest_manifest(folder) != newest:  # a live run has just saved a better one
        return best_step(folder)
    cause = "it has saved no eval_loss" if step is None else f"step {step} had the lowest eval_loss, and is not kept"
    raise DataError(
        f"The run {folder.parent} has no best checkpoint: {cause}. A run keeps one with checkpoint.keep_best and "
        f"eval.every. {describe_steps(folder)}"
    )


def mention_best(workdir: Path, newest: Manifest) -> None:
    step = newest.get("history", {}).get("best_step")
    if step is None or not newest["config"]["checkpoint"].get("keep_best"):
        return
    taken = f"{workdir} stands for its newest checkpoint, of step {newest['step']:,}"
    best = workdir / "checkpoints" / BEST
    if step == newest["step"]:
        inform_once(f"{taken}, which is also {best}.")
    else:
        warn_once(f"{taken}. Its lowest eval_loss was at step {step:,}: for that one, name {best}.")
