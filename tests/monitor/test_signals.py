"""Signals and a lost console, in real processes. `benchmarks/unattended.py` signals whole runs at random moments."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from benchmarks.processes import Trainers
from tests.helpers import environment, flags, long_but_for, python, rows, stored_arrays

SHORT = flags(model=dict(layers=1), eval=dict(every=0))
ENDLESS = [*SHORT, "--config.train.steps=1000000"]
# Code that gets a signal at an awkward moment of the start-up, and would then go on for long.
AWKWARD_MOMENTS = {
    "finalizer": "class A:\n    def __del__(self): signal.raise_signal(15); time.sleep(0.01)\nA()",
    "gc": "gc.callbacks.append(lambda *_: signal.raise_signal(15)); gc.collect(); gc.callbacks.clear()",
    "swallowed": "try:\n    signal.raise_signal(15); time.sleep(0.01)\nexcept BaseException:\n    pass",
    "converted": "try:\n    signal.raise_signal(15); time.sleep(9)\nexcept BaseException:\n    raise OSError",
    "import": "import signalled",
}
IMPORTS = "import gc, os, signal, sys, time\n"
LIBRARY_CALL = """
from jaxlm.base.errors import Interrupted
from jaxlm.monitor.signals import stop_requests
try:
    with stop_requests():
        try:
            exec(sys.argv[1])
            time.sleep(20)
            print("went on")
        finally:
            time.sleep(0.12)
            print("cleaned up")
except Interrupted:
    print("interrupted", "signalled" in sys.modules, signal.getsignal(15) == signal.SIG_DFL)
"""
PRINTS = """
import logging, sys
from jaxlm.monitor.streams import lossy_console
logging.basicConfig(stream=sys.stdout)
with lossy_console(), open(sys.argv[1], "w") as file:
    for _ in range(3):
        print("x" * 100_000)
        print("x", file=sys.stderr)
        sys.stdout.buffer.write(b"x")
        logging.error("x")
    print("left in the buffer", end="")
    file.write(str(file.fileno()))
"""
PRINTING_HOOK = """
import jaxlm
class Prints:
    def after_step(self, step, state, metrics):
        print("x" * 10_000, flush=True)
def get_config():
    return jaxlm.load_config("quickstart")
def get_components(config):
    return jaxlm.Components(hooks=[Prints()])
"""


@pytest.fixture
def signalled(tmp_path):
    """A folder with a module that gets a signal while it is imported."""
    (tmp_path / "signalled.py").write_text(f"{IMPORTS}signal.raise_signal(15); time.sleep(0.1)")
    return tmp_path


@pytest.mark.parametrize("moment", AWKWARD_MOMENTS)
def test_a_signal_at_an_awkward_moment_interrupts_a_library_call_once_and_leaves_imports_whole(moment, signalled):
    result = python("-c", IMPORTS + LIBRARY_CALL, AWKWARD_MOMENTS[moment], cwd=signalled)
    assert (result.stdout, result.stderr) == (f"cleaned up\ninterrupted {moment == 'import'} True\n", "")


@pytest.mark.parametrize("moment", long_but_for(list(AWKWARD_MOMENTS), 0))
def test_a_signal_at_an_awkward_moment_of_the_start_up_ends_the_command_with_75(moment, signalled):
    (signalled / "config.py").write_text(f"{IMPORTS}{AWKWARD_MOMENTS[moment]}\ntime.sleep(20)\nprint('went on')")
    result = python("-m", "jaxlm.main", "--config=config.py", cwd=signalled, check=False)
    assert (result.returncode, result.stdout) == (75, "")
    assert result.stderr == "The run was asked to stop before its first step. Run the same command again.\n"


def test_the_command_handles_signals_before_it_loads_any_library():
    script = "import sys; before = set(sys.modules); import jaxlm.main; print(*set(sys.modules) - before)"
    packages = {name.partition(".")[0] for name in python("-c", script).stdout.split()}
    assert packages - sys.stdlib_module_names == {"jaxlm"}


def test_each_stop_signal_is_noted_but_not_an_ignored_one_or_a_forked_workers():
    script = """
from jaxlm.monitor.signals import command_stop_requests
signal.signal(signal.SIGHUP, signal.SIG_IGN)
with command_stop_requests() as requests:
    signal.raise_signal(signal.SIGHUP)
    if not os.fork():
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    time.sleep(0.05)
    requests.can_wait = True
    for name in ("SIGHUP", "SIGXCPU", "SIGUSR2", "SIGUSR1", "SIGTERM", "SIGXCPU"):
        signal.raise_signal(signal.Signals[name])
print(*requests.received)
"""
    assert python("-c", IMPORTS + script).stdout == "-15\nSIGXCPU SIGUSR2 SIGUSR1 SIGTERM\n"


@pytest.mark.parametrize(
    ("options", "redirection"),
    [("", "| true"), ("", ">/dev/full"), ("-u", ">/dev/full 2>&1"), ("", "<&- >&- 2>&-"), ("", "1</dev/null")],
)
def test_no_print_fails_on_a_lost_console_and_no_file_takes_its_place(options, redirection, tmp_path):
    command = ["bash", "-o", "pipefail", "-c", f'"$0" {options} -c "$1" "$2" {redirection}']
    result = subprocess.run([*command, sys.executable, PRINTS, tmp_path / "f"], capture_output=True, env=environment())
    assert result.returncode == 0, result.stderr
    assert int((tmp_path / "f").read_text()) > 2
    assert result.stderr.count(b"Cannot print") == ("2>" not in redirection)


@pytest.mark.long
@pytest.mark.parametrize("redirection", ["| head -1", ">/dev/full 2>&1", ">&- 2>&-"])
def test_a_run_with_a_hook_that_prints_finishes_without_its_console(redirection, tmp_path):
    (tmp_path / "config.py").write_text(PRINTING_HOOK)
    command = [sys.executable, "-m", "jaxlm.main", *SHORT, "--config=config.py", "--workdir=run"]
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash"]
    result = subprocess.run([*shell, *command], capture_output=True, text=True, cwd=tmp_path, env=environment())
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert stored_arrays(tmp_path / "run", 6)["step"] == 6


@pytest.mark.slow
def test_a_terminal_that_hangs_up_saves_the_run_and_stops_it(tmp_path):
    ours, theirs = pty.openpty()
    launcher = ["env", "--default-signal=HUP", "TERM=xterm", "setsid", "--ctty"]
    command = [*launcher, sys.executable, "-m", "jaxlm.main", *ENDLESS, f"--workdir={tmp_path}"]
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=environment(), **terminal) as run:
        os.close(theirs)
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours)
        try:
            assert run.wait(60) == 75
        finally:
            run.kill()
    (stop,) = rows(tmp_path, "reason")
    assert stop["reason"] == "it got SIGHUP"
    assert stored_arrays(tmp_path, stop["step"])["step"] == rows(tmp_path)[-1]["step"]


@pytest.mark.long
def test_a_signal_to_one_process_during_the_compile_ends_all_with_75(tmp_path):
    run = Trainers(tmp_path / "run", ENDLESS, 2)
    assert run.until(lambda: "Compiling" in run.said())
    run.signal(1, signal.SIGTERM)
    assert run.wait() == [75, 75], run.said()
    assert "Process 1 was asked to stop before its first step" in run.said()
    assert "Traceback" not in run.said() + run.said(1)
