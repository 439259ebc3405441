"""The part of a preview that needs a model: which examples a run would keep, once tokenized."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from glassformer.config.model import ModelConfig
from glassformer.model.devices import pick_device
from glassformer.phrases import Joined, Phrase
from glassformer.text.account import Account
from glassformer.text.messages import Record
from glassformer.text.pairs import Pairs
from glassformer.text.tokenizer import Tokenizer
from glassformer.training.clock import Clock
from glassformer.training.contents import (
    Supervised,
    read_validation,
    require_reference,
)
from glassformer.training.dataset import (
    split,
    task_for,
)
from glassformer.training.examples import SPLITS, Examples, too_long
from glassformer.training.holdout import as_records
from glassformer.training.origin import Origin
from glassformer.training.prepare import (
    describe_share,
    make_planner,
    named_model,
    read_recipe,
)
from glassformer.training.recipe import Recipe
from glassformer.training.shown import N_SHOWN, Example, Survey
from glassformer.training.token_store import Ints, TokenStore
from glassformer.training.tokenizing import new_tokenizer


class _TokensInMemory(TokenStore):
    def __init__(self) -> None:
        super().__init__(Path())
        self._arrays: dict[str, Ints] = {}

    def write(self, name: str, rows: Iterable[Sequence[int]]) -> None:
        self._arrays[name] = np.concatenate([np.asarray(row, np.int32) for row in rows])

    def read(self, name: str) -> Ints:
        return self._arrays[name]


def given_model(
    origin: Origin, account: Account
) -> tuple[Recipe | None, ModelConfig | None, Tokenizer | None]:
    recipe = read_recipe(origin.request.recipe)
    recipe = recipe and recipe.changed(origin.request.overrides)
    if origin.edit:
        account.note(
            Phrase("The edit changes nothing here. It is first applied when training starts.")
        )
    return recipe, *named_model(origin, recipe)


def survey_examples(
    found: Supervised,
    origin: Origin,
    recipe: Recipe | None,
    config: ModelConfig | None,
    tokenizer: Tokenizer | None,
    clock: Clock,
    account: Account,
) -> Survey:
    request, has_encoder = origin.request, config.has_encoder if config else None
    with account.noting_refusal():
        require_reference(found, request, has_encoder)
    has_encoder = has_encoder is not False and isinstance(found, Pairs)
    kind, n_kept, shown = task_for(found, has_encoder).kind, 0, []
    if found:
        validation = read_validation(request.validation, found, has_encoder, account)
        examples = _split(found, validation, has_encoder, account)
        tokenizer, seq, widths = _measure(
            origin, examples, recipe, config, tokenizer, clock, account
        )
        kept = widths[: 1 if validation else 2]
        n_kept = sum(int((each <= seq).sum()) for each in kept)
        account.leave_out(too_long(seq), sum(int((each > seq).sum()) for each in widths))
        shown = _first(examples, as_records(found), tokenizer, seq, n_kept)
    if not n_kept:
        account.note(Phrase("Training would stop: no example is left."))
    return Survey(kind, n_kept, shown, dict(account.left_out), account.notes)


def _split(
    found: Supervised, validation: Supervised | None, has_encoder: bool, account: Account
) -> Examples:
    with account.noting_refusal():
        return split(found, validation, has_encoder, account)
    return Examples(as_records(found), [], task_for(found, has_encoder))


def _measure(
    origin: Origin,
    examples: Examples,
    recipe: Recipe | None,
    config: ModelConfig | None,
    tokenizer: Tokenizer | None,
    clock: Clock,
    account: Account,
) -> tuple[Tokenizer, int, list[Ints]]:
    """The run's tokenizer and its longest sequence, and the examples' lengths in each split."""
    if recipe:
        recipe.require_kind(examples.task.kind)
        planner, config, share = None, recipe.model, recipe.feed.data_share
    else:
        device = pick_device(origin.request.device)
        planner = make_planner(origin, examples, config, device, 1, clock)
        config = planner.shape()
        share = planner.data_share(config)
    if share < 1:
        account.note(
            Joined(" ", [describe_share(share), Phrase("The counts here are of all of it.")])
        )
    tokenizer = tokenizer or new_tokenizer(examples, config, share, origin.model is not None)
    tokenizer = examples.task.tokenizer(tokenizer)
    token_store = _TokensInMemory()
    account.add(examples.encode(tokenizer, token_store, share=1))
    widths = [examples.task.table(token_store, name).widths for name in SPLITS]
    seq = recipe.feed.seq if recipe else config.context
    if planner and len(widths[0]):
        seq = planner.fit_to_data(config, token_store)[1].seq
    return tokenizer, seq, widths


def _first(
    examples: Examples, in_order: Sequence[Record], tokenizer: Tokenizer, seq: int, n_kept: int
) -> list[Example]:
    shown: list[Example] = []
    for record in in_order:
        if len(shown) == min(n_kept, N_SHOWN):
            break
        widths = [row.width for row in examples.task.rows(tokenizer, [record], Account())]
        if widths and max(widths) <= seq:
            shown.append(examples.task.shown(tokenizer, record))
    return shown
