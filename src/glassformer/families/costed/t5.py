"""T5: an encoder-decoder that knows positions only by learned scores for each distance."""

from glassformer.config.fields import MAX_SIZE, DropoutRate
from glassformer.config.model import Depth
from glassformer.families.family import Family
from glassformer.families.settings import Activation, Custom, Ignored, Only, Same, Values
from glassformer.families.source import Source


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
        Custom(_read_the_rest),
        Same("layer_norm_epsilon", "norm_eps", 1e-6),
        Only("is_encoder_decoder", True),
        Ignored("n_positions"),
    ),
)
