"""Marian's way to encode: a SentencePiece model for each language, and a table of ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from glassformer.errors import UserError

UNKNOWN = "<unk>"
LANGUAGE_CODE = re.compile(r"(>>.*?<<)?(.*)", re.DOTALL)  # as in ">>fra<< Hello"


@dataclass(frozen=True)
class Splitter:
    model: bytes  # the content of a .spm file
    vocabulary: dict[str, int]

    @cached_property
    def processor(self) -> Any:
        try:
            from sentencepiece import SentencePieceProcessor
        except ImportError:
            raise UserError(
                "This model's tokenizer needs SentencePiece: pip install sentencepiece."
            ) from None
        try:
            processor = SentencePieceProcessor()
            processor.LoadFromSerializedProto(self.model)
        except (RuntimeError, OSError, ValueError) as error:
            raise UserError(f"The model's .spm file is damaged: {error}") from None
        return processor

    def encode(self, texts: Sequence[str], ending: list[int]) -> list[list[int]]:
        parts = [LANGUAGE_CODE.findall(text)[0] for text in texts]
        rows = self.processor.encode([rest for _, rest in parts], out_type=str) if parts else []
        unknown = self.vocabulary[UNKNOWN]
        return [
            [self.vocabulary.get(piece, unknown) for piece in (code, *pieces) if piece] + ending
            for (code, _), pieces in zip(parts, rows, strict=True)
        ]


class SentencePieces(NamedTuple):
    source: Splitter
    target: Splitter
