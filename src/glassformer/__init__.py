"""Explain, cost, train and run transformers, from one set of readable blocks.

Public names load on first use, so that `import glassformer` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from glassformer.forks import guard_forks as _guard_forks

if TYPE_CHECKING:
    from glassformer.api.chat import chat as chat
    from glassformer.api.compare import compare as compare
    from glassformer.api.cost import cost as cost
    from glassformer.api.evaluate import evaluate as evaluate
    from glassformer.api.explain import explain as explain
    from glassformer.api.export import export as export
    from glassformer.api.generate import generate as generate
    from glassformer.api.generate import stream as stream
    from glassformer.api.heads import heads as heads
    from glassformer.api.preview import preview as preview
    from glassformer.api.save import save as save
    from glassformer.api.train import resume as resume
    from glassformer.api.train import train as train
    from glassformer.api.translate import translate as translate
    from glassformer.api.vary import vary as vary
    from glassformer.config.model import ModelConfig as ModelConfig
    from glassformer.config.workload import Workload as Workload
    from glassformer.errors import UserError as UserError
    from glassformer.explanation.interventions.ablation import Ablation as Ablation
    from glassformer.model.transformer import Transformer as Transformer
    from glassformer.server.serve import serve as serve
    from glassformer.store.load import load as load
    from glassformer.store.snapshots import snapshots as snapshots

__version__ = "0.1.0"

_guard_forks()

_HOMES = {
    "Ablation": "explanation.interventions.ablation",
    "ModelConfig": "config.model",
    "Transformer": "model.transformer",
    "UserError": "errors",
    "Workload": "config.workload",
    "chat": "api.chat",
    "compare": "api.compare",
    "cost": "api.cost",
    "evaluate": "api.evaluate",
    "explain": "api.explain",
    "export": "api.export",
    "generate": "api.generate",
    "heads": "api.heads",
    "load": "store.load",
    "preview": "api.preview",
    "resume": "api.train",
    "save": "api.save",
    "serve": "server.serve",
    "snapshots": "store.snapshots",
    "stream": "api.generate",
    "train": "api.train",
    "translate": "api.translate",
    "vary": "api.vary",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'glassformer' has no attribute {name!r}")
    return getattr(import_module(f"glassformer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
