"""One record, in the shape of any of the usual tools -> a conversation or a preference."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import commonprefix
from textwrap import shorten
from typing import Any, Literal

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.fields import (
    Fields,
    LeftOut,
    Malformed,
    as_text,
    decoded,
    is_empty,
    is_off,
    is_on,
    name_field,
)
from glassformer.text.messages import (
    SPELLED_END,
    Conversation,
    Message,
    Preference,
    without_end,
)
from glassformer.text.records import MESSAGE_LISTS, cell_of, is_object_list, text_size
from glassformer.text.turns import (
    ROLE_FIELDS,
    WEIGHTS,
    Turn,
    Unread,
    is_learned_by,
    plain_turn,
    read_tools,
    read_turn,
    refuse_media,
)

_PROMPTS = ("instruction", "prompt")  # names that only data for fine-tuning has
_QUESTIONS = (*_PROMPTS, "question", "query", "problem", "input", "inputs", "user", "human", "问题")
_ANSWERS = (
    "output",
    "response",
    "completion",
    "solution",
    "answer",
    "targets",
    "assistant",
    "答案",
)
_DETAILS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_CHOSEN = ("chosen", "preferred_output", "chosen_messages", "chosen_response")
_REJECTED = ("rejected", "non_preferred_output", "rejected_messages", "rejected_response")
_LISTS = (*MESSAGE_LISTS, "dialog", "dialogue", "chat", "turns")
_VARIABLES = ("tools", "functions", "documents", "chat_template_kwargs")
_BEYOND_A_PAIR = {*_SYSTEMS, *_VARIABLES, "instruction", "history", "reasoning_content", "kto_tag"}

NO_ANSWER = Phrase("conversations with no answer to learn")

_SPEAKER = re.compile("\n\n(Human|Assistant): ?")  # Anthropic's transcripts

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
    listed, question, answer = _list_name(fields), fields.find(_QUESTIONS), fields.find(_ANSWERS)
    if _is_preference(fields, has_answer=bool(listed or answer)):
        return "preference"
    if listed:
        return "messages"
    if not question:
        return None
    if "completions" in rest and "labels" in rest:
        return "stepwise"
    if question in _PROMPTS or _are_messages(rest[question]):
        if answer or fields.nulls.intersection(_ANSWERS):
            return "instruction"
        is_only = 2 * text_size(rest[question]) > text_size(rest) and "text" not in rest
        return "prompt only" if is_only or _are_messages(rest[question]) else None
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
        return _are_messages(fields.take(*_QUESTIONS)) if shape == "prompt only" else bool(shape)
    sides = fields.take(*_QUESTIONS), fields.take(*_ANSWERS)
    return (
        any(map(_are_messages, sides))
        or "instruction" in Fields(record).rest
        or any(not is_empty(rest.get(name)) for name in (*_BEYOND_A_PAIR, *_DETAILS))
        or any(is_off(rest.get(name)) for name in (*WEIGHTS, "label"))
    )


def read_record(
    fields: Fields, shape: Shape, place: str, unread: Unread
) -> Conversation | Preference | str:
    """A string is a document: XTuner writes running text as answers to nothing."""
    if shape == "stepwise":
        raise Malformed(
            Phrase(
                "labels each step of an answer, to train a reward model, which glassformer does "
                "not do. Join the steps of the right answers into a 'completion'"
            )
        )
    if shape == "prompt only":
        raise Malformed(
            Phrase(
                "is incomplete: it has a prompt but no answer to learn. Add a 'completion' or an "
                "'output', or learn the prompts themselves as text with --field. `chat --file` "
                "answers such records"
            )
        )
    refuse_media(fields)
    for name in fields.rest.keys() & {*WEIGHTS, "kto_tag"}:
        if is_off(value := fields.rest[name]):
            raise LeftOut(Phrase("records whose {name!r} is false or 0", name=name))
        if is_on(value):
            del fields.rest[name]
    listed = _list_name(fields)
    turns = _turns(fields.take(listed), unread) if listed else []
    if turns and all(turn.message["role"] == "pretrain" for turn in turns):
        return "\n".join(turn.message["content"] for turn in turns)
    if shape == "preference":
        return _preference(fields, turns, place, unread)
    if not listed:
        turns = _prompt(fields, unread) + _answer(fields, unread)
    elif turns[-1].message["role"] != "assistant" and fields.find(_ANSWERS):
        turns = [Turn(turn.message, False) for turn in turns] + _answer(fields, unread)
    return _answered(_conversation(_with_system(fields, turns), _variables(fields), place, unread))


def read_question(fields: Fields, place: str, unread: Unread) -> Conversation:
    """A record for a model to answer, which need not have an answer of its own."""
    is_preference = shape_of(fields) == "preference"
    refuse_media(fields)
    listed = _list_name(fields)
    turns = _turns(fields.take(listed), unread) if listed else []
    if is_preference:
        return _preference(fields, turns, place, unread).chosen
    if not (turns or fields.find(_QUESTIONS)):
        raise LeftOut(Phrase("records with no 'messages' and no 'prompt'"))
    turns = turns or _prompt(fields, unread)
    if turns[-1].message["role"] != "assistant" and fields.find(_ANSWERS):
        turns += _answer(fields, unread)
    return _conversation(_with_system(fields, turns), _variables(fields), place, unread)


@contextmanager
def reading(place: str, account: Account) -> Iterator[None]:
    """A record that cannot be read is named, and one that is left out is counted."""
    try:
        yield
    except Malformed as error:
        raise UserError("{place} {fault}.", place=place, fault=error) from None
    except RecursionError:
        raise UserError(f"{place} is nested too deeply. Flatten or remove it.") from None
    except LeftOut as reason:
        account.leave_out(str(reason))


def _is_preference(fields: Fields, has_answer: bool) -> bool:
    def holds_answer(names: tuple[str, ...]) -> bool:
        value = fields.rest.get(fields.find(names) or "")
        return isinstance(value, str | list | dict) and not is_empty(value)

    if not fields.find(_REJECTED) and fields.nulls.isdisjoint(_REJECTED):
        return False
    # With no other answer, one that lacks either side is still a preference, and is left out.
    if has_answer:
        return holds_answer(_REJECTED)
    return holds_answer(_CHOSEN) or (holds_answer(_REJECTED) and bool(fields.find(_CHOSEN)))


def _list_name(fields: Fields) -> str | None:
    if fields.rest.keys().isdisjoint(_LISTS):
        return None
    for name in _LISTS:
        if value := fields.rest.get(name):
            if isinstance(value, str) and (listed := decoded(value)) is not value:
                value = fields.rest[name] = listed
            # Under the usual names, a list that cannot be read is an error, and not a document.
            is_objects = is_object_list(value)
            is_damaged = isinstance(value, str) and value.lstrip().startswith("[{")
            if _are_messages(value) or (name in MESSAGE_LISTS and (is_objects or is_damaged)):
                return name
    return None


def _are_messages(value: Any) -> bool:
    """A message, or a list that opens with one."""
    value = decoded(value)
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    names = Fields(first).rest.keys()
    has_content = names & {"content", "value", "text", "parts", "tool_calls", "function_call"}
    return bool(has_content and names & set(ROLE_FIELDS))


def _side(value: Any, role: str, unread: Unread) -> list[Turn]:
    """A prompt or an answer, which is text or messages."""
    return _turns(value, unread) if _are_messages(value) else [plain_turn(role, value)]


def _turns(listed: Any, unread: Unread) -> list[Turn]:
    """A list of messages, or of exchanges."""
    listed = decoded(listed)
    turns: list[Turn] = []
    if isinstance(listed, str):
        raise Malformed(
            Phrase(
                "has a list that is not valid JSON: {listed!r:.60}. Save it as JSON", listed=listed
            )
        )
    for item in listed if isinstance(listed, list) else [listed]:
        fields = Fields(item if isinstance(item, dict) else {})
        if isinstance(item, list) and len(item) == 2:
            turns += map(plain_turn, ("user", "assistant"), item)
        elif fields.find(ROLE_FIELDS):
            turns.append(read_turn(fields, unread))
        elif fields.find(_ANSWERS):
            turns += _exchange(fields, unread, is_alone=len(listed) == 1)
        else:
            shown = shorten(repr(item)[:200], 80, placeholder=" …")
            raise Malformed(
                Phrase(
                    "is incomplete: {shown} is no message. Each needs a 'role' and its 'content', "
                    "or an 'input' and its 'output'. If these are no conversations, name their "
                    "text with --field, or two of their fields with --pairs FILE --columns A,B",
                    shown=shown,
                )
            )
    return turns


def _exchange(fields: Fields, unread: Unread, is_alone: bool) -> list[Turn]:
    """XTuner's {"system": ..., "input": ..., "output": ...}."""
    asked = _with_system(fields, _prompt(fields, unread))
    answered, is_learned = _answer(fields, unread), is_learned_by(fields)
    unread += [(name_field(name, "messages"), value) for name, value in fields.rest.items()]
    if is_alone and is_learned and not any(turn.message["content"] for turn in asked):
        return [plain_turn("pretrain", turn.message["content"]) for turn in answered]
    return asked + [Turn(turn.message, turn.is_learned and is_learned) for turn in answered]


def _prompt(fields: Fields, unread: Unread) -> list[Turn]:
    """All that comes before the answer. An input follows its instruction after a blank line."""
    history = fields.take("history")
    earlier = [] if is_empty(history) else _turns(history, unread)
    name = fields.find(_QUESTIONS)
    question = fields.take(name) if name else None
    if _are_messages(question):
        return earlier + [Turn(x.message, False) for x in _turns(question, unread)]
    details = (*_DETAILS, "question", "query") if name == "instruction" else _DETAILS
    given = [fields.take(detail) for detail in details if detail in fields.rest]
    parts = dict.fromkeys(map(as_text, [question, *given]))
    return [*earlier, plain_turn("user", "\n\n".join(filter(None, parts)))]


def _answer(fields: Fields, unread: Unread) -> list[Turn]:
    turns = _side(fields.take(*_ANSWERS), "assistant", unread)
    if "reasoning_content" not in turns[0].message and (
        thought := fields.take("reasoning_content")
    ):
        turns[0].message["reasoning_content"] = as_text(thought)
    return turns


def _with_system(fields: Fields, turns: list[Turn]) -> list[Turn]:
    """A system message among the turns wins, and leaves the field unread."""
    if turns and turns[0].message["role"] == "system":
        return turns
    system = as_text(fields.take(*_SYSTEMS))
    return [plain_turn("system", system), *turns] if system else turns


def _variables(fields: Fields) -> dict[str, Any]:
    """What the template reads beside the messages. A field of another form stays unread."""
    variables: dict[str, Any] = {}
    for name in filter(fields.rest.__contains__, _VARIABLES):
        if not (value := decoded(fields.rest[name])):
            continue
        if name == "chat_template_kwargs":
            if isinstance(value, dict) and not value.keys() & {"messages", "add_generation_prompt"}:
                variables |= {key: x for key, x in value.items() if x is not None}
                del fields.rest[name]
            continue
        items = [decoded(item) for item in value] if isinstance(value, list) else [value]
        if all(isinstance(item, dict) for item in items):
            del fields.rest[name]
            if name == "documents":
                variables[name] = items
            else:
                variables["tools"] = variables.get("tools", []) + read_tools(items)
    return variables


def _conversation(
    turns: list[Turn], variables: dict[str, Any], place: str, unread: Unread
) -> Conversation:
    unscored = set()
    for index, (message, is_learned) in enumerate(turns):
        if message["role"] == "pretrain":
            raise Malformed(
                Phrase("has running text among its messages. Give that a record of its own")
            )
        if message["role"] != "assistant":
            continue
        if (shorter := without_end(message["content"])) is not None:
            unread.append((SPELLED_END, message["content"][len(shorter) :]))
            message["content"] = shorter
        if not is_learned or _is_silent(message):
            unscored.add(index)
    return Conversation([turn.message for turn in turns], variables, frozenset(unscored), place)


def _answered(conversation: Conversation) -> Conversation:
    if not conversation.answers:
        raise LeftOut(NO_ANSWER)
    return conversation


def _is_silent(message: Message) -> bool:
    """An empty answer is a gap in the data, and would teach the model to say nothing."""
    return not message["content"].strip() and message.keys() <= {"role", "content", "name"}


def _preference(fields: Fields, prompt: list[Turn], place: str, unread: Unread) -> Preference:
    if fields.find(_CHOSEN) or not prompt:
        chosen = _side(fields.take(*_CHOSEN) or fields.take(*_ANSWERS), "assistant", unread)
    else:  # the conversation ends with the answer that is preferred
        prompt, chosen = prompt[:-1], prompt[-1:]
    sides = [chosen, _side(fields.take(*_REJECTED), "assistant", unread)]
    if len(chosen) > 1 and chosen[0].message["role"] != "assistant":
        # Each side repeats the prompt, so any other copy of it is not needed.
        unread += [
            (Phrase("messages beside 'chosen'"), [x.message for x in prompt if x not in chosen])
        ]
        prompt, sides = _shared_opening(sides)
    elif not prompt and fields.find(_QUESTIONS):
        prompt = _prompt(fields, unread)
    elif not prompt:
        prompt, sides = _shared_text([side[0].message["content"] for side in sides])
    prompt = [Turn(turn.message, False) for turn in _with_system(fields, prompt)]
    if not any(turn.message["content"] for turn in prompt):
        raise LeftOut(Phrase("preference records with no prompt"))
    variables = _variables(fields)
    both = (_conversation(prompt + side, variables, place, unread) for side in sides)
    return Preference(*map(_answered, both))


def _shared_opening(sides: list[list[Turn]]) -> tuple[list[Turn], list[list[Turn]]]:
    chosen, rejected = sides
    if rejected[0].message["role"] == "assistant":  # it has the answer alone
        return chosen[:-1], [chosen[-1:], rejected]
    n_shared = 0
    while n_shared < min(map(len, sides)) - 1 and chosen[n_shared] == rejected[n_shared]:
        n_shared += 1
    return chosen[:n_shared], [side[n_shared:] for side in sides]


def _shared_text(texts: list[str]) -> tuple[list[Turn], list[list[Turn]]]:
    """With no prompt given, it is what both texts open with, in whole turns or whole words."""
    if all(map(_SPEAKER.match, texts)):
        return _shared_opening([_transcript(text) for text in texts])
    shared = commonprefix(texts)  # noqa: RUF071
    prompt = shared.rpartition(" ")[0] or shared
    answers = [[plain_turn("assistant", text[len(prompt) :])] for text in texts]
    return [plain_turn("user", prompt)], answers


def _transcript(text: str) -> list[Turn]:
    _, *parts = _SPEAKER.split(text)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return list(map(plain_turn, roles, parts[1::2]))
