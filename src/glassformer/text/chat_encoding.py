"""Conversations -> their tokens, and which of those belong to an answer."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.answers import Marked, find_answers
from glassformer.text.chat import template_for
from glassformer.text.chat_template import ChatTemplate
from glassformer.text.markup import BREAK, defuse, encode_markup, restore_breaks
from glassformer.text.messages import Conversation
from glassformer.text.templates import render_all, text_or_raise
from glassformer.text.tokenizer import Span, Tokenizer, require_unicode

_GROUP = 64  # conversations that go to the template's process together


class Encoded(NamedTuple):
    """A conversation, ready to be learned."""

    ids: list[int]
    scored: list[bool]  # for each id; none is set if there is nothing to learn
    text: str
    spans: list[Span]  # of the text that is scored
    dropped: Counter[str]  # what the template leaves out, such as {"system messages": 1}

    @property
    def answers(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    @property
    def reasons(self) -> dict[str, int]:
        """What is dropped, in the words of an account."""
        return {
            Phrase("{what} that the chat template does not write", what=x): n
            for x, n in self.dropped.items()
        }


def encode_conversations(
    tokenizer: Tokenizer, conversations: Sequence[Conversation], prompt: bool = False
) -> Iterator[Encoded]:
    """One for each. All that follows an answer's prompt is scored, up to its closing token.

    `prompt` adds the opening of the next answer.
    """
    for start in range(0, len(conversations), _GROUP):
        jobs = [_prepare(tokenizer, x, prompt) for x in conversations[start : start + _GROUP]]
        written = list(_write_all(jobs))
        yield from map(_score, written, encode_markup(tokenizer, [x.text for x in written]))


class _Job(NamedTuple):
    """A conversation on its way through a template."""

    template: ChatTemplate
    conversation: Conversation
    marked: Marked
    renderings: list[dict[str, Any]]  # the variables without marks, and with them
    was_defused: bool


class _Written(NamedTuple):
    text: str
    answers: list[Span]  # those that are learned
    dropped: Counter[str]


def _prepare(tokenizer: Tokenizer, conversation: Conversation, prompt: bool) -> _Job:
    with _naming(conversation):
        template = template_for(tokenizer, conversation.variables)
        given = [template.suit(conversation.messages), conversation.variables]
    messages, variables = defused = defuse(given, template.specials)
    marked = Marked(messages)
    renderings = [template.variables(x, prompt, variables) for x in (messages, marked.messages)]
    return _Job(template, conversation, marked, renderings, defused != given)


def _write_all(jobs: Iterable[_Job]) -> Iterator[_Written]:
    for source, group in groupby(jobs, lambda job: job.template.source):
        alike = list(group)
        texts = render_all(source, [variables for job in alike for variables in job.renderings])
        for job, text, marked_text in zip(alike, texts[::2], texts[1::2], strict=True):
            with _naming(job.conversation):
                written = _find_answers(job, text_or_raise(text), text_or_raise(marked_text))
            yield written


def _find_answers(job: _Job, text: str, marked_text: str) -> _Written:
    require_unicode(text)
    if job.was_defused:
        text, marked_text = restore_breaks(text), restore_breaks(marked_text)
    answers, dropped = find_answers(job.template, job.marked, marked_text, text)
    for what in _dropped_beforehand(job):
        dropped[what] += 1
    unscored = job.conversation.unscored
    spans = [(start, end) for turn, start, end in answers if start < end and turn not in unscored]
    return _Written(text, spans, dropped)


def _score(written: _Written, tokens: tuple[list[int], list[Span]]) -> Encoded:
    text, (ids, spans) = written.text, tokens
    scored, places = [False] * len(ids), []
    for start, end in written.answers:
        first = bisect_right(spans, start, key=itemgetter(1))
        last = bisect_left(spans, end, key=itemgetter(0))
        scored[first:last] = [True] * (last - first)
        places.append((start - text.count(BREAK, 0, start), end - text.count(BREAK, 0, end)))
    return Encoded(ids, scored, text.replace(BREAK, ""), places, written.dropped)


@contextmanager
def _naming(conversation: Conversation) -> Iterator[None]:
    """An error says which record the template has refused."""
    try:
        yield
    except UserError as error:
        if not conversation.place:
            raise
        raise UserError(f"{conversation.place}: {error}") from None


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
