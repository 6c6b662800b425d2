"""From a script to the keys that it gives to the training, and what becomes of those that cannot be known."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm.base.account import Account, Note
from jaxlm.base.errors import ConfigError, DataError
from jaxlm.config.schema.implications import resume_kind
from jaxlm.importers.frameworks.deepspeed import DEEPSPEED
from jaxlm.importers.frameworks.megatron import MEGATRON
from jaxlm.importers.reading import Entry, entries, parse_recipe, plain_key, scalar
from jaxlm.importers.shell.commands import SIGN, Launch
from jaxlm.importers.shell.interpreter import Shell
from jaxlm.importers.shell.marks import PLACE, UNKNOWN, Jump, Limit, Unknown, first_unknown, plain
from jaxlm.importers.table import Framework, Row

HOLDS_FLAGS = re.compile(r"(?i)(ARGS?|OPTS|OPTIONS|FLAGS|PARAMS|EXTRA)\}")
GPU_FLAGS = dict(nproc_per_node="nproc_per_node", num_gpus="nproc_per_node", nnodes="nnodes", num_nodes="nnodes")
SLURM = {  # what #SBATCH asks for, and the variables that Slurm then sets
    r"(?:--nodes|-N)[= ]*": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    r"(?:--gres[= ]+gpu:|--gpus-per-node[= ]+)(?:[a-zA-Z][\w-]*:)?": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
}
PATHS = {"data.train", "data.eval", "data.tokenizer", "train.init_from", "data.cloze.titles"}
MAKE_THE_BATCH = ("train.micro_batch", "batch.accumulation_steps", "mesh.tensor", "mesh.pipeline", "mesh.context")
# A key of DeepSpeed's, and the flags that Megatron then leaves to it.
TAKES_OVER = {
    "fp16.loss_scale": ("loss_scale", "initial_loss_scale", "loss_scale_window", "hysteresis", "min_loss_scale"),
    "gradient_clipping": ("clip_grad",),
    "zero_optimization.stage": ("zero_stage",),
}


def is_script(file: Path, text: str) -> bool:
    has_flags = re.search(rf"(?m)^(?![ \t]*#)[^\n:]{{0,500}}?{SIGN}[ =]", text)
    return bool(has_flags) or file.suffix.lower() in (".sh", ".bash", ".slurm", ".sbatch") or text.startswith("#!")


def slurm_variables(text: str) -> dict[str, str]:
    lines = " ".join(re.findall(r"(?m)^#SBATCH([^#\n]*)", text))
    found = {names: re.findall(rf"\s{option}(\d+)(?!\S)", lines) for option, names in SLURM.items()}
    return {name: counts[-1] for names, counts in found.items() if counts for name in names}


def name_of(key: str) -> str:
    return plain_key(UNKNOWN.sub("", plain(key)))


def kind_of(flag: str) -> type | None:
    row = MEGATRON.row(MEGATRON.rename(name_of(flag)))
    return row.kind if row else None


def targets_of(row: Row | None) -> list[str]:
    return row.text.split() if row and row.status == "mapped" else []


def typed(entry: Entry) -> Entry:
    """From its words. Quotes that reach the program by mistake are not part of the value."""
    words = [word.strip("'\"") for word in entry.value]
    if words and (kind_of(entry.key) is str or words[0].endswith(",")):
        words = [" ".join(words)]
    values = [scalar(word) if word else word for word in words]
    return entry._replace(value=values if len(values) > 1 else values[0] if values else True)


class Script:
    """`arguments` has Megatron's flags, and `deepspeed` the keys of the config that they name."""

    def __init__(
        self, file: Path, text: str, env: Mapping[str, str], flags: Mapping[str, Any], waived: Collection[str]
    ) -> None:
        self.shell = Shell(file, slurm_variables(text) | dict(env))
        self.marks = self.shell.marks
        self.flags = flags
        self.waived = {plain_key(word) for word in waived}
        self.account = Account()
        self.missing = dict[str, list[str]]()  # by an unknown's mark: the keys that it reaches
        try:
            found = self.common_flags(self.launches(text))
            config = self.deepspeed_config(found)
        except Limit as error:
            raise DataError(f"{self.shell.place} takes the script past the limit of {error}.") from None
        except RecursionError:
            raise DataError(f"{self.shell.place} nests branches or brackets past the limit of the stack.") from None
        batches = {"global_batch_size", "train_batch_size", "train.global_batch"}
        self.has_batch = bool(batches & {*found, *flags, *(entry.key for entry in config)})
        self.arguments = list(self.known([typed(entry) for entry in found.values()], MEGATRON))
        self.deepspeed = list(self.known(config, DEEPSPEED))
        self.account.warnings = list(dict.fromkeys(self.shell.warnings))
        if self.missing:
            raise ConfigError(self.refusal())

    def launches(self, text: str) -> list[Launch]:
        shell = self.shell
        try:
            shell.run(text, shell.file)
        except Jump as jump:
            if not shell.launches:
                raise ConfigError(
                    f"{jump.args[1]} ends the script before it trains. Give the variables and arguments that it "
                    f"wants, as in --env NAME=VALUE --env 1=VALUE."
                ) from None
        if shell.launches:
            launches = shell.launches
            for pattern in (SIGN, r"(train|tun)\w*\.py"):  # rather than a copy of the program, or an evaluation
                launches = [each for each in launches if re.search(pattern, " ".join(each.words))] or launches
            return launches
        words = shell.loose_words
        shell.loose_words = []
        if not re.search(SIGN, " ".join(words)):
            names = [name for name, value in shell.variables.items() if PLACE.search("".join(value.values()))]
            words = shell.words(f"${{{name}[@]}}" for name in names if name.isidentifier()) + words
            shell.warnings.append(f"{shell.file} launches nothing, so the flags in its variables are taken.")
        if not re.search(SIGN, " ".join(words)):
            raise DataError(
                f"{shell.file} launches no training with Megatron's flags. Give the script that does, or for "
                f"another framework its config files.{''.join(f' {each}' for each in shell.warnings[:-1][:3])}"
            )
        return [Launch(words, f"{shell.file}, line 1", "", shell.variables)]

    def grouped(self, words: Sequence[str], place: str, holes: list[str]) -> Iterator[Entry]:
        """Each flag with its words. An unknown that is no flag's value may hold more flags, and joins `holes`."""
        groups = [[""]]
        for word in (word for word in words if plain(word).strip() != "\\" and not plain(word).isspace()):
            if re.match(r"--[^\d.]", word):
                groups.append(word.split("=", 1))
            else:
                groups[-1].append(word)
        for flag, *values in groups:
            while values and values[-1] in self.marks.unknowns:
                if len(values) > 1:
                    is_value = kind_of(flag) is list and not isinstance(scalar(values[-2]), str)
                else:
                    is_value = kind_of(flag) is not bool and not HOLDS_FLAGS.search(self.marks.shown(values[0]))
                if flag and is_value:
                    break
                holes.append(values.pop())
            if flag:
                mark = PLACE.search(flag)
                yield Entry(plain(flag), list(map(plain, values)), self.marks.places[mark[0]] if mark else place)

    def flags_of(self, launch: Launch) -> dict[str, Entry]:
        """By their plain names. Of a repeated flag, argparse takes the last."""
        words = launch.words
        before = range(next((i for i, word in enumerate(words) if re.match(SIGN, word)), len(words)))
        programs = [i for i in before if words[i].endswith(".py") and not words[i].startswith("-")]
        others = [i for i in before if not any(word.startswith("--") for word in words[max(i - 1, 0) : i + 1])]
        start = (programs or others or [-1])[-1] + 1
        found = dict[str, Entry]()
        if program := re.search(r"(?:^|/)(pretrain_[\w-]+\.py)$", words[start - 1]):
            found["script"] = Entry("script", [program[1]], launch.place)
        for name, key in (("SLURM_NNODES", "nnodes"), ("SLURM_GPUS_ON_NODE", "nproc_per_node")):
            if name in self.shell.given:
                found[key] = Entry(f"--{key}", [self.shell.given[name]], launch.place)
        for entry in self.grouped(words[:start], launch.place, []):
            if key := GPU_FLAGS.get(name_of(entry.key), ""):
                found[key] = Entry(f"--{key}{first_unknown(entry.key)}", entry.value[:1], entry.place)
        holes = list[str]()
        found |= {name_of(entry.key): entry for entry in self.grouped(words[start:], launch.place, holes)}
        for mark in holes:
            if {"num_layers", "encoder_num_layers"} & {*found}:
                self.shell.warnings.append(f"{self.reason(mark)} Any flags in it are left out.{self.supply(mark)}")
            else:
                self.missing[mark] = ["the model's flags"]
        return found

    def common_flags(self, launches: Sequence[Launch]) -> dict[str, Entry]:
        """A flag on which the launches differ is unknown, and so is one that has fallen off the command's end."""
        self.shell.spend(sum(len(launch.words) for launch in launches) / 2)
        self.shell.variables = launches[-1].variables
        each = [self.flags_of(launch) for launch in launches]
        found = {name: entry for one in each for name, entry in one.items()}
        texts = [{name: self.marks.shown(" ".join(entry.value)) for name, entry in one.items()} for one in each]
        self.shell.spend(len(found) * (10 + len(texts) / 50))
        if differing := [name for name in found if len({one.get(name) for one in texts}) > 1]:
            places = " and ".join(list(dict.fromkeys(launch.place for launch in launches))[:3])
            why = f"The script has {len(launches)} launches with different flags, at {places}"
            self.shell.warnings.append(f"{why}.")
            mark = self.marks.mark(Unknown("${...}", why))
            if cause := first_unknown(*(launch.cause for launch in launches)):
                mark = self.marks.changed(cause, why=f"{why}, and {self.marks.unknowns[cause].why}")
            found |= {name: found[name]._replace(value=[mark]) for name in differing}
        for entry in self.grouped(self.shell.loose_words, launches[-1].place, []):
            why = "A comment, a blank or a missing backslash ends the command before some of its flags"
            found[name_of(entry.key)] = entry._replace(value=[self.marks.mark(Unknown("${...}", why))])
        return found

    def deepspeed_config(self, found: dict[str, Entry]) -> list[Entry]:
        entry = found.get("deepspeed_config")
        if not entry or "deepspeed_config" in self.waived or not (text := self.shell.read("".join(entry.value))):
            return []
        in_place_of_keys = re.search(rf"(^|[{{}},])\s*{UNKNOWN.pattern}", text)
        if mark := first_unknown(entry.key, in_place_of_keys[0] if in_place_of_keys else ""):
            self.missing[mark] = [f"--deepspeed_config at {found.pop('deepspeed_config').place}"]
            return []
        file, _, line = self.marks.places.get(text[0], entry.place).rpartition(", line ")
        self.deepspeed_file = Path(file).resolve()
        config = list(entries(Path(file), parse_recipe(Path(file), "\n" * (int(line) - 1) + plain(text))))
        for name in ["deepspeed_config", *(name for each in config for name in TAKES_OVER.get(each.key, ()))]:
            if flag := found.pop(name, None):
                reason = "DeepSpeed's config, which is imported too, says this."
                self.account.keys.append(Note(UNKNOWN.sub("", flag.key), "no_effect", reason, flag.place))
        return [each for each in config if each.key != "steps_per_print" or "log_interval" not in found]

    def is_harmless(self, ours: str) -> bool:
        if ours in MAKE_THE_BATCH:
            return self.has_batch
        return ours == "batch.devices" or resume_kind(ours) in ("silent", "harmless")

    def known(self, found: list[Entry], framework: Framework) -> Iterator[Entry]:
        """Those that the framework's table can take. The rest are noted, or are missing."""
        for entry in found:
            row = framework.row(framework.rename(name_of(entry.key)))
            key = UNKNOWN.sub("", entry.key)
            values = entry.value if isinstance(entry.value, list) else [entry.value]
            mark = first_unknown(entry.key, *map(str, values))
            is_path = bool(row and row.kind is not bool and "type" not in key and PATHS & {*targets_of(row)})
            lacks_weight = len(values) > 1 and any(value in self.marks.unknowns for value in map(str, values[::2]))
            if is_path and entry.value in (True, ""):
                self.account.keys.append(Note(key, "no_effect", "It is blank.", entry.place))
            elif not mark:
                yield entry
            elif (is_path and not lacks_weight) or (key == entry.key and (not row or "deepspeed" in key)):
                shown = [
                    self.marks.shown(x) if isinstance(x, str) else x for x in (values if key == entry.key else [mark])
                ]
                if is_path and "branch" in self.reason(mark):
                    self.shell.warnings.append(f"{self.reason(mark)} It reaches {key}.{self.supply(mark)}")
                yield Entry(key, shown if len(shown) > 1 else shown[0], entry.place)
            else:
                self.account.keys.append(self.note(entry._replace(key=key), row, mark))

    def note(self, entry: Entry, row: Row | None, mark: str) -> Note:
        targets = targets_of(row)
        if row and row.status == "no_effect":
            return Note(entry.key, "no_effect", row.text, entry.place)
        if targets and all(ours in self.flags for ours in targets):
            return Note(entry.key, "no_effect", "A flag takes its place.", entry.place)
        if (row and not row.blocks) or (targets and all(map(self.is_harmless, targets))):
            return Note(entry.key, "no_effect", f"{self.reason(mark)} So it is left out.", entry.place)
        if not self.waived & {plain_key(entry.key), *plain_key(entry.key).split(".")}:
            ours = f" (--config.{targets[0]})" if len(targets) == 1 and not targets[0].startswith("batch.") else ""
            self.missing.setdefault(mark, []).append(f"{entry.key} at {entry.place}{ours}")
        return Note(entry.key, "unsupported", self.reason(mark), entry.place, blocks=True)

    def reason(self, mark: str) -> str:
        return f"{self.marks.unknowns[mark].why}."

    def supply(self, mark: str) -> str:
        name = self.marks.unknowns[mark].name
        return name and f" Give --env {name}={'true or false' if name.startswith('LINE_') else 'VALUE'}."

    def refusal(self) -> str:
        lines = [
            f"\n  {self.reason(mark)} It reaches {', '.join(keys[:4])}{' and more' if keys[4:] else ''}."
            + self.supply(mark)
            for mark, keys in list(self.missing.items())[:30]
        ]
        return (
            f"These would change the training, and the script does not settle them:{''.join(lines)}\n"
            "A --config.KEY flag takes the place of a key, and --waive=KEY goes on without it."
        )
