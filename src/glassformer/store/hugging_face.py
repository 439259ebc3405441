"""A Hugging Face folder's tokenizer and decoding defaults, which are spread over several files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.families.describe import text_model
from glassformer.store.files import read_bytes, read_json
from glassformer.store.generation import read_generation
from glassformer.store.locate import Location
from glassformer.store.vocabulary import read_vocabulary, text_of
from glassformer.text.source_lengths import SourceLengths, read_source_lengths
from glassformer.text.tokenizer import Tokenizer

_USUAL_ENDS = ("</s>", "<|endoftext|>", "[SEP]")
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def read_companions(location: Location, config: ModelConfig) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the decoding defaults."""
    settings = _optional_json(location, "tokenizer_config.json")
    decoding = _optional_json(location, "generation_config.json") or location.values
    backend, pieces = read_vocabulary(location, settings)
    template, tool_template = _read_templates(location, settings)
    if template and "added_tokens_decoder" not in settings:  # as in older folders
        settings |= _optional_json(location, "special_tokens_map.json")

    configs = {**text_model(location.values), **location.values, **decoding}

    def stated(role: str) -> list[int]:
        value = configs.get(f"{role}_token_id")
        ids = value if isinstance(value, list) else [value]
        return [index for index in ids if type(index) is int and 0 <= index < config.vocab_size]

    def named(*names: Any) -> list[int]:
        names = tuple(map(text_of, names))
        ids = (backend.token_to_id(x) for x in names if isinstance(x, str) and x.isprintable())
        return [index for index in ids if index is not None]

    # A template closes its answers with the tokenizer's end token, which the configs often omit.
    own_end = named(settings.get("eos_token") or settings.get("sep_token"))
    end_ids = (own_end if template else []) + stated("eos") or own_end or named(*_USUAL_ENDS)[:1]
    if not end_ids:
        raise UserError(f"{location.name} names no end token. Set eos_token_id in its config.json.")
    if config.has_encoder:
        start_ids = stated("decoder_start") or stated("bos") or stated("pad")
    else:
        opening = (settings.get("cls_token"), "[CLS]") if config.encoder_only else ()
        start_ids = named(*opening, settings.get("bos_token")) or stated("bos")
    start_id = (start_ids or end_ids)[0]
    # The published Marian models were trained on single sentences.
    is_marian = location.reading().family.model_type == "marian"
    lengths = read_source_lengths(settings, SourceLengths() if is_marian else None)
    ends = tuple(dict.fromkeys(end_ids))
    tokenizer = Tokenizer(backend, start_id, ends, template, pieces, lengths, tool_template)
    if template:
        tokenizer = replace(tokenizer, named_tokens=_named_tokens(settings, tokenizer))
    return tokenizer, read_generation(decoding)


def _optional_json(location: Location, name: str) -> dict[str, Any]:
    path = location.file(name)
    return read_json(path) if path else {}


def _read_templates(location: Location, settings: Mapping[str, Any]) -> list[str | None]:
    """The usual template, and the one for conversations with tools."""
    if usual := location.file("chat_template.jinja"):
        paths = usual, location.file("additional_chat_templates/tool_use.jinja")
        return [read_bytes(x).decode("utf-8-sig", errors="replace") if x else None for x in paths]
    stated = settings.get("chat_template")
    if isinstance(stated, list):
        stated = {str(x.get("name")): x.get("template") for x in stated if isinstance(x, dict)}
    by_name = stated if isinstance(stated, dict) else {"default": stated}
    templates = [by_name.get("default"), by_name.get("tool_use")]
    if not all(isinstance(template, str | None) for template in templates):
        raise UserError(f"The chat_template of {location.name} must be text.")
    return templates


def _named_tokens(settings: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, str]:
    """Such as "pad_token". One that is null is left out: a template finds it undefined."""
    stated = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        stated |= extra
    if settings.get("tokenizer_class") not in _PLAIN_CLASSES:  # the others have these by default
        name = tokenizer.backend.id_to_token
        usual = {"bos_token": name(tokenizer.start_id), "eos_token": name(tokenizer.end_id)}
        stated = usual | stated
    texts = {key: text_of(value) for key, value in stated.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}
