"""The forms in which data holds a tool call. Each template can write only some of them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from glassformer.text.messages import Message

_ID_LENGTH = 9  # Mistral's templates accept no other


class CallForm(NamedTuple):
    content: str  # beside the calls: "text", "empty", "absent" or "null"
    arguments: str  # "object", or "string" for its JSON
    ids: str  # "none", "some", "all", or "fixed": all, and of the length that any template accepts

    @classmethod
    def of(cls, message: Message, results: Sequence[Message]) -> "CallForm":
        calls = message["tool_calls"]
        content = "text" if message.get("content") else "empty"
        as_string = any(isinstance(function_of(call).get("arguments"), str) for call in calls)
        given = [call.get("id") for call in calls] + [x.get("tool_call_id") for x in results]
        if all(given):
            ids = "fixed" if all(len(str(one)) == _ID_LENGTH for one in given) else "all"
        else:
            ids = "some" if any(given) else "none"
        return cls(
            content if "content" in message else "absent",
            "string" if as_string else "object",
            ids,
        )

    def alternatives(self) -> list["CallForm"]:
        """This form first, and then the others."""
        contents = dict.fromkeys([self.content, "empty", "absent", "null"])
        arguments = dict.fromkeys([self.arguments, "object", "string"])
        ids = dict.fromkeys([self.ids, "fixed"])
        return [CallForm(*form) for form in product(contents, arguments, ids)]


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """A call's "name" and "arguments"."""
    return call.get("function") or call


def has_arguments(call: Mapping[str, Any]) -> bool:
    return function_of(call).get("arguments") not in (None, "", "{}", {})


def recast(
    message: Message, results: Sequence[Message], form: CallForm, number: int
) -> list[Message]:
    """A turn of calls and its results, in another form. `number` keeps its new ids unique."""
    given = CallForm.of(message, results)
    if form == given:
        return [message, *results]
    calls = [_with_arguments(call, form.arguments) for call in message["tool_calls"]]
    message = {**message, "tool_calls": calls}
    if form.content == "absent":
        message.pop("content", None)
    elif form.content != "text":
        message["content"] = "" if form.content == "empty" else None
    if form.ids == given.ids:
        return [message, *results]
    ids = [f"c{number:05}{place:03}" for place in range(max(len(calls), len(results)))]
    renamed = {call["id"]: new for call, new in zip(calls, ids, strict=False) if call.get("id")}
    message["tool_calls"] = [{**call, "id": new} for call, new in zip(calls, ids, strict=False)]
    return [message] + [
        {**result, "tool_call_id": renamed.get(result.get("tool_call_id"), new)}
        for result, new in zip(results, ids, strict=False)
    ]


def _with_arguments(call: Mapping[str, Any], form: str) -> dict[str, Any]:
    arguments = function_of(call).get("arguments") or {}
    if form == "string" and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif form == "object" and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # what is not JSON stays as it is
            arguments = json.loads(arguments)
    function = {**function_of(call), "arguments": arguments}
    return {**call, "function": function} if "function" in call else function
