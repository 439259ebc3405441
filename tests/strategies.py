"""Random configs and models for property tests."""

from contextlib import suppress

import torch
from hypothesis import strategies as st

from glassformer.config.mechanisms import RopeScaling
from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.model import Transformer


@st.composite
def configs(draw, encoder=None, dropout=False, later=True, encoder_only=False):
    """Any valid mix of switches, at a tiny size. `encoder` forces one architecture.

    Without `later`, it keeps to the core's mechanisms. `encoder_only` lets some be encoders.
    """

    def pick(*choices):
        return draw(st.sampled_from(choices))

    has_encoder = pick(False, True) if encoder is None else encoder
    kv_heads, group, n_layers = pick(1, 2), pick(1, 2, 3), pick(1, 2, 3)
    head_dim, rotary_share = pick((None, 1.0), (None, 0.5), (6, 1.0), (16, 1.0), (16, 0.25))
    config = ModelConfig(
        vocab_size=pick(19, 40),
        d_model=kv_heads * group * pick(4, 8),
        n_layers=n_layers,
        n_heads=kv_heads * group,
        d_ff=pick(12, 33),
        context=pick(24, 31),
        n_encoder_layers=pick(1, 2) if has_encoder else 0,
        source_vocab_size=pick(None, 23) if has_encoder else None,
        n_kv_heads=kv_heads,
        head_dim=head_dim,
        qk_norm=pick(False, True),
        window=pick(None, 3, 5),
        window_layers=pick(None, (n_layers - 1,)),
        activation=pick("swiglu", "relu", "gelu", "gelu_tanh", "silu"),
        norm=pick("rmsnorm", "layernorm"),
        norm_eps=pick(1e-5, 1e-2),
        norm_placement=pick("pre", "post"),
        bias=pick("none", "all", "qkv", "attention", "ffn"),
        head_bias=pick("none", "learned", "fixed"),
        tie_embeddings=pick(False, True),
        positions=pick("rotary", "learned", "sinusoidal", "sinusoidal_halves", "none"),
        position_offset=pick(0, 2),
        rope_theta=pick(10_000.0, 50.0),
        rope_scaling=pick(None, RopeScaling(8.0, 1.0, 4.0, 16)),
        rotary_share=rotary_share,
        scale_embeddings=pick(False, True),
        embedding_norm=pick(False, True),
        dropout=pick(0.0, 0.1) if dropout else 0.0,
        attention_dropout=pick(0.0, 0.1) if dropout else 0.0,
    )
    if encoder_only and not has_encoder and pick(False, True):
        config = config.replace(encoder_only=True, window=None)
    for mechanism in MECHANISMS if later else ():
        if pick(False, False, True):
            with suppress(UserError):  # a few exclude one another
                config = config.replace(**mechanism(config, pick))
    return config


def _experts(config, pick):
    router = pick(
        {},
        {"normalize": False},
        {"scoring": "sigmoid", "choice_bias": True, "groups": 3, "active_groups": 2, "scale": 2.5},
    )
    dense = pick((), (0,)) if config.n_layers > 1 else ()
    sizes = {"count": 6, "active": pick(2, 1, 3), "d_ff": 10, "shared": pick(0, 2)}
    return {"experts": sizes | router | {"dense_layers": dense}}


def _latent(config, pick):
    latent = {"query_rank": pick(None, 7), "rank": 9, "d_rotary": 2, "d_value": pick(4, 6)}
    return {"latent": latent, "n_kv_heads": None, "qk_norm": False}


def _linear_attention(config, pick):
    heads = {"key_heads": pick(1, 2), "value_heads": 2, "d_key": 6, "d_value": pick(6, 4)}
    softmax = pick((), (config.n_layers - 1,)) if config.n_layers > 1 else ()
    return {"linear_attention": heads | {"conv_width": pick(4, 2), "softmax_layers": softmax}}


def _rope_scaling(config, pick):
    pairs = range(config.d_rotary // 2)
    by_pair = {"short_factors": [1 + i / 4 for i in pairs], "long_factors": [3 + i for i in pairs]}
    ramp = {"low_freq_factor": 1, "high_freq_factor": 2, "whole_pairs": pick(True, False)}
    scaling = pick(
        {"kind": "linear"},
        {"kind": "yarn", "original_context": 16, "attention_factor": 1.1} | ramp,
        {"kind": "longrope", "original_context": 12, "attention_factor": 1.2} | by_pair,
        {"kind": "dynamic", "original_context": 12},
    )
    return {"rope_scaling": scaling | {"factor": 4}, "positions": "rotary"}


def _one_of(name, *values, **others):
    return lambda config, pick: {name: pick(*values), **others}


_SWITCHES = (
    "parallel sinks scale_output scale_by_layer offset_gains rope_interleaved attention_gate"
)
MECHANISMS = (
    _one_of("activation", "geglu", "geglu_tanh", "reglu"),
    _one_of("gate_clamp", {"limit": 1.0, "sharpness": 1.7}, activation="swiglu"),
    _one_of("norm_placement", "both", "output"),
    _one_of("qk_norm_over", "all", qk_norm=True),
    _one_of("final_norm", False),
    _one_of("relative_bias", {"buckets": 8, "max_distance": 12}),
    _one_of("d_embedding", 6),
    _one_of("encoder_d_ff", 10),
    _one_of("score_cap", 1.5),
    _one_of("logit_cap", 2.0),
    _one_of("attention_scale", 0.2, 1.0),
    _one_of("window_rope", {"theta": 20.0}),
    _one_of("unrotated_layers", (0,)),
    _one_of("segments", 2),
    _one_of("head_transform", True),
    *(_one_of(name, True) for name in _SWITCHES.split()),
    _experts,
    _latent,
    _linear_attention,
    _one_of("encoder_heads", 1, n_kv_heads=None, head_dim=None, positions="learned"),
    _rope_scaling,
)


def random_model(config, seed=0):
    """In eval mode, with gains and biases moved off their starting values so that each matters."""
    torch.manual_seed(seed)
    model = Transformer(config).eval()
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            if tensor.ndim == 1:
                tensor += 0.2 * torch.randn_like(tensor)
    return model


def random_inputs(config, batch=2, length=7, source_length=5):
    """Decoder ids, and source ids or None."""
    ids = torch.randint(config.vocab_size, (batch, length))
    source_vocab = config.source_vocab_size or config.vocab_size
    return ids, torch.randint(source_vocab, (batch, source_length)) if config.has_encoder else None
