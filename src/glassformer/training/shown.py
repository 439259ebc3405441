"""What a preview finds and a run shows. It imports no torch, so that it can be rendered."""

from dataclasses import dataclass

N_SHOWN = 5  # examples, in a preview


@dataclass(frozen=True)
class Example:
    text: str  # as the model reads it; a pair's source and target each have a line
    spans: tuple[tuple[int, int], ...]  # of the characters that are scored
    rejected: tuple[str, ...] = ()  # the answer that a preference record turns down
    is_whole: bool = True  # a document of over a million characters is cut

    @property
    def scored(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


@dataclass(frozen=True)
class Survey:
    kind: str  # "text", "pairs", "conversations" or "preferences"
    n_examples: int  # that are kept
    examples: list[Example]  # the first of those
    left_out: dict[str, int]  # a count for each reason
    notes: list[str]  # how the files were understood


@dataclass(frozen=True)
class Sample:
    """What a model writes after a held-out prompt. An answer that was cut short ends in "…"."""

    prompt: str
    after: str  # training
    wanted: str | None = None  # the answer that the data has
    before: str | None = None  # fine-tuning
