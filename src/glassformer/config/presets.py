"""Named shapes, without weights. No preset takes the name of a model on the Hub."""

from glassformer.config.mechanisms import (
    Experts,
    Latent,
    LinearAttention,
    RelativeBias,
    RopeScaling,
)
from glassformer.config.model import ModelConfig

# "Attention Is All You Need" (Vaswani et al., 2017), table 3, with its shared vocabulary.
_TRANSFORMER = ModelConfig(
    vocab_size=37_000,
    d_model=512,
    n_layers=6,
    n_encoder_layers=6,
    n_heads=8,
    d_ff=2048,
    context=512,
    activation="relu",
    norm="layernorm",
    norm_placement="post",
    bias="ffn",
    head_bias="learned",
    tie_embeddings=True,
    positions="sinusoidal",
    scale_embeddings=True,
    dropout=0.1,
)
_TINY_TRANSFORMER = _TRANSFORMER.replace(
    vocab_size=1000,
    source_vocab_size=1000,
    d_model=64,
    n_layers=2,
    n_encoder_layers=2,
    n_heads=4,
    d_ff=256,
    context=128,
    tie_embeddings=False,
    dropout=0.0,
)
_GPT2 = ModelConfig(
    vocab_size=50_257,
    d_model=768,
    n_layers=12,
    n_heads=12,
    d_ff=3072,
    context=1024,
    activation="gelu_tanh",
    norm="layernorm",
    bias="all",
    tie_embeddings=True,
    positions="learned",
)
_TINY_GPT = _GPT2.replace(vocab_size=1000, d_model=64, n_layers=2, n_heads=4, d_ff=256, context=128)
_TINY_LLAMA = ModelConfig(
    vocab_size=1000, d_model=64, n_layers=2, n_heads=4, n_kv_heads=2, d_ff=176, context=128
)

PRESETS = {
    "walkthrough": _TINY_TRANSFORMER.replace(
        vocab_size=50, source_vocab_size=50, d_model=16, d_ff=64, context=100
    ),
    "tiny-transformer": _TINY_TRANSFORMER,
    "transformer-base": _TRANSFORMER,
    # A translator with BART's switches, which `export --to hf` can write.
    "small-bart": _TRANSFORMER.replace(
        vocab_size=8000,
        d_model=128,
        n_layers=2,
        n_encoder_layers=3,
        n_heads=4,
        d_ff=512,
        context=256,
        activation="gelu",
        bias="all",
        head_bias="fixed",
        positions="learned",
        position_offset=2,
        scale_embeddings=False,
        embedding_norm=True,
    ),
    "tiny-gpt": _TINY_GPT,
    "gpt2-small": _GPT2,
    "tiny-llama": _TINY_LLAMA,
    "tiny-moe": _TINY_LLAMA.replace(experts=Experts(count=8, active=2, d_ff=88)),
    "tiny-latent": _TINY_LLAMA.replace(
        n_kv_heads=None, head_dim=24, latent=Latent(query_rank=32, rank=16, d_rotary=8, d_value=16)
    ),
    "tiny-linear": _TINY_LLAMA.replace(
        linear_attention=LinearAttention(2, 4, d_key=16, d_value=16, softmax_layers=(1,)),
        attention_gate=True,
        qk_norm=True,
        offset_gains=True,
        rotary_share=0.25,
    ),
    "tiny-sinks": _TINY_LLAMA.replace(sinks=True, window=8, window_layers=(0,)),
    "tiny-gemma": _TINY_LLAMA.replace(
        activation="geglu_tanh",
        norm_placement="both",
        offset_gains=True,
        scale_embeddings=True,
        tie_embeddings=True,
        score_cap=50,
        logit_cap=30,
        window=8,
        window_layers=(0,),
    ),
    "tiny-neox": _TINY_GPT.replace(
        activation="gelu",
        tie_embeddings=False,
        parallel=True,
        positions="rotary",
        rotary_share=0.25,
    ),
    "tiny-t5": _TINY_LLAMA.replace(
        n_encoder_layers=2,
        n_kv_heads=None,
        d_ff=256,
        activation="relu",
        positions="none",
        relative_bias=RelativeBias(buckets=32, max_distance=128),
        attention_scale=1,
        tie_embeddings=True,
        scale_output=True,
    ),
    "tiny-bert": _TINY_GPT.replace(
        encoder_only=True,
        activation="gelu",
        norm_placement="post",
        segments=2,
        embedding_norm=True,
        head_transform=True,
        head_bias="learned",
    ),
    "llama-3.1-8b": ModelConfig(
        vocab_size=128_256,
        d_model=4096,
        n_layers=32,
        n_heads=32,
        n_kv_heads=8,
        d_ff=14_336,
        context=131_072,
        rope_theta=500_000.0,
        rope_scaling=RopeScaling(8.0, 1.0, 4.0, original_context=8192),
    ),
}
