"""Follow one example through one model: forward, checked, decoded, and then trained on."""

from collections.abc import Mapping

import torch
from torch import Tensor

from glassformer.config.model import ModelConfig
from glassformer.config.workload import Workload
from glassformer.costing.formula import sizes_of
from glassformer.edits.watching import watching
from glassformer.errors import UserError
from glassformer.explanation.backward import train_once
from glassformer.explanation.capture import as_batch, capture, stream_paths
from glassformer.explanation.check import check
from glassformer.explanation.example import ExampleMaker
from glassformer.explanation.prediction import decode_once, likeliest, logit_lens
from glassformer.explanation.records import Array, Note, Step, Trace
from glassformer.explanation.steps import steps_of
from glassformer.explanation.subject import TRAINING_BYTES, Subject, free_bytes, size_of
from glassformer.graph.node import Node
from glassformer.graph.wiring import forward_pass
from glassformer.language import Language

MAX_DRAWN = 256  # rows and columns of a weight
MAX_COLUMNS = 64  # tokens of the vocabulary, each of which needs room for its name


def follow(subject: Subject, text: str | None, target: str | None, language: Language) -> Trace:
    """The subject's model is used up: the last thing that it does is a training step."""
    model, config, device = subject.model, subject.model.config, subject.model.head.weight.device
    maker = ExampleMaker(subject, language)
    example = maker.make(text, target)
    batch, nodes, weights = as_batch(example, device), forward_pass(config), model.state_dict()

    source_seq = len(example.source.ids) if example.source else None
    workload = Workload(seq=len(example.inputs.ids), source_seq=source_seq, attention="explicit")
    _require_room(config, workload, nodes)

    paths = stream_paths(config, "decoder")
    with watching(model, paths) as streams:
        values = capture(model, nodes, batch)
    steps = steps_of(config, workload, nodes, values)
    model.use_attention("fused")
    with torch.no_grad():
        verdict = check(nodes, values, weights, model(batch.ids, source=batch.source))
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
        steps=steps,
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


def _require_room(config: ModelConfig, workload: Workload, nodes: list[Node]) -> None:
    """Few parameters can still make many values, as a great number of heads does."""
    sizes = sizes_of(config, workload)
    counts = [sizes["·".join(node.axes)] for node in nodes]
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
