"""The two stock attention cores stand in for each other only while they compute the same."""

from torch import nn

from glassformer.config.workload import AttentionKernel
from glassformer.edits.code import patched_method
from glassformer.edits.departures import HOOKS, Departures
from glassformer.edits.probe import probe
from glassformer.model.attention import CORES, MultiHeadAttention
from glassformer.model.transformer import Transformer


def edited_core(model: Transformer) -> AttentionKernel | None:
    """The core whose class is patched or whose source is edited, if the two differ."""
    findings = probe(model.config)
    if patched_method(CORES["explicit"]):
        return "explicit"
    if patched_method(CORES["fused"]):
        return "fused"
    if findings.cores_agree:
        return None
    return "explicit" if findings.explicit else "fused"


def use_edited_core(model: Transformer) -> None:
    """For a model that we have just made: whoever edits a core means it to be run."""
    if kernel := edited_core(model):
        model.use_attention(kernel)


def switch_cores(model: Transformer, kernel: AttentionKernel, changed: Departures) -> None:
    """Like `use_attention`, but a core that the user has touched stays."""
    if edited_core(model):
        return
    touched = Departures(each for each in changed if each.kind != "source")
    for path, module in model.named_modules():
        if isinstance(module, MultiHeadAttention) and not touched.within(f"{path}.core"):
            # `changed` does not look inside an added module, and a new core would lose its hooks.
            parts = module.core.modules() if isinstance(module.core, nn.Module) else ()
            if not any(getattr(part, name) for part in parts for name in HOOKS):
                module.use_core(kernel)
