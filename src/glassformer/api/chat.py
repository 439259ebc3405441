"""Converse with a model."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from glassformer.decode.conversation import ChatSession
from glassformer.decode.engines import load_to_decode
from glassformer.decode.keeper import EngineKeeper
from glassformer.decode.sample import Sampling
from glassformer.edits.apply import Edit
from glassformer.render.writing import pairs_html
from glassformer.store.bundle import Bundle
from glassformer.text.files import Notify


class Chat(ChatSession):
    """`say` gives an answer whole, and `stream` in pieces. `messages` holds all that was said."""

    def say(self, message: str) -> str:
        return "".join(self.stream(message))

    def _repr_html_(self) -> str:
        return pairs_html([(message["role"], message["content"]) for message in self.messages])


def chat(
    model: str | Path | Bundle,
    *,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    edit: Edit | str | Path | None = None,
    quantize: str | None = None,
    device: str | None = None,
    note: Notify = warnings.warn,
) -> Chat:
    """Open a conversation, in the model's chat template. A setting that is None is the model's."""
    sampling = Sampling.among(locals())
    bundle = load_to_decode(model, device, quantize, edit)
    return Chat(bundle, EngineKeeper(bundle, quantize, note, seed).current, sampling, system, note)
