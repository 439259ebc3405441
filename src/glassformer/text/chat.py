"""A conversation -> the text and tokens that a chat model reads."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.answers import Marked, find_answers
from glassformer.text.chat_template import ChatTemplate
from glassformer.text.markup import BREAK, any_of, defuse, encode_markup, restore_breaks
from glassformer.text.messages import Conversation
from glassformer.text.templates import render_all
from glassformer.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

_GROUP = 64  # conversations that go to the template's process together
_HELD = 2_000  # conversations whose tokens are in memory together

# For a model without one. Its labels are plain text, so that it suits any vocabulary.
DEFAULT_TEMPLATE = (
    "{% if tools %}{{ 'Tools:\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
    "{% endif %}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}"
    "{% if message['reasoning_content'] %}"
    "{{ '<think>\\n' }}{{ message['reasoning_content'] }}{{ '\\n</think>\\n' }}"
    "{% endif %}"
    "{% if message['content'] %}{{ message['content'] }}{% endif %}"
    "{% if message['tool_calls'] %}{% for call in message['tool_calls'] %}"
    "{% set function = call['function'] or call %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    '<tool_call>{"name": {{ function[\'name\'] | tojson }}, "arguments": '
    "{% if function['arguments'] is string %}{{ function['arguments'] or '{}' }}"
    "{% else %}{{ (function['arguments'] or {}) | tojson }}{% endif %}"
    "}</tool_call>"
    "{% endfor %}{% endif %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


class Encoded(NamedTuple):
    """A conversation, ready to be learned."""

    ids: list[int]
    scored: list[bool]  # for each id; none is set if there is nothing to learn
    text: str
    answers: list[str]  # the scored parts of the text, in order
    dropped: Counter[str]  # what the template leaves out, such as {"system messages": 1}
    spans: list[tuple[int, int]]  # where each of the answers lies in the text

    @property
    def reasons(self) -> dict[str, int]:
        """What is dropped, in the words of an account."""
        return {
            Phrase("{what} that the chat template does not write", what=x): n
            for x, n in self.dropped.items()
        }


class RefusedConversation(UserError):
    """The template cannot write the conversation that has this index among those given."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def render_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    add_generation_prompt: bool = True,
    variables: Mapping[str, Any] = {},
) -> str:
    """The conversation as one text. The generation prompt is the opening of the next answer."""
    template = _template(tokenizer, variables)
    given = template.variables(template.suit(messages), add_generation_prompt, variables)
    return _text(*render_all(template.source, [given]))


def encode_chat(
    tokenizer: Tokenizer, messages: Messages, variables: Mapping[str, Any] = {}
) -> list[int]:
    """What the model reads before its next answer. Special tokens' names in messages stay text."""
    defused = defuse(given := [messages, variables], any_of(tuple(tokenizer.special_ids)))
    text = render_chat(tokenizer, defused[0], variables=defused[1])
    return encode_markup(tokenizer, text if defused == given else restore_breaks(text))[0]


def encode_conversation(tokenizer: Tokenizer, conversation: Conversation) -> Encoded:
    return encode_conversations(tokenizer, [conversation])[0]


def encode_conversations(
    tokenizer: Tokenizer, conversations: Sequence[Conversation], prompt: bool = False
) -> list[Encoded]:
    """One for each. All that follows an answer's prompt is scored, up to its closing token.

    `prompt` adds the opening of the next answer.
    """
    encoded: list[Encoded] = []
    try:
        for start in range(0, len(conversations), _GROUP):
            for one in _encode_group(tokenizer, conversations[start : start + _GROUP], prompt):
                encoded.append(one)
    except RefusedConversation as error:
        raise RefusedConversation(str(error), len(encoded) + error.index) from error
    except UserError as error:
        raise RefusedConversation(str(error), len(encoded)) from error
    return encoded


def encode_named(
    tokenizer: Tokenizer, conversations: Sequence[Conversation], prompt: bool = False
) -> Iterator[Encoded]:
    """An error names the record that the template refuses."""
    for start in range(0, len(conversations), _HELD):
        group = conversations[start : start + _HELD]
        try:
            yield from encode_conversations(tokenizer, group, prompt)
        except RefusedConversation as error:
            raise UserError(f"{group[error.index].place or 'A pair'}: {error}") from None


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With a chat template, and with the token that closes that template's answers as an end."""
    template = _template(tokenizer, {})
    closer = tokenizer.special_ids.get(template.last_closer or "", tokenizer.end_id)
    end_ids = tuple(dict.fromkeys([*tokenizer.end_ids, closer]))
    return replace(tokenizer, chat_template=template.source, end_ids=end_ids)


def for_training(tokenizer: Tokenizer) -> Tokenizer:
    """For chat, and with templates that will prompt the model just as it was trained."""
    tokenizer = for_chat(tokenizer)
    with_tools = tokenizer.tool_template and _template(tokenizer, {"tools": []}).as_trained()
    source = _template(tokenizer, {}).as_trained()
    return replace(tokenizer, chat_template=source, tool_template=with_tools)


def bare_answer(tokenizer: Tokenizer, text: str) -> str:
    return "".join(without_preamble(tokenizer, [text]))


def may_be_preamble(tokenizer: Tokenizer, text: str) -> bool:
    """Whether it is too early to tell how much of an answer's start `bare_answer` will drop."""
    preambles = _template(tokenizer, {}).preambles
    return any(preamble.startswith(text.replace("\n", "")) for preamble in preambles)


def without_preamble(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[str]:
    """An answer as it arrives, less what the template puts before it: an empty think block, say."""
    preambles, pieces, held = _template(tokenizer, {}).preambles, iter(pieces), ""
    for piece in pieces:
        held += piece
        if not may_be_preamble(tokenizer, held):
            break
    for preamble in preambles:  # with any line breaks in and around it
        if found := re.match("\n*".join(["", *map(re.escape, preamble), ""]), held):
            held = held[found.end() :]
            break
    if held:
        yield held
    yield from pieces


class _Job(NamedTuple):
    """A conversation on its way through a template."""

    template: ChatTemplate
    conversation: Conversation
    marked: Marked
    renderings: list[dict[str, Any]]  # the variables without marks, and with them
    was_defused: bool


def _encode_group(
    tokenizer: Tokenizer, conversations: Sequence[Conversation], prompt: bool
) -> Iterator[Encoded]:
    jobs = []
    for index, conversation in enumerate(conversations):
        try:
            jobs.append(_prepare(tokenizer, conversation, prompt))
        except UserError as error:
            raise RefusedConversation(str(error), index) from error
    for source, group in groupby(jobs, lambda job: job.template.source):
        alike = list(group)
        texts = render_all(source, [variables for job in alike for variables in job.renderings])
        for job, text, marked_text in zip(alike, texts[::2], texts[1::2], strict=True):
            yield _finish(tokenizer, job, _text(text), _text(marked_text))


def _prepare(tokenizer: Tokenizer, conversation: Conversation, prompt: bool) -> _Job:
    template = _template(tokenizer, conversation.variables)
    given = [template.suit(conversation.messages), conversation.variables]
    messages, variables = defused = defuse(given, template.specials)
    marked = Marked(messages)
    renderings = [template.variables(x, prompt, variables) for x in (messages, marked.messages)]
    return _Job(template, conversation, marked, renderings, defused != given)


def _finish(tokenizer: Tokenizer, job: _Job, text: str, marked_text: str) -> Encoded:
    if job.was_defused:
        text, marked_text = restore_breaks(text), restore_breaks(marked_text)
    answers, dropped = find_answers(job.template, job.marked, marked_text, text)
    dropped.update(_dropped_beforehand(job))
    ids, spans = encode_markup(tokenizer, text)
    scored, parts, places = [False] * len(ids), [], []
    for turn, start, end in answers:
        if start < end and turn not in job.conversation.unscored:
            first = bisect_right(spans, start, key=itemgetter(1))
            last = bisect_left(spans, end, key=itemgetter(0))
            scored[first:last] = [True] * (last - first)
            parts.append(text[start:end].replace(BREAK, ""))
            at = start - text.count(BREAK, 0, start)
            places.append((at, at + len(parts[-1])))
    return Encoded(ids, scored, text.replace(BREAK, ""), parts, dropped, places)


def _dropped_beforehand(job: _Job) -> Iterator[str]:
    """The variables that the template does not write, and text that gave way to calls."""
    for name, value in job.conversation.variables.items():
        if value and not isinstance(value, bool):
            is_read = job.template.writes_tools if name == "tools" else name in job.template.source
            if not is_read:
                yield Phrase("lists of tools") if name == "tools" else name
    for given, suited in zip(job.conversation.messages, job.marked.messages, strict=True):
        if given.get("content") and not suited.get("content"):
            yield Phrase("text beside tool calls")


def _text(reply: str | UserError) -> str:
    if isinstance(reply, UserError):
        raise reply
    return reply


def _template(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> ChatTemplate:
    """The template that transformers would choose for a conversation with these variables."""
    has_tools, name = variables.get("tools") is not None, tokenizer.backend.id_to_token
    source = tokenizer.chat_template
    if has_tools and tokenizer.tool_template:
        source = tokenizer.tool_template
    if not source:
        wants_start = tokenizer.encode_all([""], framed=True)[0][:1] == [tokenizer.start_id]
        source = ("{{ bos_token }}" if wants_start else "") + DEFAULT_TEMPLATE
    usual = {"bos_token": name(tokenizer.start_id), "eos_token": name(tokenizer.end_id)}
    tokens = usual if tokenizer.named_tokens is None else tokenizer.named_tokens
    settings: dict[str, Any] = {key: value for key, value in tokens.items() if value}
    switches = {key: value for key, value in variables.items() if isinstance(value, bool)}
    ends = tuple(filter(None, map(name, tokenizer.end_ids)))
    specials = tuple(tokenizer.special_ids)
    return _studied(source, tuple((settings | switches).items()), specials, ends, has_tools)


@lru_cache(maxsize=32)
def _studied(
    source: str,
    settings: tuple[tuple[str, Any], ...],
    specials: tuple[str, ...],
    ends: tuple[str, ...],
    has_tools: bool,
) -> ChatTemplate:
    """Kept, so that its habits are learned once."""
    return ChatTemplate(source, dict(settings), any_of(specials), ends, has_tools)
