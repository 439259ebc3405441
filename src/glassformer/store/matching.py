"""Which stored tensors hold which of ours. Each is used, or named and counted, or an error."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from glassformer.config.model import ModelConfig
from glassformer.errors import UserError
from glassformer.families.family import Family
from glassformer.families.weights import Link, link
from glassformer.phrases import Phrase
from glassformer.store.notes import note_once
from glassformer.store.tensors import WeightFile

Matches = dict[Link, list[str]]


def match_tensors(
    config: ModelConfig,
    aliases: Mapping[str, list[str]],
    family: Family | None,
    stored: Mapping[str, WeightFile],
) -> Matches:
    """`aliases` has all the names of each of our tensors. With no family, those are stored."""
    if family is None:
        matches = {Link(name, (name,)): [name] if name in stored else [] for name in aliases}
        _check_complete([x for x in matches if not matches[x]], stored.keys() - aliases.keys())
        return matches
    matches = _by_rules(config, aliases, family, stored)
    unused = {x for x in set(stored).difference(*matches.values()) if not _is_spare(x, family)}
    parts = _parts_left_out(unused, family)
    _check_complete(
        [x for x in matches if not matches[x] and not re.fullmatch(family.optional, x.theirs)],
        [x for x in unused.difference(*parts.values()) if stored[x].take(x).numel()],
    )
    for part, names in parts.items():
        if len(names) > 1:
            note_once(
                Phrase(
                    "Leaving out {part}: {n:,} tensors, such as {example:.120}.",
                    part=part,
                    n=len(names),
                    example=min(names),
                )
            )
        else:
            note_once(
                Phrase("Leaving out {part}: the tensor {name:.120}.", part=part, name=min(names))
            )
    return matches


def _by_rules(
    config: ModelConfig, aliases: Mapping[str, list[str]], family: Family, stored: Collection[str]
) -> Matches:
    by_usual_name = defaultdict(list)
    for name in stored:
        by_usual_name[family.usual_name(name)].append(name)

    def spellings(*names: str | None) -> list[str]:
        usual = dict.fromkeys(family.usual_name(name) for name in names if name)
        return [found for name in usual for found in by_usual_name[name]]

    layers = range(config.n_layers)
    is_fused = spellings(*(rule.theirs.format(i) for rule in family.fused for i in layers))
    rules, matches = family.weights + (family.fused if is_fused else ()), {}
    for place in link(rules, aliases, config):
        names = aliases[place.ours[0]]
        tied = (alias.theirs for alias in link(rules, names[1:], config))
        matches[place] = spellings(place.theirs, *tied, family.copies.get(place.theirs))
        in_both_stacks = sum(".embedding." in name for name in names) > 1
        if ".embedding.tokens." in names[0] and (in_both_stacks or not matches[place]):
            matches[place] += spellings(family.shared)
    return matches


def _is_spare(name: str, family: Family) -> bool:
    """The config implies it, or it is a shared embedding that nothing is tied to."""
    is_shared = family.usual_name(name) == family.usual_name(family.shared or "")
    return is_shared or bool(re.fullmatch(family.derived, name))


def _parts_left_out(unused: Collection[str], family: Family) -> dict[str, list[str]]:
    parts = {}
    for pattern, part in family.left_out.items():
        if starts := tuple({found[0] for name in unused if (found := re.match(pattern, name))}):
            parts[part] = [name for name in unused if name.startswith(starts)]
    return parts


def _check_complete(places: Collection[Link], leftover: Collection[str]) -> None:
    missing = [place.theirs for place in places]
    _check_for_wrapper(missing, leftover)
    faults = []
    for verb, names in (("they lack", missing), ("it has no place for", leftover)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            faults.append(f"{verb} {min(names):.120}{more}")
    if places and all(re.match(r"head\.|\w+\.exit\.", place.ours[0]) for place in places):
        raise UserError(
            f"{mismatch('; '.join(faults))} Or they are those of a classifier or an embedding "
            "model, which has no head that predicts tokens. Then use the model it was made from."
        )
    if faults:
        raise mismatch("; ".join(faults))


def _check_for_wrapper(missing: Collection[str], leftover: Collection[str]) -> None:
    """Where a needed tensor is there under a longer name, the config is not to blame."""
    if not missing:
        return
    needed = min(missing)
    parts = needed.split(".")
    for name in sorted(leftover):
        found = name.split(".")
        rest = iter(found)
        extra = [part for part in dict.fromkeys(found) if found.count(part) > parts.count(part)]
        if all(part in rest for part in parts):  # in this order, with others between them
            raise UserError(
                f"The weights were saved from inside a wrapper: they have {name:.160} for "
                f"{needed}, with an extra {'.'.join(extra)!r:.80}. Save the model that is "
                "inside it (for peft, the result of `merge_and_unload()`)."
            )


def mismatch(fault: str) -> UserError:
    return UserError(
        f"The model's config disagrees with its weights: {fault}. "
        "Use the config.json that was saved with them."
    )
