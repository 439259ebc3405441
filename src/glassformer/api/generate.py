"""Continue a prompt."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from glassformer.decode.defaults import BATCH
from glassformer.decode.engines import JobSize, load_to_decode, open_engine
from glassformer.decode.generate import Continuation, Decoding, DecodingPlan, Ending, start_rows
from glassformer.decode.rules import require
from glassformer.decode.sample import Sampling
from glassformer.edits.apply import Edit
from glassformer.render.writing import continuations_html
from glassformer.store.bundle import Bundle
from glassformer.text.files import Notify


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # the new text only
    token_ids: list[int]  # the new tokens only, with the end token if one came
    ending: Ending


@dataclass(frozen=True)
class Generation(Sequence[Completion]):
    """One completion for each prompt. `text` and `token_ids` are those of the first."""

    completions: list[Completion]
    prompt_tokens_per_second: float
    decode_tokens_per_second: float  # of all prompts together, from the first new token on

    @property
    def text(self) -> str:
        return self[0].text

    @property
    def token_ids(self) -> list[int]:
        return self[0].token_ids

    @overload
    def __getitem__(self, index: int) -> Completion: ...
    @overload
    def __getitem__(self, index: slice) -> list[Completion]: ...
    def __getitem__(self, index: int | slice) -> Completion | list[Completion]:
        return self.completions[index]

    def __len__(self) -> int:
        return len(self.completions)

    def __str__(self) -> str:
        return "\n\n".join(completion.text for completion in self)

    def _repr_html_(self) -> str:
        return continuations_html([(completion.prompt, completion.text) for completion in self])


def generate(
    model: str | Path | Bundle,
    prompt: str | Sequence[str] = "",
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    ignore_eos: bool = False,
    batch: int = BATCH,
    edit: Edit | str | Path | None = None,
    quantize: str | None = None,
    device: str | None = None,
    note: Notify = warnings.warn,
) -> Generation:
    """Continue one prompt or several, as given, with no chat template.

    A setting that is None is the model's own. Temperature 0 is greedy. A model with an encoder
    takes the prompt as its source. `edit` changes the model first, as it does for `load`.
    """
    sampling = Sampling.among(locals())
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    return complete(
        load_to_decode(model, device, quantize, edit), prompts, sampling, batch, quantize, note
    )


def stream(
    model: str | Path | Bundle,
    prompt: str = "",
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    ignore_eos: bool = False,
    edit: Edit | str | Path | None = None,
    quantize: str | None = None,
    device: str | None = None,
    note: Notify = warnings.warn,
) -> Iterator[str]:
    """The text that `generate` gives, in pieces as it is written."""
    sampling = Sampling.among(locals())
    return complete_in_pieces(
        load_to_decode(model, device, quantize, edit), prompt, sampling, quantize, note
    )


def complete(
    bundle: Bundle,
    prompts: Sequence[str],
    sampling: Sampling,
    batch: int,
    quantize: str | None,
    note: Notify,
) -> Generation:
    require("batch", batch, 1, whole=True)
    plan = DecodingPlan(bundle, sampling, note)
    rows = start_rows(plan, prompts)
    decoding = Decoding(open_engine(bundle, quantize, note, _size(rows, batch), sampling.seed))
    by_length = sorted(rows, key=lambda row: len(row.source or row.prompt))
    for start in range(0, len(rows), batch):
        for _ in decoding.run(by_length[start : start + batch]):
            pass
    completions = [
        Completion(prompt, row.text, row.new, row.ending or "length")
        for prompt, row in zip(prompts, rows, strict=True)
    ]
    return Generation(completions, *_speeds(decoding, rows))


def complete_in_pieces(
    bundle: Bundle, prompt: str, sampling: Sampling, quantize: str | None, note: Notify
) -> Iterator[str]:
    plan = DecodingPlan(bundle, sampling, note)
    (row,) = start_rows(plan, [prompt])
    engine = open_engine(bundle, quantize, note, _size([row], 1), sampling.seed)
    return Decoding(engine, streaming=True).stream(row)


def _size(rows: Sequence[Continuation], batch: int) -> JobSize:
    """If no text ends early."""
    n_steps = sum(row.plan.max_tokens for row in rows[::batch])
    return JobSize(
        n_steps, sum(len(row.source or row.prompt) + row.plan.max_tokens for row in rows)
    )


def _speeds(decoding: Decoding, rows: Sequence[Continuation]) -> tuple[float, float]:
    """Tokens a second, read and written. A row's first token comes of reading its prompt."""
    if not decoding.prompt_seconds:
        return 0.0, 0.0
    n_read = sum(min(len(row.source or row.prompt), decoding.context) for row in rows)
    n_later = sum(len(row.new) - 1 for row in rows)
    written = n_later / decoding.decode_seconds if n_later else len(rows) / decoding.prompt_seconds
    return n_read / decoding.prompt_seconds, written
