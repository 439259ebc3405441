"""Run one example through each snapshot of a run, and keep only attention and the prediction."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glassformer.abandoning import stop_if_abandoned
from glassformer.edits.cores import switch_cores
from glassformer.edits.departures import departures
from glassformer.errors import UserError
from glassformer.explanation.example import ExampleMaker, as_batch
from glassformer.explanation.growth import Growth
from glassformer.explanation.interventions.ablation import Ablation, lift_ablations
from glassformer.explanation.interventions.activations import attention_weights
from glassformer.explanation.interventions.experiment import Experiment
from glassformer.explanation.prediction import likeliest
from glassformer.explanation.records import Array, Example, Guesses
from glassformer.explanation.subject import LessonModel
from glassformer.model import Transformer
from glassformer.store.snapshots import Snapshot

MAX_SNAPSHOTS = 32  # each is loaded from disk
MAX_WEIGHTS = 1_500_000  # of attention, in all. The page has a byte for each


def revisit(
    subject: LessonModel, example: Example, maker: ExampleMaker, ablations: Sequence[Ablation]
) -> Growth | None:
    """What is ablated in the trace is ablated in each snapshot too."""
    if len(kept := subject.snapshots) < 2:
        return None
    picks = np.linspace(0, len(kept) - 1, min(len(kept), MAX_SNAPSHOTS)).round().astype(int)
    chosen, labels = [kept[index] for index in picks], torch.tensor(example.labels.ids)
    guesses, of_labels, attention = [], [], dict[str, dict[int, list[Array]]]()
    notes, maker.notes = maker.notes, []  # the trace has made them already
    for snapshot in chosen:
        stop_if_abandoned()
        model = snapshot.load(subject.edit).model
        logits, weights = _run(model, snapshot, example, maker, ablations)
        guesses.append(likeliest(logits.softmax(dim=-1)))
        scores = logits.log_softmax(dim=-1)[range(len(labels)), labels.clamp(min=0)]
        of_labels.append(scores.where(labels >= 0, torch.nan))
        n_heads = sum(x.shape[1] for layers in weights.values() for x in layers.values())
        side = max(2, math.isqrt(MAX_WEIGHTS // (len(chosen) * max(1, n_heads))))
        for kind, layers in weights.items():
            for layer, x in layers.items():
                corner = x[0, :, :side, :side].copy()
                attention.setdefault(kind, {}).setdefault(layer, []).append(corner)
    maker.notes, scores = notes, torch.stack(of_labels)
    losses = -scores.nanmean(dim=1)
    return Growth(
        [snapshot.step for snapshot in chosen],
        len(kept),
        Guesses(*map(np.stack, zip(*guesses, strict=True))),
        scores.exp().numpy(),
        losses.tolist() if losses.isfinite().all() else None,
        {kind: {i: np.stack(x) for i, x in layers.items()} for kind, layers in attention.items()},
    )


@torch.no_grad()
def _run(
    model: Transformer,
    snapshot: Snapshot,
    example: Example,
    maker: ExampleMaker,
    ablations: Sequence[Ablation],
) -> tuple[Tensor, dict[str, dict[int, Array]]]:
    lift_ablations(model)  # they are among `ablations`
    changed, batch = departures(model), as_batch(example)
    switch_cores(model, "explicit", changed)
    experiment = Experiment(model, changed, ablations, example, maker)
    with experiment.running(), attention_weights(model) as weights:
        logits = model(batch.ids, source=batch.source)[0]
    if not (logits < torch.inf).all():
        raise UserError("{path} gives values that are not finite. Remove it.", path=snapshot.path)
    return logits, weights
