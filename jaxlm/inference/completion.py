"""Generation in terms of text: prompts, stops, and the part of a continuation that can be shown already."""

import logging
from collections.abc import Sequence

import numpy as np

from jaxlm.base.errors import ConfigError
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.data.chat.encoder import ChatEncoder
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import is_valid

log = logging.getLogger("jaxlm")


class Completion:
    """One prompt and what follows it. Making one checks the prompt, and needs no weights."""

    def __init__(self, saved: SavedModel, prompt: str, max_tokens: int, stops: Sequence[str], chat: bool) -> None:
        self.tokenizer = tokenizer = saved.tokenizer()
        self.stops = [stop for stop in stops if stop not in tokenizer.special]
        self.end_ids = {
            *saved.end_ids(tokenizer.eod),
            *(tokenizer.special[s] for s in stops if s in tokenizer.special),
        }
        if not prompt or not is_valid(prompt):
            raise ConfigError(f"A --prompt is {'not valid UTF-8' if prompt else 'empty'}. Give some text to continue.")
        if chat:
            encoder = ChatEncoder(tokenizer, saved.data.chat_template)
            try:
                rendered = encoder.prompt([{"role": "user", "content": prompt}])
            except BadRecord as error:
                raise ConfigError(f"The prompt {error}. Leave out --chat.") from None
            self.prompt = tokenizer.encode_chat([rendered])[0].tolist()
            end_of_turn = encoder.end_of_turn()
            self.end_ids.update(end_of_turn)
            if not end_of_turn:  # the marker is plain text
                self.stops += filter(None, [encoder.end_marker()])
        else:
            self.prompt = [*tokenizer.frame[0], *tokenizer.encode([prompt])[0].tolist()]
        self.limit = self.checked_limit(saved, max_tokens)
        # Some tokenizers drop the space before a text's first word, so the end of the prompt is decoded along. Some
        # lose a whole run of bytes that begins inside a character.
        tails = (self.prompt[-count:] for count in range(4, 8))
        self.tail = next((ids for ids in tails if "\ufffd" not in tokenizer.decode(np.array(ids))), self.prompt)
        self.token_ids: list[int] = []
        self.text = ""
        self.has_stopped = False

    def checked_limit(self, saved: SavedModel, wanted: int) -> int:
        length = len(self.prompt)
        context = saved.model.max_positions
        if not length or max(self.prompt) >= saved.model.vocab_size:
            raise ConfigError(f"A --prompt gives no tokens, or one that {saved.name} lacks. Give other text.")
        if length > context:
            raise ConfigError(f"A --prompt has {length:,} tokens, and the model's context is {context:,}. Shorten it.")
        room = context - length + 1  # the last token is never read
        if wanted <= room:
            return wanted
        if saved.model.positions == "learned":
            log.warning(f"The model's context of {context:,} tokens has room for only {room:,} more.")
            return room
        log.warning(f"After {room:,} more tokens the text passes the model's context of {context:,}, and may worsen.")
        return wanted

    def update(self, token_ids: list[int]) -> None:
        """`token_ids` keeps the token that ends the text; `text` has neither that nor a stop."""
        self.token_ids = token_ids
        at_end = token_ids[-1] in self.end_ids
        tail = self.tail
        shown = token_ids[: len(token_ids) - at_end]
        before, text = (self.tokenizer.decode(np.array(ids, np.int64)) for ids in (tail, tail + shown))
        text = (
            text.removeprefix(before) if text.startswith(before) else self.tokenizer.decode(np.array(shown, np.int64))
        )
        cuts = [text.index(stop) for stop in self.stops if stop in text]
        self.text = text[: min(cuts, default=None)]
        self.has_stopped = at_end or bool(cuts)

    def settled_text(self) -> str:
        """Without half a character, or what may become a stop."""
        text = self.text.rstrip("\ufffd")
        held = (n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(held, default=0)]
