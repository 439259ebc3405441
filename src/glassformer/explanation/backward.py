"""One real training step, watched as it runs. It changes the model that it is given."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from glassformer.config.optimizer import Tuning
from glassformer.config.workload import Workload
from glassformer.explanation.outline import depths_of
from glassformer.explanation.prediction import stream_paths
from glassformer.explanation.recording import first_tensor
from glassformer.explanation.records import Array, Training, Update
from glassformer.model import Transformer
from glassformer.step.batch import Batch
from glassformer.step.learner import Learner


def train_once(model: Transformer, batch: Batch) -> Training:
    tuning = Tuning(rate=_gentle_rate(sum(tensor.numel() for tensor in model.parameters())))
    workload = Workload(seq=batch.ids.shape[1], device=batch.ids.device.type)  # type: ignore[arg-type]
    learner = Learner(model.requires_grad_(), workload, tuning, batch.ids.device)
    model.eval()  # without dropout, this is the forward pass that the trace shows

    steepest = _watch_matrices(model)
    gradients = _watch_weights(model)
    streams = {stack: stream_paths(model, stack) for stack in depths_of(model)}
    flow = {stack: _watch_stream(model, paths) for stack, paths in streams.items()}

    loss_before = float(learner.step([batch]))
    flow = {stack: rows[:] for stack, rows in flow.items() if _is_table(rows, len(streams[stack]))}
    with torch.no_grad():
        loss_after = float(learner.loss(batch)) / batch.n_scored

    name, (row, column), old, gradient = next((x for x in steepest if x[-1]), steepest[0])
    new = model.get_parameter(name)[row, column].item()
    return Training(
        tuning,
        loss_before,
        loss_after,
        gradients,
        {stack: np.stack(rows) for stack, rows in flow.items()},
        _adam_by_hand(f"{name}[{row}, {column}]", old, gradient, new, tuning),
    )


def _gentle_rate(n_parameters: int) -> float:
    """Adam's first step moves every weight by the rate. This keeps the whole move near 0.1 long."""
    return min(1e-3, 10.0 ** round(math.log10(0.1 / math.sqrt(n_parameters))))


def _watch_matrices(model: Transformer) -> list[tuple[str, tuple[int, int], float, float]]:
    """Fills with the place, value and gradient of the steepest weight in the last block's output
    matrix. A model without that one has all of its matrices watched, from the last to the first.
    """
    found = []
    matrices = {name: x for name, x in model.named_parameters() if x.ndim == 2}
    usual = f"decoder.blocks.{depths_of(model)['decoder'] - 1}.ffn.down.weight"

    def measure(name: str, gradient: Tensor) -> None:
        at = divmod(int(gradient.abs().argmax()), gradient.shape[1])
        found.append((name, at, matrices[name][at].item(), gradient[at].item()))

    for name in [usual] if usual in matrices else matrices:
        matrices[name].register_hook(partial(measure, name))
    return found


def _watch_weights(model: nn.Module) -> dict[str, float]:
    """Fills with each gradient's norm, before the optimizer frees it."""
    norms: dict[str, float] = {}

    def measure(name: str, gradient: Tensor) -> None:
        # Summed in 64 bits on the CPU, since Apple's GPUs have no such type.
        norms[name] = float(gradient.norm(dim=-1).cpu().double().norm())

    for name, parameter in model.named_parameters():
        parameter.register_hook(partial(measure, name))
    return norms


def _watch_stream(model: nn.Module, paths: list[str]) -> list[Array]:
    """Fills with a row for each call of these modules: the gradient's norm at each position."""
    rows: list[Array] = []

    def measure(row: Array, gradient: Tensor) -> None:
        row[:] = gradient[0].norm(dim=-1).cpu().numpy()

    def watch(module: nn.Module, arguments: object, output: object) -> None:
        if (x := first_tensor(output)) is not None and x.ndim == 3:
            rows.append(np.zeros(x.shape[1], np.float32))
            if x.requires_grad:
                x.register_hook(partial(measure, rows[-1]))

    modules = dict(model.named_modules(remove_duplicate=False))
    for module in {modules[path] for path in paths if path in modules}:
        module.register_forward_hook(watch)
    return rows


def _is_table(rows: list[Array], n_rows: int) -> bool:
    return len(rows) == n_rows and len(set(map(len, rows))) == 1


def _adam_by_hand(name: str, before: float, gradient: float, real: float, tuning: Tuning) -> Update:
    mean, square = (1 - tuning.beta1) * gradient, (1 - tuning.beta2) * gradient**2
    corrected_mean, corrected_square = mean / (1 - tuning.beta1), square / (1 - tuning.beta2)
    after = before - tuning.rate * corrected_mean / (math.sqrt(corrected_square) + tuning.eps)
    return Update(
        name, before, gradient, mean, square, corrected_mean, corrected_square, after, real
    )
