"""Where a template has put each answer, and what it has left out.

A conversation is rendered twice: as it is, and with a mark at both edges of each text. The marks
show where each text has gone. An answer reaches out from its own marks, back to the prompt that
opens it and on to the token that closes it.
"""

import re
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from glassformer.phrases import Phrase
from glassformer.text.chat_template import REASONING_KEYS, ChatTemplate, Lead, common_start
from glassformer.text.messages import Message
from glassformer.text.tokenizer import Span
from glassformer.text.tool_calls import function_of, has_arguments

_STAMP = f"@{secrets.randbelow(10**9)}"  # no text holds it, and no filter changes it
_MARK = re.compile(rf"{_STAMP}:(\d+)@")
_TAG = re.compile(r"</?\w+>")
_CLUE = 8  # characters of a template's own text that are enough to know it by
_REASONING = Phrase("reasoning")


class Marked:
    """Messages with marks. Text number n lies between the marks 2n and 2n + 1."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.texts: list[tuple[int, str]] = []  # the turn of each, and what it is
        self.messages = [self._mark_message(turn, x) for turn, x in enumerate(messages)]

    def _mark_message(self, turn: int, message: Message) -> Message:
        message, role, content = dict(message), message["role"], message.get("content")
        thoughts: dict[str, str] = {}  # one that is given under two names is still one
        for key in (*REASONING_KEYS, "tool_plan"):
            if isinstance(thought := message.get(key), str):
                if thought not in thoughts:
                    thoughts[thought] = self._mark(thought, turn, _REASONING)
                message[key] = thoughts[thought]
        if isinstance(content, str):
            marked = ""
            if role == "assistant" and "</think>" in content:
                thought, end, content = content.rpartition("</think>")
                is_empty = thought.strip() == "<think>"
                marked = (thought if is_empty else self._mark(thought, turn, _REASONING)) + end
            message["content"] = marked + self._mark(content, turn, _kind_of(role))
        return message

    def _mark(self, text: str, turn: int, kind: str) -> str:
        """Inside any space and tags at the edges, which templates trim or look for."""
        core = inner = text.strip()
        if not core:
            return text
        start = len(text) - len(text.lstrip())
        if tag := _TAG.match(core):
            inner = core[tag.end() :].lstrip()
        skipped = len(core) - len(inner)
        if inner.endswith(">") and (tag := _TAG.fullmatch(inner, max(0, inner.rfind("<")))):
            inner = inner[: tag.start()].rstrip()
        if inner:
            core, start = inner, start + skipped
        number = 2 * len(self.texts)
        self.texts.append((turn, kind))
        before, after = text[:start], text[start + len(core) :]
        return f"{before}{_STAMP}:{number}@{core}{_STAMP}:{number + 1}@{after}"


@lru_cache
def _kind_of(role: str) -> str:
    """What an account calls the texts of this role."""
    named = {"assistant": Phrase("answers"), "tool": Phrase("tool results")}
    return named.get(role) or Phrase("{role} messages", role=role)


class Answer(NamedTuple):
    turn: int
    start: int
    end: int


def find_answers(
    template: ChatTemplate, marked: Marked, marked_text: str, text: str
) -> tuple[list[Answer], Counter[str]]:
    """The answers in `text` that hold something to learn, and a count of what it lacks."""
    pieces = _MARK.split(marked_text)
    numbers = list(map(int, pieces[1::2]))
    places = _places(pieces[::2], numbers, text)
    own: dict[int, list[int]] = defaultdict(list)  # by turn, its marks' indices in `places`
    for index, number in enumerate(numbers):
        own[marked.texts[number // 2][0]].append(index)
    places += [len(text), 0]  # what lies after the last mark, and before the first
    answers, dropped = [], _dropped_texts(marked, set(numbers))
    has_text = {turn for turn, _ in marked.texts}
    roles = [message["role"] for message in marked.messages]

    passed, closer = -1, (0, 0)  # the last mark and the last closing token that lie behind
    for turn, message in enumerate(marked.messages):
        role, marks = message["role"], own[turn]
        if role == "assistant":
            calls = _written_calls(template, message, dropped)
            # Gemma 4 writes the text beside a call only after the call's result.
            result = own[turn + 1] if calls and roles[turn + 1 : turn + 2] == ["tool"] else []
            late = [mark for mark in marks if result and mark > result[0]]
            marks = marks[: len(marks) - len(late)]
            # The answer lies between the other turns' marks, and covers its own.
            before, after = (marks[0] - 1, marks[-1] + 1) if marks else (passed, passed + 1)
            floor, ceiling = max(closer[0], places[before]), places[after]
            first = places[marks[0]] if marks else ceiling
            lead = template.lead(roles[turn - 1] if turn else "user")
            start = _after_prompt(lead, text, floor, first)
            if calls and not marks and calls[0] not in text[start:ceiling]:
                # DeepSeek-R1 writes no header for a later call, so the one found is not its own.
                first = _find_name(calls[0], text, floor, ceiling) or first
                start = _after_prompt(lead, text, floor, first)
            start = max(start, closer[1])
            closer = _closer(template, calls, text, places[marks[-1]] if marks else start, ceiling)
            if marks or calls or not (turn in has_text or "tool_calls" in message):
                answers.append(Answer(turn, start, closer[1]))
            if late:
                closer = _closer(template, [], text, places[late[-1]], places[late[-1] + 1])
                answers.append(Answer(turn, places[late[0]], closer[1]))
        if marks and role != "system":  # which a template may move
            passed = marks[-1]
    return answers, dropped


def _dropped_texts(marked: Marked, numbers: set[int]) -> Counter[str]:
    dropped: Counter[str] = Counter()
    for index, (turn, kind) in enumerate(marked.texts):
        opens, closes = 2 * index in numbers, 2 * index + 1 in numbers
        if opens and closes:
            continue
        if kind == "answers" and closes:  # cut at the end of a thought, in the template's own tags
            kind = _REASONING
        elif kind == "answers" and "tool_calls" in marked.messages[turn]:
            kind = Phrase("text beside tool calls")
        dropped[kind] += 1
    return dropped


def _written_calls(template: ChatTemplate, message: Message, dropped: Counter[str]) -> list[str]:
    """The calls' names, as often as the template writes each. What it leaves out is counted."""
    if not (calls := message.get("tool_calls")):
        return []
    support = template.support_for(message)
    written = calls[: int(min(len(calls), support.n_calls))]
    if len(written) < len(calls):
        dropped[Phrase("tool calls")] += len(calls) - len(written)
    if not support.writes_arguments:
        dropped.update(Phrase("arguments of tool calls") for call in written if has_arguments(call))
    names = (str(function_of(call).get("name")) for call in written)
    return [name for name in names for _ in range(support.n_mentions)]


def _after_prompt(lead: Lead, text: str, start: int, end: int) -> int:
    for header in lead.headers:
        if (at := text.find(header, start, end)) >= 0:
            start = at + len(header)
            break
    if lead.rest:
        start += len(common_start(lead.rest, text[start : min(end, start + 2 * len(lead.rest))]))
    return start


def _closer(template: ChatTemplate, calls: list[str], text: str, start: int, end: int) -> Span:
    """Where the token lies that closes an answer. With some templates there is none."""
    for name in calls:
        start = _find_name(name, text, start, end) or start
    found = template.closers.search(text, start, end)
    if not found and calls and end == len(text):
        return end, end
    if found := found or template.specials.search(text, start, end):
        return found.span()
    if calls:  # they run up to the line that opens the next turn
        start = max(start, text.rfind("\n", start, len(text[:end].rstrip())))
    return start, start


def _find_name(name: str, text: str, start: int, end: int) -> int | None:
    """Where it ends."""
    at = text.find(name, start, end)
    return at + len(name) if at >= 0 else None


def _places(pieces: list[str], numbers: list[int], text: str) -> list[int]:
    """Where in `text` each mark belongs. The pieces are what lies between the marks.

    They add up to `text`, unless the marks have swayed the template, as when it compares one
    message with another. Then a mark is placed by looking for what follows it.
    """
    places, at = [], 0
    for index, number in enumerate(numbers):
        before, after = pieces[index], pieces[index + 1]
        opens = number % 2 == 0
        if text.startswith(before + after if opens else before, at):
            at += len(before)
        else:
            beyond = "".join(pieces[index + 2 : index + 3])[:_CLUE]
            clues = (after + beyond, after) if opens else (after[:_CLUE],)
            at = next((found for clue in clues if (found := text.find(clue, at)) >= 0), at)
        places.append(at)
    return places
