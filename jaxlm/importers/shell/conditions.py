"""`test`, `[ ]` and `[[ ]]`."""

import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from jaxlm.importers.shell.marks import UNKNOWN, Truth, first_unknown, plain
from jaxlm.importers.shell.words import Words

COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def is_nonzero(number: str) -> Truth:
    return first_unknown(number) or number != "0"


def compare(left: str, symbol: str, right: str, is_double: bool) -> bool:
    if symbol in COMPARISONS:
        is_valid = all(re.fullmatch(r"\s*[-+]?\d{1,19}\s*", each) for each in (left, right))
        return is_valid and COMPARISONS[symbol](int(left), int(right))
    return (fnmatchcase(left, right) if is_double else left == right) != (symbol == "!=")


def test(shell: Words, words: Sequence[str], is_double: bool) -> Truth:
    """The words of `[[ ]]` are not yet expanded."""
    shell.spend(len(words) / 20)
    for symbols, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for i, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in symbols and not depth and 0 < i < len(words) - 1:
                sides = [test(shell, side, is_double) for side in (words[:i], words[i + 1 :])]
                mark = first_unknown(*map(str, sides))
                return decisive if decisive in sides else shell.marks.changed(mark, if_unset=None) if mark else sides[0]
    if words[1:] and words[0] == "!":
        return shell.marks.negated(test(shell, words[1:], is_double))
    if words[2:] and (words[0], words[-1]) == ("(", ")"):
        return test(shell, words[1:-1], is_double)
    if len(words) == 1 or (len(words) == 2 and words[0] in ("-n", "-z")):
        words = [words[-1], "=" if words[:-1] == ["-z"] else "!=", ""]
    if len(words) < 2 or (len(words) == 2 and words[0] in (*COMPARISONS, "=", "==", "!=")):
        return False  # an empty variable has left a gap, which is an error
    if len(words) != 3 or words[1] not in (*COMPARISONS, "=", "==", "!="):
        return shell.unknown(f"[ {' '.join(words)} ]")
    left, symbol, right = words
    if is_double and symbol in COMPARISONS:
        left, right = (shell.arithmetic(shell.text(each)) for each in (left, right))
    elif is_double:
        left, right = shell.text(left), shell.pattern(right)
    left, right = plain(left), plain(right)
    shell.spend(len(left) * len(right) / 100_000)
    mark = first_unknown(left, right)
    is_surely_filled = not right and UNKNOWN.sub("", left) and "--" not in left
    if not mark or (is_surely_filled and symbol not in COMPARISONS):
        return compare(left, symbol, right, is_double)
    blank = "0" if symbol in COMPARISONS else ""
    if_unset = compare(left.replace(mark, blank), symbol, right.replace(mark, blank), is_double)
    return shell.marks.changed(mark, if_unset=if_unset if shell.marks.is_unset(mark) else None)
