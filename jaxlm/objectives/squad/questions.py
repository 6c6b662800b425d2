"""SQuAD v1.1's questions, cut into windows that fit a sequence."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlm.base.errors import DataError
from jaxlm.config.schema import Config
from jaxlm.data.formats.bad_record import BadRecord
from jaxlm.data.formats.decoding import TextFile, blaming, is_valid
from jaxlm.data.formats.json_records import json_records
from jaxlm.data.formats.records import lower_names
from jaxlm.data.sampling.examples import Examples
from jaxlm.data.sampling.samples import Sample
from jaxlm.data.store.integrity import digest
from jaxlm.data.tokenize.offsets import encode_with_offsets
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.objectives.encoder.framing import framed

FORM = "Give SQuAD v1.1's JSON, or records with an id, a context, a question and answers."


class Question(NamedTuple):
    id: str
    text: str
    context: str
    answers: list[str]
    span: tuple[int, int] | None  # in characters, of the first answer that stands at its offset


class Window(NamedTuple):
    question: int
    start: int  # in the context's tokens
    end: int


def entries(record: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Each question's fields, from the nested form or from the flat one of Hugging Face's data sets."""
    record = lower_names(record)
    if "question" in record:
        yield place, record
    elif "qas" in record:
        for i, entry in enumerate(record["qas"], 1):
            yield f"{place}, question {i}", {"context": record["context"], **lower_names(entry)}
    else:
        key, word = ("paragraphs", "paragraph") if "paragraphs" in record else ("data", "article")
        for i, inner in enumerate(record[key], 1):
            yield from entries(inner, f"{place}, {word} {i}")


def question_of(entry: Any, place: str) -> Question:
    answers = lower_names(entry["answers"])
    context = entry["context"]
    if entry.get("is_impossible") or not (answers["text"] if isinstance(answers, dict) else answers):
        raise DataError(
            f"{place} has no answer, as in SQuAD v2. span_qa always points at a span, so its scores would be wrong. "
            "Use SQuAD v1.1, or take such questions out."
        )
    if isinstance(answers, dict):
        answers = [dict(text=t, answer_start=s) for t, s in zip(answers["text"], answers["answer_start"], strict=True)]
    texts = [answer["text"] for answer in map(lower_names, answers)]
    starts = [int(answer["answer_start"]) for answer in map(lower_names, answers)]
    if not all(map(is_valid, (context, entry["question"], *texts))):
        raise DataError(f"{place} is not valid UTF-8. Convert the file, with iconv for example.")
    pairs = zip(texts, starts, strict=True)
    spans = ((at, at + len(text)) for text, at in pairs if text.strip() and at >= 0 and context.startswith(text, at))
    return Question(str(entry["id"]), entry["question"].strip(), context, texts, next(spans, None))


def read_questions(files: Sequence[Path]) -> list[Question]:
    questions: dict[str, Question] = {}
    for file in files:
        with blaming(file), file.open("rb") as raw:
            for line, record in json_records(TextFile(file, raw)):
                place = f"{file}, line {line}"
                if isinstance(record, BadRecord):
                    raise DataError(f"{place} {record}. {FORM}")
                try:
                    for at, entry in entries(record, place):
                        question = question_of(entry, place := at)
                        if questions.setdefault(question.id, question) is not question:
                            raise DataError(f"{place} repeats the id {question.id}. Give each question its own.")
                except DataError:
                    raise
                except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                    problem = f"has no {error}" if isinstance(error, KeyError) else "has a value of the wrong kind"
                    raise DataError(f"{place}, or what follows it, {problem}. {FORM}") from None
    return list(questions.values())


class QuestionWindows(Examples):
    """A window without the whole answer points at its first token."""

    def __init__(self, config: Config, questions: Sequence[Question], tokenizer: Tokenizer, held_out: bool) -> None:
        super().__init__(config)
        self.tokenizer = tokenizer
        settings = config.data.questions
        self.misplaced = [question.id for question in questions if question.span is None]
        self.questions = [question for question in questions if question.span or held_out]
        self.context = functools.cache(functools.partial(encode_with_offsets, tokenizer))
        self.asked = [ids[: settings.question_length] for ids in tokenizer.encode([q.text for q in self.questions])]
        self.windows = list[Window]()
        for number, (question, asked) in enumerate(zip(self.questions, self.asked, strict=True)):
            size = len(self.context(question.context)[0])
            room = config.data.seq_len - len(asked) - 3
            starts = range(0, max(size - settings.stride, 1), room - settings.stride)
            self.windows += [Window(number, start, min(start + room, size)) for start in starts]
        self.remark = f"{len(questions):,} questions"
        if self.misplaced:
            self.remark += (
                f", of which {len(self.misplaced):,} have no answer that stands at its offset, and count in no loss "
                f"(the first: {self.misplaced[0]})"
            )

    def __len__(self) -> int:
        return len(self.windows)

    def identity(self) -> str:
        return digest([self.tokenizer.fingerprint, self.questions])

    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample:
        number, start, end = self.windows[index]
        question = self.questions[number]
        asked = self.asked[number]
        (ids, offsets) = self.context(question.context)
        span = np.zeros(2, int)
        if question.span:
            inside = np.flatnonzero((offsets[:, 1] > question.span[0]) & (offsets[:, 0] < question.span[1]))
            if len(inside) and start <= inside[0] and inside[-1] < end:
                span = inside[[0, -1]] - start + len(asked) + 2
        row = framed(self.tokenizer, asked, ids[start:end])
        return self.padded(row | {"answers": span, "weights": question.span is not None})
