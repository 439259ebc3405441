"""One record, in any of the `shapes` -> a conversation or a preference."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import commonprefix
from textwrap import shorten
from typing import Any

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.fields import (
    Fields,
    LeftOut,
    Malformed,
    Unread,
    as_text,
    decoded,
    is_empty,
    is_off,
    is_on,
)
from glassformer.text.messages import (
    SPELLED_END,
    Conversation,
    Message,
    Place,
    Preference,
    without_end,
)
from glassformer.text.shapes import (
    ANSWERS,
    CHOSEN,
    DETAILS,
    QUESTIONS,
    REJECTED,
    SYSTEMS,
    VARIABLES,
    Shape,
    are_messages,
    list_name,
    shape_of,
)
from glassformer.text.turns import (
    ROLE_FIELDS,
    WEIGHTS,
    Turn,
    is_learned_by,
    plain_turn,
    read_tools,
    read_turn,
    refuse_media,
)

_SPEAKER = re.compile("\n\n(Human|Assistant): ?")  # Anthropic's transcripts


def read_record(
    fields: Fields, shape: Shape, place: Place | str, unread: Unread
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
    listed = list_name(fields)
    turns = _turns(fields.take(listed), unread) if listed else []
    if turns and all(turn.message["role"] == "pretrain" for turn in turns):
        return "\n".join(turn.message["content"] for turn in turns)
    if shape == "preference":
        return _preference(fields, turns, place, unread)
    if not listed:
        turns = _prompt(fields, unread) + _answer(fields, unread)
    elif turns[-1].message["role"] != "assistant" and fields.find(ANSWERS):
        turns = [Turn(turn.message, False) for turn in turns] + _answer(fields, unread)
    return _answered(_conversation(_with_system(fields, turns), _variables(fields), place, unread))


def read_question(fields: Fields, place: Place, unread: Unread) -> Conversation:
    """A record for a model to answer, which need not have an answer of its own."""
    is_preference = shape_of(fields) == "preference"
    refuse_media(fields)
    listed = list_name(fields)
    turns = _turns(fields.take(listed), unread) if listed else []
    if is_preference:
        return _preference(fields, turns, place, unread).chosen
    if not (turns or fields.find(QUESTIONS)):
        raise LeftOut(Phrase("records with no 'messages' and no 'prompt'"))
    turns = turns or _prompt(fields, unread)
    if turns[-1].message["role"] != "assistant" and fields.find(ANSWERS):
        turns += _answer(fields, unread)
    return _conversation(_with_system(fields, turns), _variables(fields), place, unread)


@contextmanager
def reading(place: Place, account: Account) -> Iterator[None]:
    """A record that cannot be read is named, and one that is left out is counted."""
    try:
        yield
    except Malformed as error:
        raise UserError("{place} {fault}.", place=place, fault=error) from None
    except RecursionError:
        raise UserError(f"{place} is nested too deeply. Flatten or remove it.") from None
    except LeftOut as reason:
        account.leave_out(str(reason))


def _side(value: Any, role: str, unread: Unread) -> list[Turn]:
    """A prompt or an answer, which is text or messages."""
    return _turns(value, unread) if are_messages(value) else [plain_turn(role, value)]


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
        elif fields.find(ANSWERS):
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
    unread += fields.unread("messages")
    if is_alone and is_learned and not any(turn.message["content"] for turn in asked):
        return [plain_turn("pretrain", turn.message["content"]) for turn in answered]
    return asked + [Turn(turn.message, turn.is_learned and is_learned) for turn in answered]


def _prompt(fields: Fields, unread: Unread) -> list[Turn]:
    """All that comes before the answer. An input follows its instruction after a blank line."""
    history = fields.take("history")
    earlier = [] if is_empty(history) else _turns(history, unread)
    name = fields.find(QUESTIONS)
    question = fields.take(name) if name else None
    if are_messages(question):
        return earlier + [Turn(x.message, False) for x in _turns(question, unread)]
    details = (*DETAILS, "question", "query") if name == "instruction" else DETAILS
    given = [fields.take(detail) for detail in details if detail in fields.rest]
    parts = dict.fromkeys(map(as_text, [question, *given]))
    return [*earlier, plain_turn("user", "\n\n".join(filter(None, parts)))]


def _answer(fields: Fields, unread: Unread) -> list[Turn]:
    turns = _side(fields.take(*ANSWERS), "assistant", unread)
    first = turns[0].message
    if "reasoning_content" not in first and (thought := fields.take("reasoning_content")):
        first["reasoning_content"] = as_text(thought)
    return turns


def _with_system(fields: Fields, turns: list[Turn]) -> list[Turn]:
    """A system message among the turns wins, and leaves the field unread."""
    if turns and turns[0].message["role"] == "system":
        return turns
    system = as_text(fields.take(*SYSTEMS))
    return [plain_turn("system", system), *turns] if system else turns


def _variables(fields: Fields) -> dict[str, Any]:
    """What the template reads beside the messages. A field of another form stays unread."""
    variables: dict[str, Any] = {}
    for name in filter(fields.rest.__contains__, VARIABLES):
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
    turns: list[Turn], variables: dict[str, Any], place: Place | str, unread: Unread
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
        raise LeftOut(Phrase("conversations with no answer to learn"))
    return conversation


def _is_silent(message: Message) -> bool:
    """An empty answer is a gap in the data, and would teach the model to say nothing."""
    return not message["content"].strip() and message.keys() <= {"role", "content", "name"}


def _preference(
    fields: Fields, prompt: list[Turn], place: Place | str, unread: Unread
) -> Preference:
    if fields.find(CHOSEN) or not prompt:
        chosen = _side(fields.take(*CHOSEN) or fields.take(*ANSWERS), "assistant", unread)
    else:  # the conversation ends with the answer that is preferred
        prompt, chosen = prompt[:-1], prompt[-1:]
    sides = [chosen, _side(fields.take(*REJECTED), "assistant", unread)]
    if len(chosen) > 1 and chosen[0].message["role"] != "assistant":
        # Each side repeats the prompt, so any other copy of it is not needed.
        others = [turn.message for turn in prompt if turn not in chosen]
        unread.append((Phrase("messages beside 'chosen'"), others))
        prompt, sides = _shared_opening(sides)
    elif not prompt and fields.find(QUESTIONS):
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
