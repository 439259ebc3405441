"""How a model departs from its config: in its modules, their tensors, their hooks or their code."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from glassformer.config.model import ModelConfig
from glassformer.edits.code import patched_method, while_code_is_unchanged
from glassformer.edits.probe import Findings, probe
from glassformer.model.attention import CORES, ExplicitAttention
from glassformer.model.blank import blank, with_repeated_blocks
from glassformer.model.block import Block
from glassformer.model.lora import LoRALinear
from glassformer.model.nf4 import NF4Linear
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase

DepartureKind = Literal[
    "replaced", "added", "removed", "hooked", "patched", "setting", "tensor", "source"
]

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODES = ("training", "recompute")  # these say how a model runs, and not what it computes
_EVERY_MODULES = frozenset(vars(nn.Module()))  # PyTorch's own attributes


class Departure(NamedTuple):
    path: str  # of the module; "" is the whole model
    kind: DepartureKind
    detail: str = ""  # the name of a class, a method, a setting or a tensor

    def __str__(self) -> str:
        path, detail = self.path or Phrase("the model"), self.detail
        words = {
            "replaced": Phrase("{path} is replaced by {detail}", path=path, detail=detail),
            "added": Phrase("{path} is an added {detail}", path=path, detail=detail),
            "removed": Phrase("{path} is removed", path=path),
            "hooked": Phrase("{path} has a hook", path=path),
            "patched": Phrase("{path} runs a patched {detail}", path=path, detail=detail),
            "setting": Phrase("{path} has another {detail}", path=path, detail=detail),
            "tensor": Phrase("{path} differs in the tensor {detail}", path=path, detail=detail),
            "source": Phrase(
                "{path} does not compute its formula, so its source was edited", path=path
            ),
        }
        return words[self.kind]


class Departures(tuple[Departure, ...]):
    """Empty for a stock model. As text, it names the first module and counts the rest."""

    def within(self, path: str) -> "Departures":
        """Those of this module, and of the modules inside it."""
        return Departures(each for each in self if is_within(each.path, path))

    def __str__(self) -> str:
        if (n_more := len({each.path for each in self}) - 1) < 1:
            return str(self[0]) if self else Phrase("nothing is changed")
        return Phrase(
            "{first}, and {n:,} more {n:module is|modules are} changed", first=self[0], n=n_more
        )


def is_within(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(f"{parent}.")


def departures(model: Transformer) -> Departures:
    """New values of weights are no departure, nor are our own adapters and faster equals."""
    stock, findings = _stock_and_findings(model.config)
    found = list(_Comparison(stock).of("", model, stock))
    if any(getattr(torch_modules, f"_global{name}") for name in HOOKS):
        found.append(Departure("", "hooked"))
    known = [each.path for each in found if each.kind in ("replaced", "removed", "patched")]
    kinds = {type(module) for module in model.modules()} if findings != Findings() else set()
    for kernel in [name for name, kind in CORES.items() if kind in kinds] or ["fused"]:
        for path in getattr(findings, kernel):
            if not any(is_within(path, parent) for parent in known):
                found.append(Departure(path, "source"))
    return Departures(dict.fromkeys(found))


@while_code_is_unchanged
def _stock_and_findings(config: ModelConfig) -> tuple[Transformer, Findings]:
    with blank():
        stock = with_repeated_blocks(config)
    return stock, probe(config)


class _Comparison:
    """Goes through a model and its stock twin side by side."""

    def __init__(self, stock: Transformer) -> None:
        self.config = stock.config
        self.patched_method: Callable[[type], str | None] = cache(patched_method)
        # A tensor that two modules share has one twin, and the twin has only that one. The stock
        # blocks are repeated, so a twin is known by its block as well.
        self.twins: dict[int, tuple[str, int]] = {}
        self.owners: dict[tuple[str, int], Tensor] = {}

    def of(
        self, path: str, module: nn.Module, stock: nn.Module, block: str = ""
    ) -> Iterator[Departure]:
        block = path if isinstance(stock, Block) else block
        kind = vars(type(module)).get("stands_for", type(module))
        if kind is ExplicitAttention and type(stock) in CORES.values():
            stock = ExplicitAttention(self.config.attention_dropout)
        if kind is not type(stock):
            yield Departure(path, "replaced", kind.__name__)
            if not isinstance(module, type(stock)):
                return
        elif method := self.patched_method(type(module)):
            yield Departure(path, "patched", method)
        if any(getattr(module, name) for name in HOOKS):
            yield Departure(path, "hooked")
        yield from self._settings(path, module, stock)
        yield from self._tensors(path, module, stock, block)
        ours, theirs = module._modules, stock._modules
        for name in theirs | ours:
            child, twin, inner = ours.get(name), theirs.get(name), f"{path}.{name}".lstrip(".")
            if child is not None and twin is not None:
                yield from self.of(inner, child, twin, block)
            elif child is not None:
                yield Departure(inner, "added", type(child).__name__)
            elif twin is not None:
                yield Departure(inner, "removed")

    def _settings(self, path: str, module: nn.Module, stock: nn.Module) -> Iterator[Departure]:
        """An attribute that the stock module lacks is harmless, unless it hides a method."""
        ours, theirs = vars(module), vars(stock)
        for name in sorted(ours.keys() - _EVERY_MODULES):
            value = ours[name]
            if name in theirs:
                is_setting = not name.startswith("_") and name not in _MODES
                if is_setting and not _equal(value, theirs[name]):
                    yield Departure(path, "setting", name)
            elif callable(value) and callable(getattr(type(stock), name, None)):
                yield Departure(path, "patched", name)

    def _tensors(
        self, path: str, module: nn.Module, stock: nn.Module, block: str
    ) -> Iterator[Departure]:
        ours, theirs = module._parameters | module._buffers, stock._parameters | stock._buffers
        for name in theirs | ours:
            is_adapter = isinstance(module, LoRALinear) and name not in theirs
            is_quantized = isinstance(module, NF4Linear) and name != "bias"
            if is_adapter or is_quantized:
                continue
            if not self._match(ours.get(name), theirs.get(name), block):
                yield Departure(path, "tensor", name)

    def _match(self, tensor: Tensor | None, twin: Tensor | None, block: str) -> bool:
        if tensor is None or twin is None:
            return tensor is twin
        key = block, id(twin)
        is_tied_alike = (
            self.twins.setdefault(id(tensor), key) == key
            and self.owners.setdefault(key, tensor) is tensor
        )
        return is_tied_alike and tensor.shape == twin.shape and isinstance(tensor, type(twin))


def _equal(value: Any, stock: Any) -> bool:
    if torch.is_tensor(stock):  # edited source made it, and the probe judges that
        return True
    return value is stock or (not torch.is_tensor(value) and value == stock)
