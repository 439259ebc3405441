"""Qwen3.5's dense language model: gated linear attention in three layers of every four."""

from dataclasses import replace

from glassformer.config.fields import Size
from glassformer.config.model import ModelConfig
from glassformer.families import llama
from glassformer.families.rope import Rope
from glassformer.families.settings import Custom, Ignored, Only, Same, Values
from glassformer.families.source import Source
from glassformer.families.weights import Rule, within
from glassformer.families.windows import FULL, layers_of_kind
from glassformer.phrases import Phrase

_LINEAR = "linear_attention"


def _read_layers(source: Source, ours: Values) -> Values:
    every, n_layers = source.get("full_attention_interval", Size, 4), ours["n_layers"]
    linear = layers_of_kind(source, n_layers, lambda layer: (layer + 1) % every > 0, _LINEAR)
    return {"linear_attention.softmax_layers": tuple(i for i in range(n_layers) if i not in linear)}


def _write_layers(config: ModelConfig) -> Values:
    layers = range(config.n_layers)
    return {"layer_types": [_LINEAR if config.has_linear_attention(i) else FULL for i in layers]}


_LINEAR_RULES = within(
    "linear_attn",
    "attention",
    Rule("in_proj_qkv", "q k v"),
    Rule("conv1d", "q_conv k_conv v_conv"),
    Rule("in_proj_b", "write"),
    Rule("in_proj_a", "forget"),
    Rule("A_log", "decay.log_rate"),
    Rule("dt_bias", "decay.bias"),
    Rule("norm", "head_norm"),
    Rule("in_proj_z", "gate"),
    Rule("out_proj", "out"),
)

FAMILY = replace(
    llama.FAMILY,
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    fixed={"qk_norm": True, "offset_gains": True, "attention_gate": True},
    settings=(
        *llama.llama_keys(
            vocab_size=248_320, d_ff=12_288, n_heads=16, n_kv_heads=4, head_dim=256, context=32_768
        ),
        llama.OPTIONAL_BIAS,
        Only("hidden_act", "silu", same_cost=True),  # which also follows the short convolution
        Rope(default_share=0.25),
        Custom(_read_layers, _write_layers),
        Same("linear_num_key_heads", "linear_attention.key_heads", 16),
        Same("linear_num_value_heads", "linear_attention.value_heads", 32),
        Same("linear_key_head_dim", "linear_attention.d_key", 128),
        Same("linear_value_head_dim", "linear_attention.d_value", 128),
        Same("linear_conv_kernel_dim", "linear_attention.conv_width", 4),
        Ignored("attn_output_gate mamba_ssm_dtype"),
        Ignored("mtp_num_hidden_layers mtp_use_dedicated_embeddings"),
    ),
    weights=llama.weights_with(
        Rule("self_attn.q_proj", "attention.q attention.gate", joined="by_head"),
        *(replace(rule, when="linear_attention") for rule in _LINEAR_RULES),
    ),
    respelled={r"^(model\.)?language_model\.": "model."},
    left_out={
        r"(model\.)?visual\.": Phrase("the vision tower"),
        r"mtp\.": Phrase("the layers for multi-token prediction"),
    },
)
