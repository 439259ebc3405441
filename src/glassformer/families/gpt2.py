"""GPT-2: LayerNorm, learned positions, and linear layers stored transposed."""

from glassformer.config.fields import Size
from glassformer.families.family import Family
from glassformer.families.settings import Activation, Choice, Custom, Ignored, Only, Same
from glassformer.families.weights import Rule, within

FAMILY = Family(
    "gpt2",
    "GPT2LMHeadModel",
    fixed={"norm": "layernorm", "bias": "all", "positions": "learned"},
    settings=(
        Same("vocab_size", "vocab_size", 50_257),
        Same("n_embd hidden_size", "d_model", 768),
        Same("n_layer num_hidden_layers", "n_layers", 12),
        Same("n_head num_attention_heads", "n_heads", 12),
        Same("n_positions max_position_embeddings", "context", 1024),
        Custom(
            lambda source, ours: {"d_ff": source.get("n_inner", Size, 4 * ours["d_model"])},
            lambda config: {"n_inner": config.d_ff},
        ),
        Activation("activation_function", "gelu_new"),
        Same("layer_norm_epsilon", "norm_eps", 1e-5),
        Same("tie_word_embeddings", "tie_embeddings", True),
        Same("resid_pdrop", "dropout", 0.1),
        Same("attn_pdrop", "attention_dropout", 0.1),
        Same("embd_pdrop", "embedding_dropout", 0.1),
        Choice("scale_attn_weights", "attention_scale", True, {True: None, False: 1.0}),
        Same("scale_attn_by_inverse_layer_idx", "scale_by_layer", False),
        Only("add_cross_attention", False),
        Ignored("n_ctx n_special predict_special_tokens"),
        Ignored("reorder_and_upcast_attn"),  # it changes only how transformers rounds
    ),
    weights=(
        Rule("transformer.wte", "decoder.embedding.tokens"),
        Rule("transformer.wpe", "decoder.embedding.positions"),
        *within(
            "transformer.h.{}",
            "decoder.blocks.{}",
            Rule("ln_1", "attention_residual.norm"),
            Rule("attn.c_attn", "attention.q attention.k attention.v", "transposed"),
            Rule("attn.c_proj", "attention.out", "transposed"),
            Rule("ln_2", "ffn_residual.norm"),
            Rule("mlp.c_fc", "ffn.up", "transposed"),
            Rule("mlp.c_proj", "ffn.down", "transposed"),
        ),
        Rule("transformer.ln_f", "decoder.norm"),
        Rule("lm_head", "head"),
    ),
    base_prefix="transformer.",
    derived=r".*\.attn\.(masked_)?bias",  # the causal mask
)
