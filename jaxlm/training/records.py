"""What a run writes about itself: each checkpoint's manifest, and the files at the top of its folder."""

import dataclasses

from jaxlm.checkpoint.integrity import Manifest, read_manifest, write_manifest
from jaxlm.checkpoint.retention import may_prune
from jaxlm.checkpoint.run_folder import config_json, unwritable, write_record, write_tokenizer
from jaxlm.config.sources import uses_builtin
from jaxlm.data.formats.builtin import copy_builtin
from jaxlm.monitor.metrics_file import MetricsFile
from jaxlm.plan.size import count_parameters, flops_per_token
from jaxlm.training.run import RunPlan, RunState

SET_BY_EVALUATION = ("best_step", "best_loss", "improved_step", "improved_value", "ended")


def make_manifest(plan: RunPlan, run_state: RunState, step: int) -> Manifest:
    return {
        "config": config_json(plan.config),
        "asked": config_json(plan.asked),
        "data": run_state.batches.identities,
        "used": run_state.batches.used(step),
        "history": dataclasses.asdict(run_state.history),
        "source": plan.source,
        "generation": plan.generation,
        "commits": plan.commits,
        "reading": plan.reading,
        "components": plan.components,
        "frozen": {key: origin.record for key, origin in plan.origins.items()},
    }


def record_evaluation(plan: RunPlan, run_state: RunState, step: int) -> None:
    """Completes a checkpoint that was saved before its step's evaluation. Only process 0 calls it."""
    manifest = read_manifest(plan.store.path(step))
    del manifest["unevaluated"]
    manifest["history"] |= {name: getattr(run_state.history, name) for name in SET_BY_EVALUATION}
    write_manifest(plan.store.path(step), manifest)
    if may_prune(manifest):
        plan.store.prune(manifest)
    plan.store.on_change()


def write_run_record(plan: RunPlan, run_state: RunState) -> None:
    """Writes `config.json` and `run.json`."""
    record = {
        "data": run_state.batches.identities,
        "history": dataclasses.asdict(run_state.history),
        "parameters": count_parameters(plan.config),
        "flops_per_token": flops_per_token(plan.config),
        "commits": plan.commits,
        "reading": plan.reading,
        "components": plan.components,
        "hooks": plan.hooks,
        "files": plan.files,
    }
    write_record(plan.workdir, plan.config, record)


def open_run_folder(plan: RunPlan, run_state: RunState) -> None:
    """Clears away what lies past the run's checkpoint, and writes the run's files. Only process 0 calls it."""
    checkpoint = None if plan.branch else run_state.checkpoint  # that is still the parent's
    returns = run_state.history.returns
    try:
        plan.store.discard_partial()
        if checkpoint and checkpoint["history"].get("returns", []) != returns:
            history = checkpoint["history"] | {"returns": returns}  # or a crash would forget it
            write_manifest(plan.store.path(run_state.start), checkpoint | {"history": history})
        plan.recovery.clear_after(run_state.start)
        write_run_record(plan, run_state)
        write_tokenizer(plan.workdir, plan.tokenizer, plan.config.data.chat_template)
        if uses_builtin(plan.config):
            copy_builtin(plan.workdir, plan.data_folder)
    except OSError as error:
        raise unwritable(plan.workdir, error) from None
    for origin in plan.origins.values():
        origin.keep_links()
    if plan.mirror and not checkpoint:  # a wrong bucket or key shows now, and not at the first save
        plan.mirror.upload_run_files()


def begin_branch(plan: RunPlan, run_state: RunState) -> None:
    """Gives a new branch its first row and its first checkpoint. Every process calls it, after `open_run_folder`."""
    branch = plan.branch
    if branch is None:
        return
    changes = [*branch.texts.values(), *branch.added, *plan.component_changes]
    event = {"step": branch.step, "event": "branch", "parent": str(branch.parent.path), "changes": changes}
    plan.peers.first(lambda: MetricsFile(plan.workdir, None).write(event))
    branch.parent.copy_to(plan.store, branch.first_manifest(make_manifest(plan, run_state, branch.step)))
