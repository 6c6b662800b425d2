"""The parts, the most important first."""

from typing import Literal, NamedTuple

from jaxlm.base.errors import ConfigError
from jaxlm.config.files import find_config


class Part(NamedTuple):
    name: str
    function: str  # `module:function[:argument]`; it takes a Job
    gpus: Literal["one", "all", "several"]
    minutes: float  # estimated, for H100s and a cold compile cache
    title: str


PARTS = {
    part.name: part
    for part in (
        Part("loop", ".loop:run", "all", 7, "The training command on real text: steps, a save, a kill and a resume"),
        Part("experts", ".experts:products", "one", 3, "The experts' grouped matmuls: their errors and rates"),
        Part("olmoe", ".experts:stack", "one", 2, "A stack of OLMoE's layers, in the bare step"),
        Part("peer", ".peer:run", "one", 6, "The bare step, in turns with the same model in PyTorch"),
        Part(
            "kernel_tests", ".gpu_tests:kernels", "one", 3, "Kernels against their references, in values and gradients"
        ),
        Part("step_tests", ".gpu_tests:steps", "all", 4, "Whole steps and runs against a CPU's"),
        Part("options", ".options:compiler", "all", 7, "Compiler options, one at a time"),
        Part("batching", ".options:batching", "all", 6, "Other micro-batches and loss chunks"),
        Part("fp8", ".fp8:run", "one", 6, "FP8 against bf16, 100 steps each"),
        Part("sparse", ".recipes:sparse", "one", 5, "A sparse model, dropless and with a capacity"),
        Part("isolation", ".isolation:run", "one", 6, "Isolated documents against none"),
        Part("deterministic", ".resumes:deterministic", "one", 6, "`compiler.deterministic`, with a kill and a resume"),
        Part("deterministic_isolated", ".recipes:deterministic_isolated", "one", 3, "The same with isolated documents"),
        Part("offload", ".resumes:offload", "one", 5, "Optimizer offload, with a save, a kill and a resume"),
        Part("bert", ".recipes:bert", "one", 3, "BERT-large's first phase"),
        Part("recipes", ".recipes:at_one_share", "one", 5, "`hubble_1b` and `staged_adamw` at one GPU's share"),
        Part("inference", ".inference:run", "one", 6, "`jaxlm eval` and `jaxlm generate`"),
        Part("trace", ".trace:run", "all", 3, "A trace of the training command, and its ten largest kernels"),
        Part("zero", ".layouts:zero", "several", 7, "ZeRO-1, 2 and 3 against one GPU"),
        Part("model_parallel", ".layouts:model_parallel", "several", 6, "Tensor and pipeline layouts against one GPU"),
        Part("expert_parallel", ".layouts:expert_parallel", "several", 4, "Expert parallelism against one GPU"),
        Part("thresholds", ".options:thresholds", "several", 6, "Other sizes up to which collectives are merged"),
        Part("ladder", ".recipes:ladder", "all", 7, "The ladder's other rungs, one pass a step"),
    )
}


def find_part(name: str) -> Part:
    """A listed part, or else one that trains the config of that name."""
    if name in PARTS:
        return PARTS[name]
    try:
        file, variant = find_config(name)
    except ConfigError:
        raise ConfigError(f"{name} is neither a part nor a config. The parts are {', '.join(PARTS)}.") from None
    suffix = f":{variant}" if variant else ""
    title = f"`{file.stem}{suffix}`, one pass a step"
    return Part(f"{file.stem}{suffix}", f".recipes:one_pass:{file.resolve()}{suffix}", "all", 3, title)
