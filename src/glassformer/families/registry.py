"""Find a family by its `model_type`: the module of that name."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from glassformer.config.fields import field_name
from glassformer.errors import UserError
from glassformer.families.family import Family, Reading

# Export tries them in this order, so that a model takes the best-known family that fits it.
RUNNABLE = tuple(
    """llama mistral qwen2 qwen3 gpt2 bart marian t5 bert gemma2 gemma3_text phi3 smollm3 olmo2
    olmo3 gpt_neox opt mixtral qwen3_moe gpt_oss deepseek_v3 qwen3_5_text""".split()  # noqa: SIM905
)
MULTIMODAL = ("gemma3", "qwen3_5")  # these hold one of the above, which alone is run and exported


def find_family(model_type: object) -> Family:
    name = field_name(str(model_type))
    if name not in (known := RUNNABLE + MULTIMODAL):
        # No nearest name is offered: "mbart" is another family, and no slip for "bart".
        raise UserError(
            f"The model_type {model_type!r:.80} is not a family that glassformer knows. It runs "
            f"{', '.join(sorted(known))}."
        )
    return import_module(f"glassformer.families.{name}").FAMILY


def read_family(values: Mapping[str, Any]) -> Reading:
    """Read a Hugging Face config.json."""
    if "model_type" not in values:
        raise UserError("This config has no model_type, so its family is unknown.")
    return find_family(values["model_type"]).read(values)
