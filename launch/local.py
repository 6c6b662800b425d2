"""Runs one training as N processes on this host, and starts it again if it fails.

    python launch/local.py --processes=2 -- --config=quickstart --workdir=runs/two

All that follows `--` goes to each trainer as it is. Processes share this host's GPUs out among themselves. A run that
has finished, was refused (status 2) or was asked to stop (75) is not started again.
"""

import argparse
import signal
import socket
import subprocess
import sys
import time

FINAL_STATUSES = (2, 75, 0)
GRACE_SECONDS = 30  # after one has failed, for the others to notice and say why


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(processes: list[subprocess.Popen[bytes]]) -> list[int]:
    while any(statuses := [process.poll() for process in processes]) is False and None in statuses:
        time.sleep(0.1)
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        try:
            process.wait(None if 75 in statuses else max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
    return [process.wait() for process in processes]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=1, metavar="N")
    parser.add_argument("--restarts", type=int, default=5, metavar="N", help="after failures (default: 5)")
    parser.add_argument("--pause", type=float, default=5, metavar="SECONDS", help="before a restart (default: 5)")
    parser.add_argument("flags", nargs="+", help="of the trainer")
    args = parser.parse_args()
    if args.processes < 1 or args.restarts < 0 or args.pause < 0:
        parser.error("--processes must be at least 1, and --restarts and --pause at least 0")
    processes: list[subprocess.Popen[bytes]] = []
    received = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        for process in processes:
            # A terminal sends Ctrl-C to them too, and a second one would end them without a save.
            process.send_signal(signal.SIGTERM)

    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, pass_on)
    for left in range(args.restarts, -1, -1):
        command = [sys.executable, "-m", "jaxlm.main", *args.flags, f"--num_processes={args.processes}"]
        command.append(f"--coordinator=127.0.0.1:{free_port()}")
        processes[:] = [subprocess.Popen([*command, f"--process_id={i}"]) for i in range(args.processes)]
        statuses = wait_for(processes)
        if 2 in statuses or set(statuses) <= set(FINAL_STATUSES):
            return next(status for status in FINAL_STATUSES if status in statuses)
        if left and not received:
            print(f"The run ended with {statuses}. Starting it again; restarts left: {left - 1}.", file=sys.stderr)
            time.sleep(args.pause)
        if received:
            return 75
    return 1


if __name__ == "__main__":
    sys.exit(main())
