"""A tokenizer's chat template: the prompts that it writes, and what it puts before an answer."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from glassformer.text.chat_template import ChatTemplate
from glassformer.text.markup import any_of, defuse, encode_markup, restore_breaks
from glassformer.text.templates import render_all, text_or_raise
from glassformer.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]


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


def render_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    add_generation_prompt: bool = True,
    variables: Mapping[str, Any] = {},
) -> str:
    """The conversation as one text. The generation prompt is the opening of the next answer."""
    template = template_for(tokenizer, variables)
    given = template.variables(template.suit(messages), add_generation_prompt, variables)
    return text_or_raise(*render_all(template.source, [given]))


def encode_chat(
    tokenizer: Tokenizer, messages: Messages, variables: Mapping[str, Any] = {}
) -> list[int]:
    """What the model reads before its next answer. Special tokens' names in messages stay text."""
    defused = defuse(given := [messages, variables], any_of(tuple(tokenizer.special_ids)))
    text = render_chat(tokenizer, defused[0], variables=defused[1])
    [(ids, _)] = encode_markup(tokenizer, [text if defused == given else restore_breaks(text)])
    return ids


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With a chat template, and with the token that closes that template's answers as an end."""
    template = template_for(tokenizer, {})
    closer = tokenizer.special_ids.get(template.last_closer or "", tokenizer.end_id)
    end_ids = tuple(dict.fromkeys([*tokenizer.end_ids, closer]))
    return replace(tokenizer, chat_template=template.source, end_ids=end_ids)


def for_training(tokenizer: Tokenizer) -> Tokenizer:
    """For chat, and with templates that will prompt the model just as it was trained."""
    tokenizer = for_chat(tokenizer)
    with_tools = tokenizer.tool_template and template_for(tokenizer, {"tools": []}).as_trained()
    source = template_for(tokenizer, {}).as_trained()
    return replace(tokenizer, chat_template=source, tool_template=with_tools)


def bare_answer(tokenizer: Tokenizer, text: str) -> str:
    return "".join(without_preamble(tokenizer, [text]))


def may_be_preamble(tokenizer: Tokenizer, text: str) -> bool:
    """Whether it is too early to tell how much of an answer's start `bare_answer` will drop."""
    preambles = template_for(tokenizer, {}).preambles
    return any(preamble.startswith(text.replace("\n", "")) for preamble in preambles)


def without_preamble(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[str]:
    """An answer as it arrives, less what the template puts before it: an empty think block, say."""
    preambles, pieces, held = template_for(tokenizer, {}).preambles, iter(pieces), ""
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


def template_for(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> ChatTemplate:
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
