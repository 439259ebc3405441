"""What a model's generation settings forbid or force, with the meanings that transformers gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from glassformer.decode.state import Logits
from glassformer.errors import UserError
from glassformer.phrases import Joined, Phrase
from glassformer.text.files import Notify

if TYPE_CHECKING:
    from glassformer.store.bundle import Bundle

Ids = NDArray[np.int64]

# Settings that nothing here follows, each with the value at which it does nothing.
_UNSUPPORTED = {
    "diversity_penalty": 0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "typical_p": 1,
}


def require(name: str, value: Any, low: float, high: float = inf, whole: bool = False) -> Any:
    """`value`, if it is a number within these bounds."""
    is_number = isinstance(value, Integral if whole else Real)
    if not (is_number and low <= value <= min(high, 1e18)):
        kind = Phrase("a whole number") if whole else Phrase("a number")
        bounds = (
            Phrase("of at least {low:,}", low=low)
            if high == inf
            else Phrase("from {low:,} to {high:,}", low=low, high=high)
        )
        raise UserError(
            "{name} must be {kind} {bounds}, not {value!r:.40}.",
            name=name,
            kind=kind,
            bounds=bounds,
            value=value,
        )
    return value


def first_set(*values: Any) -> Any:
    """The user's choice, else the model's, else the default."""
    return next((value for value in values if value is not None), None)


@dataclass(frozen=True)
class Rules:
    end_ids: tuple[int, ...]
    min_tokens: int = 0  # new ones, before an end is allowed
    max_tokens: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 0
    banned: tuple[tuple[int, ...], ...] = ()  # sequences whose last token may not follow the rest
    banned_first: tuple[int, ...] = ()
    forced_first: tuple[int, ...] = ()
    forced_last: tuple[int, ...] = ()
    renormalize: bool = False  # whether beam search shares out what was forbidden

    @classmethod
    def of(cls, bundle: "Bundle", note: Notify) -> "Rules":
        settings, config = dict(bundle.generation), bundle.model.config
        if ignored := [key for key, off in _UNSUPPORTED.items() if settings.get(key, off) != off]:
            note(
                Phrase(
                    "These generation settings of the model are not applied: {names}.",
                    names=Joined(", ", ignored),
                )
            )
        if not config.has_encoder:  # these two count a prompt, whose length nobody foresaw
            settings |= {"min_length": None, "max_length": None}
        return cls.read(settings, bundle.tokenizer.end_ids, config.vocab_size)

    @classmethod
    def read(
        cls, settings: Mapping[str, Any], end_ids: tuple[int, ...], vocab_size: int
    ) -> "Rules":
        """From the keys of a generation_config.json."""

        def count(key: str) -> int:
            return require(key, settings.get(key) or 0, 0, whole=True)

        def ids(key: str, value: Any) -> tuple[int, ...]:
            listed = value if isinstance(value, list | tuple) else [value] * (value is not None)
            return tuple(require(key, token, 0, vocab_size - 1, whole=True) for token in listed)

        words = settings.get("bad_words_ids")
        banned = [ids("bad_words_ids", w) for w in (words if isinstance(words, list) else [words])]
        banned = [word for word in banned if word and not (len(word) == 1 and word[0] in end_ids)]
        banned += [(token,) for token in ids("suppress_tokens", settings.get("suppress_tokens"))]
        penalty = first_set(settings.get("repetition_penalty"), 1.0)
        return cls(
            end_ids,
            # The lengths without "new" count the token that a decoder starts from.
            min_tokens=count("min_new_tokens") or max(count("min_length") - 1, 0),
            max_tokens=count("max_new_tokens") or max(count("max_length") - 1, 0) or None,
            repetition_penalty=require("repetition_penalty", penalty, 0.01, 100),
            no_repeat_ngram=count("no_repeat_ngram_size"),
            banned=tuple(banned),
            banned_first=ids("begin_suppress_tokens", settings.get("begin_suppress_tokens")),
            forced_first=ids("forced_bos_token_id", settings.get("forced_bos_token_id")),
            forced_last=ids("forced_eos_token_id", settings.get("forced_eos_token_id")),
            renormalize=bool(settings.get("renormalize_logits")),
        )

    @cached_property
    def change_scores(self) -> bool:
        return self != Rules(self.end_ids, max_tokens=self.max_tokens)

    def apply(self, scores: Logits, history: Ids, n_new: int, is_last: NDArray[np.bool_]) -> None:
        """Change scores (rows, V) in place. The history (rows, T) ends with `n_new` new tokens."""
        rows = np.arange(len(scores))[:, None]
        if (penalty := self.repetition_penalty) != 1:
            seen = scores[rows, history]
            scores[rows, history] = np.where(seen < 0, seen * penalty, seen / penalty)
        if 0 < self.no_repeat_ngram <= history.shape[1]:
            grams = sliding_window_view(history, self.no_repeat_ngram, axis=1)  # (rows, G, n)
            row, gram = (grams[:, :, :-1] == grams[:, -1:, 1:]).all(axis=2).nonzero()
            scores[row, grams[row, gram, -1]] = -inf
        for *lead, token in self.banned:
            if (start := history.shape[1] - len(lead)) >= 0:
                scores[(history[:, start:] == lead).all(axis=1), token] = -inf
        if n_new < self.min_tokens:
            scores[:, self.end_ids] = -inf
        n_forced = int(bool(self.forced_first) and history.shape[1] - n_new == 1)
        if n_new == n_forced:
            scores[:, self.banned_first] = -inf
        if n_new < n_forced:
            scores[:] = -inf
            scores[:, self.forced_first] = 0
        if self.forced_last and is_last.any():
            scores[is_last] = -inf
            scores[rows[is_last], self.forced_last] = 0
