"""A tokenizer as GGUF holds it. llama.cpp has its own code for each way of splitting words."""

import json
import re
from typing import Any

import gguf

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.notes import note_once
from glassformer.text.bpe import WORD_PATTERN
from glassformer.text.tokenizer import Tokenizer

_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
_O200K = "|".join(
    [
        *(_CASED % counts + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for counts in (("*", "+"), ("+", "*"))),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
# The steps that split words -> llama.cpp's name for them.
_SPLITTERS = {
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
    (WORD_PATTERN,): "qwen2",
    (WORD_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    (_O200K,): "gpt-4o",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, n_rows: int) -> None:
    """`n_rows` is the size of the model's embedding, to which the vocabulary is padded."""
    description = json.loads(tokenizer.backend.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise UserError(f"GGUF export needs a BPE tokenizer, not {model['type']}. Try --to hf.")
    tokens = [tokenizer.backend.id_to_token(i) or f"[PAD{i}]" for i in range(n_rows)]
    kinds = [_kind(token, model) for token in tokens]
    for added in description["added_tokens"]:
        # llama.cpp would print an added token's "▁" as it is, and not as a space.
        is_spaces = model["byte_fallback"] and "▁" in added["content"] and not added["special"]
        if added["id"] < n_rows and not is_spaces:
            control = added["special"]
            kinds[added["id"]] = gguf.TokenType.CONTROL if control else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if model["byte_fallback"]:
        _add_sentence_piece_rules(writer, tokenizer, model, tokens)
    else:
        _add_byte_level_rules(writer, description)
    _add_roles(writer, tokenizer)


def model_name(name: str, tokenizer: Tokenizer) -> str:
    """llama.cpp drops the spaces after special tokens if the name says Phi-3, and only then."""
    added = tokenizer.backend.get_added_tokens_decoder().values()
    name = re.sub(r"(?i)(phi)-?3", r"\1_3", name)
    if not any(token.rstrip for token in added):
        return name
    if {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= {token.content for token in added}:
        return f"{name} (Phi-3)"  # it looks those four up, and fails without them
    note_once(
        Phrase("llama.cpp keeps the spaces after special tokens, which this tokenizer drops.")
    )
    return name


def _kind(token: str, model: dict[str, Any]) -> gguf.TokenType:
    if token not in model["vocab"]:
        return gguf.TokenType.UNUSED
    is_byte = model["byte_fallback"] and _BYTE.fullmatch(token)
    return gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL


def _add_byte_level_rules(writer: gguf.GGUFWriter, description: dict[str, Any]) -> None:
    splitter = _SPLITTERS.get(_steps(description["pre_tokenizer"] or {"type": "none"}))
    if splitter is None:
        raise UserError("GGUF export does not know this tokenizer's pre_tokenizer. Try --to hf.")
    if description["normalizer"] not in (None, {"type": "NFC"}):
        raise UserError("GGUF cannot express this tokenizer's normalizer. Try --to hf.")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    # llama.cpp insists on at least one merge. No text has this one's halves.
    merges = [" ".join(pair) for pair in description["model"]["merges"]] or ["<no> <merges>"]
    writer.add_token_merges(merges)


def _steps(step: dict[str, Any]) -> tuple[str, ...]:
    match step:
        case {"type": "Sequence", "pretokenizers": inner}:
            return tuple(name for part in inner for name in _steps(part))
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}:
            return ("gpt-2",) if use_regex else ()
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
        case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return (pattern,)  # which is the same, as each known pattern leaves no text unmatched
    return ("unknown",)


def _add_sentence_piece_rules(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, model: dict[str, Any], tokens: list[str]
) -> None:
    """As Llama 2, Phi-3 and Gemma have. llama.cpp first makes the token that scores highest."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    writer.add_add_space_prefix(tokens[tokenizer.encode("a")[0]].startswith("▁"))


def _add_roles(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_eos_token_id(tokenizer.end_id)
    adders = writer.add_eot_token_id, writer.add_eom_token_id
    for add, index in zip(adders, reversed(tokenizer.end_ids[1:]), strict=False):
        add(index)
    framed = tokenizer.encode_all(["a"], framed=True)[0]
    writer.add_add_bos_token(framed[0] == tokenizer.start_id)
    writer.add_add_eos_token(framed[-1] == tokenizer.end_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.named_templates or tokenizer.chat_template)
