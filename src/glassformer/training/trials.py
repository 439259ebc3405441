"""Short runs of a changed model, which show what holds for it. Each leaves it as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

import torch
from torch import Tensor

from glassformer.edits.apply import blaming, evaluating
from glassformer.edits.departures import departures
from glassformer.edits.mistakes import notes_on_mistakes
from glassformer.edits.probe import agree, apart
from glassformer.model.transformer import Transformer
from glassformer.phrases import Phrase
from glassformer.step.batch import Batch
from glassformer.step.objective import CrossEntropy
from glassformer.store.layout import saved_buffers
from glassformer.verify.instruments import FlopCounter, SavedTensors

_SHORT, _LONG = 8, 128  # tokens
_N_ROWS, _N_LOGITS = 2, 32


def learns_from_zeros(model: Transformer) -> bool:
    """Whether a gradient reaches each matrix that starts at zero, once those after it have moved.

    One does not if the matrix is frozen, or if its result is squared or meets a gate that is shut.
    """
    zeros = [parameter for parameter in model.parameters() if not parameter.any()]
    waiting = [parameter for parameter in zeros if parameter.requires_grad]
    with _trial(model, is_training=False):
        while waiting:
            moved = set()
            for parameter, gradient in zip(waiting, _gradients(model, waiting), strict=True):
                if not gradient.isfinite().all():
                    return False
                if gradient.any():
                    parameter.data = -0.01 * gradient.sign()
                    moved.add(parameter)
            waiting = [parameter for parameter in waiting if moved and parameter not in moved]
        return all(parameter.any() for parameter in zeros if parameter.ndim > 1)


def can_recompute(model: Transformer) -> bool:
    """Running a block twice must give the same gradients, and move no statistic twice."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A wrong gradient spreads to all layers before it, so the small tensors are enough to show it.
    watched, results = [p for p in trained if p.numel() <= 2**16] or trained, []
    for recompute in (False, True):
        with _trial(model, has_random_weights=True):
            model.use_recompute(recompute)
            try:
                results.append([*_gradients(model, watched), *_copies_of_buffers(model)])
            except torch.utils.checkpoint.CheckpointError:
                return False
            finally:
                model.use_recompute(False)
    return all(agree(a.double(), b.double()) for a, b in zip(*results, strict=True) if a.numel())


def mistakes(model: Transformer) -> list[str]:
    """With random weights, since a matrix that starts at zero hides all that comes before it."""
    with _trial(model, has_random_weights=True):
        return notes_on_mistakes(model, departures(model))


def runs_in_mixed_precision(model: Transformer, device: torch.device) -> bool:
    try:
        with _trial(model.to(device)), torch.enable_grad():
            with torch.autocast(device.type, torch.bfloat16):
                loss = _loss(model, _SHORT)
            loss.backward()
            return bool(loss.isfinite())
    except Exception:  # a user's code may refuse a type with any error
        return False
    finally:
        model.zero_grad()
        model.to("cpu")


def saved_bytes(model: Transformer, seq: int) -> int:
    """What autograd keeps of one sequence. Three short ones give the parabola that it lies on."""

    def measure(length: int) -> int:
        with _trial(model), torch.enable_grad(), (saved := SavedTensors(model.parameters())):
            _loss(model, length)
        return saved.total // _N_ROWS

    unit = 16
    if seq <= 3 * unit:
        return measure(seq)
    first, second, third = (measure(n * unit) for n in (1, 2, 3))
    n_more, bend = seq / unit - 3, max(0, third - 2 * second + first)
    return round(third + n_more * (third - second) + n_more * (n_more + 1) / 2 * bend)


def flops(model: Transformer, seq: int) -> int:
    """Of the forward and backward pass over one sequence."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with _trial(model, model.training), FlopCounter() as counter:
        _gradients(model, trained, seq)
    return counter.total // _N_ROWS


def structure_of(model: Transformer) -> str:
    """A digest of its changes and its tensors' shapes."""
    shapes = [(name, *p.shape, p.requires_grad) for name, p in model.named_parameters()]
    return sha256(repr((sorted(departures(model)), shapes)).encode()).hexdigest()[:16]


def sample_logits(model: Transformer) -> tuple[float, ...]:
    """Some that tell what the model computes, whatever it has learned. None if they vary."""
    samples = []
    for _ in range(2):
        with _trial(model, has_random_weights=True):
            logits = CrossEntropy(model, departures(model)).logits(_batch(model, _LONG))
            samples.append(logits.flatten()[torch.randint(logits.numel(), (_N_LOGITS,))])
    is_repeatable = torch.equal(*samples) and bool(samples[0].isfinite().all())
    return tuple(samples[0].tolist()) if is_repeatable else ()


@contextmanager
def _trial(
    model: Transformer, is_training: bool = True, has_random_weights: bool = False
) -> Iterator[None]:
    values = {parameter: parameter.data for parameter in model.parameters()}
    buffers = {module: dict(module._buffers) for module in model.modules()}
    copies = {buffer: buffer.detach().clone() for buffer in model.buffers()}
    try:
        with blaming(Phrase("The changed model does not train")), apart(), evaluating(model):
            model.train(is_training)
            for parameter in model.parameters():
                if has_random_weights and parameter.requires_grad:
                    parameter.data = _random_like(parameter)
            yield
    finally:
        for module, own in buffers.items():
            module._buffers = own
        for tensor, value in (values | copies).items():
            tensor.data = value


def _random_like(parameter: Tensor) -> Tensor:
    values = torch.rand_like(parameter)
    if parameter.ndim < 2:
        return values.add_(0.25)
    return values.sub_(0.5).mul_(3 * parameter.shape[-1] ** -0.5)


def _batch(model: Transformer, length: int) -> Batch:
    config = model.config
    ids, labels, source = torch.randint(
        config.smallest_vocab_size, (3, _N_ROWS, min(length, config.context))
    )
    sources = (source, torch.ones_like(source, dtype=torch.bool)) if config.has_encoder else ()
    return Batch(ids, labels, *sources).to(next(model.parameters()).device)


def _loss(model: Transformer, length: int) -> Tensor:
    return CrossEntropy(model, departures(model))(_batch(model, length))


@torch.enable_grad()
def _gradients(
    model: Transformer, parameters: list[torch.nn.Parameter], length: int = _SHORT
) -> tuple[Tensor, ...]:
    loss = _loss(model, length)
    if not (parameters and loss.requires_grad):
        return tuple(map(torch.zeros_like, parameters))
    return torch.autograd.grad(loss, parameters, materialize_grads=True)


def _copies_of_buffers(model: Transformer) -> list[Tensor]:
    return [buffer.detach().clone() for buffer in saved_buffers(model).values()]
