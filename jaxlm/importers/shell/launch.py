"""From a script to the keys that it gives to the training, each with its doubt if it cannot be known."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from jaxlm.base.account import Account, Note
from jaxlm.base.errors import ConfigError, DataError
from jaxlm.importers.frameworks.megatron import MEGATRON
from jaxlm.importers.reading import Entry, entries, parse_recipe, plain_key, scalar
from jaxlm.importers.recipe import is_named
from jaxlm.importers.shell.commands import SIGN, Launch
from jaxlm.importers.shell.interpreter import Shell
from jaxlm.importers.shell.marks import PLACE, UNKNOWN, Jump, Limit, Unknown, first_unknown, plain

HOLDS_FLAGS = re.compile(r"(?i)(ARGS?|OPTS|OPTIONS|FLAGS|PARAMS|EXTRA)\}")
GPU_FLAGS = dict(nproc_per_node="nproc_per_node", num_gpus="nproc_per_node", nnodes="nnodes", num_nodes="nnodes")
SLURM = {  # what #SBATCH asks for, and the variables that Slurm then sets
    r"(?:--nodes|-N)[= ]*": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    r"(?:--gres[= ]+gpu:|--gpus-per-node[= ]+)(?:[a-zA-Z][\w-]*:)?": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
}
# A flag that names a file with a list of the data, and the flag that takes such a list itself.
LISTS = {
    "data_args_path": "data_path",
    "data_file_list": "data_path",
    "train_weighted_split_paths_path": "train_weighted_split_paths",
    "valid_weighted_split_paths_path": "valid_weighted_split_paths",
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


def typed(entry: Entry) -> Entry:
    """From its words. Quotes that reach the program by mistake are not part of the value."""
    words = [word.strip("'\"") for word in entry.value]
    if words and (kind_of(entry.key) is str or words[0].endswith(",")):
        words = [" ".join(words)]
    values = [scalar(word) if word else word for word in words]
    return entry._replace(value=values if len(values) > 1 else values[0] if values else True)


class Script:
    """`arguments` has Megatron's flags, and `deepspeed` the keys of the config that they name."""

    def __init__(self, file: Path, text: str, env: Mapping[str, str], waived: Collection[str] = ()) -> None:
        self.shell = Shell(file, slurm_variables(text) | dict(env))
        self.marks = self.shell.marks
        self.account = Account()
        try:
            found = self.common_flags(self.launches(text))
            self.read_data_lists(found)
            config = [] if is_named("deepspeed_config", waived) else self.deepspeed_config(found)
        except Limit as error:
            raise DataError(f"{self.shell.place} takes the script past the limit of {error}.") from None
        except RecursionError:
            raise DataError(f"{self.shell.place} nests branches or brackets past the limit of the stack.") from None
        self.arguments = [self.without_marks(typed(entry)) for entry in found.values()]
        self.deepspeed = [self.without_marks(entry) for entry in config]
        self.account.warnings = list(dict.fromkeys(self.shell.warnings))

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
        if holes and not {"num_layers", "encoder_num_layers"} & {*found}:
            doubts = " ".join(map(self.doubt, holes[:8]))
            raise ConfigError(f"The launch at {launch.place} lacks the model's flags. {doubts}")
        self.shell.warnings += [f"What {self.marks.shown(x)} holds is left out. {self.doubt(x)}" for x in holes]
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

    def named_text(self, entry: Entry | None) -> str | None:
        """Of the file that a flag names, if the script writes it or it is in the script's folder."""
        return self.shell.read("".join(entry.value)) if entry and entry.value else None

    def read_data_lists(self, found: dict[str, Entry]) -> None:
        for name in (*LISTS, "per_split_data_args_path"):
            text = plain(self.named_text(found.get(name)) or "")
            if not text.strip() or first_unknown(text, found[name].key):
                continue
            entry = found.pop(name)
            if name == "data_file_list":  # a weight, a path and a label on each line
                text = " ".join(word.removesuffix(".bin") for line in text.splitlines() for word in line.split()[:2])
            if name in LISTS:
                lists = {LISTS[name]: text}
            else:
                splits = parse_recipe(Path(self.marks.shown("".join(entry.value))), text)
                lists = {f"{split}_data_path": splits.get(split) or "" for split in ("train", "valid")}
            for flag, value in lists.items():
                words = list(map(str, value)) if isinstance(value, list) else str(value).split()
                found[flag] = Entry(f"--{flag}".replace("_", "-"), words, entry.place)
            self.account.keys.append(Note(entry.key, "no_effect", "The list in its file is imported.", entry.place))

    def deepspeed_config(self, found: dict[str, Entry]) -> list[Entry]:
        if not (text := self.named_text(found.get("deepspeed_config"))):
            return []
        entry = found["deepspeed_config"]
        in_place_of_keys = re.search(rf"(^|[{{}},])\s*{UNKNOWN.pattern}", text)
        if mark := first_unknown(entry.key, in_place_of_keys[0] if in_place_of_keys else ""):
            raise ConfigError(f"The script does not settle --deepspeed_config at {entry.place}. {self.doubt(mark)}")
        file, _, line = self.marks.places.get(text[0], entry.place).rpartition(", line ")
        self.deepspeed_file = Path(file).resolve()
        return list(entries(Path(file), parse_recipe(Path(file), "\n" * (int(line) - 1) + plain(text))))

    def without_marks(self, entry: Entry) -> Entry:
        """A flag that may be absent has a mark in its name, and so its whole value is unknown."""
        value = first_unknown(entry.key) or entry.value
        values = value if isinstance(value, list) else [value]
        mark = first_unknown(*map(str, values))
        if not mark:
            return entry
        shown = [self.marks.shown(each) if isinstance(each, str) else each for each in values]
        return Entry(UNKNOWN.sub("", entry.key), shown if len(shown) > 1 else shown[0], entry.place, self.doubt(mark))

    def doubt(self, mark: str) -> str:
        unknown = self.marks.unknowns[mark]
        value = "true or false" if unknown.name.startswith("LINE_") else "VALUE"
        return f"{unknown.why}. Give --env {unknown.name}={value}." if unknown.name else f"{unknown.why}."
