"""Each public piece alone, against PyTorch's own version of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from glassformer import ModelConfig, UserError
from glassformer.config.presets import PRESETS
from glassformer.model import (
    Block,
    Dropout,
    KVCache,
    RMSNorm,
    Transformer,
    causal_mask,
    scaled_dot_product_attention,
)
from glassformer.model.positions import RotaryAngles, Rotate


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
@pytest.mark.parametrize("kind", ["none", "bool", "int", "float", "causal"])
def test_attention_takes_any_mask(leading, kind):
    q, k, v = torch.randn(3, *leading, 5, 8)
    allowed = causal_mask(5)
    additive = torch.randn(5, 5).masked_fill(~allowed, -torch.inf)
    ours, theirs = {
        "none": (None, None),
        "bool": (allowed, allowed),
        "int": (allowed.long(), allowed),
        "float": (additive, additive),
        "causal": ("causal", allowed),
    }[kind]
    output, weights = scaled_dot_product_attention(q, k, v, ours)
    assert_close(output, F.scaled_dot_product_attention(q, k, v, theirs))
    assert_close(weights @ v, output)
    assert_close(weights.sum(-1), torch.ones(*leading, 5))


def test_a_query_that_sees_nothing_gets_zeros():
    q, k, v = torch.randn(3, 2, 4)
    output, weights = scaled_dot_product_attention(q, k, v, torch.tensor([[0, 0], [1, 1]]))
    assert not output[0].any()
    assert not weights[0].any()


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_a_decoder_block_equals_pytorchs(placement):
    config = PRESETS["tiny-transformer"].replace(bias="all", norm_placement=placement)
    ours = Block(config, cross_attention=True)
    theirs = nn.TransformerDecoderLayer(
        64, 4, 256, 0.0, batch_first=True, norm_first=placement == "pre"
    )
    for mine, other in [(ours.attention, theirs.self_attn), (ours.cross, theirs.multihead_attn)]:
        other.in_proj_weight.data = torch.cat([mine.q.weight, mine.k.weight, mine.v.weight])
        other.in_proj_bias.data = torch.cat([mine.q.bias, mine.k.bias, mine.v.bias])
        other.out_proj.load_state_dict(mine.out.state_dict())
    theirs.linear1, theirs.linear2 = ours.ffn.up, ours.ffn.down
    x, memory = torch.randn(2, 5, 64), torch.randn(2, 3, 64)
    assert_close(ours(x, "causal", memory=memory), theirs(x, memory, tgt_mask=~causal_mask(5)))


def test_rms_norms_gradient_by_hand_equals_autograds():
    norm, x = RMSNorm(6).double(), torch.randn(2, 3, 6, dtype=torch.float64, requires_grad=True)
    nn.init.normal_(norm.weight)
    results = [
        (y, torch.autograd.grad(y.sin().sum(), (x, norm.weight)))
        for y in (norm(x), F.rms_norm(x, (6,), norm.weight, norm.eps))
    ]
    assert_close(*results)


def test_rope_is_multiplication_by_a_unit_complex_number():
    x, positions = torch.randn(1, 5, 2, 8), torch.arange(5)
    angles = positions[:, None, None] * 100.0 ** (-torch.arange(4) / 4)
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles)
    config = PRESETS["tiny-llama"].replace(head_dim=8, rope_theta=100.0)
    rotated = Rotate()(x, RotaryAngles(config)(positions[None]))
    assert_close(rotated, torch.cat([turned.real, turned.imag], dim=-1))


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(p):
    dropout, x = Dropout(p), torch.ones(401, 999)
    y = dropout(x)
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.003)
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert dropout.eval()(x) is x


def test_names_are_understood_in_any_letter_case():
    config = PRESETS["tiny-llama"].replace(norm="LayerNorm", Activation="GELU-Tanh", n_layers="3")
    assert (config.norm, config.activation, config.n_layers) == ("layernorm", "gelu_tanh", 3)
    assert ModelConfig.from_dict(config.to_dict()) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "swigloo"}, "Did you mean 'swiglu'"),
        ({"n_layer": 2}, "Did you mean 'n_layers'"),
        ({"n_heads": 6}, r"n_heads \(6\) must divide d_model \(64\)"),
        ({"n_kv_heads": 3}, r"n_kv_heads \(3\) must divide n_heads \(4\)"),
        ({"head_dim": 7}, "must be even, not 7"),
        ({"d_model": 0}, "d_model must be at least 1"),
        ({"n_layers": 10**9}, "n_layers must be at most 4,096"),
        ({"n_layers": 2.5}, "whole number"),
        ({"n_layers": True}, "whole number"),
        ({"dropout": float("nan")}, "finite number"),
        ({"qk_norm": "maybe"}, "true or false"),
        ({"source_vocab_size": 9}, "needs an encoder"),
        ({"window_layers": [2]}, "window_layers has 2"),
    ],
)
def test_a_bad_config_is_refused_when_it_is_made(changes, message):
    with pytest.raises(UserError, match=message):
        PRESETS["tiny-llama"].replace(**changes)


@pytest.mark.parametrize(
    ("ids", "source", "message"),
    [
        ([[50]], [[1]], "id 50 is outside the vocabulary of 50"),
        ([[1]], [[-1]], "id -1 is outside"),
        ([[1] * 101], [[1]], "101 tokens, but the model's context is 100"),
        (torch.zeros(1, 0, dtype=torch.long), [[1]], "empty"),
        ([1, 2], [[1]], r"shape \(batch, length\)"),
        ([[1], [2], [3]], [[1], [2]], "2 rows and the target batch 3"),
        ([[1]], None, "needs a source"),
    ],
)
def test_bad_input_is_named(ids, source, message):
    model = Transformer(PRESETS["walkthrough"])
    with pytest.raises(UserError, match=message):
        model(torch.as_tensor(ids), source=source and torch.tensor(source))


def test_cached_tokens_count_toward_the_context():
    config = PRESETS["tiny-gpt"].replace(context=4)
    model, cache, ids = Transformer(config), KVCache(config), torch.tensor([[1, 2, 3]])
    model(ids, cache=cache)
    with pytest.raises(UserError, match="6 tokens"):
        model(ids, cache=cache)


@pytest.mark.parametrize("share", [0.25, 0.5, 1.0])
def test_partial_rope_is_that_of_gpt_neox(share):
    from transformers import GPTNeoXConfig
    from transformers.models.gpt_neox import modeling_gpt_neox as neox

    theirs = GPTNeoXConfig(hidden_size=64, num_attention_heads=4, rotary_pct=share)
    x, positions = torch.randn(2, 9, 4, 16), torch.arange(9)[None]
    heads = x.transpose(1, 2)
    tables = neox.GPTNeoXRotaryEmbedding(theirs)(x, positions)
    expected, _ = neox.apply_rotary_pos_emb(heads, heads, *tables)
    rotation = RotaryAngles(PRESETS["tiny-llama"].replace(rotary_share=share))(positions)
    assert_close(Rotate()(x, rotation).transpose(1, 2), expected)
