"""What each part of transformers' model is for, as far as its name and its type say."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from inspect import unwrap
from typing import Any

from torch import nn

from glassformer.costing.serving.record import Role, Weight
from glassformer.verify.measure import parameter_sizes
from glassformer.verify.repeats import LikeLayers

# A module's component is the first whose pattern matches its path, spelled as ".name:Type".
_COMPONENTS = {
    "adapters": r"\.lora_",
    "norm": r"norm\w*$",
    "embedding": r"embedding\w*$",
    "experts": r"\.experts\b",
    "ffn": r"mlp|moe|feed_?forward|ffn|layerff|router|\.fc\d|(intermediate|\.output):(?!.*self)",
    "recurrent": r"mamba|:\w*mixer|delta|linear_?att|lightning|recurrent|shortconv|rwkv|lstm",
    "attention": r"attention|attn",
}
_VISITED = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "top_k")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class TheirParts:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self.sizes, self.layer_of = parameter_sizes(model), LikeLayers(model).layer_of

    def component_of(self, module: str) -> str:
        if self._modules[module] is self._model.get_output_embeddings():
            return "head"
        layer, names = self.layer_of(module), module.split(".")
        # The types of the model and of its layers name only the family, so they are left out.
        paths = (".".join(names[: n + 1]) for n in range(len(names)))
        way = [x for x in paths if x and (x.startswith(f"{layer}.") if layer else x == module)]
        words = "".join(f".{x.rpartition('.')[2]}:{self._type_of(x)}" for x in way)
        if not layer and re.search(r"head|^cls\b", module) and "norm" not in words.lower():
            return "head"
        return next((k for k, x in _COMPONENTS.items() if re.search(x, words.lower())), "other")

    @cached_property
    def parameters_by_component(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for name, size in self.sizes.items():
            totals[self.component_of(name.rpartition(".")[0])] += size
        return totals

    def parameters_by_layer(self) -> Counter[str]:
        """Under the paths that our own blocks have."""
        totals: Counter[str] = Counter()
        for name, size in self.sizes.items():
            if layer := self.layer_of(name):
                stack = "encoder" if "encoder" in layer else "decoder"
                totals[f"{stack}.blocks.{layer.rpartition('.')[2]}"] += size
        return totals

    def flops_by_component(self, by_module: Mapping[str, int]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for module, count in by_module.items():
            component, has_parts = self.component_of(module), self._modules[module]._modules
            is_core = component == "attention" and has_parts and "base_layer" not in has_parts
            totals["scores" if is_core else component] += count
        return totals

    @property
    def active_share(self) -> float:
        """Of a layer's experts, those that one token visits."""
        sparse = [x for x in self._modules.values() if "experts" in x._modules]
        holders = [each for module in sparse[:1] for each in module.modules()]
        holders += [self._model.config.get_text_config()] if sparse else []

        def setting(names: tuple[str, ...]) -> int:
            values = (getattr(holder, name, None) for holder in holders for name in names)
            return next((value for value in values if isinstance(value, int)), 0)

        visited, count = setting(_VISITED), setting(_EXPERTS)
        return visited / count if visited and count else 1.0

    @property
    def widens_logits(self) -> bool:
        """The loss that most families share works in fp32. One of a family's own may not."""
        return "loss_function" in unwrap(type(self._model).forward).__code__.co_names

    def weights(self) -> Iterator[Weight]:
        has_source = self._model.config.is_encoder_decoder
        for name in self.sizes:
            path = name.rpartition(".")[0]
            module, shape = self._modules[path], tuple(self._model.get_parameter(name).shape)
            role = self._role_of(path, len(shape) if "bias" not in name.split(".")[-1] else 1)
            is_stack = role == "expert" and len(shape) == 3
            is_conv1d = type(module).__name__ == "Conv1D" and role == "linear"
            if is_conv1d or (is_stack and getattr(module, "is_transposed", True)):
                shape = (*shape[:-2], shape[-1], shape[-2])
            shape = (1, *shape) if role == "expert" and not is_stack else shape
            yield Weight(name, shape, role, has_source and "encoder." in name)

    def _type_of(self, path: str) -> str:
        """Without the family's name, which may have "Moe" in it."""
        family = re.sub("(Text)?Config$", "", type(self._model.config).__name__)
        return type(self._modules[path]).__name__.removeprefix(family)

    def _role_of(self, path: str, n_axes: int) -> Role:
        module, component = self._modules[path], self.component_of(path)
        if n_axes < 2 or isinstance(module, nn.modules.conv._ConvNd):
            return "other"
        if isinstance(module, nn.Embedding):
            is_of_tokens = len(module.weight) == len(self._model.get_input_embeddings().weight)
            return "embedding" if is_of_tokens and "position" not in path else "other"
        if module is self._model.get_output_embeddings():
            return "head"
        if component == "experts":
            return "expert"
        parent, _, name = path.rpartition(".")
        if "router" in path or (name == "gate" and "experts" in self._modules[parent]._modules):
            return "router"
        return "linear" if n_axes == 2 or isinstance(module, nn.Linear) else "other"
