import re

import pytest

from jaxlm.base.version import VERSION
from jaxlm.cli.commands import COMMANDS
from jaxlm.main import run_command
from jaxlm.plan import hardware
from tests.helpers import flags, python


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["train"], "--config"),
        (["trian"], "train"),
        (["train", "--config=quickstart", "--train.steps=3"], "Did you mean --config.train.steps"),
        (["train", "--config=quickstart", "--config.train.steps"], "needs a value"),
        (["train", "--config=quickstart", "--config.model.widht", "3"], "Did you mean model.width"),
        (["train", "--config=quickstart", "--config.data.train=missing.txt"], "No file matches missing.txt"),
        (["train", "--config=quickstart", "--config.data.eval=missing.txt"], "No file matches missing.txt"),
        (["train", "--config=quickstart", "--config.train.micro_batch=3"], "Set train.micro_batch to 1 or 2"),
        (["train", *flags(), "--workdir=/dev/null/run"], "Cannot write in /dev/null/run"),
        (["plan", "--config=quickstart", "--hardware=tpu"], "h100, h200 or a100"),
        (["plan", "--config=quickstart", "--devices=0"], "at least 1"),
    ],
)
def test_bad_input_gives_status_2_and_one_message_and_writes_nothing(args, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command(args) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_run_too_big_for_the_memory_is_refused_with_figures_and_flags(capsys, monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 8 * 16 * 2**30)
    assert run_command(["train", "--config=d1536_L16"]) == 2
    assert re.search(
        r"needs an estimated \d+.\d GiB.*has 16.0 GiB.*--config.train.micro_batch=", capsys.readouterr().err
    )


def test_starting_to_train_imports_no_importer_inference_or_report():
    script = """
import sys, jaxlm.main
assert jaxlm.main.run_command(["train", "--config=quickstart", "--config.train.stepz=1"]) == 2
print([name for name in sys.modules if name.startswith(("jaxlm.importers", "jaxlm.inference", "jaxlm.monitor.report"))])
"""
    assert python("-c", script).stdout == "[]\n"


def test_a_bad_config_shows_no_traceback():
    result = python("-m", "jaxlm.main", "--config=quickstart", "--config.train.stepz=1", check=False)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example(command):
    assert f"Example:\n  jaxlm {command} " in python("-m", "jaxlm", command, "--help").stdout


def test_the_version_needs_no_command(capsys):
    with pytest.raises(SystemExit) as stop:
        run_command(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"jaxlm {VERSION}\n")
