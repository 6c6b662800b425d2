"""`test`, `[ ]` and `[[ ]]`."""

import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from jaxlm.importers.shell.marks import UNKNOWN, Truth, first_unknown, plain
from jaxlm.importers.shell.words import Words

COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
SYMBOLS = (*COMPARISONS, "=", "==", "!=")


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
                if decisive in sides:
                    return decisive
                mark = first_unknown(*map(str, sides))
                return shell.marks.changed(mark, if_unset=None) if mark else not decisive
    match words:
        case ["!", _, *_]:
            return shell.marks.negated(test(shell, words[1:], is_double))
        case ["(", _, *_, ")"]:
            return test(shell, words[1:-1], is_double)
        case [word] | ["-n", word]:
            return comparison(shell, word, "!=", "", is_double)
        case ["-z", word]:
            return comparison(shell, word, "=", "", is_double)
        case [left, symbol, right] if symbol in SYMBOLS:
            return comparison(shell, left, symbol, right, is_double)
    if not words or (len(words) == 2 and words[0] in SYMBOLS):
        return False  # an empty variable has left a gap, which is an error
    return shell.unknown(f"[ {' '.join(words)} ]")


def comparison(shell: Words, left: str, symbol: str, right: str, is_double: bool) -> Truth:
    is_numeric = symbol in COMPARISONS
    if is_double:
        left = shell.arithmetic(shell.text(left)) if is_numeric else shell.text(left)
        right = shell.arithmetic(shell.text(right)) if is_numeric else shell.pattern(right)
    left = plain(left)
    right = plain(right)
    shell.spend(len(left) * len(right) / 100_000)
    mark = first_unknown(left, right)
    is_surely_filled = not right and UNKNOWN.sub("", left) and "--" not in left
    if not mark or (is_surely_filled and not is_numeric):
        return compare(left, symbol, right, is_double)
    blank = "0" if is_numeric else ""
    if_unset = compare(left.replace(mark, blank), symbol, right.replace(mark, blank), is_double)
    return shell.marks.changed(mark, if_unset=if_unset if shell.marks.is_unset(mark) else None)
