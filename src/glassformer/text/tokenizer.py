"""Text <-> token ids."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tokenizers

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.sentence_pieces import SentencePieces
from glassformer.text.source_lengths import SourceLengths

Span = tuple[int, int]  # of characters

# In a byte-level vocabulary, a printable byte is its own character. The others follow from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTES = {chr(x): x for x in _PRINTABLE} | {chr(0x100 + n): x for n, x in enumerate(_OTHERS)}


@dataclass(frozen=True)
class Tokenizer:
    """A vocabulary, and what its special tokens mean to the model."""

    backend: tokenizers.Tokenizer
    start_id: int  # what a decoder reads before the first token of a text or a translation
    end_ids: tuple[int, ...]  # any of these ends a text; training writes the first
    chat_template: str | None = None
    sentence_pieces: SentencePieces | None = None  # if set, these encode and `backend` decodes
    source_lengths: SourceLengths | None = None  # in training, where that is known
    tool_template: str | None = None  # takes the chat template's place when there are tools
    # What templates know as "bos_token", "pad_token" and so on. None means the start and the end.
    named_tokens: Mapping[str, str] | None = field(default=None, compare=False)

    @property
    def vocab_size(self) -> int:
        return self.backend.get_vocab_size()

    @property
    def end_id(self) -> int:
        return self.end_ids[0]

    @property
    def named_templates(self) -> list[dict[str, str]]:
        """The templates as other programs list them, if there is one for tools."""
        if not self.tool_template:
            return []
        by_name = {"default": self.chat_template, "tool_use": self.tool_template}
        return [{"name": name, "template": text} for name, text in by_name.items() if text]

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """By name, the tokens that stand for no text."""
        added = self.backend.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(
        self, texts: Sequence[str], *, framed: bool = False, markup: bool = False
    ) -> list[list[int]]:
        """Encode many texts, on all cores.

        `framed` adds the tokens that the model expects around an input. A special token's name is
        plain text unless `markup` is set, as it is for the output of a chat template.
        """
        if self.sentence_pieces:
            return self.sentence_pieces.target.encode(texts, [self.end_id] if framed else [])
        return [x.ids for x in self._run(self.backend.encode_batch_fast, texts, framed, markup)]

    def encode_with_spans(
        self, texts: Sequence[str], markup: bool
    ) -> list[tuple[list[int], list[Span]]]:
        """Each text's ids, and where they lie in it."""
        return [
            (x.ids, x.offsets) for x in self._run(self.backend.encode_batch, texts, False, markup)
        ]

    def _run(
        self, encode: Callable[..., Any], texts: Sequence[str], framed: bool, markup: bool
    ) -> list[tokenizers.Encoding]:
        self.backend.encode_special_tokens = not markup
        try:
            return encode(list(texts), add_special_tokens=framed)
        except Exception as error:  # the library has no narrower kind
            raise _cannot_encode(error) from error

    def encode_prompt(self, text: str) -> list[int]:
        """What a decoder reads to continue `text`: the ids that transformers would give it."""
        return self.encode_all([text], framed=True, markup=True)[0] or [self.start_id]

    def encode_sources(self, texts: Sequence[str], *, markup: bool = False) -> list[list[int]]:
        """What an encoder reads for each text."""
        if self.sentence_pieces:
            return self.sentence_pieces.source.encode(texts, [self.end_id])
        return self.encode_all(texts, framed=True, markup=markup)

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """What a translator should write after `start_id` for each text, its end token included."""
        rows = self.encode_all(texts, framed=True)
        return [row if row and row[-1] in self.end_ids else [*row, self.end_id] for row in rows]

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens give no text, nor do the ids that only pad a model's vocabulary."""
        return self.backend.decode(list(ids), skip_special_tokens=True)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's own text, for display. Part of a character shows as "�"."""
        return self.backend.decode_batch([[index] for index in ids], skip_special_tokens=False)

    def bytes_of(self, index: int) -> bytes:
        """What a token adds to a text, in UTF-8. A special token gives its name."""
        # Some decoders drop the space that a text opens with, so another token goes first.
        lead, decode = self._letter, self.backend.decode
        text = decode([*lead, index], skip_special_tokens=False).removeprefix(decode(lead))
        if "�" not in text:
            return text.encode()
        name = self.backend.id_to_token(index) or ""
        if found := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(found[1])
        return bytes(map(_BYTES.__getitem__, name)) if set(name) <= _BYTES.keys() else text.encode()

    @cached_property
    def _letter(self) -> list[int]:
        return self.encode("a")


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise _cannot_encode(error) from None


def _cannot_encode(error: Exception) -> UserError:
    invalid = isinstance(error, TypeError | UnicodeError)
    cause = Phrase("it is not valid Unicode. Save or type it as UTF-8") if invalid else error
    return UserError("The tokenizer cannot encode this text: {cause}.", cause=cause)
