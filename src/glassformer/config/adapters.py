"""Which of a block's linear layers LoRA adapts, by our names or by PEFT's."""

import re
from collections.abc import Collection, Iterable

from glassformer.errors import UserError
from glassformer.phrases import Joined

# Hugging Face's families have many names for the same few layers, and some fuse them.
_THEIRS = {
    "q": "q_proj",
    "k": "k_proj",
    "v": "v_proj",
    "q k v": "c_attn qkv_proj query_key_value",
    "out": "o o_proj out_proj dense",
    "gate": "gate_proj wi_0",
    "up": "up_proj c_fc fc1 dense_h_to_4h wi wi_1",
    "gate up": "gate_up_proj",
    "down": "down_proj fc2 dense_4h_to_h wo",
    "out down": "c_proj",
    "q_pack": "q_a_proj",
    "q q_position": "q_b_proj",
    "kv_pack k_position": "kv_a_proj_with_mqa",
    "k v": "kv_b_proj",
}
_OURS = {name: ours.split() for ours, theirs in _THEIRS.items() for name in theirs.split()}


def our_targets(names: Iterable[str]) -> tuple[str, ...] | None:
    """None stands for every layer. Each name may be several, with commas between them."""
    words = ",".join(names).lower().replace(",", " ").split()
    if not words:
        raise UserError("--lora-targets names no layer. Give some, such as q,v, or leave it out.")
    if {"all", "all-linear"} & set(words):
        return None
    return tuple(dict.fromkeys(ours for word in words for ours in _OURS.get(word, [word])))


def our_paths(theirs: str) -> list[str]:
    """The layers of ours that one of transformers' holds, as far as its own path says."""
    path = theirs.lower()
    *_, leaf = path.split(".")
    owner = "cross" if re.search("cross|encoder_attn|encdec", path) else "attention"
    names = ["down" if ".mlp." in path else "out"] if leaf == "c_proj" else _OURS.get(leaf, [leaf])
    return [f"{'ffn' if name in ('gate', 'up', 'down') else owner}.{name}" for name in names]


def is_target(path: str, targets: Collection[str] | None) -> bool:
    """A target is the end of a layer's path: "q", or "cross.q" for one kind of attention."""
    return targets is None or any(f".{path}".endswith(f".{target}") for target in targets)


def require_targets(targets: Collection[str] | None, paths: Collection[str]) -> None:
    """`paths` are the layers that could be adapted. Each target must be some of them."""
    for target in targets or ():
        if not any(is_target(path, [target]) for path in paths):
            names = dict.fromkeys(path.rpartition(".")[2] for path in paths)
            raise UserError(
                "--lora-targets has {target!r:.80}, and this model's blocks have no such layer to "
                "adapt. Choose from {names}.",
                target=target,
                names=Joined(", ", names),
            )
