"""A quick way through the commonest records, which hold nothing but questions and answers.

It gives what `read_record` would, and leaves to that any record with more to it.
"""

from itertools import product
from typing import Any

from glassformer.text.fields import Fields
from glassformer.text.messages import Conversation, Message, Place, without_end
from glassformer.text.records import MESSAGE_LISTS, text_of
from glassformer.text.shapes import DETAILS, KNOWN_FIELDS, PROMPTS
from glassformer.text.turns import ROLES

_ANSWERS = ("output", "response", "completion")
_LAYOUTS = {
    frozenset(names): names
    for names in (
        *product(PROMPTS, _ANSWERS),
        *product(PROMPTS, DETAILS, _ANSWERS),
        *product(MESSAGE_LISTS),
    )
}


def read_plain(fields: Fields, place: Place) -> Conversation | None:
    """None if the record is not plain. Then none of its fields is taken."""
    if not (names := _LAYOUTS.get(KNOWN_FIELDS.intersection(fields.rest))):
        return None
    values = [fields.rest[name] for name in names]
    if not (messages := _listed(*values) if len(names) == 1 else _exchange(*values)):
        return None
    for name in names:
        del fields.rest[name]
    return Conversation(messages, place=place)


def _exchange(*values: Any) -> list[Message] | None:
    question, *details, answer = values
    if not (_is_plain(question) and _is_plain(answer)) or without_end(answer) is not None:
        return None
    for detail in details:
        if detail != "" and detail != question:
            if not _is_plain(detail):
                return None
            question += f"\n\n{detail}"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _listed(items: Any) -> list[Message] | None:
    messages, role = [], None
    for item in items if isinstance(items, list) else ():
        if not isinstance(item, dict) or len(item) != 2:
            return None
        role = ROLES.get(str(item.get("role") or item.get("from")))
        content = item.get("content") or item.get("value") or ""
        if role not in ("system", "user", "assistant") or not _is_plain(content):
            return None
        if role == "assistant" and without_end(content) is not None:
            return None
        messages.append({"role": role, "content": content})
    return messages if role == "assistant" else None


def _is_plain(value: Any) -> bool:
    """Valid text, which is not blank and cannot be JSON."""
    if not isinstance(value, str) or value.lstrip()[:1] in ("", "[", "{"):
        return False
    return value.isascii() or text_of(value) is not None
