"""Train a model. The same command again resumes it.

Example:
  jaxlm train --config=quickstart --config.train.steps=100 --workdir=runs/try
"""

import argparse
import os
from pathlib import Path

from jaxlm.base.errors import Interrupted
from jaxlm.cli.flags import add_config_flag, config_from, number, use_cpu
from jaxlm.cluster.host_count import HostRange
from jaxlm.cluster.place import find_place
from jaxlm.cluster.roll_call import RollCall, at_own_host
from jaxlm.config.files import find_config
from jaxlm.monitor.signals import EARLY_STOP


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--workdir", metavar="DIR", help="the run folder (default: runs/ and the config's name)")
    parser.add_argument("--cpu", action="store_true", help="train on the CPU, even where there is a GPU")
    hosts = parser.add_argument_group("many hosts", "Under srun none of these is needed, and under mpirun the first.")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="process 0's host, and a free port there")
    hosts.add_argument("--num_processes", type=number(int, 1), metavar="N")
    hosts.add_argument("--process_id", type=number(int, 0), metavar="I", help="from 0 to N - 1")
    hosts.add_argument(
        "--min_processes",
        type=number(int, 1),
        metavar="M",
        help="go on without hosts that do not come, down to M; --coordinator then names each process's own host",
    )


def run_folder(args: argparse.Namespace) -> Path:
    file, variant = find_config(args.config)
    name = f"{file.resolve().parent.name}_repeat" if file.name == "config.json" else file.stem
    default = Path("runs", f"{name}_{variant}" if variant else name)
    return Path(args.workdir).expanduser() if args.workdir else default


def run(args: argparse.Namespace) -> None:
    workdir = run_folder(args)
    place = find_place(args.coordinator, args.num_processes, args.process_id)
    hosts = HostRange(args.min_processes, args.num_processes) if args.min_processes else None
    if hosts and not args.coordinator:
        place = at_own_host(place)
    if args.cpu:
        use_cpu()
    config = config_from(args, is_distributed=place is not None)

    from jaxlm.cluster.hosts import join_cluster
    from jaxlm.training.loop import train
    from jaxlm.training.workdir import check_workdir

    check_workdir(config, workdir)  # the hosts leave files there as they join
    requests = args.stop_requests
    roll_call = RollCall(place, hosts, config, workdir)
    with roll_call.attending() as place:
        with join_cluster(place, config.cluster, workdir) as peers, roll_call.retry_if_more_may_fit():
            peers.ending.before_exit = roll_call.report_end
            if peers.count > 1:  # the others must hear of it
                requests.exit_early = lambda: peers.end_all(f"Process {peers.index} {EARLY_STOP}", os.EX_TEMPFAIL)
            outcome = train(config, workdir, peers, requests)
        if outcome.is_interrupted:
            raise Interrupted
