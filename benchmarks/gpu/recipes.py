"""A few steps of other configs through the real command, for their speed and peak."""

from pathlib import Path

from benchmarks.gpu.command import short_run
from benchmarks.gpu.job import HEADLINE, Job, Settings
from jaxlm.config.load import load_config

# For a config whose vocabulary may be smaller than the job's tokenizer.
SYNTHETIC: Settings = {"data.train": "synthetic", "data.tokenizer": None}
# Half as deep as the headline, so that it fits. Two experts of half the width cost what its MLP does.
SPARSE: Settings = {"model.layers": 8, "model.mlp_width": 3072, "model.moe.experts": 8, "model.moe.top_k": 2}
PUBLISHED_GPUS = {"hubble_1b": 32, "staged_adamw": 8}
BERT_BATCH = 4096  # a sixteenth of the config's, whose step would take most of a minute
OTHER_RUNGS = ("d1152_L12", "d2048_L21", "d1408_L15", "d1792_L18")


def sparse(job: Job) -> None:
    kinds = [("capacity 1.25", {"model.moe.capacity_factor": 1.25}), ("dropless", {})]
    for name, changes in kinds[:1] if job.is_rehearsal else kinds:  # `olmoe` rehearses dropless experts
        with job.trial(name):
            short_run(job, f"8 layers of 8 experts, top 2, {name}", HEADLINE, job.settings(SPARSE | changes))


def deterministic_isolated(job: Job) -> None:
    changes = {"compiler.deterministic": True, "data.isolate_documents": True}
    short_run(job, "deterministic, with isolated documents", HEADLINE, job.settings(changes))


def bert(job: Job) -> None:
    settings = job.settings(SYNTHETIC | {"train.global_batch": BERT_BATCH}, toy={"train.global_batch": 32})
    short_run(job, f"bert_large_phase1, {settings['train.global_batch']:,} random rows", "bert_large_phase1", settings)


def at_one_share(job: Job) -> None:
    for name, gpus in PUBLISHED_GPUS.items():
        with job.trial(name):
            rows = load_config(name).train.global_batch // gpus
            short_run(job, f"{name}, {rows} random rows", name, job.settings(SYNTHETIC | {"train.global_batch": rows}))


def one_pass(job: Job, config: str) -> None:
    train = load_config(config).train
    rows = (train.micro_batch or train.global_batch) * job.devices
    settings = job.settings(SYNTHETIC | {"train.global_batch": rows, "train.stop_at": None})
    short_run(job, f"{Path(config).stem}, {rows} random rows", config, settings, steps=25)


def ladder(job: Job) -> None:
    for name in OTHER_RUNGS[:1] if job.is_rehearsal else OTHER_RUNGS:  # at toy size they are all alike
        with job.trial(name):
            one_pass(job, name)
