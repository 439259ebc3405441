"""Find a family by its `model_type`: a module of that name, here or in `costed/`."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from glassformer.errors import UserError
from glassformer.families.family import Family, Reading

# Export tries them in this order, so that a model takes the best-known family that fits it.
RUNNABLE = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "bart", "marian")


def find_family(model_type: object) -> Family:
    costed = sorted(path.stem for path in Path(__file__).with_name("costed").glob("[!_]*.py"))
    name = str(model_type).lower().replace("-", "_")
    if name not in (*RUNNABLE, *costed):
        # No nearest name is offered: "bert" is another family, and no slip for "bart".
        raise UserError(
            f"The model_type {model_type!r:.80} is not a family that glassformer knows. It runs "
            f"{', '.join(RUNNABLE)}, and can also cost {', '.join(costed)}."
        )
    module = name if name in RUNNABLE else f"costed.{name}"
    return import_module(f"glassformer.families.{module}").FAMILY


def read_family(values: Mapping[str, Any]) -> Reading:
    """Read a Hugging Face config.json."""
    if "model_type" not in values:
        raise UserError("This config has no model_type, so its family is unknown.")
    return find_family(values["model_type"]).read(values)
