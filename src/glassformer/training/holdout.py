"""Shuffle examples, and hold some out for validation."""

import random
from collections.abc import Sequence

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.text.account import Account
from glassformer.text.messages import Preference, Record, exchange, sides_of
from glassformer.text.pairs import Pairs

# The split ignores --seed, so that all runs on the same data are validated on the same examples.
_SPLIT_SEED = 0


def hold_out(found: Pairs | Sequence[Record]) -> tuple[Sequence[Record], Sequence[Record]]:
    """Those to train on, and those to validate on."""
    if not isinstance(found, Pairs):
        return _split_records(found)
    training, validation = split_pairs(found, _n_held_out(len(found)), _SPLIT_SEED)
    return as_records(training), as_records(validation)


def shuffled(found: Pairs | Sequence[Record]) -> Sequence[Record]:
    # A stopped run knows its data by this order, so each kind keeps its own way to shuffle.
    shuffler, records = random.Random(_SPLIT_SEED), list(as_records(found))
    if isinstance(found, Pairs):
        return shuffler.sample(records, len(records))
    shuffler.shuffle(records)
    return records


def as_records(found: Pairs | Sequence[Record]) -> Sequence[Record]:
    return list(map(exchange, found.sources, found.targets)) if isinstance(found, Pairs) else found


def split_pairs(pairs: Pairs, n_validation: int, seed: int) -> tuple[Pairs, Pairs]:
    """Shuffled training and validation pairs. Pairs that share a source stay on one side."""
    by_source: dict[str, list[int]] = {}
    for row, source in enumerate(pairs.sources):
        by_source.setdefault(" ".join(source.casefold().split()), []).append(row)
    if len(by_source) < 2:
        raise UserError("Every pair has the same source, so none can be held out. Add more pairs.")
    shuffler, groups = random.Random(seed), list(by_source.values())
    shuffler.shuffle(groups)
    validation: list[int] = []
    while len(validation) < n_validation and len(groups) > 1:
        validation += groups.pop()
    training = [row for group in groups for row in group]
    shuffler.shuffle(training)
    return pairs.take(training), pairs.take(validation)


def _n_held_out(n_examples: int) -> int:
    return max(1, min(1000, max(n_examples // 50, min(100, n_examples // 10))))


def _split_records(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    """Copies of a conversation stay on one side, or validation would reward learning by heart."""
    copies: dict[int, list[Record]] = {}
    for record in records:
        copies.setdefault(_identity(record), []).append(record)
    if len(copies) < 2:
        raise UserError(
            "Training needs at least two examples that differ, since one is held out. "
            "Add more, or give --validation."
        )
    groups, n_wanted = list(copies.values()), _n_held_out(len(records))
    random.Random(_SPLIT_SEED).shuffle(groups)
    n_wanted = max(n_wanted, min(map(len, groups)))
    training: list[Record] = []
    validation: list[Record] = []
    for group in groups:
        (validation if len(validation) + len(group) <= n_wanted else training).extend(group)
    return training, validation


def note_overlap(
    training: Sequence[Record], validation: Sequence[Record], account: Account
) -> None:
    learned = set(map(_identity, training))
    if n_shared := sum(_identity(record) in learned for record in validation):
        account.note(
            Phrase(
                "Validation examples that are also trained on: {n_shared:,} of {n:,}. They make "
                "the validation loss look better than it is.",
                n_shared=n_shared,
                n=len(validation),
            )
        )


def _identity(record: Record) -> int:
    """The same for copies that differ only in letter case, spaces at the edges or ids of calls.

    Preference records are copies if they share their prompt, as they then often share an answer.
    """
    said, first = [], sides_of(record)[0]
    for message in first.messages[: first.answers[0] if isinstance(record, Preference) else None]:
        said += [message["role"], message["content"].strip().lower()]
        if "tool_calls" in message:
            said += [str(call["function"]) for call in message["tool_calls"]]
    return hash(tuple(said))
