"""A conversation -> the text and tokens that a chat model reads."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

from glassformer.errors import UserError
from glassformer.text.messages import Conversation
from glassformer.text.templates import render_template
from glassformer.text.tokenizer import Tokenizer, cannot_encode

Messages = Sequence[Mapping[str, str]]  # each with a "role" and a "content"
Span = tuple[int, int]  # of characters

# For a model without one. Its labels are plain text, so that it suits any vocabulary.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

# Unicode keeps these noncharacters for a program's own use. They pass through a template, to break
# up a special token's name in a message, and to show where each answer has gone.
_BREAK, _OPEN, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKS = re.compile(f"[{_BREAK}{_OPEN}{_CLOSE}]")


class Encoded(NamedTuple):
    """A conversation, ready to be learned."""

    ids: list[int]
    scored: list[bool]  # for each id; none is set if there is nothing to learn
    text: str
    answers: list[str]  # the scored parts of the text, in order
    dropped: Counter[str]  # what the template leaves out, such as {"system messages": 1}


class RefusedConversation(UserError):
    """The template cannot write the conversation that has this index among those given."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def render_chat(
    tokenizer: Tokenizer, messages: Messages, add_generation_prompt: bool = True
) -> str:
    """The conversation as one text. The generation prompt is the opening of the next answer."""
    variables = {
        "messages": [dict(message) for message in messages],
        "add_generation_prompt": add_generation_prompt,
        "bos_token": tokenizer.backend.id_to_token(tokenizer.start_id) or "",
        "eos_token": tokenizer.backend.id_to_token(tokenizer.end_id) or "",
        "tools": None,
        "documents": None,
    }
    return render_template(tokenizer.chat_template or _default_template(tokenizer), variables)


def encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """What the model reads before its next answer. Special tokens' names in messages stay text."""
    return _encode(tokenizer, render_chat(tokenizer, _defuse(tokenizer, messages)))[0]


def encode_conversation(tokenizer: Tokenizer, conversation: Conversation) -> Encoded:
    return encode_conversations(tokenizer, [conversation])[0]


def encode_conversations(
    tokenizer: Tokenizer, conversations: Sequence[Conversation]
) -> list[Encoded]:
    """One for each conversation. Each answer is scored, with the token that closes it."""
    encoded = []
    for index, conversation in enumerate(conversations):
        try:
            encoded.append(_encode_one(tokenizer, conversation))
        except UserError as error:
            raise RefusedConversation(str(error), index) from error
    return encoded


def _encode_one(tokenizer: Tokenizer, conversation: Conversation) -> Encoded:
    messages = _defuse(tokenizer, conversation.messages)
    text, answers = _render_with_answers(tokenizer, messages)
    ids, spans = _encode(tokenizer, text)
    scored = [False] * len(ids)
    closing = {*tokenizer.special_ids.values(), *tokenizer.end_ids}
    index = 0
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    parts = []
    for turn, (start, end) in zip(turns, answers, strict=True):
        if turn in conversation.unscored:
            continue
        while index < len(ids) and spans[index][1] <= start:
            index += 1
        while index < len(ids) and not text[end : spans[index][1]].strip():
            scored[index], index = True, index + 1  # the answer, and any space after it
        if index < len(ids) and (ids[index] in closing or spans[index][0] < end):
            scored[index], index = True, index + 1
        parts.append(text[start : spans[index - 1][1]].replace(_BREAK, ""))
    return Encoded(ids, scored, text.replace(_BREAK, ""), parts, Counter())


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With a chat template, and with the token that closes that template's answers as an end."""
    tokenizer = replace(
        tokenizer, chat_template=tokenizer.chat_template or _default_template(tokenizer)
    )
    example = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    ids, scored, *_ = encode_conversation(tokenizer, Conversation(example))
    answer = [index for index, is_scored in zip(ids, scored, strict=True) if is_scored]
    closing = [index for index in answer[-1:] if index in tokenizer.special_ids.values()]
    return replace(tokenizer, end_ids=tuple(dict.fromkeys([*tokenizer.end_ids, *closing])))


def _default_template(tokenizer: Tokenizer) -> str:
    wants_start = tokenizer.encode_all([""], framed=True)[0][:1] == [tokenizer.start_id]
    return "{{ bos_token }}" * wants_start + DEFAULT_TEMPLATE


def _names(tokenizer: Tokenizer) -> str:
    """A pattern for the special tokens' names."""
    longest_first = sorted(tokenizer.special_ids, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _defuse(tokenizer: Tokenizer, messages: Messages) -> Messages:
    name_start = re.compile(f"(?={_names(tokenizer)})(.)", re.DOTALL)

    def defuse(text: object) -> str:
        if not isinstance(text, str):
            raise UserError(f"A message's role and content must be text, not {text!r:.80}.")
        return name_start.sub(rf"\1{_BREAK}", _MARKS.sub("\ufffd", text))

    return [
        {**message, "role": defuse(message.get("role")), "content": defuse(message.get("content"))}
        for message in messages
    ]


def _render_with_answers(tokenizer: Tokenizer, messages: Messages) -> tuple[str, list[Span]]:
    marked, turns = [dict(message) for message in messages], []
    for turn, message in enumerate(marked):
        if message["role"] == "assistant":
            # Inside any space at the edges, which many templates trim.
            content = message["content"]
            core = content.strip()
            message["content"] = content.replace(core, _OPEN + core + _CLOSE, 1)
            turns.append(turn)
    *stretches, rest = render_chat(tokenizer, marked, add_generation_prompt=False).split(_CLOSE)
    if len(stretches) != len(turns):
        raise UserError("The model's chat template does not write each answer exactly once.")
    text, answers = "", []
    for turn, stretch in zip(turns, stretches, strict=True):
        start = len(text) + stretch.find(_OPEN)
        text += stretch.replace(_OPEN, "")
        if _OPEN not in stretch:  # the template has rewritten the answer's beginning
            start = len(commonprefix([text, render_chat(tokenizer, messages[:turn])]))  # noqa: RUF071
        answers.append((start, len(text)))
    return text + rest, answers


def _encode(tokenizer: Tokenizer, text: str) -> tuple[list[int], list[Span]]:
    """Ids, and where each lies in `text`."""
    if _BREAK not in text:
        return _encode_plain(tokenizer, text, markup=True)
    ids, spans, start = [], [], 0
    for part in filter(None, re.split(f"({_names(tokenizer)})", text)):
        places = [start + at for at, letter in enumerate(part + " ") if letter != _BREAK]
        is_name = part in tokenizer.special_ids
        part_ids, part_spans = _encode_plain(tokenizer, part.replace(_BREAK, ""), markup=is_name)
        ids += part_ids
        spans += [(places[left], places[right]) for left, right in part_spans]
        start += len(part)
    return ids, spans


def _encode_plain(tokenizer: Tokenizer, text: str, markup: bool) -> tuple[list[int], list[Span]]:
    tokenizer.backend.encode_special_tokens = not markup
    try:
        encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    except Exception as error:
        raise cannot_encode(error) from error
    return encoding.ids, encoding.offsets
