"""The transformer, and the pieces that it is made of. Each piece also works alone.

Shapes use one legend: B batch, T target length, S source (or key) length, D width, H query heads,
G key/value heads, E head width, F feed-forward width, V vocabulary.
"""

from glassformer.model.attention import (
    ExplicitAttention,
    MultiHeadAttention,
    scaled_dot_product_attention,
)
from glassformer.model.block import Block
from glassformer.model.cache import KVCache
from glassformer.model.fused import FusedAttention
from glassformer.model.layers import Dropout, FeedForward, LayerNorm, RMSNorm
from glassformer.model.masks import causal_mask, padding_mask
from glassformer.model.transformer import Transformer

__all__ = [
    "Block",
    "Dropout",
    "ExplicitAttention",
    "FeedForward",
    "FusedAttention",
    "KVCache",
    "LayerNorm",
    "MultiHeadAttention",
    "RMSNorm",
    "Transformer",
    "causal_mask",
    "padding_mask",
    "scaled_dot_product_attention",
]
