"""The whole model: embeddings, a stack of blocks or two, and the output projection."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from glassformer.config.model import ModelConfig
from glassformer.config.workload import AttentionKernel
from glassformer.errors import UserError
from glassformer.model.attention import MultiHeadAttention
from glassformer.model.block import Block
from glassformer.model.cache import KVCache
from glassformer.model.checks import check_ids, check_memory
from glassformer.model.initialize import initialize
from glassformer.model.layers import Dropout, Tap, make_norm
from glassformer.model.masks import decoder_mask, padding_mask
from glassformer.model.positions import RotaryAngles, make_added_positions


class Embedding(nn.Module):
    """Token ids -> vectors, scaled and marked with their positions as the config asks."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, config.d_model)
        self.scale = config.d_model**0.5 if config.scale_embeddings else None
        self.scaled = Tap()
        self.positions = make_added_positions(config)
        self.sum = Tap()
        self.norm = make_norm(config) if config.embedding_norm else None
        self.dropout = Dropout(config.dropout)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(ids)  # (B, T, D)
        if self.scale is not None:
            x = self.scaled(x * self.scale)
        if self.positions is not None:
            x = self.sum(x + self.positions(positions).to(x.dtype))
        if self.norm is not None:
            x = self.norm(x)
        return self.dropout(x)


class Stack(nn.Module):
    """An encoder, whose positions all see one another, or a decoder, whose positions look back."""

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        self.vocab_size = (None if causal else config.source_vocab_size) or config.vocab_size
        self.recompute = False
        self.embedding = Embedding(config, self.vocab_size)
        self.rotary = RotaryAngles(config) if config.positions == "rotary" else None
        self.blocks = nn.ModuleList(
            Block(config, cross_attention=causal and config.has_encoder)
            for _ in range(config.n_layers if causal else config.n_encoder_layers)
        )
        self.norm = make_norm(config) if config.norm_placement == "pre" else None

    def forward(
        self,
        ids: Tensor,
        real: Tensor | None = None,
        memory: Tensor | None = None,
        memory_real: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        n_cached = cache.length if cache else 0
        check_ids(ids, real, self.vocab_size, self.config.context, n_cached)
        length = ids.shape[1]
        if real is None:
            positions = torch.arange(n_cached, n_cached + length, device=ids.device)[None]
        else:  # padding takes no position
            positions = (real.cumsum(dim=1) - 1).clamp(min=0)[:, n_cached:]  # (B, T)

        x = self.embedding(ids, positions)  # (B, T, D)
        rotation = self.rotary(positions, x.dtype) if self.rotary else None
        for layer, block in enumerate(self.blocks):
            own, cross = (cache.own[layer], cache.cross[layer]) if cache else (None, None)
            n_keys = length + (own.length if own else 0)
            mask = (
                decoder_mask(length, n_keys, self.config.window_of(layer), real, x.device)
                if self.causal
                else padding_mask(real)
            )
            inputs = (x, mask, rotation, memory, padding_mask(memory_real), own, cross)
            if self.recompute and cache is None and torch.is_grad_enabled():
                # Only the block's inputs are kept. The backward pass runs it again for the rest.
                x = checkpoint(block, *inputs, use_reentrant=False)
            else:
                x = block(*inputs)
        if cache:
            cache.length += length
        return x if self.norm is None else self.norm(x)


class Transformer(nn.Module):
    """A decoder, with an encoder before it if the config has encoder layers.

    `real` and `source_real` mark the tokens that are not padding, as (B, T) and (B, S) booleans.
    With a cache, `ids` holds the new tokens alone and `real` covers the cached ones too.
    """

    def __init__(
        self, config: ModelConfig, attention: AttentionKernel = "fused", recompute: bool = False
    ) -> None:
        super().__init__()
        config.require_built()
        self.config = config
        self.encoder = Stack(config, causal=False) if config.has_encoder else None
        self.decoder = Stack(config, causal=True)
        self.head = nn.Linear(config.d_model, config.vocab_size, config.head_bias == "learned")
        if config.head_bias == "fixed":
            del self.head.bias
            self.head.register_buffer("bias", torch.zeros(config.vocab_size))
        self.tie_weights()
        self.use_attention(attention)
        self.use_recompute(recompute)
        initialize(self)

    def encode(self, source: Tensor, source_real: Tensor | None = None) -> Tensor:
        """Source ids (B, S) -> the memory that the decoder reads, (B, S, D)."""
        if self.encoder is None:
            raise UserError("This model is decoder-only, so it takes no source.")
        return self.encoder(source, source_real)

    def decode(
        self,
        ids: Tensor,
        memory: Tensor | None = None,
        *,
        real: Tensor | None = None,
        source_real: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Ids (B, T) -> the vectors (B, T, D) that `head` turns into logits."""
        check_memory(self.config.has_encoder, memory, ids)
        return self.decoder(ids, real, memory, source_real, cache)

    def forward(
        self,
        ids: Tensor,
        *,
        source: Tensor | None = None,
        real: Tensor | None = None,
        source_real: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Ids (B, T) -> logits (B, T, V) for the token that follows each."""
        memory = None if source is None else self.encode(source, source_real)
        return self.head(self.decode(ids, memory, real=real, source_real=source_real, cache=cache))

    def tie_weights(self) -> None:
        """Point every user of a shared embedding at the decoder's matrix."""
        shared = self.decoder.embedding.tokens.weight
        if self.encoder is not None and self.config.source_vocab_size is None:
            self.encoder.embedding.tokens.weight = shared
        if self.config.tie_embeddings:
            self.head.weight = shared

    def use_attention(self, kernel: AttentionKernel) -> None:
        """Switch every layer between the two stock cores, whose results are the same."""
        for module in list(self.modules()):
            if isinstance(module, MultiHeadAttention):
                module.use_core(kernel)

    def use_recompute(self, recompute: bool) -> None:
        """Trade time for memory: run each block again in the backward pass."""
        for stack in filter(None, (self.encoder, self.decoder)):
            stack.recompute = recompute
