"""BART: the 2017 encoder-decoder, with learned positions and a norm on its embeddings."""

from glassformer.config.model import ModelConfig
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
from glassformer.families.source import Source, unsupported
from glassformer.families.weights import Rule, within


def _both_sides(theirs: str, ours: str, of_encoder: str, default: int) -> Custom:
    """A size that they always give twice, and we give twice if the encoder's differs."""

    def read(source: Source, found: Values) -> Values:
        encoder = source.get(f"encoder_{theirs}", int, default)
        decoder = source.get(f"decoder_{theirs}", int, default)
        return {ours: decoder, of_encoder: None if encoder == decoder else encoder}

    def write(config: ModelConfig) -> Values:
        decoder = getattr(config, ours)
        encoder = getattr(config, of_encoder) or decoder
        return {f"encoder_{theirs}": encoder, f"decoder_{theirs}": decoder}

    return Custom(read, write)


def _read_encoder(source: Source, ours: Values) -> Values:
    n_layers = source.get("encoder_layers num_hidden_layers", int, 12)
    if n_layers < 1:  # to us, that would mean a decoder alone
        raise unsupported("encoder_layers", n_layers, "It must be at least 1.")
    return {"n_encoder_layers": n_layers}


def _read_ties(source: Source, ours: Values) -> Values:
    """Untied, the encoder too has an embedding of its own."""
    tied = source.get("tie_word_embeddings", bool, True)
    source_size = None if tied else ours["vocab_size"]
    return {"tie_embeddings": tied, "source_vocab_size": source_size, "unused_embedding": not tied}


# With Marian.
SHARED_SETTINGS: tuple[Setting | Custom, ...] = (
    Same("d_model hidden_size", "d_model", 1024),
    Custom(_read_encoder, lambda config: {"encoder_layers": config.n_encoder_layers or 1}),
    Same("decoder_layers", "n_layers", 12),
    _both_sides("attention_heads", "n_heads", "encoder_heads", 16),
    _both_sides("ffn_dim", "d_ff", "encoder_d_ff", 4096),
    Same("max_position_embeddings", "context", 1024),
    Activation("activation_function", "gelu"),
    Same("scale_embedding", "scale_embeddings", False),
    Custom(_read_ties, lambda config: {"tie_word_embeddings": config.tie_embeddings}),
    Same("dropout", "dropout", 0.1),
    Same("attention_dropout", "attention_dropout", 0.0),
    Same("activation_dropout", "activation_dropout", 0.0),
    Only("is_encoder_decoder", True),
    Ignored("encoder_layerdrop decoder_layerdrop"),  # they act in training alone
    # From before transformers gave each of these architectures a class of its own.
    Ignored("normalize_embedding static_position_embeddings extra_pos_embeddings"),
    Ignored("force_bos_token_to_be_generated num_attention_heads"),
)
SHARED_SHAPE = {"norm": "layernorm", "norm_placement": "post", "bias": "all", "head_bias": "fixed"}


def _attention(theirs: str, ours: str) -> tuple[Rule, ...]:
    projections = (Rule(f"{name}_proj", name) for name in ("q", "k", "v", "out"))
    norm = Rule(f"{theirs}_layer_norm", f"{ours}_residual.norm")
    return (*within(theirs, ours, *projections), norm)


def _stack(side: str) -> tuple[Rule, ...]:
    return within(
        f"model.{side}",
        side,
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
        *_stack("encoder"),
        *_stack("decoder"),
        Rule("lm_head", "head"),
        Rule("final_logits_bias", "head.bias", "row"),
    ),
    derived=r".*coder\.version",
    optional="final_logits_bias",
    shared="model.shared.weight",
)
