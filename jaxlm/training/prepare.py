"""Everything that is decided before the first step: the checks, the checkpoint to go on from, and the compile."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxlm.base.errors import ConfigError
from jaxlm.base.hub import commit_of, pin_commits
from jaxlm.checkpoint.history import History
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.checkpoint.mirror import Mirror
from jaxlm.checkpoint.recovery import Recovery
from jaxlm.checkpoint.run_folder import config_json
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.cluster.hosts import check_tensor_is_local, code_versions, require_same
from jaxlm.cluster.peers import Peers
from jaxlm.cluster.process import all_devices, own_process, turn_off_compile_cache, use_compile_cache
from jaxlm.config.components import describe_components, describe_hooks
from jaxlm.config.devices import accumulation_steps, on_devices
from jaxlm.config.origins import TEACHER, origin_names
from jaxlm.config.parse import flattened
from jaxlm.config.safeguards import check_watched_names, watched_evaluation_metrics
from jaxlm.config.schema import Config
from jaxlm.config.sources import check_has_data, eval_sources, opened_sources, training_sources, uses_builtin
from jaxlm.data.formats.builtin import copy_builtin
from jaxlm.data.reading import CURRENT, Reading, reading_of
from jaxlm.data.remote.hub import data_set_commits
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.generations import Generations
from jaxlm.data.sampling.sources import Sources, open_sources
from jaxlm.parallel.mesh import HostRows
from jaxlm.plan.fit import can_step_while_saving, compile_to_fit, may_fit, micro_batches, require_fit, with_micro_batch
from jaxlm.plan.hardware import Hardware, hardware_of
from jaxlm.step.compile import compiled_memory, with_hyperparameters
from jaxlm.step.component_checks import check_components
from jaxlm.step.state import StepPlan
from jaxlm.step.stats import check_dump
from jaxlm.step.steps import TrainStep
from jaxlm.training.records import write_run_record
from jaxlm.training.resume_components import ComponentChanges
from jaxlm.training.resume_source import check_same_source, source_record
from jaxlm.training.run import RunPlan, RunState
from jaxlm.training.starting_point import StartingPoint, find_starting_point

if TYPE_CHECKING:
    from jaxlm.checkpoint.saved import SavedModel
    from jaxlm.inference.in_run import Evaluation
    from jaxlm.pretrained.frozen import Origin

log = logging.getLogger("jaxlm")


def prepare_run(config: Config, workdir: Path, peers: Peers) -> tuple[RunPlan, RunState]:
    """Checks the input and finds where the run stands. It compiles nothing. The folder's lock must be held."""
    own_process()
    if peers.count == 1:
        use_compile_cache()
    else:
        turn_off_compile_cache()
    devices = all_devices()
    check_hosts(config, devices, peers)
    hardware = smallest_hardware(devices, peers)
    components = describe_components(config.components)
    hooks = describe_hooks(config.components)
    check_same_components(components, hooks, peers)

    store = CheckpointStore(workdir, config.checkpoint, peers)
    mirror = None
    if config.checkpoint.mirror:
        mirror = Mirror(config.checkpoint.mirror, store, lambda: run_state.history)  # read only when it uploads
    recovery = Recovery(store, mirror)
    start = find_starting_point(config, workdir, recovery)
    checkpoint = start.checkpoint

    if checkpoint:
        check_same_source(config, checkpoint, workdir, peers)
    else:
        check_has_data(config)
    commits = settle_commits(config, checkpoint, peers)
    reading = reading_of(checkpoint) if checkpoint else CURRENT
    config = apply_init_from(config, start.path, checkpoint, peers)
    config, origins = apply_origins(config, start, workdir, peers, reading)
    if uses_builtin(config) and peers.count > 1:  # another host's Python may have another library
        peers.first(lambda: copy_builtin(workdir, start.data_folder))
    chooses_micro_batch = config.train.micro_batch is None
    counts_epochs = config.train.steps is None
    config = complete_config(on_devices(config, len(devices)), start.data_folder, reading)
    config = start.with_cooldown(config)
    if checkpoint and chooses_micro_batch:
        config = keep_micro_batch(config, checkpoint, hardware)
    asked = with_micro_batch(config, hardware)
    changes = start.changes(asked, workdir, recovery.steps())
    component_changes = ComponentChanges(changes, components) if changes else None
    if component_changes:
        component_changes.check_keys()
    config = changes.config_to_follow() if changes else asked
    if changes:
        changes.check_rates(config)
    step_plan = StepPlan(config, devices)
    if component_changes:
        with start.parent.as_store() if start.parent else contextlib.nullcontext(store) as holder:
            component_changes.check(holder, step_plan)
    require_fit(config, hardware)
    check_dump(step_plan)
    check_watched_names(step_plan.config, check_components(step_plan))

    init_from = None if checkpoint else open_init_from(config, peers)
    generation = dict(init_from.generation) if init_from else (checkpoint or {}).get("generation", {})
    sources = open_sources(config, start.data_folder, reading=reading)
    shards = changes.find_added_shards(sources, counts_epochs) if changes else Generations(sources, {})
    batches = TrainingBatches(sources)
    evaluation = open_evaluation(sources, generation)
    check_watched_metrics(step_plan.config, evaluation)
    check_same_data(batches, evaluation, peers)

    history = changes.continued_history(batches) if changes else History(peers.first(lambda: uuid.uuid4().hex))
    history.shards = shards.record(batches.identities)
    if component_changes and component_changes.lifts_stop_by_hook(hooks):
        history.ended = None
    run_state = RunState(checkpoint, history, batches)
    if evaluation and checkpoint and not start.parent and checkpoint.get("unevaluated"):
        run_state.unevaluated = run_state.start
    note_going_back(run_state, recovery)
    host_rows = HostRows(step_plan.mesh, config.train.global_batch)
    first_batch = batches.batch(run_state.start, host_rows.rows)
    source = source_record(init_from) if init_from else (checkpoint or {}).get("source")  # it checks the weights

    plan = RunPlan(
        step_plan=step_plan,
        asked=asked,
        changes=changes,
        components=components,
        hooks=hooks,
        component_changes=component_changes.texts if component_changes else [],
        init_from=init_from,
        origins=origins,
        source=source,
        generation=generation,
        commits=commits,
        reading=reading.version,
        files=sources.files_record(),
        tokenizer=sources.any_tokenizer(),
        evaluation=evaluation,
        first_batch=first_batch,
        peers=peers,
        devices=devices,
        hardware=hardware,
        host_rows=host_rows,
        chooses_micro_batch=chooses_micro_batch,
        workdir=workdir,
        data_folder=start.data_folder,
        store=store,
        mirror=mirror,
        recovery=recovery,
    )
    return plan, run_state


def compile_step(plan: RunPlan, run_state: RunState) -> tuple[RunPlan, TrainStep]:
    """Compiles the train step. The plan that it returns has the micro-batch that the compiler found room for."""
    step_plan, train_step = compile_to_fit(
        plan.step_plan, plan.hardware, plan.chooses_micro_batch, plan.first_batch.keys(), plan.peers
    )
    has_room = can_step_while_saving(compiled_memory(train_step), plan.hardware)
    final = dataclasses.replace(plan, step_plan=step_plan, waits_for_saves=not has_room)
    if final.config != plan.config:
        plan.peers.first(lambda: write_run_record(final, run_state))
    if final.evaluation:
        final.evaluation.start(step_plan)
    chosen = ", chosen to fit" if plan.chooses_micro_batch else ""
    log.info(
        f"Micro-batch {final.config.train.micro_batch}{chosen}; "
        f"gradient accumulation steps: {accumulation_steps(final.config)}."
    )
    return final, with_hyperparameters(step_plan, train_step)


def check_hosts(config: Config, devices: Sequence[jax.Device], peers: Peers) -> None:
    if jax.process_count() != peers.count:
        raise ConfigError("JAX was started on many hosts by hand. Launch jaxlm train on each, which does that.")
    if peers.count > 1:
        require_same(peers, code_versions())  # first, since other code may have other keys
        require_same(peers, flattened(config_json(config)) | {"the number of devices": jax.local_device_count()})
    check_tensor_is_local(config.mesh.tensor, devices)


def check_same_components(components: Mapping[str, str], hooks: Sequence[str], peers: Peers) -> None:
    """Of the hooks only the number, since one may well do something else on each host."""
    described = {f"components.{key}": description for key, description in components.items()}
    require_same(peers, described | {"the number of hooks": len(hooks)})


def smallest_hardware(devices: Sequence[jax.Device], peers: Peers) -> Hardware:
    """With the least memory of any host's, so that all of them choose alike."""
    hardware = hardware_of(devices)
    return dataclasses.replace(hardware, usable_bytes=min(peers.all_gather(hardware.usable_bytes)))


def settle_commits(config: Config, checkpoint: Manifest | None, peers: Peers) -> dict[str, str]:
    """The commit of each hub name: the one that the run began with, or else the one that process 0 finds."""
    recorded = (checkpoint or {}).get("commits", {})
    kinds = {config.data.tokenizer: "tokenizer"}
    if not checkpoint:  # a run that has saved needs its source no more
        kinds[config.train.init_from] = "model"
    if config.distill.teacher and not checkpoint:
        kinds[config.distill.teacher] = "model"

    def find_commits() -> dict[str, str | None]:
        found = {name: commit_of(name, kind) for name, kind in kinds.items() if name and name not in recorded}
        paths = [source.path for source in opened_sources(config)] + [config.data.cloze.titles or ""]
        return found | data_set_commits(paths, known=recorded)

    commits = recorded | {name: commit for name, commit in peers.first(find_commits).items() if commit}
    pin_commits(commits)
    return commits


def apply_init_from(config: Config, path: Path | None, checkpoint: Manifest | None, peers: Peers) -> Config:
    """Gives the config the model and the tokenizer of `train.init_from`."""
    if not config.train.init_from:
        return config
    from jaxlm.pretrained.source_settings import with_own_checkpoint, with_source

    if path and checkpoint:
        return with_own_checkpoint(config, path, checkpoint)
    return with_source(config, peers)


def apply_origins(
    config: Config, start: StartingPoint, workdir: Path, peers: Peers, reading: Reading
) -> tuple[Config, dict[str, "Origin"]]:
    """Opens the models that the frozen arrays come from, and gives the config its teacher's."""
    if not origin_names(config):
        return config, {}
    from jaxlm.pretrained.frozen import open_origins
    from jaxlm.pretrained.teacher import with_teacher

    origins = open_origins(config, start.checkpoint, start.parent.folder if start.parent else workdir, workdir, peers)
    return with_teacher(config, origins[TEACHER].saved, reading) if TEACHER in origins else config, origins


def open_init_from(config: Config, peers: Peers) -> "SavedModel | None":
    if not config.train.init_from:
        return None
    from jaxlm.pretrained.open import open_model

    return open_model(config.train.init_from, peers=peers)


def keep_micro_batch(config: Config, checkpoint: Manifest, hardware: Hardware) -> Config:
    """On the same mesh an unset micro-batch stays what it was, since another would round differently."""
    before = checkpoint["config"]
    if before["mesh"] != config_json(config)["mesh"]:
        return config
    for option in micro_batches(config):
        if option.train.micro_batch == before["train"]["micro_batch"] and may_fit(option, hardware):
            return option
    return config


def open_evaluation(sources: Sources, generation: Mapping[str, Any]) -> "Evaluation | None":
    """None for a run with nothing to evaluate, which then imports nothing of inference."""
    config = sources.config
    holds_out = any(source.path == "synthetic" or sources.split_of(source) for source in training_sources(config))
    has_data = holds_out or bool(eval_sources(config))
    if not (config.eval.tasks or (config.eval.every and has_data)):
        return None
    from jaxlm.inference.in_run import Evaluation

    return Evaluation(sources, generation) or None  # a split of little data may hold nothing out


def check_watched_metrics(config: Config, evaluation: "Evaluation | None") -> None:
    for name in watched_evaluation_metrics(config):
        if not (evaluation and evaluation.gives(name)):
            raise ConfigError(
                f"stop.when, stop.patience or checkpoint.keep_best needs {name}, which no evaluation of this run "
                "gives. Check the name, and set eval.every, with data.eval, data.split or eval.tasks."
            )


def check_same_data(batches: TrainingBatches, evaluation: "Evaluation | None", peers: Peers) -> None:
    identities = batches.identities | (evaluation.identities() if evaluation else {})
    require_same(peers, {f"the data of {name}": identity for name, identity in identities.items()})


def note_going_back(run_state: RunState, recovery: Recovery) -> None:
    """Adds to the history that the run goes on from another checkpoint than its newest, if it does."""
    saved = recovery.steps()
    newest = max(saved, default=0)
    if newest > run_state.start:
        run_state.history.returns = recovery.returns  # the later checkpoints may know of more
        run_state.history.go_back(run_state.start, newest, saved)
