"""Records what a release promises: `python -m tests.promises.record [NAME]`.

It adds to `surface.txt`. With a name, it also stores a run, its data and an index in that new folder.
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import pkgutil
import shutil
import sys
import typing
from pathlib import Path

import jaxlm
from jaxlm.cli.commands import make_parser
from jaxlm.config.files import shipped_names
from jaxlm.config.load import parse_config
from jaxlm.config.objectives import objective_spec
from jaxlm.config.parse import unwrap, walk
from jaxlm.config.safeguards import EVAL_METRICS, TRAINING_METRICS, UNRESERVED_EVAL_METRICS, evaluation_names
from jaxlm.inference.loaded import Model
from jaxlm.main import run_command
from jaxlm.objectives.retrieval.index import Index
from tests.encoders import SETTINGS, encoder
from tests.helpers import tiny
from tests.promises.stored_runs import forget_paths

HERE = Path(__file__).parent
IMPORTED_BY_CONFIGS = [f"config.{name}" for name in ("ladder.ladder", "bert.bert", "bert.bert_large", "bert.TOKENIZER")]
IMPORTED_BY_CONFIGS += ["config.ladder.apply_variant"]
CALLED_BY_USERS = ["Components", "Field", "LossOutput", "Objective.fields", "Objective.extend_model", "Objective.loss"]
CONFIG = {"model.width": 8, "model.layers": 1, "model.heads": 2, "data.seq_len": 16, "data.train": "data"}
CONFIG |= {"train.steps": 4, "train.global_batch": 8, "train.log_every": 1, "precision.compute": "float32"}
CONFIG |= {"schedule.warmup_steps": 1, "eval.every": 0, "trackers.tensorboard": False}
TRAIN = ["train", "--config=quickstart", *(f"--config.{key}={value}" for key, value in CONFIG.items())]


def signature_lines(name, function):
    parameters = inspect.signature(function).parameters.values()
    for i, each in enumerate(parameters):
        yield f"argument {name} {i} {each.name}"
        yield from [f"optional {name} {each.name}"] * (each.default is not each.empty)
    yield f"requires {name} {sum(each.default is each.empty for each in parameters)}"


def all_metrics():
    yield from (*TRAINING_METRICS, *EVAL_METRICS, *UNRESERVED_EVAL_METRICS)
    for objective in SETTINGS:
        config = parse_config(encoder(objective, optimizer=dict(ema_decay=0.9)))
        yield from (*objective_spec(config).metrics(config), *evaluation_names(config))
    for changes in (dict(objective="dpo"), dict(distill=dict(teacher="any"))):
        config = parse_config(tiny(**changes))
        yield from (*objective_spec(config).metrics(config), *evaluation_names(config))


def surface():
    """One line for each thing that a program may rely on."""
    for name in dict.fromkeys((*jaxlm.__all__, *IMPORTED_BY_CONFIGS, *CALLED_BY_USERS)):
        yield f"name {name}"
        thing = pkgutil.resolve_name(f"jaxlm.{name}")
        if inspect.isfunction(thing) or name in CALLED_BY_USERS:
            yield from signature_lines(name, thing)
    for name, method in vars(Model).items():
        if not name.startswith("_"):
            yield from signature_lines(f"load_model().{name}", method)
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield f"command {command}"
        yield from (f"flag {command} {flag}" for action in parser._actions for flag in action.option_strings)
    for key, field in walk():
        yield f"key {key}"
        yield f"default {key} {'required' if field.default is dataclasses.MISSING else repr(field.default)}"
        if typing.get_origin(kind := unwrap(field)[0]) is typing.Literal:
            yield from (f"value {key} {choice}" for choice in typing.get_args(kind))
    yield from (f"config {name}" for name in shipped_names())
    yield from (f"metric {name}" for name in all_metrics())


def store(folder):
    def run(*args):
        assert run_command(args) == 0

    folder.mkdir()
    with contextlib.chdir(folder):
        Path("text.jsonl").write_text(
            "".join(
                json.dumps({"title": "T", "text": f"Heron {i} counts. It has {i * i} jars."}) + "\n" for i in range(20)
            )
        )
        run("prepare", "text.jsonl", "--tokenizer=bytes", "--out=data")
        run(*TRAIN, "--workdir=whole")
        run(*TRAIN, "--workdir=run", "--config.train.stop_at=2")
        retriever = [
            "--config.objective=retrieval",
            "--config.data.cloze.query_length=8",
            "--config.data.train=text.jsonl",
        ]
        run(*TRAIN, *retriever, "--workdir=retriever")
        run("index", "--model=retriever", "--passages=text.jsonl", "--out=index")
        losses = [json.loads(line)["loss"] for line in Path("whole/metrics.jsonl").read_text().splitlines()]
        scores = [passage["score"] for passage in Index(Path("index")).search(["Heron"], 20)[0]]
        Path("expected.json").write_text(json.dumps({"losses": losses, "scores": scores}))
        forget_paths(Path("run"))
        for name in ("whole", "retriever"):
            shutil.rmtree(name)
        Path("text.jsonl").unlink()


if __name__ == "__main__":
    file = HERE / "surface.txt"
    file.write_text("\n".join(sorted({*(file.read_text().splitlines() if file.exists() else ()), *surface()})) + "\n")
    if sys.argv[1:]:
        store(HERE / sys.argv[1])
