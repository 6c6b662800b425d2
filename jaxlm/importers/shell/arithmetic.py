"""The arithmetic of bash, and the plain part of bc's. Python's parser reads both."""

import ast
import decimal
import operator
import re
from collections.abc import Callable
from typing import Any

Operators = dict[type, Callable[..., Any]]

CANNOT = (ArithmeticError, LookupError, ValueError, TypeError, AttributeError, SyntaxError)
# Each has the precedence of what it stands for. So `a ? b : c` becomes `a if (b) else c`, with the condition first.
AS_PYTHON = {"&&": " and ", "||": " or ", "!": "~", "?": " if (", ":": ") else "}


def divide(a: int, b: int) -> int:
    """Rounds towards 0, as C does."""
    return a // b if a * b >= 0 else -(-a // b)


COMMON: Operators = {ast.Add: operator.add, ast.Sub: operator.sub, ast.USub: operator.neg}
COMMON |= {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
COMMON |= {ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.And: all, ast.Or: any}
BASH: Operators = COMMON | {ast.Mult: operator.mul, ast.Div: divide, ast.Mod: lambda a, b: a - b * divide(a, b)}
BASH |= {ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.Invert: operator.not_}
BASH[ast.Pow] = lambda a, b: operator.index(a**b)  # a negative power is an error


def calculate(text: str, operand: Callable[[str], Any], operators: Operators) -> Any:
    """Raises one of CANNOT for anything but plain arithmetic within 64 bits."""

    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(str(word)):
                return operand(word)
            case ast.UnaryOp(operand=ast.BinOp(op=ast.Pow())):
                raise ValueError  # -2**2 is 4 in bash and bc, and -4 in Python
            case ast.UnaryOp(sign, inner):
                return operators[type(sign)](evaluate(inner))
            case ast.BoolOp(logic, sides):
                return operators[type(logic)](map(evaluate, sides))
            case ast.IfExp(body=condition, test=then, orelse=otherwise):
                return evaluate(then if evaluate(condition) else otherwise)
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                a = evaluate(left)
                b = evaluate(right)
                is_power = isinstance(symbol, ast.Pow | ast.LShift | ast.RShift)
                if not is_power or b in range(-63, 64):
                    value = operators[type(symbol)](a, b)
                    if abs(value) < 2**63:
                        return value
        raise ValueError

    if not re.fullmatch(r"[\w.#\s()+*/%<>=!&|?:-]{1,500}", text):
        raise ValueError
    quoted = re.sub(r"[\w.#]+", r"('\g<0>')", " ".join(text.split()))  # Python would misread 010, or a name such as in
    python = re.sub(r"&&|\|\||!(?!=)|[?:]", lambda match: AS_PYTHON[match[0]], quoted)
    return evaluate(ast.parse(python, mode="eval").body)


def integer(word: str) -> int:
    """As bash reads it: octal after a 0, unless it starts with 10#."""
    if re.fullmatch(r"-?0\d+", word):
        return int(word, 8)
    return int(word[3:]) if word.startswith("10#") else int(word, 0)


def bc(text: str, scale: int) -> str:
    """`scale` is the number of decimals that a division keeps."""
    [(stated, expression)] = re.findall(r"\A\s*(?:scale *= *(\d\d?) *[;\n])?([^;a-zA-Z_]*);?\s*\Z", text)
    scale = int(stated or scale)

    def decimals(value: Any) -> int:
        return -value.as_tuple().exponent

    def cut(value: Any, most: int) -> Any:
        return value.quantize(decimal.Decimal(10) ** -most, decimal.ROUND_DOWN)

    operators = COMMON | {
        ast.Div: lambda a, b: cut(a / b, scale),
        ast.Mult: lambda a, b: cut(a * b, min(decimals(a * b), max(scale, decimals(a), decimals(b)))),
        ast.Pow: lambda a, b: cut(a**b, scale if b < 0 else min(decimals(a) * int(b), max(scale, decimals(a)))),
    }
    with decimal.localcontext(prec=200):
        value = decimal.Decimal(calculate(expression.replace("^", "**"), decimal.Decimal, operators))
    return re.sub(r"^(-?)0\.", r"\1.", f"{value:f}") if value else "0"
