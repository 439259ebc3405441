"""BERT: the 2017 encoder alone, with a head that fills in masked words."""

from glassformer.config.fields import Size
from glassformer.families.family import Family
from glassformer.families.settings import Activation, Ignored, Only, Same, Written
from glassformer.families.weights import Rule, within
from glassformer.phrases import Phrase

FAMILY = Family(
    "bert",
    "BertForMaskedLM",
    fixed={
        "encoder_only": True,
        "norm": "layernorm",
        "norm_placement": "post",
        "bias": "all",
        "positions": "learned",
        "embedding_norm": True,
        "head_transform": True,
        "head_bias": "learned",
    },
    settings=(
        Same("vocab_size", "vocab_size", 30_522),
        Same("hidden_size", "d_model", 768),
        Same("intermediate_size", "d_ff", 3072),
        Same("num_hidden_layers", "n_layers", 12),
        Same("num_attention_heads", "n_heads", 12),
        Same("max_position_embeddings", "context", 512),
        Same("type_vocab_size", "segments", 2, Size),
        Written(lambda config: {"type_vocab_size": config.segments or 1}),
        Same("layer_norm_eps", "norm_eps", 1e-12),
        Same("tie_word_embeddings", "tie_embeddings", True),
        Same("hidden_dropout_prob", "dropout", 0.1),
        Same("attention_probs_dropout_prob", "attention_dropout", 0.1),
        Activation("hidden_act", "gelu"),
        Only("position_embedding_type", "absolute"),
        Only("is_decoder", False),
        Only("add_cross_attention", False),
        Ignored("directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers"),
        Ignored("pooler_size_per_head pooler_type"),
    ),
    weights=(
        *within(
            "bert.embeddings",
            "encoder.embedding",
            Rule("word_embeddings", "tokens"),
            Rule("token_type_embeddings", "segments"),
            Rule("position_embeddings", "positions"),
            Rule("LayerNorm", "norm"),
        ),
        *within(
            "bert.encoder.layer.{}",
            "encoder.blocks.{}",
            Rule("attention.self.query", "attention.q"),
            Rule("attention.self.key", "attention.k"),
            Rule("attention.self.value", "attention.v"),
            Rule("attention.output.dense", "attention.out"),
            Rule("attention.output.LayerNorm", "attention_residual.norm"),
            Rule("intermediate.dense", "ffn.up"),
            Rule("output.dense", "ffn.down"),
            Rule("output.LayerNorm", "ffn_residual.norm"),
        ),
        Rule("cls.predictions.transform.dense", "encoder.exit.dense"),
        Rule("cls.predictions.transform.LayerNorm", "encoder.exit.norm"),
        Rule("cls.predictions.decoder", "head"),
        Rule("cls.predictions.bias", "head.bias", when="tie_embeddings"),
    ),
    base_prefix="bert.",
    respelled={r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
    copies={"cls.predictions.bias": "cls.predictions.decoder.bias"},
    derived=r".*\.(position|token_type)_ids",
    left_out={
        r"(bert\.)?pooler\.": Phrase("the pooler"),
        r"cls\.seq_relationship\.": Phrase("the next-sentence head"),
        r"cls\.predictions\.bias": Phrase("a bias that an untied head does not read"),
    },
)
