"""A matrix -> its codes and scales, in 8 bits or in 4.

Rows are rounded after two changes, which the kernels undo on the inputs. A few input channels are
a hundred times the rest, and multiply their columns' rounding errors as much: those columns are
stretched. And one large weight would coarsen its neighbours' levels: Hadamard's matrix spreads it
over a run of them. Loud channels are mostly steady, so only an input's distance from a typical one
meets the rounded weights.
"""

from collections.abc import Mapping
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from glassformer.decode.fast.calibration import Inputs
from glassformer.decode.fast.layout import PANEL, RUN, Format

_N_CANCELLED = 8  # of each matrix in int8, the loudest channels, whose errors are cancelled
_PEAK_LEVELS = (-7.2, -8.0, -8.8)  # in int4, those that are tried for a run's largest weight

Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]


def shapes_of(n_rows: int, depth: int, format: Format) -> Shapes:
    """Of the fields of `Op`, and of the matrix's exact product with a typical input."""
    n_runs, n_panels = -(-depth // RUN), -(-n_rows // PANEL)
    bits = 4 if format == Format.INT4 else 8
    shapes: Shapes = {"codes": ((n_panels, n_runs, bits, PANEL, 4), torch.uint8)}
    if format == Format.INT4:
        shapes["run_scales"] = (n_panels, n_runs, PANEL), torch.int8
    lengths = {"column_scales": depth, "typical": depth}
    lengths |= {"row_scales": n_rows, "typical_output": n_rows}
    return shapes | {name: ((length,), torch.float32) for name, length in lengths.items()}


def encode(weight: Tensor, inputs: Inputs | None, fields: Mapping[str, Tensor]) -> None:
    """Fill in tensors of the shapes above."""
    n_rows, depth = weight.shape
    loudness, typical = inputs or (torch.ones(depth).float(), torch.zeros(depth).float())
    block = max(1, 2**17 // depth // PANEL) * PANEL  # rows that stay in the CPU's cache
    sizes = sum(rows.float().square().sum(dim=0) for rows in weight.split(block)) ** 0.5
    # A stretched column coarsens the others. The square root makes the summed error least. The
    # floors allow for a channel that is quiet only in the text that was measured.
    stretch = ((_relative(loudness) + 0.3) / (_relative(sizes) + 0.01)).sqrt()
    fields["column_scales"].copy_(1 / stretch)
    fields["typical"].copy_(typical)
    loudest = _loudest(loudness)
    for start in range(0, n_rows, block):
        rows, panels = slice(start, start + block), slice(start // PANEL, (start + block) // PANEL)
        exact = weight[rows].float()
        fields["typical_output"][rows] = outputs = exact @ typical
        mixed = _mix(exact * (stretch / RUN))  # mixing both sides multiplies by RUN
        if "run_scales" in fields:
            codes, run_scales, row_scales = _round_to_int4(mixed)
            fields["run_scales"][panels] = run_scales.unflatten(0, (-1, PANEL)).mT
        else:
            codes, row_scales = _round_to_int8(mixed, loudest)
        # Four bytes stay together, so they are moved as one word.
        words = fields["codes"][panels].view(torch.int32).flatten(1, 2)[..., 0]
        words.copy_(codes.view(torch.int32).unflatten(0, (-1, PANEL)).mT)
        # A damaged weight must show in the logits, and not be rounded away.
        fields["row_scales"][rows] = row_scales[: len(exact), 0] + 0 * outputs


def _relative(x: Tensor) -> Tensor:
    return (x / x.mean()).nan_to_num(1)


def _round_to_int4(mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each run's step is the best of a few, and is itself rounded to 8 bits."""
    # With the runs along the last axis, each sum over a run's channels adds whole vectors.
    runs = mixed.view(-1, RUN).T.contiguous()
    low, high = runs.amin(dim=0), runs.amax(dim=0)
    peaks = low.where(-low > high, high)
    steps, best = torch.zeros_like(peaks), torch.zeros_like(peaks)
    for level in _PEAK_LEVELS:
        levels = _nibbles(runs, peaks / level)
        along = (levels * runs).sum(dim=0)
        step = along / levels.square_().sum(dim=0)  # by least squares
        steps, best = step.where(step * along > best, steps), best.fmax(step * along)
    steps = steps.view(-1, mixed.shape[1] // RUN)
    row_scales = steps.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
    run_scales = (steps / row_scales).round_()
    levels = _nibbles(runs, (run_scales * row_scales).flatten()).add_(8)
    low, high = levels.view(RUN // 8, 2, 4, -1).unbind(dim=1)
    codes = low.add(high, alpha=16).to(torch.uint8).view(RUN // 2, -1).T.contiguous()
    return codes.view(len(mixed), -1), run_scales, row_scales


def _nibbles(runs: Tensor, steps: Tensor) -> Tensor:
    return (runs * (1 / steps).nan_to_num(0, 0, 0)).round_().clamp_(-8, 7)


def _loudest(loudness: Tensor) -> tuple[Tensor, Tensor]:
    """The runs in which a channel stands out, and the signs with which that one is mixed."""
    peaks, places = F.pad(_relative(loudness), (0, -len(loudness) % RUN)).view(-1, RUN).max(dim=1)
    runs = peaks.argsort(descending=True)[: min(_N_CANCELLED, int((peaks > 2.25).sum()))]
    return runs, _hadamard()[places[runs]]


def _round_to_int8(mixed: Tensor, loudest: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """To the nearest level, but for a few near-ties that go the other way.

    A channel's error is the sum of its run's errors, each with a sign from Hadamard's matrix.
    The near-ties bring that sum close to zero for the loudest channels.
    """
    row_scales = mixed.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
    levels, (runs, signs) = mixed / row_scales, loudest
    rounded = levels.round()
    by_run = rounded.view(len(levels), -1, RUN)
    errors = (levels.view_as(by_run)[:, runs] - by_run[:, runs]) * signs  # (rows, runs, RUN)
    total = errors.sum(dim=2, keepdim=True)
    near_ties = (errors * total.sign()).topk(3).indices
    moves = total.sign() * (total.abs() > torch.tensor([0.5, 1.5, 2.5]))
    by_run[:, runs] += torch.zeros_like(errors).scatter_(2, near_ties, moves) * signs
    return rounded.clamp_(-127, 127).add_(128).to(torch.uint8), row_scales


def _mix(rows: Tensor) -> Tensor:
    """Pad to whole panels and runs, and multiply each run by Hadamard's matrix."""
    padded = F.pad(rows, (0, -rows.shape[1] % RUN, 0, -len(rows) % PANEL))
    return (padded.view(-1, RUN) @ _hadamard()).view_as(padded)


@cache
def _hadamard() -> Tensor:
    signs = [[(-1) ** (i & j).bit_count() for j in range(RUN)] for i in range(RUN)]
    return torch.tensor(signs, dtype=torch.float32)
