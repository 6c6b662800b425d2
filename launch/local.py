"""Runs one training as N processes on this host, and starts it again if it fails.

    python launch/local.py --processes=2 -- --config=quickstart --workdir=runs/two

All that follows `--` goes to each trainer as it is. Processes share this host's GPUs out among themselves. A run that
has finished, was refused (status 2) or was asked to stop (75) is not started again.
"""

import argparse
import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import time
import uuid

FINAL_STATUSES = (2, 75)  # the first that any process has is the run's, even if others were aborted or killed
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
GRACE_SECONDS = 30  # after one has failed, for the others to notice and say why
SAVE_SECONDS = 1800  # after one has ended well, for the others to save: a spare that is signalled ends at once


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the console may be gone
        os.write(sys.stderr.fileno(), f"{text}\n".encode())


def start(flags: list[str], count: int) -> list[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "jaxlm.main", *flags, f"--num_processes={count}"]
    command.append(f"--coordinator=127.0.0.1:{free_port()}")
    environment = os.environ | {"JAXLM_ATTEMPT": uuid.uuid4().hex}
    return [subprocess.Popen([*command, f"--process_id={i}"], env=environment) for i in range(count)]


def wait_for(processes: list[subprocess.Popen[bytes]]) -> list[int]:
    """Their statuses. One that outlives the others for too long is frozen, and is killed."""
    deadline = math.inf
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if None not in statuses:
            break
        for status in set(statuses) - {None}:
            deadline = min(deadline, time.monotonic() + (SAVE_SECONDS if status in (0, 75) else GRACE_SECONDS))
        time.sleep(0.1)
    for process in processes:
        process.kill()
    return [process.wait() for process in processes]


def saved_step(flags: list[str]) -> int:
    answer = subprocess.run([sys.executable, "-m", "jaxlm.cli.saved_step", *flags], capture_output=True)
    return int(answer.stdout or 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=1, metavar="N")
    parser.add_argument(
        "--restarts", type=int, default=5, metavar="N", help="after failures without progress (default: 5)"
    )
    parser.add_argument("--pause", type=float, default=5, metavar="SECONDS", help="before a restart (default: 5)")
    parser.add_argument("flags", nargs="+", help="of the trainer")
    args = parser.parse_args()
    if args.processes < 1 or args.restarts < 0 or args.pause < 0:
        parser.error("--processes must be at least 1, and --restarts and --pause at least 0")
    processes: list[subprocess.Popen[bytes]] = []
    received = []
    is_term_ignored = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN  # and so it is in the trainers

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        # A terminal sends Ctrl-C to them too, and a second one would end them without a save.
        instead = signal.SIGUSR1 if is_term_ignored else signal.SIGTERM
        for process in processes:
            process.send_signal(instead if number == signal.SIGINT else number)

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(number, pass_on)

    furthest = 0
    left = args.restarts
    while not received:
        processes[:] = start(args.flags, args.processes)
        if received:  # while they were being started
            pass_on(received[0], None)
        statuses = wait_for(processes)
        if not any(statuses):
            return 0
        for status in FINAL_STATUSES:
            if status in statuses:
                return status
        if received:
            break
        step = saved_step(args.flags)
        if step > furthest + 1:  # one step is no progress: a failing hook saves it
            left = args.restarts
        furthest = max(furthest, step)
        if not left:
            return 1
        left -= 1
        say(f"The run ended with {statuses}. Starting it again; restarts left: {left}.")
        time.sleep(args.pause)
    return 75


if __name__ == "__main__":
    sys.exit(main())
