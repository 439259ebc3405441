"""glassformer chat"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from glassformer.cli import decoding
from glassformer.cli.options import Device, Edit, Encoding, Json, Lang, Model, print_json
from glassformer.decode.defaults import BATCH
from glassformer.phrases import Phrase
from glassformer.render.terminal import show_note

if TYPE_CHECKING:
    from glassformer.api.answers import Answer
    from glassformer.api.chat import Chat
    from glassformer.text.account import Account
    from glassformer.text.questions import Question


def command(
    model: Model,
    file: Annotated[
        Path | None,
        typer.Option(help="Conversations to answer, as JSON Lines; - is standard input."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="Instructions that open the chat.")] = None,
    max_tokens: decoding.MaxTokens = None,
    temperature: decoding.Temperature = None,
    top_k: decoding.TopK = None,
    top_p: decoding.TopP = None,
    min_p: decoding.MinP = None,
    repetition_penalty: decoding.RepetitionPenalty = None,
    stop: decoding.Stop = None,
    seed: decoding.Seed = None,
    logprobs: decoding.Logprobs = None,
    batch: decoding.Batch = BATCH,
    edit: Edit = None,
    quantize: decoding.Quantize = None,
    encoding: Encoding = None,
    device: Device = None,
    lang: Lang = "en",
    as_json: Json = False,
) -> None:
    """Converse with a model, a line for each message, or have it answer a file of conversations."""
    from glassformer.decode.sample import Sampling
    from glassformer.text.account import Account

    decoding.require_json(logprobs, as_json or file is not None)
    stop = decoding.stop_strings(stop)
    sampling, account = Sampling.among(locals()), Account()
    questions = _read_questions(file, system, encoding, account) if file else []

    from glassformer.api.answers import Answers, answer_all
    from glassformer.api.chat import open_chat
    from glassformer.decode.engines import load_to_decode

    bundle = load_to_decode(model, device, quantize, edit)
    write = (lambda _: None) if as_json else decoding.text_writer()
    if file:
        answers = answer_all(bundle, questions, sampling, batch, quantize, account, show_note)
    else:
        notes: list[str] = []  # shown between answers, never inside one
        conversation = open_chat(bundle, sampling, system, {}, quantize, notes.append)
        answers = _converse(conversation, encoding, write, notes)
    if as_json:
        print_json(Answers(list(answers), dict(account.left_out)).to_dict())
        return
    for answer in answers:
        if file:
            write(json.dumps(answer.to_dict(), ensure_ascii=False) + "\n")


def _read_questions(
    file: Path, system: str | None, encoding: str | None, account: "Account"
) -> list["Question"]:
    from glassformer.text import questions

    if str(file) == "-":
        records = questions.records_in_lines(decoding.read_lines(None, encoding), decoding.STDIN)
        found = questions.read_questions(records, decoding.STDIN, account)
    else:
        found = questions.questions_of(file, encoding, account)
    return [questions.with_defaults(question, system, {}) for question in found]


def _converse(
    conversation: "Chat", encoding: str | None, write: Callable[[str], None], notes: list[str]
) -> Iterator["Answer"]:
    from glassformer.text.questions import are_questions

    typed = sys.stdin.isatty()
    if typed:
        notes.append(
            Phrase("Ctrl-C stops an answer, /reset starts again, and /exit or Ctrl-D ends.")
        )
    lines = (line for group in decoding.read_line_groups(None, encoding) for line in group)
    _show_all(notes)
    for number, message in enumerate(map(str.strip, lines)):
        if not number and are_questions([message], decoding.STDIN):
            show_note(
                Phrase("Each line is taken as a message. To answer JSON records, give --file -.")
            )
        if message.lower() in ("/exit", "/quit"):
            return
        if message.lower() == "/reset":
            conversation.reset()
        elif message:
            try:
                with closing(conversation.stream(message)) as pieces:
                    for piece in pieces:
                        write(piece)
            except KeyboardInterrupt:
                if not typed:
                    raise
            write("\n\n" if typed else "\n")
            _show_all(notes)
            if answer := conversation.last_answer:
                yield answer


def _show_all(notes: list[str]) -> None:
    while notes:
        show_note(notes.pop(0))
