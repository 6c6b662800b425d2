"""The sections for adapting a model that exists: `lora`, `dpo` and `distill`."""

from dataclasses import dataclass

from jaxlm.config.schema.keys import only_with, setting


@dataclass(frozen=True)
class LoraConfig:
    rank: int | None = setting(
        None, "LoRA: freeze `train.init_from`, and train adapters of this rank. None: off.", low=1
    )
    alpha: float | None = setting(
        None,
        "An adapter's result is multiplied by `alpha` / `rank`. None: `rank`.",
        above=0,
        needs=only_with("lora.rank"),
    )
    targets: tuple[str, ...] = setting(
        (),
        "Patterns of matrices to adapt, or PEFT's names like `q_proj`. Empty: all in the blocks but routed experts.",
        needs=only_with("lora.rank"),
    )
    unfrozen: tuple[str, ...] = setting(
        (), "Patterns of weights that train whole, as PEFT's `modules_to_save` do.", needs=only_with("lora.rank")
    )


@dataclass(frozen=True)
class DpoConfig:
    beta: float = setting(0.1, "The higher it is, the nearer the model stays to the reference.", above=0)


@dataclass(frozen=True)
class DistillConfig:
    teacher: str | None = setting(
        None, "A model with the same tokenizer, named like `train.init_from`. None: off.", tag="path"
    )
    weight: float = setting(
        0.5,
        "The teacher's share of the loss, up to 1, which leaves out the data's own.",
        low=0,
        needs=only_with("distill.teacher"),
    )
    temperature: float = setting(
        1.0,
        "Divides both models' logits in the teacher's share, which its square multiplies.",
        above=0,
        needs=only_with("distill.teacher"),
    )
