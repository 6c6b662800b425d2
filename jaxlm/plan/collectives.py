"""Counts the collectives of one step in its optimised HLO."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from jaxlm.ops.experts import rounds

KINDS = "all-gather|reduce-scatter|all-reduce|all-to-all|ragged-all-to-all|collective-permute"
INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(?P<name>\S+) = (?P<shape>.+?) (?P<op>[a-z-]+)\((?P<operands>[^)]*)\)(?P<rest>.*)", re.M
)
COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) [^\n]*\{\n(?P<body>.*?)^\}", re.M | re.S)


def shape_bytes(shape: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8 for bits, sizes in arrays)


def count_collectives(hlo: str) -> dict[str, dict[str, int]]:
    """For each kind, the calls in a step and the bytes that one device puts into them. Loops count each turn.

    The experts' later rounds are rare, and are left out.
    """
    found = list(COMPUTATION.finditer(hlo))
    bodies = {match["name"]: match["body"] for match in found}

    def visit(computation: str, times: int) -> Iterator[tuple[str, int, int]]:
        instructions = list(INSTRUCTION.finditer(bodies[computation]))
        shapes = {line["name"]: line["shape"] for line in instructions}
        for line in instructions:
            kind = re.fullmatch(rf"({KINDS})(-start)?", line["op"])
            if kind:
                sizes = [shape_bytes(shapes[x]) for x in re.findall(r"%([\w.-]+)", line["operands"])]
                # Of a ragged one's input and output, the smaller is full and the other has room to spare.
                yield kind[1], times, min(sizes[:2]) if kind[1] == "ragged-all-to-all" else sum(sizes)
            elif not line["op"].endswith(("-done", "-update")) and rounds.SCOPE not in line["rest"]:
                turns = re.search(r"known_trip_count\W+n\W+(\d+)", line["rest"])
                for callee in bodies.keys() & re.findall(r"%([\w.-]+)", line["rest"]):
                    yield from visit(callee, times * int(turns[1] if turns else 1))

    calls = Counter[str]()
    volume = Counter[str]()
    for kind, times, size in visit(next(match["name"] for match in found if match["entry"]), 1):
        calls[kind] += times
        volume[kind] += times * size
    return {kind: {"calls": calls[kind], "bytes": volume[kind]} for kind in sorted(calls)}
