"""The entry point. `python -m jaxlm.main --config=FILE` trains, and `jaxlm COMMAND` runs any command."""

import sys
from collections.abc import Sequence

from jaxlm.monitor.signals import StopRequests, command_stop_requests, ignore_stop_signals
from jaxlm.monitor.streams import lossy_console


def run_command(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. With no `argv`, the command is the process's own, which ends with it."""
    is_whole_process = argv is None
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] not in (["train"], ["sweep"]):
        return load_and_run(words, None)
    try:
        with lossy_console(for_good=is_whole_process), command_stop_requests() as requests:
            return load_and_run(words, requests)
    finally:
        if is_whole_process:
            ignore_stop_signals()


def load_and_run(words: Sequence[str], requests: StopRequests | None) -> int:
    from jaxlm.cli.commands import dispatch  # only now, so that a run's signals are handled during its imports

    return dispatch(words, requests)


if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(run_command())
