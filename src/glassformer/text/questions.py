"""Conversations for a model to answer, in any of the forms that training reads."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from glassformer.errors import UserError
from glassformer.phrases import Phrase, first_few
from glassformer.text.account import Account
from glassformer.text.conversations import records_of
from glassformer.text.fields import Fields, LeftOut, Unread
from glassformer.text.files import group_lines
from glassformer.text.messages import Conversation, Message, Place
from glassformer.text.parts import MAX_NAMES, Source
from glassformer.text.record_reading import read_question, reading
from glassformer.text.records import has_text, holds_json, read_records
from glassformer.text.shapes import fields_in
from glassformer.text.turns import ROLE_FIELDS, read_tools


class Question(NamedTuple):
    conversation: Conversation  # up to the answer
    expected: Message | None = None  # the record's own answer, which the model does not see
    number: int = 1  # of its record
    fields: Mapping[str, Any] = {}  # the rest of the record, such as its id


def question_at(conversation: Conversation, turn: int) -> Question:
    """The one whose answer is the message with this index."""
    messages = conversation.messages
    asked = Conversation(messages[:turn], conversation.variables, place=conversation.place)
    return Question(asked, messages[turn] if turn < len(messages) else None)


def questions_of(given: Any, encoding: str | None, account: Account) -> list[Question]:
    """From a file's Path, a message's text, a record, a list of messages, or a list of those."""
    if isinstance(given, Path):
        return read_questions(_records_in_file(given, encoding, account), str(given), account)
    if isinstance(given, str) and os.path.isfile(given):  # noqa: PTH113 (it takes any text)
        account.note(
            Phrase(
                "{given!r} is taken as a message. To answer that file, pass Path({given!r}).",
                given=given,
            )
        )
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    records = [given] if is_one else list(given)
    if records and isinstance(records[0], dict) and Fields(records[0]).find(ROLE_FIELDS):
        records = [records]
    return read_questions(records, Phrase("the messages"), account)


def tool_variables(tools: Iterable[Mapping[str, Any]] | None) -> dict[str, Any]:
    listed = list(tools or ())
    if not all(isinstance(tool, Mapping) for tool in listed):
        raise UserError(
            "tools takes a list of JSON schemas, each with a 'name' and 'parameters'. "
            "transformers.utils.get_json_schema makes one of a Python function."
        )
    return {"tools": read_tools(list(map(dict, listed)))} if listed else {}


def with_defaults(question: Question, system: str | None, variables: Mapping[str, Any]) -> Question:
    """With this system message and these tools, unless it has its own."""
    asked = question.conversation
    lacks_system = system and asked.messages[0]["role"] != "system"
    opening = [{"role": "system", "content": system}] if lacks_system else []
    asked = replace(
        asked, messages=opening + asked.messages, variables={**variables, **asked.variables}
    )
    return question._replace(conversation=asked)


def read_questions(records: Iterable[Any], name: str, account: Account) -> list[Question]:
    """A record that ends in an answer is asked without it. A string is one message."""
    questions, missed = [], []
    for number, record in enumerate(records, 1):
        if isinstance(record, str) and not record.strip():
            continue
        missed.append(number)
        with reading(place := Place(number, name), account):
            questions.append(_question(record, place, account))
            missed.pop()
    if missed:
        numbers = first_few(list(map(str, missed)), MAX_NAMES)
        account.note(Phrase("Records that get no answer: {numbers}.", numbers=numbers))
    if not questions:
        raise account.refusal(Phrase("There is nothing to answer in {name}.", name=name))
    return questions


def _records_in_file(path: Path, encoding: str | None, account: Account) -> Iterator[Any]:
    """In running text, each line is a record."""
    source = Source(path, encoding)
    if source.is_folder:
        raise UserError(
            "{path} holds several files, or none. Give one file of conversations.", path=path
        )
    [part] = source.parts
    if not part.is_text():
        return records_of(part, account)
    return (line for group in group_lines(part.read(account), part.name) for line in group)


def records_in_lines(lines: Sequence[str], name: str) -> Iterator[Any]:
    """The records, if the lines are JSON. Otherwise the lines."""
    text = "\n".join(lines)
    return read_records([text], name) if holds_json(name, text) else iter(lines)


def are_questions(lines: Sequence[str], name: str) -> bool:
    """Whether these lines are JSON records that open with a conversation."""
    with suppress(UserError):
        first = next(records_in_lines(lines, name), "")
        return not isinstance(first, str) and bool(read_questions([first], name, Account()))
    return False


def _question(record: Any, place: Place, account: Account) -> Question:
    fields = fields_in({"prompt": record} if isinstance(record, str) else record)
    unread: Unread = []
    conversation = read_question(fields, place, unread)
    is_answered = conversation.messages[-1]["role"] == "assistant"
    question = question_at(conversation, len(conversation.messages) - is_answered)
    if not any(x["content"].strip() for x in question.conversation.messages):
        raise LeftOut(Phrase("records with nothing to answer"))
    account.left_out.update(name for name, value in unread if has_text(value))
    # A table's cell may hold a date or NaN, which JSON cannot.
    rest = json.loads(json.dumps(fields.rest, default=str), parse_constant=lambda _: None)
    return question._replace(number=place.number, fields=rest)
