"""The shapes in which the usual tools save a conversation, and which of them a record has."""

from typing import Any, Literal

from glassformer.text.fields import (
    Fields,
    decoded,
    is_empty,
    is_off,
)
from glassformer.text.records import MESSAGE_LISTS, cell_of, is_object_list, text_size
from glassformer.text.turns import (
    MEDIA_FIELDS,
    ROLE_FIELDS,
    WEIGHTS,
)

PROMPTS = ("instruction", "prompt")  # names that only data for fine-tuning has
QUESTIONS = (*PROMPTS, "question", "query", "problem", "input", "inputs", "user", "human", "问题")
ANSWERS = (
    "output",
    "response",
    "completion",
    "solution",
    "answer",
    "targets",
    "assistant",
    "答案",
)
DETAILS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
CHOSEN = ("chosen", "preferred_output", "chosen_messages", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_messages", "rejected_response")
LISTS = (*MESSAGE_LISTS, "dialog", "dialogue", "chat", "turns")
VARIABLES = ("tools", "functions", "documents", "chat_template_kwargs")
_BEYOND_A_PAIR = {*SYSTEMS, *VARIABLES, "instruction", "history", "reasoning_content", "kto_tag"}
# Every name that means something at the top of a record.
KNOWN_FIELDS = frozenset(
    [*QUESTIONS, *ANSWERS, *DETAILS, *CHOSEN, *REJECTED, *LISTS, *_BEYOND_A_PAIR]
).union(WEIGHTS, MEDIA_FIELDS, ["label", "completions"])


# A "question" and an "answer" are weaker evidence than the rest: any table may have them.
Shape = Literal["preference", "messages", "instruction", "question", "prompt only", "stepwise"]


def fields_in(record: Any) -> Fields:
    """A bare list is a list of messages."""
    if not isinstance(record, dict):
        return Fields({"messages": record} if isinstance(record, list) else {})
    fields = Fields(record)
    inner = decoded(fields.rest.get("input")) if "preferred_output" in fields.rest else None
    if isinstance(inner, dict) and "messages" in inner:
        del fields.rest["input"]  # OpenAI's preferences keep their messages and tools in it
        fields.rest |= Fields(inner).rest
    return fields


def shape_of(fields: Fields) -> Shape | None:
    """None for a record of some other kind, such as a document."""
    rest = fields.rest
    listed, question, answer = list_name(fields), fields.find(QUESTIONS), fields.find(ANSWERS)
    if _is_preference(fields, has_answer=bool(listed or answer)):
        return "preference"
    if listed:
        return "messages"
    if not question:
        return None
    if "completions" in rest and "labels" in rest:
        return "stepwise"
    if question in PROMPTS or are_messages(rest[question]):
        if answer or fields.nulls.intersection(ANSWERS):
            return "instruction"
        is_only = 2 * text_size(rest[question]) > text_size(rest) and "text" not in rest
        return "prompt only" if is_only or are_messages(rest[question]) else None
    if question in ("user", "human") and answer != "assistant":  # it names an author
        return None
    is_plain = answer and None not in (cell_of(rest[question]), cell_of(rest[answer]))
    return "question" if is_plain and "text" not in rest else None


def is_header(names: list[str]) -> bool:
    """Whether columns of these names hold conversations or preference records."""
    has_list = not {"messages", "conversations"}.isdisjoint(names)
    return has_list or shape_of(Fields(dict.fromkeys(names, "text"))) not in (None, "prompt only")


def is_more_than_a_pair(record: Any) -> bool:
    """Whether two columns of a table would miss some of what this record says."""
    fields = fields_in(record)
    shape, rest = shape_of(fields), fields.rest
    if shape not in ("instruction", "question"):
        return are_messages(fields.take(*QUESTIONS)) if shape == "prompt only" else bool(shape)
    sides = fields.take(*QUESTIONS), fields.take(*ANSWERS)
    return (
        any(map(are_messages, sides))
        or "instruction" in Fields(record).rest
        or any(not is_empty(rest.get(name)) for name in (*_BEYOND_A_PAIR, *DETAILS))
        or any(is_off(rest.get(name)) for name in (*WEIGHTS, "label"))
    )


def _is_preference(fields: Fields, has_answer: bool) -> bool:
    def holds_answer(names: tuple[str, ...]) -> bool:
        value = fields.rest.get(fields.find(names) or "")
        return isinstance(value, str | list | dict) and not is_empty(value)

    if not fields.find(REJECTED) and fields.nulls.isdisjoint(REJECTED):
        return False
    # With no other answer, one that lacks either side is still a preference, and is left out.
    if has_answer:
        return holds_answer(REJECTED)
    return holds_answer(CHOSEN) or (holds_answer(REJECTED) and bool(fields.find(CHOSEN)))


def list_name(fields: Fields) -> str | None:
    if fields.rest.keys().isdisjoint(LISTS):
        return None
    for name in LISTS:
        if value := fields.rest.get(name):
            if isinstance(value, str) and (listed := decoded(value)) is not value:
                value = fields.rest[name] = listed
            # Under the usual names, a list that cannot be read is an error, and not a document.
            is_objects = is_object_list(value)
            is_damaged = isinstance(value, str) and value.lstrip().startswith("[{")
            if are_messages(value) or (name in MESSAGE_LISTS and (is_objects or is_damaged)):
                return name
    return None


def are_messages(value: Any) -> bool:
    """A message, or a list that opens with one."""
    value = decoded(value)
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    names = Fields(first).rest.keys()
    has_content = names & {"content", "value", "text", "parts", "tool_calls", "function_call"}
    return bool(has_content and names & set(ROLE_FIELDS))
