"""Instruction and chat records -> conversations, as lists of messages."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from glassformer.errors import UserError
from glassformer.text.files import JSON_SUFFIXES, has_suffix, read_chunks
from glassformer.text.parts import list_files
from glassformer.text.records import (
    MESSAGE_LISTS,
    cell_of,
    fields_of,
    holds_json,
    read_records,
)

Conversation = list[dict[str, str]]  # each message has a "role" and its "content"

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ANSWERS = ("output", "response")


def read_conversations(
    paths: Sequence[Path], encoding: str | None = None
) -> list[Conversation] | None:
    """Read Alpaca or `messages` records. None if the files hold something else."""
    files = [file for path in map(Path, paths) for file in _candidates(path)]
    is_chat = [_holds_conversations(file, encoding) for file in files]
    if not any(is_chat):
        return None
    if not all(is_chat):
        chat, other = files[is_chat.index(True)], files[is_chat.index(False)]
        raise UserError(
            f"{chat} holds conversations but {other} does not. Train on one kind at a time."
        )
    return [
        _conversation(fields_of(record), f"Record {number:,} of {path}")
        for path in files
        for number, record in enumerate(read_records(read_chunks(path, encoding), str(path)), 1)
    ]


def _candidates(path: Path) -> list[Path]:
    """A folder counts only if it is mostly JSON, as a data set is and source code is not."""
    if not path.is_dir():
        return [path]
    files = list_files(path)[0]
    records = [file for file in files if has_suffix(file, JSON_SUFFIXES)]
    return records if 2 * len(records) >= len(files) else [path]


def _holds_conversations(path: Path, encoding: str | None) -> bool:
    if not path.is_file():  # a look would use up a pipe
        return False
    try:
        chunks = read_chunks(path, encoding)
        opening = next(chunks, "")
        if not holds_json(path, opening):
            return False
        records = islice(read_records(chain([opening], chunks), str(path)), 5)
        return any(_is_conversation(fields_of(record)) for record in records)
    except UserError:
        return False  # whichever reader takes the file next will say what is wrong with it


def _is_conversation(fields: dict[str, Any]) -> bool:
    is_alpaca = "instruction" in fields and any(name in fields for name in _ANSWERS)
    return is_alpaca or bool(_listed_messages(fields))


def _listed_messages(fields: dict[str, Any]) -> list[Any]:
    for name in MESSAGE_LISTS:
        value = fields.get(name)
        if value and isinstance(value, list) and isinstance(value[0], dict):
            return value
    return []


def _conversation(fields: dict[str, Any], where: str) -> Conversation:
    listed = _listed_messages(fields)
    messages = []
    for role, content in map(_turn, listed) if listed else _alpaca_turns(fields):
        role, content = cell_of(role), cell_of(content)
        if not role or content is None:
            raise UserError(
                f"{where} is incomplete. It needs text in 'instruction' and 'output', "
                "or 'messages' that each have a 'role' and text as 'content'."
            )
        role = role.strip().lower()
        messages.append({"role": _ROLES.get(role, role), "content": content})
    return messages


def _turn(message: Any) -> tuple[Any, Any]:
    """A message's role and content, under OpenAI's names or ShareGPT's."""
    fields = fields_of(message)
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list):  # of parts such as {"type": "text", "text": "..."}
        content = [fields_of(part).get("text") for part in content]
    return fields.get("role", fields.get("from")), content


def _alpaca_turns(fields: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    if fields.get("system"):
        yield "system", fields["system"]
    history = fields.get("history")
    for exchange in history if isinstance(history, list) else []:
        if isinstance(exchange, list):
            yield from zip(("user", "assistant"), exchange, strict=False)
    instruction = cell_of(fields.get("instruction"))
    detail = fields.get("input", fields.get("context"))
    if isinstance(detail, dict | list):
        detail = cell_of(detail) or json.dumps(detail, ensure_ascii=False)
    if instruction is not None and (detail := cell_of(detail)):
        instruction += f"\n\n{detail}"
    yield "user", instruction
    yield "assistant", next((fields[name] for name in _ANSWERS if name in fields), None)
