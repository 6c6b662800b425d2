"""Tokenizes pairs into the cache, as two documents each: the prompt with the chosen answer, and with the rejected."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.data.chat.encoder import Labelled
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.tokenize.encoding import Encoded, Encoder, Notice, Part
from jaxlm.data.tokenize.masks import shared_length
from jaxlm.objectives.dpo.records import Conversations, PairReader, Texts

Sides = list[Labelled | BadRecord]


@dataclass(frozen=True)
class PairEncoder(Encoder):
    def reader(self, file: Path) -> PairReader:
        return PairReader(file)

    def settings(self, chat: bool) -> list[Any]:
        return [*super().settings(chat), "pairs", 1]  # the last is the version of this file's rules

    def encode(self, parts: list[Part], chat: bool) -> Encoded:
        contents: list[Any] = [part.content for part in parts]
        results = {i: [content] for i, content in enumerate(contents) if isinstance(content, BadRecord)}
        for kind, encode in ((Texts, self.of_texts), (Conversations, self.of_conversations)):
            chosen = [i for i, content in enumerate(contents) if isinstance(content, kind)]
            results |= dict(zip(chosen, encode([parts[i] for i in chosen]), strict=True))  # type: ignore[arg-type]

        kept: list[Any] = []
        skipped = []
        notices = []
        for i, part in enumerate(parts):
            sides: list[Any] = results[i]
            fault = next((side for side in sides if isinstance(side, BadRecord)), None)
            if fault:
                skipped.append(self.skip_record(part.place, fault))
            elif np.array_equal(sides[0].ids, sides[1].ids):
                notices.append(Notice("equal_answers", part.place))
            else:
                kept += sides
                notices += [Notice(kind, part.place) for kind in sorted(sides[0].notices | sides[1].notices)]
        mask = np.concatenate([side.mask for side in kept], dtype=np.uint8) if kept else None
        ends = np.cumsum([len(side.ids) for side in kept], dtype=np.int64)
        return Encoded(self.joined([side.ids for side in kept]), mask, ends, skipped, notices)

    def of_texts(self, parts: list[Any]) -> list[Sides]:
        """An answer begins where the prompt's own tokens end, or at a token that spans the two."""
        texts = [x.prompt + answer for _, x, *_ in parts for answer in ("", x.chosen, x.rejected)]
        opening = self.tokenizer.frame[0]
        encoded = [ids.tolist() for ids in (self.split or self.tokenizer).encode(texts)]
        encoded = [ids if ids[: len(opening)] == opening else opening + ids for ids in encoded]
        pairs = []
        for part, prompt, *answered in zip(parts, encoded[::3], encoded[1::3], encoded[2::3], strict=True):
            start = min(shared_length(prompt, ids) for ids in answered)
            ended = [
                ids if ids[start:][-1:] == [self.tokenizer.eod] else [*ids, self.tokenizer.eod] for ids in answered
            ]
            notices = {} if part.content.prompt else {"no_prompt": 1}
            pairs.append(Sides(Labelled(np.array(ids), np.arange(len(ids)) >= start, notices) for ids in ended))
        return pairs

    def of_conversations(self, parts: list[Any]) -> list[Sides]:
        """As in TRL, whatever the template puts after the last answer counts with it."""
        conversations = [side for part in parts for side in part.content]
        sides = self.chat.encode(conversations, [part.place for part in parts for _ in part.content])
        for conversation, side in zip(conversations, sides, strict=True):
            if isinstance(side, Labelled) and side.mask.any() and conversation.messages[-1]["role"] == "assistant":
                side.mask[np.flatnonzero(side.mask)[-1] :] = 1
        return [sides[i : i + 2] for i in range(0, len(sides), 2)]
