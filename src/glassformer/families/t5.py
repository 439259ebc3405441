"""T5: an encoder-decoder that knows positions only by learned scores for each distance."""

from glassformer.config.fields import MAX_SIZE, DropoutRate
from glassformer.config.model import Depth, ModelConfig
from glassformer.families.family import Family
from glassformer.families.settings import Activation, Custom, Ignored, Only, Same, Values
from glassformer.families.source import Source
from glassformer.families.weights import Rule, within
from glassformer.phrases import Phrase


def _read_the_rest(source: Source, ours: Values) -> Values:
    kind = source.get("feed_forward_proj", str, "relu")
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    gated = source.get("is_gated_act", bool, kind.startswith("gated-"))
    places = ("dropout", "attention_dropout", "activation_dropout", "final_dropout")
    return {
        **Activation("dense_act_fn", name, gated).read(source, ours),
        **dict.fromkeys(places, source.get("dropout_rate", DropoutRate, 0.1)),
        "n_layers": ours["n_layers"] or ours["n_encoder_layers"],
        "scale_output": source.get("scale_decoder_outputs", bool, ours["tie_embeddings"]),
    }


def _write_the_rest(config: ModelConfig) -> Values:
    name = Activation("name", "relu").write(config)["name"]
    gated = {"gelu_new": "gelu", "gelu": "gelu_python"}.get(name, name)  # "gated-gelu" is tanh's
    return {
        "feed_forward_proj": f"gated-{gated}" if config.is_gated else name,
        "dropout_rate": config.dropout,
        "scale_decoder_outputs": config.scale_output,
    }


def _attention(theirs: str, ours: str, index: int) -> tuple[Rule, ...]:
    projections = map(Rule, "qkvo", ("q", "k", "v", "out"))
    norm = Rule(f"layer.{index}.layer_norm", f"{ours}_residual.norm")
    return (*within(f"layer.{index}.{theirs}", ours, *projections), norm)


def _stack(side: str, last: int) -> tuple[Rule, ...]:
    """Their sublayers are numbered, and the feed-forward network comes `last`."""
    linears = (
        Rule("wi", "up"),
        Rule("wi_0", "gate"),
        Rule("wi_1", "up", when="is_gated"),
        Rule("wo", "down"),
    )
    return within(
        side,
        side,
        Rule("embed_tokens", "embedding.tokens"),
        Rule("block.0.layer.0.SelfAttention.relative_attention_bias", "relative_bias"),
        *within(
            "block.{}",
            "blocks.{}",
            *_attention("SelfAttention", "attention", 0),
            *_attention("EncDecAttention", "cross", 1),
            *within(f"layer.{last}.DenseReluDense", "ffn", *linears),
            Rule(f"layer.{last}.layer_norm", "ffn_residual.norm"),
        ),
        Rule("final_layer_norm", "norm"),
    )


FAMILY = Family(
    "t5",
    "T5ForConditionalGeneration",
    fixed={"positions": "none", "context": MAX_SIZE, "attention_scale": 1.0},
    settings=(
        Same("vocab_size", "vocab_size", 32_128),
        Same("d_model hidden_size", "d_model", 512),
        Same("d_kv head_dim", "head_dim", 64),
        Same("d_ff", "d_ff", 2048),
        Same("num_layers num_hidden_layers", "n_encoder_layers", 6, Depth),
        Same("num_decoder_layers", "n_layers", None),
        Same("num_heads num_attention_heads", "n_heads", 8),
        Same("relative_attention_num_buckets", "relative_bias.buckets", 32),
        Same("relative_attention_max_distance", "relative_bias.max_distance", 128),
        Same("tie_word_embeddings", "tie_embeddings", True),
        Custom(_read_the_rest, _write_the_rest),
        Same("layer_norm_epsilon", "norm_eps", 1e-6),
        Only("is_encoder_decoder", True),
        Ignored("n_positions"),
    ),
    weights=(*_stack("encoder", last=1), *_stack("decoder", last=2), Rule("lm_head", "head")),
    shared="shared.weight",
    left_out={r".*EncDecAttention\.relative_attention_bias": Phrase("an unused table")},
)
