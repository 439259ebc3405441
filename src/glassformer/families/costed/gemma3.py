"""Gemma 3 with its vision tower, of which only the language model, `text_config`, is read."""

from typing import Any

from glassformer.families.costed import gemma3_text
from glassformer.families.family import Family
from glassformer.families.settings import Custom, Values
from glassformer.families.source import Source, unsupported


def _read_text_model(source: Source, ours: Values) -> Values:
    source.asked.update(source.values)
    text = source.get("text_config", Any, {})
    if not isinstance(text, dict):
        raise unsupported("text_config", text, "It must be a JSON object.")
    reading = gemma3_text.FAMILY.read(text)
    source.obstacles += reading.obstacles
    return vars(reading.config) | {
        "activation_name": reading.activation_name,
        # The head belongs to the outer model, which does not cap its logits.
        "tie_embeddings": source.get("tie_word_embeddings", bool, True),
        "logit_cap": None,
    }


FAMILY = Family("gemma3", "Gemma3ForConditionalGeneration", settings=(Custom(_read_text_model),))
