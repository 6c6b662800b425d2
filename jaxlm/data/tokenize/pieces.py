"""Cuts a long text into pieces that tokenize as the whole would, so that it streams and uses every core."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jaxlm.data.tokenize.spelt import SplitTokenizer
from jaxlm.data.tokenize.tokenizer import Tokenizer

PIECE = 2**17
CONTEXT = 200
TRIES = 6
# Before a space between words, at the start of a line, and before punctuation for scripts that have no spaces.
PLACES = tuple(map(re.compile, (r"(?<=\w)(?= \w)", r"(?<=\n)(?=\S)", r"(?<=\w)(?=[^\w\s])")))


def safe_cut(text: str, start: int, tokenizer: Tokenizer | SplitTokenizer) -> tuple[int, int] | None:
    """The end of one piece and the start of the next, tested on the text around them."""
    for pattern in PLACES:
        for place in itertools.islice(pattern.finditer(text, start, start + PIECE - CONTEXT), TRIES):
            at = place.start()
            left = text[at - CONTEXT : at]
            right = text[at : at + CONTEXT]
            whole, first, *seconds = tokenizer.encode([left + right, left, right, right.removeprefix(" ")])
            # SentencePiece puts a space before any text, so there the cut takes the space's place.
            for dropped, second in enumerate(seconds):
                if np.array_equal(whole, np.concatenate([first, second])):
                    return at, at + dropped
    return None


def pieces(chunks: Iterable[str], tokenizer: Tokenizer | SplitTokenizer) -> Iterator[str]:
    held: list[str] = []  # text in which no safe cut was found
    text = ""
    for chunk in chunks:
        text = text + chunk
        at = 0
        while len(text) - at >= 2 * PIECE:
            cut = safe_cut(text, at + PIECE, tokenizer)
            end, resume = cut or (at + PIECE, at + PIECE)
            held.append(text[at:end])
            at = resume
            if cut:
                yield "".join(held)
                held = []
        text = text[at:]
    yield "".join([*held, text])
