"""The words that jaxlm finds for a launch are those that bash hands to the launcher."""

import re
import shutil
import subprocess

import pytest

from jaxlm.importers.shell.interpreter import Shell
from jaxlm.importers.shell.launch import Script
from jaxlm.importers.shell.marks import plain
from tests.importers.shell_samples import BESIDE, SCRIPTS, generated, undecided

LAUNCHERS = {
    "torchrun": 'printf "%s\\0" "$@" > "$WORDS"',
    "srun": 'exec "$@"',
    "sbatch": "exec bash",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    for name, text in (BESIDE | {name: f"#!/bin/sh\n{text}\n" for name, text in LAUNCHERS.items()}).items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def both_readings(folder, script, **given):
    file = folder / "train.sh"
    file.write_text(re.sub(r"\bL ", "torchrun pretrain_gpt.py ", script) + "\n")
    shell = Shell(file, given)
    shell.run(file.read_text(), file)
    [launch] = shell.launches
    words = folder / "words"
    words.unlink(missing_ok=True)
    environment = {"PATH": f"{folder}:/usr/local/bin:/usr/bin:/bin", "WORDS": str(words), **given}
    subprocess.run(["bash", file], cwd=folder, env=environment, capture_output=True, timeout=20, check=False)
    return [plain(word) for word in launch.words[1:]], words.read_text().split("\0")[:-1]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_the_words_that_bash_gives(name, folder):
    if name == "calculators" and not all(shutil.which(each, path="/usr/bin") for each in ("bc", "awk", "python3")):
        pytest.skip("needs bc, awk and python3")
    ours, theirs = both_readings(folder, SCRIPTS[name])
    assert ours == theirs


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 2000), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_generated_scripts_give_the_words_that_bash_gives(seeds, folder):
    for seed in seeds:
        ours, theirs = both_readings(folder, generated(seed))
        assert ours == theirs, generated(seed)


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_a_flag_that_is_taken_as_known_is_what_bash_gives_on_every_branch(seeds, folder):
    for seed in seeds:
        runs = [" ".join(both_readings(folder, undecided(seed), U=value)[1]) for value in "12"]
        script = Script(folder / "train.sh", (folder / "train.sh").read_text(), {})
        unknown = {"script", *(entry.key for entry in script.arguments if entry.doubt)}
        known = {entry.key: str(entry.value) for entry in script.arguments if entry.key not in unknown}
        for run in runs:
            flags = {key: value or "True" for key, value in re.findall(r"(--\S+) ?([\d.]*)", run)}
            assert known == {key: value for key, value in flags.items() if key not in unknown}, undecided(seed)
