"""The arithmetic of bash, and the plain part of that of bc, awk and Python."""

import decimal
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

TOKEN = re.compile(r"[\d.]+[eE][-+]?\d+|[\w.]+|\*\*|//|<<|>>|[<>=!]=|&&|\|\||\S")
LEVELS = ("?", "||", "&&", "|", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / // %", "** ^")
RANKS = {symbol: rank for rank, symbols in enumerate(LEVELS) for symbol in symbols.split()}
UNARY: dict[str, Callable[[Any], Any]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "int": int,
    "round": round,
}
CANNOT = (ArithmeticError, LookupError, ValueError, TypeError, AttributeError)


def quotient(a: int, b: int) -> int:
    """It rounds towards 0, as in C."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


COMMON: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "**": operator.pow, "/": operator.truediv},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"&&": lambda a, b: bool(a and b), "||": lambda a, b: bool(a or b)},
}
BASH = COMMON | {"/": quotient, "%": lambda a, b: a - b * quotient(a, b), "|": operator.or_, "&": operator.and_}
BASH |= {"<<": operator.lshift, ">>": operator.rshift}
PYTHON = COMMON | {"//": operator.floordiv, "%": operator.mod}


def calculate(text: str, operand: Callable[[str], Any], operators: Mapping[str, Callable[[Any, Any], Any]]) -> Any:
    """It raises one of CANNOT for anything else than plain arithmetic within 64 bits."""
    tokens = ["", *reversed(TOKEN.findall(text))]

    def enclosed(end: str) -> Any:
        value = expression(0)
        if tokens.pop() != end:
            raise ValueError
        return value

    def expression(lowest: int) -> Any:
        token = tokens.pop()
        value = UNARY[token](expression(len(LEVELS))) if token in UNARY else None
        if value is None:
            value = enclosed(")") if token == "(" else operand(token)
        while RANKS.get(tokens[-1], -1) >= lowest:
            symbol = tokens.pop()
            if symbol == "?":
                value = (enclosed(":"), expression(0))[not value]
                continue
            right = expression(RANKS[symbol] + (symbol not in ("**", "^")))
            if symbol in ("**", "^", "<<") and abs(right) > 64:
                raise OverflowError
            value = operators[symbol](value, right)
            if abs(value) >= 2**63:
                raise OverflowError
        return value

    return enclosed("")


def bc(text: str, scale: int) -> str:
    match = re.fullmatch(r"(?:scale *= *(\d\d?) *[;\n])?([^;eE]*);?", text.strip())
    if not match:
        raise ValueError
    scale = int(match[1] or scale)

    def digits(*values: Any) -> int:
        return max(-value.as_tuple().exponent for value in values)

    def cut(value: Any, most: int) -> Any:
        return value.quantize(decimal.Decimal(10) ** -most, decimal.ROUND_DOWN)

    operators = COMMON | {
        "/": lambda a, b: cut(a / b, scale),
        "*": lambda a, b: cut(a * b, min(digits(a * b), max(scale, digits(a, b)))),
        "^": lambda a, b: cut(a ** int(b), scale if b < 0 else min(digits(a) * int(b), max(scale, digits(a)))),
    }
    with decimal.localcontext(prec=200):
        value = decimal.Decimal(calculate(match[2], decimal.Decimal, operators))
    return re.sub(r"^(-?)0\.", r"\1.", f"{value:f}") if value else "0"


def one_liner(code: str) -> str:
    """What awk's `BEGIN {print ...}` or Python's `print(...)` prints."""
    code = " ".join(code.split())
    if match := re.fullmatch(r"print(\(.*\))", code):
        return str(calculate(match[1], lambda word: int(word) if word.isdigit() else float(word), PYTHON))
    [(form, text)] = re.findall(r'^BEGIN ?\{ ?print(?:f ?"(%\.?\d?[dfeg])(?:\\n)?" ?,)?([^;>]*);? ?\}$', code)
    value = calculate(text, float, COMMON | {"^": operator.pow})
    return (form or ("%d" if value == int(value) else "%.6g")) % value
