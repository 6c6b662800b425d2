"""The table of commands, and the way from a command line to an exit status."""

import argparse
import os
import sys
from collections.abc import Sequence

from jaxlm.base.errors import ConfigError, DataError, RunError, error_message, exit_status, printable
from jaxlm.base.version import VERSION
from jaxlm.cli import (
    average,
    eval,
    export,
    generate,
    import_,
    index,
    inspect,
    plan,
    prepare,
    report,
    search,
    sweep,
    train,
    verify,
)
from jaxlm.cli.flags import Parser, split_overrides
from jaxlm.monitor.signals import StopRequests

COMMANDS = {
    module.__name__.rpartition(".")[2].rstrip("_"): module
    for module in (
        train,
        sweep,
        plan,
        import_,
        prepare,
        inspect,
        eval,
        generate,
        average,
        export,
        index,
        search,
        verify,
        report,
    )
}


def make_parser() -> Parser:
    parser = Parser(prog="jaxlm", description="A language-model trainer. `jaxlm COMMAND --help` shows an example.")
    parser.add_argument("--version", action="version", version=f"jaxlm {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        text = module.__doc__ or ""
        style = argparse.RawDescriptionHelpFormatter
        module.add_flags(commands.add_parser(name, help=text.splitlines()[0], description=text, formatter_class=style))
    return parser


def dispatch(argv: Sequence[str], stop_requests: StopRequests | None) -> int:
    """Only `train` and `sweep` have `stop_requests`."""
    try:
        flags, overrides = split_overrides(argv)
        args = make_parser().parse_args(flags, argparse.Namespace(overrides=overrides, stop_requests=stop_requests))
        if overrides and "config" not in args:
            raise ConfigError(f"jaxlm {args.command} takes no config. Leave out --config.{next(iter(overrides))}.")
        COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ConfigError, DataError, RunError, OSError) as error:
        print(printable(f"Error: {error_message(error)}"), file=sys.stderr)
        return exit_status(error)
    return 0
