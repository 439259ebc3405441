"""A chat template and its habits. It states none of them, so each is learned from examples."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from glassformer.errors import UserError
from glassformer.text.markup import any_of
from glassformer.text.messages import Message
from glassformer.text.templates import render_all, text_or_raise
from glassformer.text.tool_calls import CallForm, recast

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# The examples are made of words that no template writes by itself.
_ASKED, _SAID, _THOUGHT, _RESULT, _NEXT = "Zask", "Zsay", "Zthought", "Zresult", "Znext"
_NAMES, _VALUE, _PURPOSE = ("zfirst", "zsecond"), "Zvalue", "Zpurpose"
_QUESTION = {"role": "user", "content": _ASKED}
_NEXT_QUESTION = {"role": "user", "content": _NEXT}
_ANSWER = {"role": "assistant", "content": _SAID}
_REASONED = {**_ANSWER, "reasoning_content": _THOUGHT}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": ["key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "ztool", "description": _PURPOSE, "parameters": _PARAMETERS},
    }
]
# Stretches of text that a tokenizer is apt to keep whole.
_ATOMS = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\s+|\w+|.")


class Lead(NamedTuple):
    """The prompt for an answer, from the end of the last message's text."""

    # The part that stands before every answer, and then its ever shorter endings, since it begins
    # by closing the last turn, which may be closed in another way.
    headers: list[str]
    rest: str  # the part that some answers lack, such as "<think>"


class CallSupport(NamedTuple):
    form: CallForm  # the one that the template writes best
    n_calls: float  # the most that it writes in a turn
    n_mentions: int  # of each call's name
    writes_arguments: bool


@dataclass
class ChatTemplate:
    source: str
    settings: Mapping[str, Any]  # the special tokens' names, and switches such as enable_thinking
    specials: re.Pattern[str]  # finds the special tokens
    ends: tuple[str, ...]
    has_tools: bool
    _leads: dict[str, Lead] = field(default_factory=dict)
    _support: dict[CallForm, CallSupport] = field(default_factory=dict)

    def variables(
        self, messages: Sequence[Message], prompt: bool, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """What transformers gives a template. `prompt` asks for the opening of the next answer."""
        return {
            "tools": None,
            "documents": None,
            **self.settings,
            **given,
            "messages": [_with_aliases(message) for message in messages],
            "add_generation_prompt": prompt,
        }

    def suit(self, given: Iterable[Mapping[str, Any]]) -> list[Message]:
        """The messages as they are, except where this template would fail or garble them."""
        messages = [{k: v for k, v in message.items() if v is not None} for message in given]
        for message in messages:
            if not isinstance(message.get("role"), str):
                raise UserError(f"This message has no role: {message!r:.80}.")
            if not message.get("tool_calls"):
                message.pop("tool_calls", None)
                message.setdefault("content", "")
        for turn, message in enumerate(messages):
            if "tool_calls" in message:
                later = (messages[index] for index in range(turn + 1, len(messages)))
                results = list(takewhile(lambda result: result["role"] == "tool", later))
                form = self.support(CallForm.of(message, results)).form
                messages[turn : turn + 1 + len(results)] = recast(message, results, form, turn)
        return messages

    def support(self, given: CallForm) -> CallSupport:
        """What becomes of calls that come in this form."""
        if given not in self._support:
            forms = given.alternatives()
            texts = self._render(*([_QUESTION, *_calling(form)[:1]] for form in forms))
            whole = self._render(*([_QUESTION, *_calling(form), _ANSWER] for form in forms))
            best = max(range(len(forms)), key=lambda at: _fidelity(texts[at], whole[at]))
            [two] = self._render([_QUESTION, _calling(forms[best], n_calls=2)[0]])
            n_calls = float("inf") if _NAMES[1] in two else int(_has_call(texts[best]))
            n_mentions = max(1, texts[best].count(_NAMES[0]))
            self._support[given] = CallSupport(
                forms[best], n_calls, n_mentions, _VALUE in texts[best]
            )
        return self._support[given]

    def support_for(self, message: Message) -> CallSupport:
        return self.support(CallForm.of(message, []))

    @cached_property
    def writes_tools(self) -> bool:
        return any(word in self._last_answer for word in ("ztool", _PURPOSE))

    def lead(self, role: str) -> Lead:
        """For an answer that follows a message with this role."""
        role = role if role in ("assistant", "tool") else "user"
        if role not in self._leads:
            before, last = [_QUESTION], _ASKED
            if role == "assistant":
                before, last = [_QUESTION, {**_ANSWER, "content": _RESULT}], _RESULT
            elif role == "tool":
                before, last = [_QUESTION, *self._call], _RESULT
            prompt, openings = self._openings(before, last, _REASONED, self._call[0])
            if role != "user" and not openings:
                return self._leads.setdefault(role, self.lead("user"))
            header = common_start(prompt, *openings)
            endings = [header[atom.start() :] for atom in _ATOMS.finditer(header)]
            self._leads[role] = Lead(endings, prompt[len(header) :])
        return self._leads[role]

    @cached_property
    def closers(self) -> re.Pattern[str]:
        """The tokens that close an answer."""
        specials, ends = self.specials, any_of(self.ends)
        earlier, call, earlier_call = self._render(
            [_QUESTION, _ANSWER, _NEXT_QUESTION],
            [_QUESTION, self._call[0]],
            [_QUESTION, *self._call],
        )
        closers = set(self.ends)
        for tail in (_between(self._last_answer, _SAID), _between(earlier, _SAID, _NEXT)):
            if found := ends.search(tail) or specials.search(tail):
                closers.add(found[0])
        # A call may have special tokens inside it, and a closer of its own.
        tails = _between(call, _VALUE), _between(earlier_call, _VALUE, _RESULT)
        if not any(closer in tail for closer in closers for tail in tails):
            closers.update(specials.findall(tails[0])[-1:])
        return any_of(tuple(closers))

    @cached_property
    def last_closer(self) -> str | None:
        """The token that closes a conversation's last answer."""
        found = self.closers.search(_between(self._last_answer, _SAID))
        return found[0] if found else None

    @cached_property
    def preambles(self) -> list[str]:
        """What may stand between the prompt and a plain answer, less its line breaks."""
        prompt, openings = self._openings([_QUESTION], _ASKED)
        found = {
            self.specials.sub("", opening.removeprefix(prompt))
            for opening in openings
            if opening.startswith(prompt)
        }
        if prompt.rstrip().endswith("<think>"):
            found.add("</think>")
        return sorted((text.replace("\n", "") for text in found if text), key=len, reverse=True)

    def as_trained(self) -> str:
        """The source, changed if need be so that its prompt ends where every answer begins.

        DeepSeek-R1's prompt ends in "<think>", though it writes no answer after one. And a space
        at a prompt's end is a token that training never shows, for there it joins the next word.
        """
        prompt, openings = self._openings([_QUESTION], _ASKED, _REASONED)
        kept = common_start(prompt, *openings).rstrip(" ")
        if kept == prompt:
            return self.source
        ending = "".join(_ATOMS.findall(kept)[-1:]) + prompt[len(kept) :]
        source = self.source.removesuffix("\n")  # as Jinja does at a template's end
        return (
            "{% set whole_text %}\n" + source + "{{ '' }}{% endset %}"
            "{# The prompt ends where the answers began in fine-tuning. #}"
            "{% if add_generation_prompt and "
            f"whole_text.endswith({json.dumps(ending, ensure_ascii=False)}) %}}"
            f"{{{{ whole_text[:{len(kept) - len(prompt)}] }}}}"
            "{% else %}{{ whole_text }}{% endif %}"
        )

    @cached_property
    def _last_answer(self) -> str:
        """The simplest example. A template that refuses even this is of no use."""
        example = self._example([_QUESTION, _ANSWER], prompt=False)
        return text_or_raise(*render_all(self.source, [example]))

    @cached_property
    def _call(self) -> list[Message]:
        return _calling(self.support(CallForm("empty", "object", "fixed")).form)

    def _openings(
        self, before: list[Message], last: str, *others: Message
    ) -> tuple[str, list[str]]:
        """What follows the word `last` in the prompt, and up to a plain answer or the others."""
        examples = [[*before, _ANSWER], [*before, _ANSWER, _NEXT_QUESTION]]
        examples += [[*before, answer] for answer in others]
        words = re.compile("|".join([_SAID, _THOUGHT, _NAMES[0], _VALUE]))
        [prompt] = self._render(before, prompt=True)
        tails = [_between(text, last) for text in self._render(*examples)]
        openings = [tail[: found.start()] for tail in tails if (found := words.search(tail))]
        return _between(prompt, last), openings

    def _render(self, *examples: list[Message], prompt: bool = False) -> list[str]:
        """An example that the template refuses gives no text."""
        texts = render_all(self.source, [self._example(messages, prompt) for messages in examples])
        return [text if isinstance(text, str) else "" for text in texts]

    def _example(self, messages: list[Message], prompt: bool) -> dict[str, Any]:
        return self.variables(messages, prompt, {"tools": _TOOLS} if self.has_tools else {})


def common_start(*texts: str) -> str:
    """Never a part of a tag, of a word or of a run of space."""
    columns = zip(*map(_ATOMS.findall, texts), strict=False)
    return "".join(atoms[0] for atoms in takewhile(lambda atoms: len(set(atoms)) == 1, columns))


def _with_aliases(message: Message) -> Message:
    """Templates differ in their name for the reasoning."""
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _between(text: str, word: str, next_word: str | None = None) -> str:
    tail = text.partition(word)[2]
    return tail.partition(next_word)[0] if next_word else tail


def _calling(form: CallForm, n_calls: int = 1) -> list[Message]:
    """A turn of calls in this form, and a result."""
    arguments = {"key": _VALUE}
    function = {"arguments": json.dumps(arguments) if form.arguments == "string" else arguments}
    calls = [{"type": "function", "function": {"name": x, **function}} for x in _NAMES[:n_calls]]
    result = {"role": "tool", "content": _RESULT}
    if form.ids != "none":
        stem = "call1234" if form.ids == "fixed" else "call_"
        calls = [{"id": f"{stem}{place}", **call} for place, call in enumerate(calls)]
        if form.ids != "some":
            result["tool_call_id"] = f"{stem}0"
    contents = {"text": _THOUGHT, "empty": "", "null": None}
    content = {"content": contents[form.content]} if form.content in contents else {}
    return [{"role": "assistant", **content, "tool_calls": calls}, result]


def _has_call(text: str) -> bool:
    return _NAMES[0] in text or _VALUE in text


def _fidelity(call: str, with_result: str) -> tuple[bool, ...]:
    """How well an example call was written, with the weightiest point first."""
    turn = _between(call, _ASKED)
    return (
        bool(call),
        _has_call(turn),
        bool(with_result),
        _VALUE in turn,
        f'\\"{_VALUE}' not in turn,  # JSON that was quoted again
        f"'key': '{_VALUE}'" not in turn,  # Python's notation, in place of JSON
        "None" not in turn,
    )
