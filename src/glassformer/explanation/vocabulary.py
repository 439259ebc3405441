"""Names for tokens, and a vocabulary for a model that has none."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from glassformer.errors import UserError
from glassformer.text.tokenizer import Tokenizer

PAD, END, START = range(3)
_RESERVED = {PAD: "<pad>", END: "<end>", START: "<start>"}
MASK = "[MASK]"
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters
_WORD = re.compile(rf"{re.escape(MASK)}|[^\W{_UNSPACED}]+|\S")
_BROKEN = "\ufffd"
_MAX_NAME = 40


class Words:
    """Gives each new word the next id, for as long as the model has ids to give."""

    def __init__(self, size: int) -> None:
        if size <= len(_RESERVED):
            raise UserError(
                "A vocabulary of {size} leaves no ids for words. Raise vocab_size.", size=size
            )
        self.size = size
        self.ids = {name: index for index, name in _RESERVED.items()}

    def encode(self, text: str) -> tuple[list[int], int]:
        """The ids of as many words as fit, and the number of words."""
        words, ids = _WORD.findall(text), []
        for word in words:
            if word not in self.ids and len(self.ids) == self.size:
                break
            ids.append(self.ids.setdefault(word, len(self.ids)))
        return ids, len(words)

    def assign(self, text: str, ids: Sequence[int]) -> None:
        self.ids |= zip(text.split(), ids, strict=True)

    def names(self, ids: Sequence[int]) -> list[str]:
        words = {index: word for word, index in self.ids.items()}
        return [_visible(words.get(index, ""), index) for index in ids]


def mask_token(tokenizer: Tokenizer) -> str:
    """What this tokenizer calls the [MASK] that users write."""
    return (tokenizer.named_tokens or {}).get("mask_token", MASK)


def lone_names(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    def name(piece: str, index: int) -> str:
        # SentencePiece's decoders drop the space that a text opens with, and so a lone token's.
        if (token := tokenizer.backend.id_to_token(index) or "").startswith("▁"):
            return _spelled_out(token.replace("▁", " "))
        if _BROKEN in piece:
            return name_of_bytes(tokenizer.bytes_of(index))
        return _visible(piece, index)

    return list(map(name, tokenizer.pieces(ids), ids))


def running_names(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Names for the tokens of a text. Those that share one character are 猫₁, 猫₂ and so on."""
    names, pieces, start = lone_names(tokenizer, ids), tokenizer.pieces(ids), 0
    while start < len(ids):
        ends = range(start + 2, min(start + 6, len(ids)) + 1) if _BROKEN in pieces[start] else ()
        end = next((end for end in ends if _BROKEN not in tokenizer.decode(ids[start:end])), None)
        if end:
            whole = _visible(tokenizer.decode(ids[start:end]), ids[start])
            names[start:end] = [whole + digit for digit in "₁₂₃₄₅₆"[: end - start]]
        start = end or start + 1
    return names


def name_of_model(given: str) -> str:
    """A page gets passed on, so it names a local folder without saying where that is."""
    if not os.path.exists(path := os.path.expanduser(given)):  # noqa: PTH110, PTH111
        base, plus, adapter = given.partition(" + ")
        return name_of_model(base) + plus + name_of_model(adapter) if plus else given
    found = Path(os.path.abspath(path))  # noqa: PTH100 (which, unlike `resolve`, keeps a link's name)
    if cached := re.search(r"/models--([^/]+)/snapshots/", found.as_posix()):
        return cached[1].replace("--", "/")
    return found.parent.name if found.name == "config.json" else found.name


def name_of_bytes(content: bytes) -> str:
    """Bytes that are only a part of a character are in hex: <E78C>."""

    def in_hex(run: re.Match[str]) -> str:
        return f"<{run[0].encode(errors='surrogateescape').hex().upper()}>"

    text = re.sub("[\udc80-\udcff]+", in_hex, content.decode(errors="surrogateescape"))
    return "·" if text == " " else _spelled_out(text)


def _visible(piece: str, index: int) -> str:
    """A token with no text goes by its id."""
    return _spelled_out(piece) if piece else f"#{index}"


def _spelled_out(piece: str) -> str:
    """With its spaces and control codes to be seen."""
    name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in piece)
    name = re.sub(r"^ (?=\S)", "·", name).replace(" ", "␣")  # a dot, before a word, is quieter
    return name if len(name) <= _MAX_NAME else name[: _MAX_NAME - 1] + "…"
