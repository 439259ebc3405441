"""Continue a prompt."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar, overload

from glassformer.decode.defaults import BATCH
from glassformer.decode.engines import JobSize, load_to_decode, open_engine
from glassformer.decode.generate import Completion, Continuation, Decoding, DecodingPlan, start_rows
from glassformer.decode.logprobs import WrittenLogprob
from glassformer.decode.rules import require
from glassformer.decode.sample import Sampling
from glassformer.decode.state import Engine
from glassformer.edits.apply import Edit
from glassformer.language import in_language, localizing
from glassformer.phrases import LANGUAGE, Language
from glassformer.render.writing import continuations_html
from glassformer.store.bundle import Bundle
from glassformer.text.files import Notify

Kind = TypeVar("Kind", bound=Completion)


@dataclass(frozen=True)
class Completions(Sequence[Kind]):
    """One for each prompt. `text`, `token_ids` and `logprobs` are those of the first."""

    completions: list[Kind]
    lang: Language = field(default_factory=LANGUAGE.get, kw_only=True, repr=False, compare=False)

    @property
    def text(self) -> str:
        return self[0].text

    @property
    def token_ids(self) -> list[int]:
        return self[0].token_ids

    @property
    def logprobs(self) -> list[WrittenLogprob] | None:
        return self[0].logprobs

    @overload
    def __getitem__(self, index: int) -> Kind: ...
    @overload
    def __getitem__(self, index: slice) -> list[Kind]: ...
    def __getitem__(self, index: int | slice) -> Kind | list[Kind]:
        return self.completions[index]

    def __len__(self) -> int:
        return len(self.completions)

    def __str__(self) -> str:
        return "\n\n".join(completion.text for completion in self)


@dataclass(frozen=True)
class Generation(Completions[Completion]):
    prompt_tokens_per_second: float
    decode_tokens_per_second: float  # of all prompts together, from the first new token on

    def to_dict(self) -> dict[str, Any]:
        record = asdict(self)
        del record["lang"]
        first = record["completions"][0]
        return {name: first[name] for name in ("text", "token_ids", "logprobs")} | record

    def _repr_html_(self) -> str:
        return continuations_html([(each.prompt, each.text) for each in self], self.lang)


@in_language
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
    logprobs: int | None = None,
    batch: int = BATCH,
    edit: Edit | str | Path | None = None,
    quantize: str | None = None,
    device: str | None = None,
    note: Notify = warnings.warn,
    lang: str | None = None,
) -> Generation:
    """Continue one prompt or several, as given, with no chat template.

    A setting that is None is the model's own. Temperature 0 is greedy. A model with an encoder
    takes the prompt as its source. `edit` changes the model first, as it does for `load`.
    `logprobs` asks for each token's log-probability, and for that many of the likeliest tokens.
    """
    sampling, note = Sampling.among(locals()), localizing(note, lang)
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    return complete(
        load_to_decode(model, device, quantize, edit), prompts, sampling, batch, quantize, note
    )


@in_language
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
    lang: str | None = None,
) -> Iterator[str]:
    """The text that `generate` gives, in pieces as it is written."""
    sampling, note = Sampling.among(locals()), localizing(note, lang)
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
    rows = start_rows(DecodingPlan(bundle, sampling, note), prompts)
    decoding = Decoding(engine_for(bundle, rows, batch, quantize, note, sampling.seed))
    ended = zip(decoding.in_batches(rows, batch), prompts, strict=True)
    return Generation([row.completion(prompt) for row, prompt in ended], *_speeds(decoding, rows))


def complete_in_pieces(
    bundle: Bundle, prompt: str, sampling: Sampling, quantize: str | None, note: Notify
) -> Iterator[str]:
    (row,) = start_rows(DecodingPlan(bundle, sampling, note), [prompt])
    engine = engine_for(bundle, [row], 1, quantize, note, sampling.seed)
    return Decoding(engine, streaming=True).stream(row)


def engine_for(
    bundle: Bundle,
    rows: Sequence[Continuation],
    batch: int,
    quantize: str | None,
    note: Notify,
    seed: int | None,
) -> Engine:
    """The one that suits this much work, if no text ends early."""
    require("batch", batch, 1, whole=True)
    n_steps = sum(row.plan.max_tokens for row in rows[::batch])
    n_tokens = sum(len(row.source or row.prompt) + row.plan.max_tokens for row in rows)
    return open_engine(bundle, quantize, note, JobSize(n_steps, n_tokens), seed)


def _speeds(decoding: Decoding, rows: Sequence[Continuation]) -> tuple[float, float]:
    """Tokens a second, read and written. A row's first token comes of reading its prompt."""
    if not decoding.prompt_seconds:
        return 0.0, 0.0
    n_read = sum(min(len(row.source or row.prompt), decoding.context) for row in rows)
    n_later = sum(len(row.new) - 1 for row in rows)
    written = n_later / decoding.decode_seconds if n_later else len(rows) / decoding.prompt_seconds
    return n_read / decoding.prompt_seconds, written
