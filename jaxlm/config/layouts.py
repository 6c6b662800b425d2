"""Which layouts a model can take, and how its layers fall into pipeline stages and units of recomputation."""

import difflib
import itertools
import math
from typing import Any, NamedTuple

from jaxlm.base.errors import ConfigError, divisors, either, nearest_multiples
from jaxlm.config.component_support import check_components_fit
from jaxlm.config.layer_kinds import kind_of
from jaxlm.config.moe import expert_width
from jaxlm.config.objectives import needs_one_micro_batch, objective_spec
from jaxlm.config.schema import Config, MeshConfig, ModelConfig

AXES = ("data", "tensor", "context", "pipeline", "expert")


class Unit(NamedTuple):
    """Layers in a row that are recomputed together, or not at all."""

    layers: range
    remat: str = "none"


def replicas(mesh: MeshConfig) -> int:
    return mesh.data * mesh.expert


def device_count(mesh: MeshConfig) -> int:
    return math.prod(getattr(mesh, axis) for axis in AXES)


def describe_mesh(mesh: MeshConfig) -> str:
    sizes = [f"{axis} {getattr(mesh, axis)}" for axis in AXES if axis in AXES[:2] or getattr(mesh, axis) > 1]
    parts = [" x ".join(sizes)]
    if mesh.sequence_parallel:
        parts.append("sequence parallel")
    return ", ".join([*parts, f"ZeRO-{mesh.zero}"])


def tensor_sizes(model: ModelConfig) -> list[int]:
    """The values of `mesh.tensor` that this model can take."""
    return divisors(math.gcd(model.kv_heads, model.mlp_width, expert_width(model)))


def stages(config: Config) -> list[list[Unit]]:
    """In the order of the layers. Stage s runs on place s % `mesh.pipeline`."""
    mesh = config.mesh
    train = config.train
    count = mesh.pipeline * mesh.virtual_stages
    edges = [0, *itertools.accumulate(mesh.stage_layers or [config.model.layers // count] * count)]

    def units(layers: range) -> list[Unit]:
        size = train.remat_layers
        if train.remat_method == "block":
            return [Unit(layers[i : i + 1], train.remat if i < size else "none") for i in range(len(layers))]
        return [Unit(layers[i : i + size], train.remat) for i in range(0, len(layers), size)]

    return [units(range(*pair)) for pair in itertools.pairwise(edges)]


def slots(config: Config) -> list[tuple[int, list[Unit | None]]]:
    """What the places of a pipeline run side by side: the virtual stage, and each place's unit, if it has one."""
    every = stages(config)
    size = config.mesh.pipeline
    groups = (every[start : start + size] for start in range(0, len(every), size))
    return [(stage, units) for stage, places in enumerate(groups) for units in aligned(config.model, places)]


def aligned(model: ModelConfig, places: list[list[Unit]]) -> list[list[Unit | None]]:
    """Only units that are alike stand side by side. A place sits out a slot that is not of its kind."""

    def form(unit: Unit) -> tuple[Any, ...]:
        return unit.remat, *(kind_of(model, layer) for layer in unit.layers)

    rows: list[dict[int, Unit]] = []  # by place
    for place, units in enumerate(places):
        forms = [form(next(iter(row.values()))) for row in rows]
        matcher = difflib.SequenceMatcher(None, forms, list(map(form, units)), autojunk=False)
        merged = []
        for verdict, row_start, row_end, start, end in matcher.get_opcodes():
            old = rows[row_start:row_end]
            new = [{place: unit} for unit in units[start:end]]
            merged += [a | b for a, b in zip(old, new, strict=True)] if verdict == "equal" else old + new
        rows = merged
    return [[row.get(place) for place in range(len(places))] for row in rows]


def held_micro_batches(mesh: MeshConfig, virtual_stage: int) -> int:
    """The most that have gone forward through a stage and not yet back."""
    size = mesh.pipeline
    virtual = mesh.virtual_stages
    turns = 2 * (size * (virtual - virtual_stage) - 1) + 1
    return turns if virtual == 1 else size * -(-turns // (size * virtual))


def pipeline_turns(mesh: MeshConfig, micro_batches: Any) -> Any:
    """Until the last micro-batch has gone forward through the last stage."""
    size = mesh.pipeline
    virtual = mesh.virtual_stages
    return ((micro_batches - 1) // size + 1) * size * virtual + (micro_batches - 1) % size


def bubble(config: Config, micro_batches: int) -> float:
    """The share of a step in which a place of the pipeline waits for the others."""
    size = config.mesh.pipeline
    turns = pipeline_turns(config.mesh, micro_batches)
    longest = max(unit[-1].layers.stop - unit[0].layers.start for unit in stages(config))
    return 1 - micro_batches * config.model.layers / size / (turns * longest)


def check_layout(config: Config) -> None:
    check_combinations(config)
    check_components_fit(config)
    model = config.model
    mesh = config.mesh
    sizes = {name: getattr(model, name) for name in ("heads", "kv_heads", "mlp_width")}
    for name, size in (sizes | {"moe.mlp_width": expert_width(model)}).items():
        if size % mesh.tensor:
            raise ConfigError(
                f"model.{name} ({size}) is not a multiple of mesh.tensor ({mesh.tensor}). Set mesh.tensor to "
                f"{either(tensor_sizes(model))}, or model.{name} to {nearest_multiples(size, mesh.tensor)}."
            )
    if model.heads % (mesh.tensor * mesh.context):
        raise ConfigError(
            f"mesh.context ({mesh.context}) shares out the heads, and each device has {model.heads // mesh.tensor} of "
            f"model.heads. Set mesh.context to {either(divisors(model.heads // mesh.tensor))}."
        )
    spec = objective_spec(config)
    if spec.needs_whole_batch and mesh.pipeline > 1:
        raise needs_one_micro_batch("mesh.pipeline")
    parts = sequence_parts(mesh)
    for key, length in spec.sequence_lengths(config).items():
        if length % parts:
            way_out = "Leave those out" if spec.reads_images else f"Set it to {nearest_multiples(length, parts)}"
            raise ConfigError(
                f"{key} ({length}) is not a multiple of the {parts} parts that mesh.context and "
                f"mesh.sequence_parallel cut it into. {way_out}."
            )
    experts = model.moe.experts or 1
    if experts % mesh.expert:
        raise ConfigError(
            f"model.moe.experts ({model.moe.experts}) is not a multiple of mesh.expert ({mesh.expert}). Set "
            f"mesh.expert to {either(divisors(experts))}, "
            f"or model.moe.experts to {nearest_multiples(experts, mesh.expert)}."
        )
    check_stages(config)


def sequence_parts(mesh: MeshConfig) -> int:
    return mesh.context * (mesh.tensor if mesh.sequence_parallel else 1)


def check_combinations(config: Config) -> None:
    model = config.model
    mesh = config.mesh
    train = config.train
    precision = config.precision
    piped = mesh.pipeline > 1
    grouped = train.remat_layers > 1 or train.remat_method == "block"
    unsupported = {
        "precision.fp8 with model.retriever.shared": precision.fp8 and model.retriever.shared,
        "precision.fp8 with a precision.compute of float16": precision.fp8 and precision.compute == "float16",
        "model.scan_layers with mesh.pipeline": model.scan_layers and piped,
        "model.scan_layers with train.remat_method or train.remat_layers": model.scan_layers and grouped,
        "train.offload_activations with mesh.pipeline": train.offload_activations and piped,
    }
    for combination, holds in unsupported.items():
        if holds:
            raise ConfigError(f"{combination} is not supported. Leave one out; docs/layouts.md has the table.")


def check_stages(config: Config) -> None:
    model = config.model
    mesh = config.mesh
    count = mesh.pipeline * mesh.virtual_stages
    near = tuple(model.layers // count + (i >= count - model.layers % count) for i in range(count))
    uneven = f", or mesh.stage_layers to {','.join(map(str, near))}" if model.layers >= count else ""
    if mesh.stage_layers and (len(mesh.stage_layers), sum(mesh.stage_layers)) != (count, model.layers):
        raise ConfigError(
            f"mesh.stage_layers {mesh.stage_layers} must give mesh.pipeline x mesh.virtual_stages ({count}) numbers "
            f"that add up to model.layers ({model.layers}). Set those keys to match{uneven}."
        )
    if not mesh.stage_layers and model.layers % count:
        raise ConfigError(
            f"model.layers ({model.layers}) is not a multiple of mesh.pipeline x mesh.virtual_stages ({count}). "
            f"Make that product {either(divisors(model.layers))}{uneven}."
        )
