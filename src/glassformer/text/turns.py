"""One turn, however a data set spells it -> a message in the form that transformers documents."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from glassformer.phrases import Phrase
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
    without_nulls,
)
from glassformer.text.messages import Message

ROLE_FIELDS = ("role", "from")
WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")
_NEEDS_MEDIA = Phrase("records that need images, audio, video or files")

_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt ai bot model bard bing",
    "call": "function_call tool_call",  # the assistant, with its call as the content
    "tool": "tool function observation ipython function_response tool_response",
    "pretrain": "pretrain",  # XTuner's, for running text
}
ROLES = {name: role for role, names in _SPELLINGS.items() for name in names.split()}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA = re.compile("(input_)?(image|audio|video|file)(_url|_file)?")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
_TAGGED_CALL = re.compile("<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)


class Turn(NamedTuple):
    message: Message
    is_learned: bool = True  # if it is the assistant's


def plain_turn(role: str, content: Any) -> Turn:
    return Turn({"role": role, "content": as_text(content)})


def read_turn(fields: Fields, unread: Unread) -> Turn:
    refuse_media(fields)
    spelled = as_text(fields.take(*ROLE_FIELDS)).strip()
    if not (role := ROLES.get(spelled.lower())):
        raise Malformed(
            Phrase(
                "has the unknown role {spelled!r:.40}. Rename it to system, user, assistant or "
                "tool",
                spelled=spelled,
            )
        )
    message: Message = {"role": "assistant" if role == "call" else role}
    content = fields.take("content", "value", "text", "parts", "refusal")
    if content is None and role == "user":
        raise Malformed(
            Phrase("is incomplete: a message of the user's has no 'content'. Add its text")
        )
    if role == "call":
        message |= _written_calls(content, unread)
    elif _are_parts(content, role):
        message |= _joined(content if isinstance(content, list) else [content], unread)
    else:
        message["content"] = as_text(content)
    for name in ("name", "tool_call_id"):
        if text := as_text(fields.take(name)):
            message[name] = text
    if message["role"] == "assistant":
        _add_thought_and_calls(message, fields, unread)
    is_learned = is_learned_by(fields)
    unread += fields.unread("messages")
    return Turn(message, is_learned)


def refuse_media(fields: Fields) -> None:
    if not is_empty(fields.take(*MEDIA_FIELDS)):
        raise LeftOut(_NEEDS_MEDIA)


def read_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """LLaMA-Factory and OpenAI's older `functions` give a function without its wrapper."""
    return [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in without_nulls(tools, but=("default", "const"))
    ]


def is_learned_by(fields: Fields) -> bool:
    is_learned = True
    for name in fields.rest.keys() & {*WEIGHTS, "label", "masked"}:
        if is_empty(value := fields.rest[name]):
            continue
        is_learned &= is_off(value) == (name == "masked")
        if is_off(value) or is_on(value):
            del fields.rest[name]  # any other weight is learned in full, so it counts as unread
    return is_learned


def _add_thought_and_calls(message: Message, fields: Fields, unread: Unread) -> None:
    for names in (("reasoning_content", "reasoning"), ("thinking",), ("tool_plan",)):
        if names[0] not in message and (thought := as_text(fields.take(*names))):
            message[names[0]] = thought
    if not is_empty(calls := fields.take("tool_calls", "function_call")):
        message["tool_calls"] = message.get("tool_calls", []) + _calls(calls, unread)


def _are_parts(content: Any, role: str) -> bool:
    """Any other list or object is JSON that a model writes or a tool returns."""
    parts = content if isinstance(content, list) else [content]
    objects = [part for part in parts if isinstance(part, dict)]
    kinds = [str(part["type"]) for part in objects if "type" in part]
    if role == "tool" or isinstance(content, dict):
        known = [kind for kind in kinds if kind in _TEXT_PARTS or _MEDIA.fullmatch(kind)]
        return 0 < len(known) == len(objects)
    return bool(kinds) or any(part.keys() & {"text", *MEDIA_FIELDS} for part in objects)


def _joined(parts: list[Any], unread: Unread) -> Message:
    """Content such as [{"type": "text", "text": "Hi"}], which few templates could read."""
    texts, thoughts, calls = [], [], []
    for part in parts:
        fields = Fields(part if isinstance(part, dict) else {"text": part})
        kind = as_text(fields.take("type")) or "text"
        refuse_media(fields)
        if _MEDIA.fullmatch(kind):
            raise LeftOut(_NEEDS_MEDIA)
        if kind in _TEXT_PARTS:
            texts.append(as_text(fields.take("text", "value", "content", "refusal")))
        elif kind in ("reasoning", "thinking"):
            thoughts.append(as_text(fields.take("text", "value", kind)))
        elif kind == "tool_call":
            calls += _calls(fields.take("value", kind), unread)
        else:
            raise Malformed(
                Phrase("has content of the unknown type {kind!r:.40}. Give it as 'text'", kind=kind)
            )
        unread += fields.unread("content")
    more = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    return {"content": "\n".join(texts)} | {name: value for name, value in more.items() if value}


def _written_calls(content: Any, unread: Unread) -> Message:
    """LLaMA-Factory's calls: JSON, perhaps after a thought, perhaps between tags."""
    said, written = "", [content]
    if isinstance(content, str) and isinstance(decoded(content), str):
        if written := _TAGGED_CALL.findall(content):
            said = _TAGGED_CALL.sub("", content).strip()
        else:
            thought, closing, rest = content.rpartition("</think>")
            said, written = thought + closing, [rest]
    calls = [call for text in written for call in _calls(text, unread)]
    return {"content": as_text(said), "tool_calls": calls}


def _calls(given: Any, unread: Unread) -> list[dict[str, Any]]:
    given = decoded(given)
    return [_call(call, unread) for call in (given if isinstance(given, list) else [given])]


def _call(given: Any, unread: Unread) -> dict[str, Any]:
    outer = Fields(given if isinstance(given, dict) else {})
    wrapped = outer.take("function")
    inner = Fields(wrapped) if isinstance(wrapped, dict) else outer
    if not (name := as_text(inner.take("name"))):
        raise Malformed(
            Phrase(
                "has a tool call that cannot be read: {given!r:.80}. Give it as JSON, with a "
                "'name' and 'arguments'",
                given=given,
            )
        )
    # OpenAI keeps arguments in a string, which templates would quote a second time.
    arguments = inner.take("arguments", "parameters", "args") or {}
    if isinstance(arguments, str) and arguments.startswith('"{'):  # some are quoted twice already
        with suppress(ValueError):
            arguments = json.loads(arguments)
    arguments = decoded(arguments)
    call = {"id": call_id} if (call_id := as_text(outer.take("id"))) else {}
    outer.take("type")
    outer.rest |= inner.rest
    unread += outer.unread("tool calls")
    return call | {"type": "function", "function": {"name": name, "arguments": arguments}}
