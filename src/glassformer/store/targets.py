"""Choose the family that a model is exported as."""

from collections.abc import Sequence

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.families.describe import nearest_family
from glassformer.families.family import Family


def fitting_family(config: ModelConfig, model_types: Sequence[str], target: str) -> Family:
    """The first family that computes just what `config` does."""
    nearest, misfits = nearest_family(config, model_types)
    if misfits:
        needs = ", ".join(f"{key} = {got} (not {has})" for key, (has, got) in misfits.items())
        remedy = "--model small-bart" if config.has_encoder else "those settings, through --set"
        raise UserError(
            f"{target} cannot express this model. The nearest family, {nearest.model_type}, needs "
            f"{needs}. To have one that exports, train with {remedy}."
        )
    return nearest
