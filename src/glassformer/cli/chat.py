"""glassformer chat"""

import sys
from contextlib import closing
from typing import Annotated

import typer

from glassformer.cli import decoding
from glassformer.cli.options import Device, Edit, Encoding, Model
from glassformer.render.terminal import show_note


def command(
    model: Model,
    system: Annotated[str | None, typer.Option(help="Instructions that open the chat.")] = None,
    max_tokens: decoding.MaxTokens = None,
    temperature: decoding.Temperature = None,
    top_k: decoding.TopK = None,
    top_p: decoding.TopP = None,
    min_p: decoding.MinP = None,
    repetition_penalty: decoding.RepetitionPenalty = None,
    stop: decoding.Stop = None,
    seed: decoding.Seed = None,
    edit: Edit = None,
    quantize: decoding.Quantize = None,
    encoding: Encoding = None,
    device: Device = None,
) -> None:
    """Converse with a model. Each line, typed or piped, is one message."""
    from glassformer.api.chat import chat

    notes: list[str] = []  # shown between answers, never inside one
    conversation = chat(
        model,
        system=system,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop=decoding.stop_strings(stop),
        seed=seed,
        edit=edit,
        quantize=quantize,
        device=device,
        note=notes.append,
    )
    typed, write = sys.stdin.isatty(), decoding.text_writer()
    if typed:
        notes.append("Ctrl-C stops an answer, /reset starts again, and /exit or Ctrl-D ends.")
    _show_all(notes)
    for line in (line for group in decoding.read_line_groups(None, encoding) for line in group):
        message = line.strip()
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


def _show_all(notes: list[str]) -> None:
    while notes:
        show_note(notes.pop(0))
