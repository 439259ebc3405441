"""Each step's value, from the real forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.edits.watching import value_at, watching
from glassformer.errors import UserError
from glassformer.explanation.records import Example
from glassformer.graph.node import Node
from glassformer.model import Transformer
from glassformer.step.batch import Batch


def as_batch(example: Example, device: torch.device) -> Batch:
    ids, labels = torch.tensor([example.inputs.ids]), torch.tensor([example.labels.ids])
    source = torch.tensor([example.source.ids]) if example.source else None
    return Batch(ids, labels, source).to(device)


@torch.no_grad()
def capture(model: Transformer, nodes: Sequence[Node], batch: Batch) -> dict[str, Tensor]:
    """Each step's value, on the CPU, from one forward pass with the textbook attention."""
    model.use_attention("explicit")
    with watching(model, (node.site.module for node in nodes if node.site)) as calls:
        logits = model(batch.ids, source=batch.source)
    values = {}
    for node in nodes:
        value = (value_at(node.site, calls) if node.site else logits.softmax(dim=-1)).cpu()
        if node.operation != "mask" and not value.isfinite().all():
            raise UserError(
                f"The model's values stop being finite numbers at {node.name}. Its weights are "
                "damaged, or its training diverged: use an earlier checkpoint."
            )
        values[node.name] = value
    return values


def stream_paths(config: ModelConfig, stack: str) -> list[str]:
    """The modules whose outputs are the residual stream: the embedding, then each block."""
    n_layers = config.n_encoder_layers if stack == "encoder" else config.n_layers
    return [f"{stack}.embedding", *(f"{stack}.blocks.{layer}" for layer in range(n_layers))]
