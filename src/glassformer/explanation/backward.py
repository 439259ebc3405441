"""One real training step, watched as it runs. It changes the model that it is given."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from glassformer.config.optimizer import Tuning
from glassformer.config.workload import Workload
from glassformer.explanation.capture import stream_paths
from glassformer.explanation.records import Array, Training, Update
from glassformer.model import Transformer
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner


def train_once(model: Transformer, batch: Batch) -> Training:
    config = model.config
    tuning = Tuning(rate=_gentle_rate(sum(tensor.numel() for tensor in model.parameters())))
    workload = Workload(seq=batch.ids.shape[1], device=batch.ids.device.type)  # type: ignore[arg-type]
    learner = Learner(model.requires_grad_(), workload, tuning)
    model.eval()  # without dropout, this is the forward pass that the trace shows

    name = f"decoder.blocks.{config.n_layers - 1}.ffn.down.weight"
    matrix = model.get_parameter(name)
    before, matrix_gradient = matrix.detach().clone(), torch.zeros_like(matrix)
    matrix.register_hook(matrix_gradient.copy_)
    gradients = _watch_weights(model)
    flow: dict[str, Array] = {}
    stacks = ["encoder"] * config.has_encoder + ["decoder"]
    for stack in stacks:
        for path in stream_paths(config, stack):
            model.get_submodule(path).register_forward_hook(partial(_watch_stream, flow, path))

    loss_before = float(learner.step([batch]))
    with torch.no_grad():
        loss_after = float(learner.loss(batch)) / batch.n_scored

    at = row, column = divmod(int(matrix_gradient.abs().argmax()), matrix.shape[1])
    old, gradient, new = (x[at].item() for x in (before, matrix_gradient, matrix))
    return Training(
        tuning,
        loss_before,
        loss_after,
        gradients,
        {stack: np.stack([flow[path] for path in stream_paths(config, stack)]) for stack in stacks},
        _adam_by_hand(f"{name}[{row}, {column}]", old, gradient, new, tuning),
    )


def _gentle_rate(n_parameters: int) -> float:
    """Adam's first step moves every weight by the rate. This keeps the whole move near 0.1 long."""
    return min(1e-3, 10.0 ** round(math.log10(0.1 / math.sqrt(n_parameters))))


def _watch_weights(model: nn.Module) -> dict[str, float]:
    """Fills with each gradient's norm, before the optimizer frees it."""
    norms: dict[str, float] = {}

    def measure(name: str, gradient: Tensor) -> None:
        # Summed in 64 bits on the CPU, since Apple's GPUs have no such type.
        norms[name] = float(gradient.norm(dim=-1).cpu().double().norm())

    for name, parameter in model.named_parameters():
        parameter.register_hook(partial(measure, name))
    return norms


def _watch_stream(
    flow: dict[str, Array], path: str, module: nn.Module, arguments: object, output: Tensor
) -> None:
    def measure(gradient: Tensor) -> None:
        flow[path] = gradient[0].norm(dim=-1).cpu().numpy()

    if output.requires_grad:
        output.register_hook(measure)


def _adam_by_hand(name: str, before: float, gradient: float, real: float, tuning: Tuning) -> Update:
    mean, square = (1 - tuning.beta1) * gradient, (1 - tuning.beta2) * gradient**2
    corrected_mean, corrected_square = mean / (1 - tuning.beta1), square / (1 - tuning.beta2)
    after = before - tuning.rate * corrected_mean / (math.sqrt(corrected_square) + tuning.eps)
    return Update(
        name, before, gradient, mean, square, corrected_mean, corrected_square, after, real
    )
