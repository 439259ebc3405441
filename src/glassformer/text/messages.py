"""A conversation, in the form that chat templates read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# A "role" and its "content", and perhaps "reasoning_content", "tool_calls" and the like.
Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as "tools"
    unscored: frozenset[int] = frozenset()  # the answers that are read but not learned, by index
