"""Follow one example through one model: forward, checked, decoded, and then trained on."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.inventory import inventory
from glassformer.costing.job import Job
from glassformer.costing.timeline import timeline_of
from glassformer.errors import UserError
from glassformer.explanation.backward import train_once
from glassformer.explanation.capture import as_batch, capture, stream_paths, watching
from glassformer.explanation.check import check
from glassformer.explanation.example import ExampleMaker
from glassformer.explanation.narration import Language
from glassformer.explanation.plan import plan
from glassformer.explanation.prediction import decode_once, likeliest, logit_lens
from glassformer.explanation.records import Array, Note, Step, Trace
from glassformer.explanation.subject import TRAINING_BYTES, Subject, free_bytes, size_of

MAX_DRAWN = 256  # rows and columns of a weight
MAX_COLUMNS = 64  # tokens of the vocabulary, each of which needs room for its name


def follow(subject: Subject, text: str | None, target: str | None, language: Language) -> Trace:
    """The subject's model is used up: the last thing that it does is a training step."""
    model, config, device = subject.model, subject.model.config, subject.model.head.weight.device
    maker = ExampleMaker(subject, language)
    example = maker.make(text, target)
    batch, steps, weights = as_batch(example, device), plan(config), model.state_dict()

    source_seq = len(example.source.ids) if example.source else None
    workload = Workload(seq=len(example.inputs.ids), source_seq=source_seq, attention="explicit")
    _require_room(config, workload, steps)

    paths = stream_paths(config, "decoder")
    with watching(model, paths) as streams:
        values = capture(model, steps, batch)
    model.use_attention("fused")
    with torch.no_grad():
        verdict = check(config, steps, values, weights, model(batch.ids, source=batch.source))
    lens = logit_lens(model, (streams[path].output for path in paths))
    guesses, decoding = likeliest(values["probabilities"][0]), decode_once(model, batch)
    columns = _likeliest_columns(values["probabilities"][0])
    drawn = _drawn_weights(steps, weights, columns)

    needed = TRAINING_BYTES * sum(tensor.numel() for tensor in model.parameters())
    training, free = None, free_bytes(device)
    if needed <= free:
        training = train_once(model, batch)
    else:
        maker.notes.append(Note("no_training", {"needed": needed / 1e9, "free": free / 1e9}))

    decoded = [decoding.token, decoding.following] if decoding else []
    mentioned = list({*columns, *decoded, *map(int, [*lens.ids.flat, *guesses.ids.flat])})
    return Trace(
        model=subject.name,
        config=config,
        example=example,
        notes=[*subject.notes(workload), *maker.notes],
        steps=_with_costs(config, workload, steps, values),
        values={name: value.numpy() for name, value in values.items()},
        weights=drawn,
        columns=columns,
        token_names=dict(zip(mentioned, maker.name_each(mentioned), strict=True)),
        check=verdict,
        guesses=guesses,
        lens=lens,
        decoding=decoding,
        training=training,
        uncut=size_of(subject.uncut, workload) if subject.uncut else None,
    )


def _require_room(config: ModelConfig, workload: Workload, steps: list[Step]) -> None:
    """Few parameters can still make many values, as a great number of heads does."""
    sizes = {"B": 1, "D": config.d_model, "F": config.d_ff, "V": config.vocab_size}
    sizes |= {"H": config.n_heads, "G": config.kv_heads, "E": config.d_head}
    sizes |= {"T": workload.seq, "S": workload.source_seq or 0}
    counts = [math.prod(sizes[axis] for axis in "·".join(step.axes).split("·")) for step in steps]
    # The trace in fp32, and the check's scratch for its largest step.
    needed, free = 4 * sum(counts) + 80 * max(counts), free_bytes(torch.device("cpu"))
    if needed > free:
        raise UserError(
            f"A trace of this text needs about {needed / 1e9:,.1f} GB, and {free / 1e9:.1f} GB is "
            "free. Give a shorter --text."
        )


def _likeliest_columns(probabilities: Tensor) -> list[int]:
    """The tokens that reach the highest probability at any position."""
    peaks = probabilities.amax(dim=0)
    return peaks.topk(min(MAX_COLUMNS, len(peaks))).indices.tolist()


def _drawn_weights(
    steps: list[Step], weights: Mapping[str, Tensor], columns: list[int]
) -> dict[str, Array]:
    drawn = {}
    for step in steps:
        for name in step.weights.values() if step.operation in ("linear", "norm") else ():
            rows = weights[name][columns if step.name == "head" else slice(MAX_DRAWN)]
            drawn[name] = rows[..., :MAX_DRAWN].cpu().numpy().copy()
    return drawn


def _with_costs(
    config: ModelConfig, workload: Workload, steps: list[Step], values: Mapping[str, Tensor]
) -> list[Step]:
    entries = inventory(config, workload)
    saved = timeline_of(Job(config, workload)).saved_by_module()
    return [
        replace(
            step,
            shape=tuple(values[step.name].shape),
            parameters=entries[step.name].parameters if step.name in entries else 0,
            flops=entries[step.name].flops if step.name in entries else 0,
            saved_bytes=saved.get(step.name, 0),
        )
        for step in steps
    ]
