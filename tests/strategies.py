"""Random configs and models for property tests."""

import torch
from hypothesis import strategies as st

from glassformer.config.model import ModelConfig, RopeScaling
from glassformer.model import Transformer


@st.composite
def configs(draw, encoder=None, dropout=False):
    """Any valid mix of switches, at a tiny size. `encoder` forces one architecture."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    has_encoder = pick(False, True) if encoder is None else encoder
    kv_heads, group, n_layers = pick(1, 2), pick(1, 2, 3), pick(1, 2, 3)
    head_dim, rotary_share = pick((None, 1.0), (None, 0.5), (6, 1.0), (16, 1.0), (16, 0.25))
    return ModelConfig(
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
