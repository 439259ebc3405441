"""How transformers writes each family. It changes the memory, but no parameter and no FLOP."""

from typing import Literal, NamedTuple


class Idiom(NamedTuple):
    """The defaults are how it writes Llama."""

    fused_qkv: bool = False
    fused_gate: bool = False
    fused_experts: bool = True  # and latent attention's projections
    # RMSNorm works in fp32, and narrows before the gain, after it, or to the gain's type.
    norm_narrows: Literal["before", "after", "to_gain"] = "before"
    rotary_code: Literal["whole", "sliced", "halves", "fp32"] = "whole"
    explicit_only: bool = False  # it has no fused attention
    fp32_softmax: bool = True
    scaled_query: bool = False  # the queries are scaled, and not the scores
    fp32_router: bool = False  # the router's weights stay in fp32
    fp32_shares: bool = True  # of the experts that a token visits


_OLMO = Idiom(norm_narrows="after", rotary_code="fp32")
# The families that the walk describes. Any other is traced, so none is added here.
IDIOMS: dict[str | None, Idiom] = {
    None: Idiom(fused_experts=False),  # our own blocks
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"), Idiom()),
    "bart": Idiom(fp32_softmax=False),
    "deepseek_v3": Idiom(fp32_router=True),
    "gemma2": Idiom(norm_narrows="after", explicit_only=True),
    "gemma3_text": Idiom(norm_narrows="after"),
    "gemma3": Idiom(norm_narrows="after"),
    "gpt2": Idiom(fused_qkv=True, fp32_softmax=False),
    "gpt_neox": Idiom(fused_qkv=True, rotary_code="sliced"),
    "gpt_oss": Idiom(
        norm_narrows="after", rotary_code="halves", explicit_only=True, fp32_shares=False
    ),
    "marian": Idiom(fp32_softmax=False),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "opt": Idiom(scaled_query=True),
    "phi3": Idiom(fused_qkv=True, fused_gate=True, rotary_code="sliced"),
    "t5": Idiom(norm_narrows="to_gain", fp32_softmax=False),
}
