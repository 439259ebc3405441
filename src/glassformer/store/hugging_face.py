"""A Hugging Face folder's tokenizer and decoding defaults, which are spread over several files."""

from collections.abc import Mapping
from typing import Any

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.store.files import read_bytes, read_json
from glassformer.store.generation import read_generation
from glassformer.store.locate import Location
from glassformer.store.vocabulary import read_vocabulary
from glassformer.text.source_lengths import SourceLengths, read_source_lengths
from glassformer.text.tokenizer import Tokenizer

_USUAL_ENDS = ("</s>", "<|endoftext|>")


def read_companions(location: Location, config: ModelConfig) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the decoding defaults."""
    settings = _optional_json(location, "tokenizer_config.json")
    decoding = _optional_json(location, "generation_config.json") or location.values
    backend, pieces = read_vocabulary(location, settings)
    template = _read_template(location, settings)

    def stated(role: str) -> list[int]:
        value = decoding.get(f"{role}_token_id", location.values.get(f"{role}_token_id"))
        ids = value if isinstance(value, list) else [value]
        return [index for index in ids if type(index) is int and 0 <= index < config.vocab_size]

    def named(*names: Any) -> list[int]:
        names = tuple(name.get("content") if isinstance(name, dict) else name for name in names)
        ids = (backend.token_to_id(x) for x in names if isinstance(x, str) and x.isprintable())
        return [index for index in ids if index is not None]

    # A template closes its answers with the tokenizer's end token, which the configs often omit.
    own_end = named(settings.get("eos_token"))
    end_ids = (own_end if template else []) + stated("eos") or own_end or named(*_USUAL_ENDS)[:1]
    if not end_ids:
        raise UserError(f"{location.name} names no end token. Set eos_token_id in its config.json.")
    start_ids = stated("decoder_start") if config.has_encoder else named(settings.get("bos_token"))
    start_id = (start_ids or stated("bos") or end_ids)[0]
    # The published Marian models were trained on single sentences.
    is_marian = location.reading().family.model_type == "marian"
    lengths = read_source_lengths(settings, SourceLengths() if is_marian else None)
    ends = tuple(dict.fromkeys(end_ids))
    tokenizer = Tokenizer(backend, start_id, ends, template, pieces, lengths)
    return tokenizer, read_generation(decoding)


def _optional_json(location: Location, name: str) -> dict[str, Any]:
    path = location.file(name)
    return read_json(path) if path else {}


def _read_template(location: Location, settings: Mapping[str, Any]) -> str | None:
    if path := location.file("chat_template.jinja"):
        return read_bytes(path).decode("utf-8-sig", errors="replace")
    template = settings.get("chat_template")
    if isinstance(template, list):  # of named templates
        entries = [entry for entry in template if isinstance(entry, dict)]
        template = next((x.get("template") for x in entries if x.get("name") == "default"), None)
    if not isinstance(template, str | None):
        raise UserError(f"The chat_template of {location.name} must be text.")
    return template
