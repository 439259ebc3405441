"""BART: the 2017 encoder-decoder, with learned positions and a norm on its embeddings."""

from glassformer.config.fields import Size
from glassformer.config.model import Depth
from glassformer.families.family import Family
from glassformer.families.settings import (
    Activation,
    Custom,
    Ignored,
    Only,
    Same,
    Setting,
    Values,
)
from glassformer.families.source import Source
from glassformer.families.weights import Rule, within


def _of_decoder(theirs: str, ours: str, of_encoder: str, default: int) -> Custom:
    """A size that they always give twice, and we give twice only if the encoder's differs."""

    def read(source: Source, found: Values) -> Values:
        size, encoder = source.get(theirs, Size, default), found[of_encoder]
        return {ours: size, of_encoder: None if encoder == size else encoder}

    return Custom(read, lambda config: {theirs: getattr(config, ours)})


def _read_ties(source: Source, ours: Values) -> Values:
    """Untied, the encoder too has an embedding of its own."""
    tied = source.get("tie_word_embeddings", bool, True)
    source_size = None if tied else ours["vocab_size"]
    return {"tie_embeddings": tied, "source_vocab_size": source_size, "unused_embedding": not tied}


# Marian has these too.
SHARED_SETTINGS: tuple[Setting, ...] = (
    Same("d_model hidden_size", "d_model", 1024),
    Same("encoder_layers num_hidden_layers", "n_encoder_layers", 12, Depth),
    Same("decoder_layers", "n_layers", 12),
    Same("encoder_attention_heads num_attention_heads", "encoder_heads", 16),
    _of_decoder("decoder_attention_heads", "n_heads", "encoder_heads", 16),
    Same("encoder_ffn_dim", "encoder_d_ff", 4096),
    _of_decoder("decoder_ffn_dim", "d_ff", "encoder_d_ff", 4096),
    Same("max_position_embeddings", "context", 1024),
    Activation("activation_function", "gelu"),
    Same("scale_embedding", "scale_embeddings", False),
    Custom(_read_ties, lambda config: {"tie_word_embeddings": config.tie_embeddings}),
    Same("dropout", "dropout", 0.1),
    Same("attention_dropout", "attention_dropout", 0.0),
    Same("activation_dropout", "activation_dropout", 0.0),
    Same("encoder_layerdrop", "encoder_layer_dropout", 0.0),
    Same("decoder_layerdrop", "layer_dropout", 0.0),
    Only("is_encoder_decoder", True),
    # From before transformers gave each of these architectures a class of its own.
    Ignored("normalize_embedding static_position_embeddings extra_pos_embeddings"),
    Ignored("force_bos_token_to_be_generated"),
)
SHARED_SHAPE = {"norm": "layernorm", "norm_placement": "post", "bias": "all", "head_bias": "fixed"}


def _attention(theirs: str, ours: str) -> tuple[Rule, ...]:
    projections = (Rule(f"{name}_proj", name) for name in ("q", "k", "v", "out"))
    norm = Rule(f"{theirs}_layer_norm", f"{ours}_residual.norm")
    return (*within(theirs, ours, *projections), norm)


# OPT's decoder has these names too.
STACK = (
    Rule("embed_tokens", "embedding.tokens"),
    Rule("embed_positions", "embedding.positions"),
    Rule("layernorm_embedding", "embedding.norm"),
    *within(
        "layers.{}",
        "blocks.{}",
        *_attention("self_attn", "attention"),
        *_attention("encoder_attn", "cross"),
        Rule("fc1", "ffn.up"),
        Rule("fc2", "ffn.down"),
        Rule("final_layer_norm", "ffn_residual.norm"),
    ),
)

FAMILY = Family(
    "bart",
    "BartForConditionalGeneration",
    fixed=SHARED_SHAPE | {"positions": "learned", "position_offset": 2, "embedding_norm": True},
    settings=(Same("vocab_size", "vocab_size", 50_265), *SHARED_SETTINGS),
    weights=(
        *within("model.encoder", "encoder", *STACK),
        *within("model.decoder", "decoder", *STACK),
        Rule("lm_head", "head"),
        Rule("final_logits_bias", "head.bias", "row"),
    ),
    derived=r".*coder\.version",
    optional="final_logits_bias",
    shared="model.shared.weight",
)
