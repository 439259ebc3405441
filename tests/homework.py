"""Modules as a student writes them, right and wrong, and edits that put them into a model."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

from glassformer.model.block import Block
from glassformer.model.layers import FeedForward, RMSNorm
from glassformer.model.lora import add_lora
from glassformer.model.transformer import Stack


class Core(nn.Module):
    def __init__(self, returns_weights=True):
        super().__init__()
        self.returns_weights = returns_weights

    def bias(self, n_queries, n_keys):
        return 0.0

    def forward(self, q, k, v, mask=None):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        scores = q @ k.mT / math.sqrt(q.shape[-1]) + self.bias(q.shape[2], k.shape[2])
        if isinstance(mask, str):
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        weights = (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(-1)
        return weights @ v, weights if self.returns_weights else None


class ALiBi(Core):
    def bias(self, n_queries, n_keys):
        return -(torch.arange(n_keys - n_queries, n_keys)[:, None] - torch.arange(n_keys)).abs()


class ALiBiWithoutCache(Core):
    def bias(self, n_queries, n_keys):
        return -(torch.arange(n_queries)[:, None] - torch.arange(n_keys)).abs()


class ZeroCore(nn.Module):
    def forward(self, q, k, v, mask=None):
        return torch.zeros_like(q), None


class Norm(nn.Module):
    def __init__(self, config, uses_gain=True):
        super().__init__()
        self.is_centred, self.uses_gain, self.eps = (
            config.norm == "layernorm",
            uses_gain,
            config.norm_eps,
        )
        self.beta = nn.Parameter(torch.zeros(config.d_model)) if self.is_centred else 0.0
        self.gamma = nn.Parameter(torch.ones(1, 1, config.d_model))

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) * self.is_centred
        x = x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()
        return (x * self.gamma if self.uses_gain else x) + self.beta


class SwiGLU(nn.Module):
    """Llama's names and order, in which the second matrix is the last to be used."""

    def __init__(self, width, hidden):
        super().__init__()
        self.w3 = nn.Linear(width, hidden, bias=False)
        self.w2 = nn.Linear(hidden, width, bias=False)
        self.w1 = nn.Linear(width, hidden, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Attention(nn.Module):
    """It multiplies as x @ W, knows of no cache, and registers its matrices out of order."""

    def __init__(self, config):
        super().__init__()
        self.n_heads, width = config.n_heads, config.d_model
        for name in "ovkq":
            self.register_parameter(name, nn.Parameter(torch.randn(width, width) / width**0.5))

    def forward(self, x, mask=None, **others):
        q, k, v = (
            (x @ w).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
            for w in (self.q, self.k, self.v)
        )
        return (
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            @ self.o
        )


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 3)
        self.experts = nn.ModuleList(FeedForward(width, 10) for _ in range(3))

    def forward(self, x):
        share, chosen = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (rows := chosen == index).any():
                y[rows] = expert(x[rows]) * share[rows][:, None]
        return y


class Residual(nn.Module):
    def __init__(self, config, weight=1.0):
        super().__init__()
        self.ln, self.weight, self.pre_norm = Norm(config), weight, config.norm_placement == "pre"

    def forward(self, x, sublayer):
        if self.pre_norm:
            return x + self.weight * sublayer(self.ln(x))
        return self.ln(x + self.weight * sublayer(x))


class Scale(nn.Module):
    def __init__(self, width, value):
        super().__init__()
        self.scale = nn.Parameter(torch.full((width,), value))

    def forward(self, x):
        return x * self.scale


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class OwnBlock(Block):
    pass


class DoubledStack(Stack):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)


def put(path, make):
    """An edit that sets a module of the first decoder block, or with a leading /, of the model."""

    def edit(model):
        whole = path[1:] if path.startswith("/") else f"decoder.blocks.0.{path}"
        parent, _, name = whole.rpartition(".")
        setattr(model.get_submodule(parent), name, make(model.config))

    return edit


def first(model):
    return model.decoder.blocks[0]


def patch_block(model):
    block = first(model)

    def forward(x, *rest):
        return Block.forward(block, x + block.ffn.down.weight.sum(), *rest)

    block.forward = forward


def share_blocks(model):
    model.decoder.blocks[-1] = first(model)


def ban_a_token(model):
    model.register_forward_hook(lambda _, __, z: z.index_fill(-1, torch.tensor([0]), -math.inf))


def add_mixer(model):
    ffn = first(model).ffn
    ffn.mixer = nn.Parameter(torch.randn(model.config.d_model, model.config.d_model) / 4)
    ffn.register_forward_hook(lambda module, _, y: y @ module.mixer)


EDITS = {
    "own core": put("attention.core", lambda config: Core()),
    "zero core": put("attention.core", lambda config: ZeroCore()),
    "alibi": put("attention.core", lambda config: ALiBi(returns_weights=False)),
    "own norm": put("ffn_residual.norm", Norm),
    "activation": put("ffn.activation", lambda config: nn.PReLU()),
    "experts": put("ffn", lambda config: Experts(config.d_model)),
    "wider ffn": put("ffn", lambda c: FeedForward(c.d_model, 7, c.activation, c.has_bias("ffn"))),
    "own residual": put("attention_residual", Residual),
    "layer scale": put("ffn_residual.dropout", lambda config: Scale(config.d_model, 0.1)),
    "q norm": put("attention.q_norm", lambda config: RMSNorm(config.d_head)),
    "no final norm": put("/decoder.norm", lambda config: None),
    "no rotary": put("/decoder.rotary", lambda config: None),
    "no positions": put("/decoder.embedding.positions", lambda config: None),
    "own head": put(
        "/head", lambda c: nn.Sequential(nn.Linear(c.d_model, c.vocab_size), nn.Tanh())
    ),
    "wrapped embedding": lambda m: setattr(m.decoder, "embedding", Wrapped(m.decoder.embedding)),
    "wrapped attention": lambda m: setattr(first(m), "attention", Wrapped(first(m).attention)),
    "wrapped decoder": lambda m: setattr(m, "decoder", Wrapped(m.decoder)),
    "last block replaced": lambda m: setattr(m.decoder.blocks[-1], "__class__", OwnBlock),
    "stack subclass": lambda m: setattr(m.decoder, "__class__", DoubledStack),
    "deleted block": lambda m: m.decoder.blocks.pop(-1),
    "no blocks": put("/decoder.blocks", lambda config: nn.ModuleList()),
    "added block": lambda m: m.decoder.blocks.append(copy.deepcopy(first(m))),
    "shared blocks": share_blocks,
    "patched block": patch_block,
    "core hook": lambda m: first(m).attention.core.register_forward_hook(
        lambda _, __, output: (0 * output[0], None)
    ),
    "block hook": lambda m: first(m).register_forward_hook(lambda _, __, x: x.flip(-1)),
    "ffn hook with a matrix": add_mixer,
    "hook in place": lambda m: first(m).attention.register_forward_hook(lambda _, __, x: x.mul_(3)),
    "pre-hook": lambda m: first(m).ffn.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "ids hook": lambda m: m.decoder.embedding.tokens.register_forward_pre_hook(
        lambda _, args: args[0] // 2
    ),
    "root hook": lambda m: m.register_forward_hook(lambda _, __, logits: -logits),
    "banned token": ban_a_token,
    "lora": lambda m: add_lora(m, 2),
}
