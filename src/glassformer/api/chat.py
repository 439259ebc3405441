"""Converse with a model, or have it answer conversations."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from glassformer.api.answers import Answer, Answers, answer_all, answer_of
from glassformer.decode.conversation import ChatSession
from glassformer.decode.defaults import BATCH
from glassformer.decode.engines import load_to_decode
from glassformer.decode.keeper import EngineKeeper
from glassformer.decode.sample import Sampling
from glassformer.edits.apply import Edit
from glassformer.language import in_language, localizing
from glassformer.phrases import LANGUAGE, Language
from glassformer.render.writing import pairs_html
from glassformer.store.bundle import Bundle
from glassformer.text.account import Account
from glassformer.text.files import Notify
from glassformer.text.messages import Conversation
from glassformer.text.questions import Question, questions_of, tool_variables, with_defaults


class Chat(ChatSession):
    """`say` gives an answer whole, and `stream` in pieces. `messages` holds all that was said."""

    lang: Language = "en"

    def say(self, message: str) -> str:
        return "".join(self.stream(message))

    @property
    def last_answer(self) -> Answer | None:
        """With its tokens, and their log-probabilities if those were asked for."""
        question = Question(Conversation(self.messages[:-1], self.variables))
        return answer_of(question, self.last_row) if self.last_row else None

    def _repr_html_(self) -> str:
        return pairs_html([(x["role"], x["content"]) for x in self.messages], self.lang)


@in_language
def chat(
    model: str | Path | Bundle,
    messages: str | Path | Mapping[str, Any] | Iterable[Any] | None = None,
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    logprobs: int | None = None,
    batch: int = BATCH,
    encoding: str | None = None,
    edit: Edit | str | Path | None = None,
    quantize: str | None = None,
    device: str | None = None,
    note: Notify = warnings.warn,
    lang: str | None = None,
) -> Any:
    """Without `messages`, open a `Chat`. With them, return the model's `Answers`.

    They are one conversation, a list of several, or the Path of a file of them. `system` and
    `tools` go to each that has none of its own. A setting that is None is the model's.
    """
    sampling, variables = Sampling.among(locals()), tool_variables(tools)
    note = localizing(note, lang)
    if messages is None:
        bundle = load_to_decode(model, device, quantize, edit)
        return open_chat(bundle, sampling, system, variables, quantize, note, bundle is model)
    account = Account()
    questions = [
        with_defaults(x, system, variables) for x in questions_of(messages, encoding, account)
    ]
    bundle = load_to_decode(model, device, quantize, edit)
    answers = list(answer_all(bundle, questions, sampling, batch, quantize, account, note))
    return Answers(answers, dict(account.left_out))


def open_chat(
    bundle: Bundle,
    sampling: Sampling,
    system: str | None,
    variables: Mapping[str, Any],
    quantize: str | None,
    note: Notify,
    may_change: bool = False,
) -> Chat:
    keeper = EngineKeeper(bundle, quantize, note, sampling.seed, may_change)
    opened = Chat(bundle, keeper.current, sampling, system, note, variables)
    opened.lang = LANGUAGE.get()
    return opened
