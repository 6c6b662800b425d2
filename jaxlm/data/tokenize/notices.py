"""What the user is told about records that do not reach the model as they are. The counts are kept in the manifest."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

LEAVES_OUT = "The chat template leaves out"
NOTICES = {
    "system": f"{LEAVES_OUT} the system prompt of {{count}}",
    "user": f"{LEAVES_OUT} a user's turn in {{count}}",
    "answer": f"{LEAVES_OUT} an assistant's turn that is only context in {{count}}",
    "reasoning": f"{LEAVES_OUT} reasoning in {{count}}",
    "tools": f"{LEAVES_OUT} the tools of {{count}}",
    "calls": f"{LEAVES_OUT} tool calls in {{count}}, so those turns are not learnt",
    "beside_calls": f"{LEAVES_OUT} the text beside a tool call in {{count}}",
    "results": f"{LEAVES_OUT} a tool's result in {{count}}",
    "documents": f"{LEAVES_OUT} the documents of {{count}}",
    "second_system": "The system prompt beside the turns is left out of {count}, where the turns have another",
    "media": "Images and other parts that are not text are left out of {count}",
    "arguments": "A tool call's arguments are not a JSON object in {count}, and are given to the template as a string",
    "bad_example": "A label of false marks {count} as bad examples, which are left out",
    "no_end_token": "The end token is not among the ids of {count}, and is not added",
    "nothing_learnt": "Nothing is to be learnt in {count}, which are left out",
    "equal_answers": "The chosen and the rejected answer are equal in {count}, which teach nothing and are left out",
    "no_prompt": "There is no prompt in {count}: no field is called 'prompt', and the answers share no beginning",
    "special_tokens": (
        "The text spells out {count}, each of which is read as that token. To read them as text, set "
        "data.split_special_tokens, or --split_special_tokens in prepare"
    ),
}
NOUNS = {"special_tokens": "special token", "no_end_token": "record", "nothing_learnt": "record"}
NOUNS |= {"equal_answers": "pair", "no_prompt": "pair"}


def summed(shards: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    total: dict[str, list[Any]] = {}
    for counts in shards:
        for kind, (count, first) in counts.items():
            total.setdefault(kind, [0, first])[0] += count
    return total


def notices_in(counts: Mapping[str, Any]) -> Iterator[str]:
    for kind, (count, first) in counts.items():
        noun = NOUNS.get(kind, "conversation")
        sentence = NOTICES.get(kind, f"{kind}: {{count}}")  # a later jaxlm may have made the data
        yield sentence.format(count=f"{count:,} {noun}{'s' * (count != 1)}") + f". The first: {first}."
