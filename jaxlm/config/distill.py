"""Checks the `distill` section, and derives the config that a teacher runs under."""

from dataclasses import replace

from jaxlm.base.errors import ConfigError
from jaxlm.config.components import Components
from jaxlm.config.layouts import check_layout
from jaxlm.config.schema import Config, DistillConfig, LoraConfig, Mtp


def without_teacher(config: Config) -> Config:
    return replace(config, distill=DistillConfig(), teacher=None)


def teacher_config(config: Config) -> Config:
    """The teacher, for a forward pass on the student's devices. Its tables have the student's rows, and split alike."""
    assert config.teacher
    student = config.model
    moe = config.teacher.moe
    if moe.experts:
        moe = replace(moe, capacity_factor=None, kernel=student.moe.kernel, exchange=student.moe.exchange)
        moe = replace(moe, exchange="all_gather") if moe.exchange == "auto" else moe  # needs no compiler options
    model = replace(
        config.teacher,
        vocab_size=student.vocab_size or config.teacher.vocab_size,
        attention="reference" if student.attention == "reference" else "auto",
        documents_per_row=student.documents_per_row,
        scan_layers=False,
        moe=moe,
        mtp=Mtp(),
    )
    expert = config.mesh.expert if moe.experts else 1
    return replace(
        without_teacher(config),
        model=model,
        mesh=replace(config.mesh, pipeline=1, virtual_stages=1, stage_layers=(), expert=expert),
        train=replace(config.train, remat="none", remat_method="uniform", remat_layers=1, offload_activations=False),
        precision=replace(config.precision, fp8=False),
        lora=LoraConfig(),
        components=Components(),
    )


def check_distill(config: Config) -> None:
    distill = config.distill
    if distill.weight > 1:
        raise ConfigError(f"distill.weight is a share of the loss, so it must be at most 1, not {distill.weight}.")
    if distill.teacher and config.components.objective:
        raise ConfigError("distill.teacher and components.objective each bring a loss. Leave one out.")
    if config.teacher is None:
        return
    if config.teacher.positions == "learned" and config.teacher.max_positions < config.data.seq_len:
        raise ConfigError(
            f"distill.teacher ({distill.teacher}) has {config.teacher.max_positions:,} positions, and data.seq_len is "
            f"{config.data.seq_len:,}. Lower it."
        )
    try:
        check_layout(teacher_config(config))
    except ConfigError as error:
        raise ConfigError(f"distill.teacher ({distill.teacher}) runs on this mesh too, and its {error}") from None
