"""One example as a run's snapshots saw it: how attention and the prediction formed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from glassformer.explanation.story.passage import Passage

if TYPE_CHECKING:
    from glassformer.explanation.records import Array, Guesses, Trace


@dataclass(frozen=True)
class Growth:
    """The first axis of every array is the snapshot."""

    steps: list[int]
    n_snapshots: int  # that the folder has, which may be more
    guesses: "Guesses"
    label_probabilities: "Array"  # at each position; NaN where nothing is scored
    losses: list[float] | None
    # By kind and layer: (snapshot, head, query, key), for as many tokens as there is room for.
    attention: Mapping[str, Mapping[int, "Array"]]

    def most_changed(self) -> tuple[str, int, int] | None:
        """The kind, layer and number of the head whose weights moved most from first to last."""
        moves = {
            (kind, layer, head): float(abs(x[-1, head] - x[0, head]).sum(axis=-1).mean())
            for kind, layers in self.attention.items()
            for layer, x in layers.items()
            for head in range(x.shape[1])
        }
        return max(moves, key=moves.__getitem__, default=None)

    def passages(self, trace: "Trace") -> Iterator[Passage]:
        keys, facts = ["growth"], dict[str, Any](n=len(self.steps), all=self.n_snapshots)
        facts |= {"first": self.steps[0], "last": self.steps[-1]}
        if len(self.steps) < self.n_snapshots:
            keys.append("growth_thinned")
        if self.losses:
            keys.append("growth_loss")
            facts |= {"before": self.losses[0], "after": self.losses[-1]}
        yield "growth", [*keys, "growth_best"], facts

    def to_list(self, trace: "Trace") -> list[dict[str, Any]]:
        ids, shares = (x[:, trace.example.place] for x in self.guesses)
        return [
            {
                "step": step,
                "loss": self.losses and self.losses[index],
                "likeliest": trace.named_guesses(ids[index], shares[index]),
            }
            for index, step in enumerate(self.steps)
        ]
