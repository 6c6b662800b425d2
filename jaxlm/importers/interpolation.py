"""Hydra's `${...}`, from the file's own keys. What names anything else, the environment too, stays as it is written.

OmegaConf parses and evaluates. It gets our lookups, since its own have no limits, and its resolvers are global and
read the environment.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from jaxlm.base.errors import DataError
from jaxlm.importers.reading import Entry, scalar

LONGEST = 4096  # characters in a value that is parsed
MOST_CHARACTERS = 200_000  # of all that a file's interpolations hold and bring in
ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {  # NeMo's resolvers
    "multiply": operator.mul,
    "divide_ceil": lambda a, b: int(-(-a // b)),
    "divide_floor": lambda a, b: int(a // b),
    "int_div": operator.floordiv,
    "sum": operator.add,
}


def call_resolver(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
    if name in ARITHMETIC and len(args) > 1 and all(isinstance(x, int | float) and abs(x) < 2**63 for x in args):
        return functools.reduce(ARITHMETIC[name], args)
    if (name, len(args)) in (("oc.env", 2), ("oc.decode", 1)):  # a variable counts as unset, and so has its default
        return scalar(args[-1]) if isinstance(args[-1], str) else args[-1]
    return f"${{{name}:{','.join(args_str)}}}"


def interpolate(entries: Sequence[Entry]) -> list[Entry]:
    by_key = {entry.key: entry for entry in entries}
    parse = functools.cache(grammar_parser.parse)
    room = MOST_CHARACTERS

    def spend(entry: Entry, value: Any) -> Any:
        nonlocal room
        room -= len(str(value))
        if room < 0:
            raise DataError(f"{entry} expands past the limit of {MOST_CHARACTERS:,} characters for a file.")
        return value

    def expand(entry: Entry, value: Any, callers: tuple[str, ...] = ()) -> Any:
        def look_up(key: Any, _: Any) -> Any:
            name = ".".join([*entry.key.split(".")[: -key.relative_dots], *key.parts])
            other = by_key.get(name) or by_key.get(name.removeprefix("training."))  # where NeMo's launcher puts a file
            if other and other.key in callers:
                raise DataError(f"{entry} refers to itself. Give its value.")
            return spend(entry, expand(other, other.value, (*callers, entry.key))) if other else f"${{{key.raw}}}"

        if isinstance(value, list):
            return [expand(entry, each, callers) for each in value]
        if not isinstance(value, str) or "${" not in value or len(value) > LONGEST:
            return value
        try:
            return GrammarVisitor(look_up, call_resolver, None).visit(parse(spend(entry, value)))
        except (OmegaConfBaseException, ArithmeticError):  # such as a shell's ${NAME[@]}
            return value
        except RecursionError:
            raise DataError(f"{entry} is nested too deeply, or refers through too many keys. Give its value.") from None

    return [entry._replace(value=expand(entry, entry.value)) for entry in entries]
