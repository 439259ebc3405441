"""Gemma 3 with its vision tower, of which only the language model is read."""

from dataclasses import replace

from glassformer.families import gemma3_text
from glassformer.families.family import Family
from glassformer.families.multimodal import TextModel
from glassformer.phrases import Phrase

FAMILY = Family(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    settings=(TextModel(gemma3_text.FAMILY, tied=True),),
    weights=tuple(
        replace(rule, theirs=rule.theirs.replace("model.", "model.language_model."))
        for rule in gemma3_text.FAMILY.weights
    ),
    respelled={
        r"^language_model\.lm_head": "lm_head",
        r"^(model\.)?language_model\.model\.": "model.language_model.",
    },
    left_out={r"(model\.)?(vision_tower|multi_modal_projector)\.": Phrase("the vision tower")},
)
