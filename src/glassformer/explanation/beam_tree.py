"""The tree that a translator's beam search grows, written down as the real search runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from glassformer.decode.beam import Ranking, Search, beam_search
from glassformer.decode.state import State
from glassformer.explanation.story.passage import Passage, true_keys

if TYPE_CHECKING:
    from glassformer.explanation.records import Trace

N_DROPPED = 2  # of the best that miss the beam, at each step

Fate = Literal["kept", "finished", "dropped"]


class Branch(NamedTuple):
    tokens: tuple[int, ...]  # from the start. Without the last they are its parent's
    name: str  # of the last
    log_probability: float  # of them all
    fate: Fate


class Translation(NamedTuple):
    tokens: tuple[int, ...]
    text: str
    score: float  # log-probability / length ** length_penalty


@dataclass(frozen=True)
class BeamTree:
    width: int
    length_penalty: float
    has_rules: bool  # the model's generation settings penalise, forbid or force tokens
    is_cut: bool  # the search was still going at the length limit
    steps: list[list[Branch]]  # each best first
    translations: list[Translation]  # best first

    @property
    def branches(self) -> Mapping[tuple[int, ...], Branch]:
        return {branch.tokens: branch for step in self.steps for branch in step}

    def passages(self, trace: "Trace") -> Iterator[Passage]:
        said = {"beam": True, "beam_cut": self.is_cut, "beam_rules": self.has_rules}
        power = "" if self.length_penalty == 1 else f"^{self.length_penalty:g}"
        facts = {"width": self.width, "power": power, "n": len(self.steps)}
        yield "beam", true_keys(said), facts

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "steps": [[branch._asdict() for branch in step] for step in self.steps],
            "translations": [translation._asdict() for translation in self.translations],
        }


def grow_tree(
    state: State,
    start: int,
    limit: int,
    search: Search,
    name_text: Callable[[Sequence[int]], list[str]],
    decode: Callable[[Sequence[int]], str],
) -> BeamTree:
    """`state` has one row, which has read the source."""
    steps: list[list[Branch]] = []
    beam: list[tuple[int, ...]] = [()]

    def watch(ranking: Ranking) -> None:
        scores, rows, tokens, ends, alive = (array[0].tolist() for array in ranking)
        paths = [(*beam[row], token) for row, token in zip(rows, tokens, strict=True)]
        beam[:] = [paths[way] for way in alive]
        fates: dict[int, Fate] = {way: "kept" for way in alive if not ends[way]}
        fates |= {way: "finished" for way, end in enumerate(ends[: search.beam]) if end}
        missed = [way for way in range(len(paths)) if way not in fates]
        fates |= dict.fromkeys(missed[:N_DROPPED], "dropped")
        steps.append(
            [
                Branch(paths[way], name_text(paths[way])[-1], scores[way], fate)
                for way, fate in sorted(fates.items())
                if scores[way] > -inf
            ]
        )

    (found,) = beam_search(state, [[start]], [limit], search, watch)
    return BeamTree(
        search.beam,
        search.length_penalty,
        search.rules.change_scores,
        len(steps) == limit,
        steps,
        [Translation(tokens, decode(tokens).strip(), score) for score, tokens in found],
    )
