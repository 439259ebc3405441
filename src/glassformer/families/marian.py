"""Marian (OPUS-MT): BART's blocks, with sinusoidal positions and no norm on the embeddings."""

from dataclasses import replace

from glassformer.config.fields import Size
from glassformer.config.model import ModelConfig
from glassformer.families import bart
from glassformer.families.settings import Custom, Same, Values
from glassformer.families.source import Source


def _read_vocabularies(source: Source, ours: Values) -> Values:
    target_size = source.get("decoder_vocab_size", Size, ours["vocab_size"])
    if source.get("share_encoder_decoder_embeddings", bool, True):
        return {}
    return {
        "source_vocab_size": ours["vocab_size"],
        "vocab_size": target_size,
        "unused_embedding": False,
    }


def _write_vocabularies(config: ModelConfig) -> Values:
    return {
        "vocab_size": config.source_vocab_size or config.vocab_size,
        "decoder_vocab_size": config.vocab_size,
        "share_encoder_decoder_embeddings": config.source_vocab_size is None,
    }


FAMILY = replace(
    bart.FAMILY,
    model_type="marian",
    architecture="MarianMTModel",
    fixed=bart.SHARED_SHAPE | {"positions": "sinusoidal_halves"},
    settings=(
        Same("vocab_size", "vocab_size", 58_101),
        *bart.SHARED_SETTINGS,
        Custom(_read_vocabularies, _write_vocabularies),
    ),
    derived=r".*\.embed_positions\.weight",
)
