"""Finds the two answers in a record, and what they answer. The forms are those of the hub's preference data."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm.base.errors import DataError
from jaxlm.data.chat import records as chat
from jaxlm.data.chat.calls import parsed
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.formats.bad_record import BadRecord, checked_text
from jaxlm.data.formats.readers import Reader
from jaxlm.data.formats.records import lower_names
from jaxlm.data.tokenize.masks import shared_length
from jaxlm.objectives.dpo.spec import SIDES

QUESTION_FIELDS = ("question", "instruction")  # a user's turn, as text
PROMPT_FIELDS = ("prompt", *chat.TURN_FIELDS, *QUESTION_FIELDS, "input")
COLUMNS = (*SIDES, *PROMPT_FIELDS, *chat.PAIR_EXTRAS, *chat.SIDE_FIELDS)
PYTHON_LIST = re.compile(r"\s*\[\s*\{\s*'(role|content|from|value)'")


class Texts(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


class Conversations(NamedTuple):
    chosen: Conversation
    rejected: Conversation


def no_pair(names: Any) -> BadRecord:
    listed = ", ".join(map(repr, list(names)[:30])) or "none"
    return BadRecord(f"needs the fields 'chosen' and 'rejected' for DPO. Its fields are {listed}")


def as_value(value: Any, name: str) -> Any:
    """Text, or a list of turns. A table's cell may hold that as JSON."""
    if isinstance(value, str) and PYTHON_LIST.match(value):
        raise BadRecord(f"has turns in {name!r} as Python prints them. Save them as JSON, or the file as JSONL")
    if isinstance(value, str) and chat.TURNS_AS_TEXT.match(value) and re.search('"(role|from)"', value):
        value = parsed(value, repr(name))
    value = lower_names(value)
    return [value] if isinstance(value, dict) else value if isinstance(value, list) else checked_text(value, repr(name))


def shared_start(chosen: str, rejected: str) -> Texts:
    """As TRL cuts them: a space before the first difference belongs to the answers."""
    prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")
    return Texts(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


def pair_of(record: Any) -> Texts | Conversations:
    if not isinstance(record, dict):
        raise BadRecord('is not a JSON object. Write each pair as {"prompt": ..., "chosen": ..., "rejected": ...}')
    fields = lower_names(record)
    if not set(SIDES) <= fields.keys():
        raise no_pair(record)
    answers = [as_value(fields[side], side) for side in SIDES]
    source = next((name for name in PROMPT_FIELDS if fields.get(name)), None)
    prompt = as_value(fields[source], source) if source else ""
    is_chat = source in QUESTION_FIELDS or any(fields.get(name) for name in chat.SYSTEM_FIELDS)
    if is_chat or any(isinstance(each, list) for each in (prompt, *answers)):
        beside = {name: fields.get(name) for name in chat.PAIR_EXTRAS if name != source and source in QUESTION_FIELDS}
        before = chat.prompt_turns(beside | {"prompt": prompt}, "prompt") if prompt else []
        return conversations(before, answers, fields)
    return Texts(prompt, *answers) if prompt else shared_start(*answers)


def conversations(prompt: list[Any], answers: list[Any], record: Mapping[str, Any]) -> Conversations:
    """An answer that opens with someone else's turn is a whole conversation, and holds the prompt already."""

    def whole(answer: Any) -> list[Any]:
        turns = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
        if not turns:
            raise BadRecord("has an answer with no turns")
        return turns if role_of(turns[0]) in ("system", "developer", "user") else [*prompt, *turns]

    chosen, rejected = map(whole, answers)
    shared = shared_length(chosen[:-1], rejected[:-1])
    if {role_of(chosen[shared]), role_of(rejected[shared])} != {"assistant"}:
        raise BadRecord("has two conversations that part before an answer. Give 'chosen' and 'rejected' one prompt")
    return Conversations(*(chat.conversation(turns, record, shared) for turns in (chosen, rejected)))


def role_of(turn: Any) -> str:
    return chat.message(turn, set())["role"]


class PairReader(Reader):
    def __init__(self, file: Path) -> None:
        super().__init__(file, field=SIDES[0])  # by which a CSV file's header is found

    def columns(self, names: list[str]) -> list[str]:
        if not set(SIDES) <= {name.lower() for name in names}:
            raise DataError(f"{self.file} {no_pair(names)}.")
        return [name for name in names if name.lower() in COLUMNS]

    def __iter__(self) -> Iterator[Any]:
        for place, record in self.records():
            if isinstance(record, Iterator):
                raise DataError(f"{place} is plain text. DPO needs records with the fields 'chosen' and 'rejected'.")
            try:
                yield place, record if isinstance(record, BadRecord) else pair_of(record)
            except BadRecord as error:
                yield place, error
