"""A model's answers to a few held-out prompts, which show what a loss cannot."""

import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch

from glassformer.edits.apply import blaming
from glassformer.edits.copying import copy_of
from glassformer.errors import UserError
from glassformer.faster.stand_in import shallow_copy
from glassformer.phrases import Phrase
from glassformer.step.batch import Batch
from glassformer.store.bundle import Bundle
from glassformer.text.chat import bare_answer
from glassformer.training.recipe import Recipe
from glassformer.training.shown import Sample
from glassformer.training.tasks import task_of
from glassformer.training.token_store import TokenStore

_MOST_TOKENS = 80


def seconds_for_samples(run_seconds: float | None) -> float:
    """That one model may take. A fine-tuning run asks two."""
    return min(30, 0.02 * run_seconds) if run_seconds else 30


def samples_before(
    bundle: Bundle, recipe: Recipe, token_store: TokenStore, run_seconds: float | None
) -> list[Sample]:
    """Of the model that is about to be fine-tuned, which is left as it was."""
    batches = task_of(recipe.kind).batches(token_store, recipe.feed, bundle.tokenizer)
    # A user's code may keep some state, and an engine holds on to a model's fp32 tensors.
    bundle = replace(bundle, model=(copy_of if recipe.change else shallow_copy)(bundle.model))
    with suppress(UserError), torch.random.fork_rng(devices=[]):
        return write_samples(bundle, recipe, list(batches.validation()), run_seconds)
    return []


def write_samples(
    bundle: Bundle, recipe: Recipe, held_out: Sequence[Batch], run_seconds: float | None
) -> list[Sample]:
    """Answers are greedy, so that two models differ by what they know, and not by chance."""
    # Imported late, so that a run's first step does not wait for them.
    from glassformer.decode.engines import JobSize, open_engine
    from glassformer.decode.generate import Continuation, Decoding, DecodingPlan
    from glassformer.decode.sample import Sampling

    tokenizer, seconds = bundle.tokenizer, max(0.3, seconds_for_samples(run_seconds))
    prompts = task_of(recipe.kind).prompts(tokenizer, held_out)

    def seconds_to_read() -> float:
        size = JobSize(0, sum(len(prompt.source or prompt.ids) for prompt in prompts))
        return size.eager_seconds(bundle.model) if next(bundle.model.parameters()).is_cpu else 0

    while seconds_to_read() > seconds:  # that cannot be cut short
        prompts.pop(0)
    if not prompts:
        raise UserError("This model would take too long to read a prompt.")
    rows = []
    for prompt in prompts:
        sampling = Sampling(_MOST_TOKENS, temperature=0.7, seed=0)  # greedy prose soon repeats
        if prompt.wanted:
            sampling = Sampling(min(_MOST_TOKENS, 16 + 2 * len(prompt.wanted)), temperature=0)
        plan = DecodingPlan(bundle, sampling, note=lambda _: None)
        rows.append(Continuation(plan, prompt.ids, source=prompt.source))
    with blaming(Phrase("The changed model cannot write")) if recipe.change else nullcontext():
        decoding = Decoding(open_engine(bundle, note=lambda _: None, seed=0), streaming=True)
        deadline = time.monotonic() + seconds
        for _ in decoding.run(rows):
            if time.monotonic() > deadline:
                break

    def answer(text: str) -> str:
        return bare_answer(tokenizer, text) if tokenizer.chat_template else text

    return [
        Sample(prompt.text, row.text)
        if prompt.wanted is None
        else Sample(
            prompt.text,
            answer(row.text) + ("" if row.ending == "end" else "…"),
            answer(tokenizer.decode(prompt.wanted)),
        )
        for prompt, row in zip(prompts, rows, strict=True)
    ]
