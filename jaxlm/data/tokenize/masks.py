"""Marks the tokens that overlap spans of a text. Not every version of tokenizers gives offsets.

The tokens before each edge are counted instead: those before the last edge, and as many more as the text between the
two adds to a little context. So the work is linear in the text, however many spans it has.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

CONTEXT = 32  # characters; it is widened for a text whose counts do not add up


class Codec(Protocol):
    def encode_chat(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def decode(self, ids: np.ndarray, special: bool = False) -> str: ...


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next(i for i in range(length) if a[i] != b[i])


def windows(text: str, edges: list[int], context: int) -> Iterator[str]:
    """For each edge and for the text's end: the context of the edge before, alone and with the text that follows it."""
    for last, edge in itertools.pairwise([0, *edges, len(text)]):
        start = max(last - context, 0)
        # A run of one character, or of digits, is cut into tokens from its start.
        while 0 < start < last and (text[start - 1] == text[start] or text[start - 1 : start + 1].isdigit()):
            start -= 1
        yield text[start:last]
        yield text[start:edge]


def tokens_at(codec: Codec, ids: list[int], cut: list[int], count: int, known: int) -> tuple[int, int]:
    """The tokens that end by an edge, and those that begin before it.

    `cut` is the last of the `count` tokens that the text up to the edge gives alone. Its first `known` are right.
    """
    same = known + shared_length(cut[len(cut) - count + known :], ids[known:count])
    if same == count:
        return count, count
    # The text after the edge changed the tokens before it, so their lengths must tell.
    lead = ids[max(same - 1, 0) : same]

    def length(some: list[int]) -> int:
        return len(codec.decode(np.array(lead + some, np.int64), special=True))

    wanted = length(cut[len(cut) - count + same :])
    whole = same
    while whole < len(ids) and length(ids[same : whole + 1]) <= wanted:
        whole += 1
    return whole, whole + (length(ids[same:whole]) < wanted)


def mask_of(codec: Codec, ids: list[int], parts: list[np.ndarray]) -> np.ndarray | None:
    """None if the context was too short."""
    counts = list(itertools.accumulate(len(b) - len(a) for a, b in zip(parts[::2], parts[1::2], strict=True)))
    if counts[-1] != len(ids):
        return None
    bounds = []
    for before, through, count in zip(parts[::2], parts[1::2], counts[:-1], strict=False):
        cut = through.tolist()
        new = min(len(cut) - shared_length(before.tolist(), cut), count)
        bounds.append(tokens_at(codec, ids, cut, count, count - new))
    mask = np.zeros(len(ids), np.uint8)
    for (start, _), (_, end) in zip(bounds[::2], bounds[1::2], strict=True):
        mask[start:end] = 1
    return mask


def encode_with_masks(
    codec: Codec, texts: Sequence[tuple[str, list[tuple[int, int]]]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids and the mask of each text, which comes with its spans in order."""
    edges = [list(itertools.accumulate(itertools.chain.from_iterable(spans), max)) for _, spans in texts]
    batch = [each for (text, _), own in zip(texts, edges, strict=True) for each in (text, *windows(text, own, CONTEXT))]
    encoded = iter(codec.encode_chat(batch))
    for (text, _), own in zip(texts, edges, strict=True):
        ids = next(encoded)
        context = CONTEXT
        mask = mask_of(codec, ids.tolist(), list(itertools.islice(encoded, 2 * len(own) + 2)))
        while mask is None:
            context *= 4
            mask = mask_of(codec, ids.tolist(), codec.encode_chat(list(windows(text, own, context))))
        yield ids, mask
