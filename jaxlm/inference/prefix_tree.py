"""Packs scoring requests into rows in which each shared prefix stands once.

A row is a forest of tokens in depth-first order. A token's descendants then follow it without a gap, so one number for
each token, the end of that stretch, says which others see it.
"""

import collections
import math
from collections.abc import Iterator, Sequence

from jaxlm.inference.engine import power_of_two

Tokens = Sequence[int]
Request = tuple[Tokens, Tokens]  # a context and its continuation

SHORTEST_ROW, OPEN_ROWS = 256, 8


class Row:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.picks: list[tuple[int, int, int]] = []  # a place, the token to score after it, and the request
        self.path: list[int] = []  # the places of the last request's tokens

    def add(self, number: int, request: Request) -> bool:
        """False if it does not fit. Requests must come sorted by their tokens."""
        context, continuation = request
        inputs = [*context, *continuation[:-1]]
        shared = 0
        while shared < min(len(inputs), len(self.path)) and self.tokens[self.path[shared]] == inputs[shared]:
            shared += 1
        start = len(self.tokens)
        end = len(self.tokens) + len(inputs) - shared
        if max(end, len(self.picks) + len(continuation)) > self.capacity:
            return False
        self.tokens += inputs[shared:]
        self.positions += range(shared, len(inputs))
        self.ends += [end] * (end - start)
        self.path = [*self.path[:shared], *range(start, end)]
        for place in self.path[:shared]:
            self.ends[place] = end
        self.picks += (
            (place, token, number) for place, token in zip(self.path[len(context) - 1 :], continuation, strict=True)
        )
        return True


def packed_rows(requests: Sequence[Request], longest_short: float = math.inf) -> Iterator[list[Row]]:
    """The rows of each length. A length is a power of two, so there are few shapes to compile.

    A request with more inputs than `longest_short` shares no row with one that has fewer.
    """
    by_context = collections.defaultdict(list)
    for number, (context, continuation) in enumerate(requests):
        if continuation:
            is_long = len(context) + len(continuation) - 1 > longest_short
            by_context[tuple(context), is_long].append(number)
    by_capacity: dict[tuple[int, bool], list[int]] = collections.defaultdict(list)
    for (context, is_long), numbers in by_context.items():
        lengths = [len(requests[number][1]) - 1 for number in numbers]
        room = min(len(context) + sum(lengths), 2 * (len(context) + max(lengths)))  # for its choices together
        by_capacity[power_of_two(max(room, SHORTEST_ROW)), is_long] += numbers
    for (capacity, _), numbers in sorted(by_capacity.items()):
        rows = [Row(capacity)]
        for number in sorted(numbers, key=lambda n: [*requests[n][0], *requests[n][1][:-1]]):
            # Where it does not fit, an earlier row may have room left.
            if not any(row.add(number, requests[number]) for row in reversed(rows[-OPEN_ROWS:])):
                rows.append(Row(capacity))
                rows[-1].add(number, requests[number])
        yield rows
